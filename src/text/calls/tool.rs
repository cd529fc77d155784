//! A tool as the client declares it, and the constraints that a text can be held to.

use serde_json::Value as Json;

use crate::text::schema::{Rigor, Schema};

/// What a whole text must match: an answer, or the input of a custom tool.
#[derive(Clone)]
pub enum Constraint {
    Schema(Json),
    /// A JSON schema whose unsupported keywords are ignored, where `Schema` would refuse them.
    LooseSchema(Json),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF, or llguidance's Lark.
    Grammar(String),
}

#[derive(Clone, Default)]
pub struct Tool {
    pub name: String,
    /// A JSON schema, or null for no arguments.
    pub parameters: Json,
    pub is_strict: bool,
    /// For a custom tool, whose only argument is a string: what that string must match.
    pub input_constraint: Option<Constraint>,
}

impl Tool {
    /// Whether a grammar constrains the tool's arguments even if the call is not forced.
    pub fn is_bound(&self) -> bool {
        self.is_strict || self.input_constraint.is_some()
    }

    pub fn schema(&self) -> Schema<'_> {
        Schema::new(
            &self.parameters,
            if self.is_bound() { Rigor::Strict } else { Rigor::Forgiving },
        )
    }
}
