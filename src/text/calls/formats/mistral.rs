//! Mistral's formats, which have an opening tag and no closing one.
//!
//! Mistral 7B and Nemo write all calls as one JSON list after the tag. Since Small 3.2, each call is
//! the tag and then `ship[ARGS]{"kg": 3}`, where some models put `[CALL_ID]` and an id before `[ARGS]`.
//! A model's ids are dropped, as clients get the server's own.

use serde_json::Value as Json;

use super::json::{JsonCalls, envelope, envelope_grammar};
use crate::text::{
    calls::{
        format::{CallBody, CallFormat, Closing},
        json_arguments::JsonArguments,
        lark_terms::literal,
        writer::{CallWriter, MAX_NAME_BYTES},
    },
    jinja::dumps,
};

const TAGS: [&str; 2] = ["[TOOL_CALLS]", ""];
const ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";

pub struct MistralList;

impl CallFormat for MistralList {
    fn tags(&self) -> Option<[&'static str; 2]> {
        Some(TAGS)
    }

    fn body(&self) -> Box<dyn CallBody> {
        JsonCalls.body()
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        format!("[{}]", envelope(name, arguments))
    }

    fn list(&self, call: &str, may_repeat: bool) -> Option<String> {
        super::json_list::JsonList.list(call, may_repeat)
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        let id = format!(r#"({} /[a-zA-Z0-9]{{9}}"/)?"#, literal(r#", "id": ""#));
        envelope_grammar(name, "arguments", &format!("{arguments} {id}"))
    }
}

pub struct Mistral;

impl CallFormat for Mistral {
    fn tags(&self) -> Option<[&'static str; 2]> {
        Some(TAGS)
    }

    fn inner_tags(&self) -> Vec<&'static str> {
        vec![ID, ARGUMENTS]
    }

    fn body(&self) -> Box<dyn CallBody> {
        Box::new(Body::Head(String::new()))
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        format!("{name}{ARGUMENTS}{}", dumps(arguments))
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        let [name, id, start] = [name, ID, ARGUMENTS].map(literal);
        format!("{name} ({id} /[a-zA-Z0-9]{{9}}/)? {start} {arguments}")
    }
}

enum Body {
    /// The text before the arguments' opening brace.
    Head(String),
    Arguments(JsonArguments),
    Over,
}

/// The tool's name, if `head` is a name, perhaps an id, and the tag before the arguments.
fn name_in(head: &str) -> Option<&str> {
    let head = head.trim_end().strip_suffix(ARGUMENTS)?;
    let (name, id) = head.split_once(ID).unwrap_or((head, ""));
    id.bytes().all(|byte| byte.is_ascii_alphanumeric()).then_some(name)
}

impl CallBody for Body {
    fn push(&mut self, c: char, writer: &mut CallWriter) -> bool {
        match self {
            Self::Head(head) if c == '{' => {
                let has_begun = name_in(head).is_some_and(|name| writer.begin(name));
                *self =
                    if has_begun { Self::Arguments(JsonArguments::default()) } else { Self::Over };
                has_begun
            }
            Self::Head(head) => {
                head.push(c);
                let name = head.split_once('[').map_or(&**head, |(name, _)| name);
                writer.may_be_name(name) && head.len() < 2 * MAX_NAME_BYTES
            }
            Self::Arguments(arguments) => {
                if arguments.push(c, writer) {
                    *self = Self::Over;
                }
                true
            }
            Self::Over => false,
        }
    }

    fn close(&mut self, how: Closing, writer: &mut CallWriter) {
        if let Self::Arguments(arguments) = self {
            arguments.close(how, writer);
        }
    }

    fn is_in_string(&self) -> bool {
        matches!(self, Self::Arguments(arguments) if arguments.is_in_string())
    }
}
