//! The tools of a conversation, and the choice among them.

use serde_json::Value;

use crate::text::calls::{Constraint, Tool};

pub struct ChatTool {
    /// The name by which the model calls it.
    pub name: String,
    /// As templates expect it: `{"type": "function", "function": {"name": …, "parameters": …}}`.
    pub definition: Value,
    /// For a tool that takes raw text: what that text must match.
    pub input_constraint: Option<Constraint>,
}

impl ChatTool {
    /// What the grammar and the reader of calls need to know of it.
    pub(super) fn signature(&self) -> Tool {
        let function = &self.definition["function"];
        Tool {
            name: self.name.clone(),
            parameters: function["parameters"].clone(),
            is_strict: function["strict"] == true,
            input_constraint: self.input_constraint.clone(),
        }
    }
}

#[derive(PartialEq)]
pub enum ToolChoice {
    Auto,
    None,
    /// At least one call: of the tools named, or of any if none is.
    Required(Vec<String>),
    /// Exactly one call, of this tool.
    Named(String),
    /// Text, or calls of these.
    Among(Vec<String>),
}

impl ToolChoice {
    pub(super) fn is_forced(&self) -> bool {
        matches!(self, Self::Required(_) | Self::Named(_))
    }

    pub(super) fn names(&self) -> &[String] {
        match self {
            Self::Required(names) | Self::Among(names) => names,
            Self::Named(name) => std::slice::from_ref(name),
            Self::Auto | Self::None => &[],
        }
    }
}
