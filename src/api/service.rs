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

use super::{
    chat::ReasoningFormat,
    error::{ApiError, require},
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

    pub fn prompt_from_text(
        &self,
        field: &str,
        text: &str,
        how: Encoding,
    ) -> Result<Prompt, ApiError> {
        let fewest = self.tokenizer.fewest_tokens_in(text);
        if text.len() > self.max_text_bytes() && fewest >= self.limits.context {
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

    /// Refuses new work, and waits for the engine to finish what it has.
    pub async fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
        let is_busy = |service: &Arc<Service>| {
            let load = service.engine.stats().load;
            service.engine.is_alive() && load.running + load.waiting > 0
        };
        while self.service.get().is_some_and(is_busy) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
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
    /// Validates, renders and tokenises, off the HTTP threads.
    pub async fn prepare<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let service = Arc::clone(&self.0);
        off_thread(move || work(&service)).await?
    }
}

/// For work that grows with the request, which must not hold up other connections.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::internal("the request failed"))
}
