//! One choice of a request: its tokens and its sampler. All of this survives preemption.

use std::{ops::Range, sync::Arc};

use super::{
    bulk::BulkPages,
    kv_cache::{Content, PrefixReuse},
    request::{Choice, Occupant, Prompt, RequestOptions},
    speculation::Lookup,
};
use crate::{sampling::Sampler, token::TokenId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(pub u64);

pub struct Sequence {
    pub id: SequenceId,
    pub request_id: RequestId,
    /// Shared with the request's other choices.
    pub request: Arc<RequestOptions>,
    /// The prompt, then the output so far.
    pub tokens: Vec<TokenId>,
    pub bulk: BulkPages,
    pub prompt_len: usize,
    pub max_len: usize,
    /// If prompt log-probabilities are wanted, the positions for whose next token none has been
    /// reported yet.
    pub unscored: Range<usize>,
    /// For an embedding, the positions whose hidden states have not been reported yet.
    pub unpooled: Range<usize>,
    /// The length of the prefix hit, which is known once the sequence has first been admitted.
    pub cached_tokens: Option<usize>,
    pub sampler: Sampler,
    pub lookup: Lookup,
    /// These two are on the clock of `scheduler/admission.rs`, which explains them.
    pub waiting_since: u64,
    pub ticket: Option<u64>,
}

impl Sequence {
    pub fn new(
        id: SequenceId,
        (request_id, request): (RequestId, Arc<RequestOptions>),
        choice: Choice,
        context: usize,
    ) -> Self {
        let Prompt { tokens, bulk } = choice.prompt;
        Self {
            id,
            prompt_len: tokens.len(),
            max_len: tokens.len().saturating_add(request.max_tokens).min(context),
            unscored: 0..if request.score_prompt { tokens.len() - 1 } else { 0 },
            unpooled: request.pooling.map_or(0..0, |pooling| pooling.positions(tokens.len())),
            cached_tokens: None,
            sampler: choice.sampler,
            lookup: Lookup::new(),
            waiting_since: 0,
            ticket: None,
            request_id,
            request,
            tokens,
            bulk,
        }
    }

    pub fn content(&self) -> Content<'_> {
        Content { scope: self.request.cache_scope, tokens: &self.tokens, bulk: &self.bulk }
    }

    /// How much may come from the prefix cache. That cache holds no logits, so the last token is always
    /// recomputed, and so is every position in `unscored` and `unpooled`.
    pub fn prefix_reuse(&self) -> Option<PrefixReuse> {
        let wanted = [&self.unscored, &self.unpooled].into_iter().filter(|range| !range.is_empty());
        let most_tokens = wanted.map(|range| range.start).fold(self.tokens.len() - 1, usize::min);
        // A sequence that has run before may always go on from its own pages.
        let may_reuse = self.request.reuse_prefix || self.cached_tokens.is_some();
        may_reuse.then_some(PrefixReuse { most_tokens, prompt_len: self.prompt_len })
    }

    pub fn describe(&self) -> Occupant {
        let (settings, seed) = self.sampler.settings();
        Occupant {
            id: self.id.0,
            tenant: self.request.tenant,
            settings,
            seed,
            prompt_tokens: self.prompt_len,
            generated_tokens: self.tokens.len() - self.prompt_len,
            max_tokens: self.max_len - self.prompt_len,
        }
    }
}
