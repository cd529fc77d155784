//! What the routes share once the model is loaded.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
};
use serde_json::{Map, Value};

use super::{error::ApiError, sampler_fields::SamplerChoices, status::ModelCard};
use crate::{
    engine::{Engine, Limits, Prompt, PromptError},
    text::{ChatTemplate, Encoding, Tokenizer},
    token::TokenId,
};

pub struct Service {
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub limits: Limits,
    pub pool_pages: usize,
    pub card: ModelCard,
    pub defaults: Defaults,
}

/// What a request gets where it is silent.
pub struct Defaults {
    pub sampler: SamplerChoices,
    pub max_tokens: usize,
    pub template_variables: Map<String, Value>,
    pub split_reasoning: bool,
    pub reuse_prefix: bool,
    pub keep_alive: Option<Duration>,
}

impl Service {
    pub fn encode(&self, field: &str, text: &str, how: Encoding) -> Result<Vec<TokenId>, ApiError> {
        self.tokenizer.encode(text, how).map_err(|error| ApiError::invalid(field, error))
    }

    pub fn prompt_from_text(
        &self,
        field: &str,
        text: &str,
        how: Encoding,
    ) -> Result<Prompt, ApiError> {
        let fewest = self.tokenizer.fewest_tokens_in(text);
        if fewest >= self.limits.context {
            return Err(ApiError::overflow(field, fewest, self.limits.context));
        }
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

/// The server listens from before the model is loaded until after it stops taking work.
#[derive(Default)]
pub struct Lifecycle {
    service: OnceLock<Arc<Service>>,
    draining: AtomicBool,
}

impl Lifecycle {
    pub fn open(&self, service: Service) {
        let _ = self.service.set(Arc::new(service));
    }

    pub fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }
}

/// Extracts the service, or answers 503.
pub struct Ready(pub Arc<Service>);

impl FromRequestParts<Arc<Lifecycle>> for Ready {
    type Rejection = ApiError;

    async fn from_request_parts(
        _: &mut Parts,
        lifecycle: &Arc<Lifecycle>,
    ) -> Result<Self, ApiError> {
        let problem = match lifecycle.service.get() {
            _ if lifecycle.draining.load(Ordering::Relaxed) => "the server is shutting down",
            None => "the model is loading",
            Some(service) if !service.engine.is_alive() => {
                "the engine has stopped; see the server's log"
            }
            Some(service) => return Ok(Self(Arc::clone(service))),
        };
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem))
    }
}

impl Ready {
    /// Parsing, rendering and tokenising can take long, and must not hold up other connections.
    pub async fn prepare<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let service = Arc::clone(&self.0);
        let result = tokio::task::spawn_blocking(move || work(&service)).await;
        result.map_err(|_| ApiError::internal("the request could not be prepared"))?
    }
}
