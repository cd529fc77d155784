//! What a request demands of its output, whether the input is a conversation or a raw prompt.

use crate::{
    api::http::error::{ApiError, require},
    text::{ChatError, Constraint},
};

pub struct OutputLimits {
    /// With the field that asks for it.
    pub constraint: Option<(&'static str, Constraint)>,
    pub max_tokens: usize,
    pub ignores_eos: bool,
}

/// A 400 that names `field`, or a 503 if the request is not at fault.
pub fn refusal(field: &str, error: ChatError) -> ApiError {
    match error.shortage() {
        Some(cause) => ApiError::unavailable(format!("{cause:#}; try again later")),
        None => ApiError::invalid(field, error),
    }
}

impl OutputLimits {
    /// A finished grammar allows nothing but an end token, which `ignore_eos` bans.
    pub fn check_grammar_can_end(&self) -> Result<(), ApiError> {
        require(!self.ignores_eos, "ignore_eos", "cannot go with a schema, grammar or forced call")
    }
}
