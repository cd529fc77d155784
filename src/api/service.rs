//! What the routes share once the model is loaded.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{
    http::error::{ApiError, require},
    model_card::ModelCard,
    queue::Queue,
    telemetry::choice_metrics::ChoiceMetrics,
};
use crate::{
    engine::{Engine, Limits, Prompt, PromptError},
    pooling::Pooling,
    sampler_fields::LayeredSettings,
    text::{ChatTemplate, Encoding, Grammars, Tokenizer},
    token::TokenId,
    worker::EncoderWorker,
};

/// Bounds a prompt's text before it is tokenised, which takes many times its size in memory. No
/// prompt that fits the context has nearly so many bytes for each token.
const TEXT_BYTES_PER_CONTEXT_TOKEN: usize = 16;
const TEXT_BYTES_ALWAYS_ALLOWED: usize = 2 << 20;

pub struct Service {
    pub runner: Runner,
    /// False for an encoder, and for a decoder that was saved without its LM head.
    pub generates: bool,
    /// `None` if the model neither embeds nor reranks.
    pub embedding: Option<EmbeddingRules>,
    pub queue: Queue,
    pub choice_metrics: Arc<ChoiceMetrics>,
    /// A step that takes longer fails the health check.
    pub stall_timeout: Option<Duration>,
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub grammars: Grammars,
    pub limits: Limits,
    pub card: ModelCard,
    /// The model's path or repository, as the user gave it.
    pub model_path: String,
    pub defaults: Defaults,
}

pub enum Runner {
    Decoder(Engine),
    Encoder(EncoderWorker),
}

#[derive(Clone, Copy)]
pub struct EmbeddingRules {
    pub pooling: Pooling,
    /// Of a vector.
    pub width: usize,
    /// The most tokens in one input.
    pub context: usize,
    /// For `pooling::normalize`.
    pub norm: i32,
    pub lowercases: bool,
}

/// The values for what a request does not set.
pub struct Defaults {
    pub sampler: LayeredSettings,
    pub max_tokens: usize,
    /// A ceiling on the default and on what a request asks for.
    pub max_output_tokens: usize,
    /// Other fields, each with its path in a request, such as `output_config.effort`.
    pub fields: Vec<(&'static str, Value)>,
    pub template_variables: Map<String, Value>,
    pub reasoning_format: ReasoningFormat,
    pub reasoning_budget: Option<usize>,
    /// A control token that a message spells out stays ordinary text.
    pub quotes_control_tokens: bool,
    pub reuse_prefix: bool,
    /// The most tokens that `/infill` keeps of the code around the cursor.
    pub infill_tokens: usize,
    /// The longest silence in a stream before an SSE comment is sent.
    pub keep_alive: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningFormat {
    /// Reasoning goes to `reasoning_content`
    Auto,
    /// The same. `deepseek-legacy` is read as this
    #[serde(alias = "deepseek-legacy")]
    Deepseek,
    /// Reasoning goes to `reasoning`
    #[serde(alias = "parsed")]
    Vllm,
    /// Reasoning stays in `content`, tags and all
    None,
}

impl Runner {
    pub fn engine(&self) -> Option<&Engine> {
        if let Self::Decoder(engine) = self { Some(engine) } else { None }
    }

    pub fn is_alive(&self) -> bool {
        match self {
            Self::Decoder(engine) => engine.is_alive(),
            Self::Encoder(worker) => worker.is_alive(),
        }
    }

    /// When the forward pass that is running began.
    pub fn step_start(&self) -> Option<Instant> {
        match self {
            Self::Decoder(engine) => engine.stats().step_start,
            Self::Encoder(worker) => worker.pass_start(),
        }
    }
}

impl Service {
    /// Fails if the model cannot generate text.
    pub fn generator(&self) -> Result<&Engine, ApiError> {
        let engine = self.runner.engine().filter(|_| self.generates);
        engine.ok_or_else(|| self.cannot("generate text: it only embeds or reranks"))
    }

    pub fn embedding_rules(&self) -> Result<EmbeddingRules, ApiError> {
        match self.embedding {
            Some(rules) if rules.pooling != Pooling::Rank => Ok(rules),
            Some(_) => Err(self.cannot("embed: it is a reranker")),
            None => Err(self.cannot("embed unless the server is started with --embeddings")),
        }
    }

    pub fn reranking_rules(&self) -> Result<EmbeddingRules, ApiError> {
        let rules = self.embedding.filter(|rules| rules.pooling == Pooling::Rank);
        rules.ok_or_else(|| self.cannot("rerank: that needs a cross-encoder"))
    }

    pub fn cannot(&self, what: &str) -> ApiError {
        ApiError::new(StatusCode::NOT_IMPLEMENTED, format!("{} cannot {what}", self.card.id))
    }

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
