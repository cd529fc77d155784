//! Llama 3's format. The answer itself starts with `{"name": "ship", "parameters": {"kg": 3}}`,
//! with no tags around it.

use serde_json::{Value as Json, json};

use super::json::{Envelopes, envelope_grammar};
use crate::text::{
    calls::{
        format::{CallBody, CallFormat},
        lark_terms::SPACE,
    },
    jinja::dumps,
};

pub struct BareJson;

impl CallFormat for BareJson {
    fn tags(&self) -> Option<[&'static str; 2]> {
        None
    }

    fn body(&self) -> Box<dyn CallBody> {
        Box::new(Envelopes::without_tags())
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        dumps(&json!({"name": name, "parameters": arguments}))
    }

    fn list(&self, call: &str, may_repeat: bool) -> Option<String> {
        Some(if may_repeat { format!(r#"{call} (";" {SPACE}? {call})*"#) } else { call.to_owned() })
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        envelope_grammar(name, "parameters", arguments)
    }
}
