//! The messages of a conversation, whichever protocol they came in.

use serde::Serialize;
use serde_json::{Value, json};

use super::{bounded_json::parse_bounded_json, long_numbers};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

/// A message as templates see it. They test for a key's presence, so what is absent is left out.
#[derive(Clone, Serialize)]
pub struct Turn {
    pub role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<PastCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

/// A tool call in the history. Its arguments are parsed only when it is rendered, which is after
/// the conversation's size has been checked.
#[derive(Clone, Serialize)]
#[serde(into = "Value")]
pub struct PastCall {
    pub(super) id: Option<String>,
    pub(super) name: String,
    arguments: Value,
}

impl From<PastCall> for Value {
    fn from(PastCall { id, name, arguments }: PastCall) -> Self {
        let arguments = match arguments {
            Value::Null => json!({}),
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => parse_bounded_json(long_numbers::shield(&text).as_bytes())
                .unwrap_or(Value::String(text)),
            other => other,
        };
        // Templates expect an object. Anything else, such as a call that was cut off, is wrapped in
        // one, because a refusal would recur on every later turn.
        let arguments =
            if arguments.is_object() { arguments } else { json!({"arguments": arguments}) };
        let mut call =
            json!({"type": "function", "function": {"name": name, "arguments": arguments}});
        if let Some(id) = id {
            call["id"] = id.into();
        }
        call
    }
}

impl Turn {
    pub fn new(role: Role, content: String) -> Self {
        let tool_calls = Vec::new();
        Self { role, content, name: None, reasoning_content: None, tool_calls, tool_call_id: None }
    }

    /// A tool's result.
    pub fn result(tool_call_id: Option<String>, content: String) -> Self {
        Self { tool_call_id, ..Self::new(Role::Tool, content) }
    }

    /// The last turn, if it has this role, or else a new one.
    pub fn continuing(turns: &mut Vec<Self>, role: Role) -> &mut Self {
        let last = turns.pop_if(|last| last.role == role);
        turns.push_mut(last.unwrap_or_else(|| Self::new(role, String::new())))
    }

    pub fn add_text(&mut self, text: &str) {
        add_line(&mut self.content, text);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        add_line(self.reasoning_content.get_or_insert_default(), text);
    }

    /// `arguments` is an object, or its JSON text. A call that has lost its name gets a placeholder,
    /// because a refusal would recur on every later turn.
    pub fn add_call(&mut self, id: Option<String>, name: &str, arguments: Value) {
        let name = if name.is_empty() { "unknown" } else { name };
        self.tool_calls.push(PastCall { id, name: name.to_owned(), arguments });
    }

    pub fn text_bytes(&self) -> usize {
        let arguments = self.tool_calls.iter().filter_map(|call| call.arguments.as_str());
        self.content.len() + arguments.map(str::len).sum::<usize>()
    }

    /// Whether a conversation that ends with this turn asks the model to continue it.
    pub fn is_unfinished(&self) -> bool {
        self.role == Role::Assistant && self.tool_calls.is_empty()
    }
}

fn add_line(text: &mut String, line: &str) {
    if !text.is_empty() && !line.is_empty() {
        text.push('\n');
    }
    *text += line;
}
