//! openPangu's format: all calls of a turn as one JSON list, between one pair of tags.

use serde_json::Value as Json;

use super::json::{JsonCalls, envelope};
use crate::text::calls::format::{CallBody, CallFormat};

pub struct JsonList;

impl CallFormat for JsonList {
    fn tags(&self) -> Option<[&'static str; 2]> {
        Some(["<|tool_call_start|>", "<|tool_call_end|>"])
    }

    fn body(&self) -> Box<dyn CallBody> {
        JsonCalls.body()
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        format!("\n[{}]\n", envelope(name, arguments))
    }

    fn list(&self, call: &str, may_repeat: bool) -> Option<String> {
        let more = if may_repeat { format!(r#"("," " "? {call})*"#) } else { String::new() };
        Some(format!(r#""[" {call} {more} "]""#))
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        JsonCalls.grammar(name, arguments)
    }
}
