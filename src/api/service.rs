//! What the routes share once the model is loaded.

use std::{sync::Arc, time::Duration};

use serde_json::{Map, Value};

use super::{
    chat::ReasoningFormat,
    error::{ApiError, require},
    metrics::Distributions,
    queue::Queue,
    sampler_fields::SamplerChoices,
    status::ModelCard,
};
use crate::{
    engine::{Capacity, Engine, Limits, Prompt, PromptError},
    text::{ChatTemplate, Encoding, Grammars, Tokenizer},
    token::TokenId,
};

/// Tokenising takes many times a text's size in memory. No prompt that fits comes near this.
const TEXT_BYTES_PER_CONTEXT_TOKEN: usize = 16;
const TEXT_BYTES_ALWAYS_ALLOWED: usize = 2 << 20;

pub struct Service {
    pub engine: Engine,
    pub queue: Queue,
    pub distributions: Arc<Distributions>,
    /// A step that takes longer fails the health check.
    pub stall_timeout: Option<Duration>,
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub grammars: Grammars,
    pub limits: Limits,
    pub capacity: Capacity,
    pub can_draft: bool,
    pub card: ModelCard,
    /// As it was typed.
    pub model_path: String,
    pub defaults: Defaults,
}

/// What a request gets where it is silent.
pub struct Defaults {
    pub sampler: SamplerChoices,
    pub max_tokens: usize,
    pub template_variables: Map<String, Value>,
    pub reasoning_format: ReasoningFormat,
    pub reasoning_budget: Option<usize>,
    pub quotes_control_tokens: bool,
    pub reuse_prefix: bool,
    pub keep_alive: Option<Duration>,
}

impl Service {
    fn max_text_bytes(&self) -> usize {
        TEXT_BYTES_ALWAYS_ALLOWED.max(TEXT_BYTES_PER_CONTEXT_TOKEN * self.limits.context)
    }

    pub fn encode(&self, field: &str, text: &str, how: Encoding) -> Result<Vec<TokenId>, ApiError> {
        let most = self.max_text_bytes();
        require(
            text.len() <= most,
            field,
            format!("is too long: at most {most} bytes are allowed"),
        )?;
        self.tokenizer.encode(text, how).map_err(|error| ApiError::invalid(field, error))
    }

    /// Refuses text that is far too long before any work is spent on it.
    pub fn check_prompt_size(&self, field: &str, bytes: usize) -> Result<(), ApiError> {
        if bytes > self.max_text_bytes() {
            let tokens = bytes / TEXT_BYTES_PER_CONTEXT_TOKEN;
            return Err(ApiError::overflow(field, tokens, self.limits.context));
        }
        Ok(())
    }

    pub fn prompt_from_text(
        &self,
        field: &str,
        text: &str,
        how: Encoding,
    ) -> Result<Prompt, ApiError> {
        self.check_prompt_size(field, text.len())?;
        self.prompt_from_tokens(field, self.encode(field, text, how)?)
    }

    pub fn prompt_from_tokens(
        &self,
        field: &str,
        tokens: Vec<TokenId>,
    ) -> Result<Prompt, ApiError> {
        self.limits.check(tokens).map_err(|error| match error {
            PromptError::Empty => ApiError::invalid(field, "must not be empty"),
            PromptError::UnknownToken(token) => self.unknown_token(field, token),
            PromptError::TooLong { tokens } => {
                ApiError::overflow(field, tokens, self.limits.context)
            }
        })
    }

    pub fn unknown_token(&self, field: &str, token: TokenId) -> ApiError {
        let problem =
            format!("token {} is outside the vocabulary of {}", token.0, self.limits.vocabulary);
        ApiError::invalid(field, problem)
    }
}
