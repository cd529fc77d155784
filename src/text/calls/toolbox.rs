//! The tools of one request, together with the format in which its model calls them.

use std::sync::Arc;

use super::{format::CallFormat, tool::Tool};
use crate::token::TokenId;

#[derive(Clone)]
pub struct Toolbox {
    pub tools: Arc<[Tool]>,
    pub allows_parallel: bool,
    pub format: &'static dyn CallFormat,
    /// The tokens of the format's tags. `None` if the vocabulary lacks them, so that they are
    /// matched as text. If the format has no closing tag, both are the opening one.
    pub tag_tokens: Option<[TokenId; 2]>,
}

impl Toolbox {
    /// `tokens_of` looks a pair of tags up in the vocabulary.
    pub fn new(
        format: &'static dyn CallFormat,
        tools: Vec<Tool>,
        allows_parallel: bool,
        tokens_of: impl FnOnce([&str; 2]) -> Option<[TokenId; 2]>,
    ) -> Self {
        let tag_tokens = (format.tags()).and_then(|[open, close]| {
            tokens_of([open, if close.is_empty() { open } else { close }])
        });
        Self { tools: tools.into(), allows_parallel, format, tag_tokens }
    }
}
