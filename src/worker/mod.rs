//! Runs one step: draft, forward, sample and verify. What goes into a step is the engine's choice.

mod drafts;
mod step;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use self::step::ModelWorker;
use crate::{
    model::{PageId, RingId},
    sampling::{Logprobs, Sampled, Sampler},
    token::TokenId,
};

pub trait Worker {
    /// Gives one outcome for each span, in order. After an error, the worker is of no more use.
    fn run(&mut self, step: &mut [Span]) -> anyhow::Result<Vec<Outcome>>;
}

/// One sequence's share of a step: consecutive tokens to compute.
pub struct Span<'a> {
    pub tokens: &'a [TokenId],
    /// The position of the first of them. All before it are cached.
    pub start: usize,
    /// The sequence's pages, with room for the drafts too.
    pub pages: &'a [PageId],
    pub ring: RingUse,
    /// How many tokens to guess, and to verify in the same pass. Only for a span of one token that
    /// has a sampler and is not its sequence's first.
    pub drafts: usize,
    /// The drafts themselves, unless the draft block is to make them.
    pub given_drafts: Option<&'a [TokenId]>,
    /// Present when the span ends its sequence, and what follows is wanted.
    pub sampler: Option<&'a mut Sampler>,
    pub scoring: Option<Scoring<'a>>,
}

#[derive(Clone, Copy, Default)]
pub struct RingUse {
    pub own: RingId,
    /// Is copied to `own` before anything of the step is computed, in the order of the spans.
    pub source: Option<RingId>,
    /// Gets a copy of `own` at the end of the step.
    pub backup: Option<RingId>,
}

impl Span<'_> {
    fn asks_draft_block(&self) -> bool {
        self.drafts > 0 && self.given_drafts.is_none()
    }
}

/// Asks how likely the model finds tokens that are already known.
pub struct Scoring<'a> {
    /// The row of the span that predicts the first of `targets`.
    pub first_row: usize,
    pub targets: &'a [TokenId],
    pub alternatives: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub scores: Vec<Logprobs>,
    pub drafts: Vec<TokenId>,
    /// All but the last equal the drafts before them, and are now cached.
    pub sampled: Vec<Sampled>,
    /// Why there is no next token.
    pub fault: Option<Fault>,
}

/// Ends one sequence, and leaves the rest of its step alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The logits were not numbers.
    NotNumbers,
    Panic,
}

/// For a sampler's work, the only part of a step that follows a request's own settings and grammar.
/// It changes no state but that sequence's.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| Fault::Panic)
}

impl Outcome {
    pub fn accepted_drafts(&self) -> usize {
        self.sampled.len().saturating_sub(1)
    }
}
