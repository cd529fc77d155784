//! What goes into the engine and what comes out: tokens, with no text and no protocol.

use std::{iter, ops::Range, sync::Arc, time::Instant};

use sha2::{Digest, Sha256};

use super::bulk::BulkPages;
use crate::{
    pooling::Pooling,
    sampling::{Sampler, SamplerSettings},
    token::TokenId,
    worker::{Fault, Outcome},
};

#[derive(Clone, Copy)]
pub struct Limits {
    /// Most tokens in one sequence, prompt and output together. The KV cache holds at least this many.
    pub context: usize,
    pub vocabulary: usize,
}

#[derive(Debug, PartialEq)]
pub enum PromptError {
    Empty,
    UnknownToken(TokenId),
    TooLong { tokens: usize },
}

/// Tokens that the engine can run. Only [`Limits::check`] makes one.
#[derive(Clone)]
pub struct Prompt {
    pub(super) tokens: Vec<TokenId>,
    pub(super) bulk: BulkPages,
}

impl Limits {
    pub fn check(self, tokens: Vec<TokenId>) -> Result<Prompt, PromptError> {
        if tokens.is_empty() {
            Err(PromptError::Empty)
        } else if let Some(&token) = tokens.iter().find(|token| token.index() >= self.vocabulary) {
            Err(PromptError::UnknownToken(token))
        } else if tokens.len() >= self.context {
            Err(PromptError::TooLong { tokens: tokens.len() })
        } else {
            Ok(Prompt { bulk: BulkPages::in_messages(iter::once(0..tokens.len())), tokens })
        }
    }
}

impl Prompt {
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// Says where a chat's system, user and tool messages lie. Without this, the whole prompt counts
    /// as one message. Only the long ones matter: see `bulk.rs`.
    pub fn with_messages(self, messages: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self { bulk: BulkPages::in_messages(messages), ..self }
    }
}

/// Who sent a request. The default is the one caller of a server that has no API keys.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Tenant(pub [u8; 32]);

/// Requests share cached prefixes only if they have the same scope.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheScope(pub(super) [u8; 32]);

impl CacheScope {
    /// Each tenant has a cache of its own, which it can divide further by `salt`.
    pub fn new(tenant: Tenant, salt: &str) -> Self {
        Self(Sha256::new_with_prefix(tenant.0).chain_update(salt).finalize().into())
    }
}

/// One request from a client. Each of its choices runs as a sequence.
pub struct Request {
    pub options: RequestOptions,
    pub choices: Vec<Choice>,
}

pub struct Choice {
    pub prompt: Prompt,
    pub sampler: Sampler,
}

/// What all choices of a request share.
pub struct RequestOptions {
    pub tenant: Tenant,
    /// The most tokens to generate for each choice. The context limit may end a choice sooner.
    pub max_tokens: usize,
    pub stop_tokens: Vec<TokenId>,
    /// Report log-probabilities for the prompt too, as the sampler does for the output.
    pub score_prompt: bool,
    /// Report the hidden states of the prompt's tokens that this pooling needs.
    pub pooling: Option<Pooling>,
    pub reuse_prefix: bool,
    pub cache_scope: CacheScope,
    /// Whether speculative decoding may be used.
    pub speculate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    /// The last token is one of the request's stop tokens.
    StopToken,
    Length,
    Failed(Fault),
    /// The request's grammar allows no next token.
    Stuck,
}

/// What one step did for one sequence.
pub struct Progress {
    /// Prompt tokens that were found in the prefix cache when the sequence first ran.
    pub cached_tokens: usize,
    /// Prompt tokens whose last layer this step computed.
    pub prompt_tokens: usize,
    /// Tokens that were sampled after a stop token have been dropped.
    pub outcome: Outcome,
    pub finish: Option<Finish>,
}

/// What `/slots` shows of a running sequence.
#[derive(Clone)]
pub struct Occupant {
    pub id: u64,
    pub tenant: Tenant,
    pub settings: Arc<SamplerSettings>,
    pub seed: u64,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub max_tokens: usize,
}

pub struct Update {
    pub progress: Progress,
    /// When the step began and ended.
    pub step: Range<Instant>,
}
