//! What the engine asks of a worker in one step, and what comes back.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use crate::{
    model::{KvPart, PageId, Pass, RingId},
    sampling::{Logprobs, Sampled, Sampler},
    token::TokenId,
};

pub trait Worker {
    /// Gives one outcome for each span, in order. After an error, the worker is of no more use.
    fn run(&mut self, step: &mut Step) -> anyhow::Result<Vec<Outcome>>;

    /// Lets a draft model compute some of the rows that it lacks before it can draft for these spans.
    /// Without this, a span that asks for drafts may get none. A span is passed over if it lacks more than
    /// `rows_per_token` for each token that it may still generate. Returns the number of rows computed.
    fn catch_up(&mut self, _spans: &[Span], _rows_per_token: f64) -> anyhow::Result<usize> {
        Ok(0)
    }

    /// Whether `Span::bulk_pages` changes its results.
    fn uses_bulk_rows(&self) -> bool {
        false
    }

    /// The bytes of a part of the KV cache, for the prompt cache on disk.
    fn read_kv(&mut self, _part: KvPart) -> anyhow::Result<Vec<u8>> {
        anyhow::bail!("this worker has no KV cache to save")
    }

    /// Puts back what `read_kv` gave, in any part of the same kind.
    fn write_kv(&mut self, _part: KvPart, _bytes: &[u8]) -> anyhow::Result<()> {
        anyhow::bail!("this worker has no KV cache to restore")
    }
}

pub struct Step<'a> {
    pub kv_copies: KvCopies,
    pub spans: Vec<Span<'a>>,
}

/// Copies of one ring to another, as `(from, to)`, that are to be made in this order.
#[derive(Default)]
pub struct KvCopies {
    /// Before the step computes anything.
    pub before: Vec<(RingId, RingId)>,
    pub after: Vec<(RingId, RingId)>,
}

/// One sequence's share of a step: consecutive tokens to compute.
///
/// A chunk of a prompt may take several steps, a few layers in each. Its spans then have the same tokens,
/// and only the last of them has a sampler, a scoring or anything in its outcome.
pub struct Span<'a> {
    pub tokens: &'a [TokenId],
    /// The position of the first of them. All positions before it are in the KV cache.
    pub start: usize,
    /// The tokens at those positions.
    pub earlier: &'a [TokenId],
    /// The most tokens that the sequence may still generate.
    pub tokens_left: usize,
    pub kv: KvTable<'a>,
    /// Says for each of the sequence's first pages whether it holds bulk rows. Later pages do not.
    pub bulk_pages: &'a [bool],
    /// Guesses of the tokens that follow, which are verified in the same pass. A span has any only if
    /// it is one token long, has a sampler, and does not start its sequence.
    pub drafts: Drafts<'a>,
    /// Present if the span reaches the sequence's last known token, and the next token is wanted.
    pub sampler: Option<&'a mut Sampler>,
    pub scoring: Option<Scoring<'a>>,
    /// The rows whose final hidden states are wanted, for an embedding.
    pub embedded_rows: Range<usize>,
    /// The layers to run in this step. A model that is never cut counts as one layer.
    pub layers: Range<usize>,
    /// Whether `layers` reach the model's end.
    pub is_last: bool,
    /// Where the worker keeps the chunk's pass between steps. It is dropped if the sequence loses its
    /// slot.
    pub pass: &'a mut Option<Pass>,
}

impl Span<'_> {
    #[cfg(test)]
    pub fn rows(&self) -> usize {
        self.tokens.len() + self.drafts.count()
    }

    /// Whether it goes through all layers in this step. Such spans share a pass if they are adjacent.
    pub fn is_whole(&self) -> bool {
        self.layers.start == 0 && self.is_last
    }
}

#[derive(Clone, Copy)]
pub enum Drafts<'a> {
    /// The MTP heads or the draft model are to make this many.
    ByModel(usize),
    Given(&'a [TokenId]),
}

impl Drafts<'_> {
    pub fn count(self) -> usize {
        match self {
            Self::ByModel(count) => count,
            Self::Given(tokens) => tokens.len(),
        }
    }
}

/// Where a sequence lies in the KV cache.
#[derive(Clone, Copy)]
pub struct KvTable<'a> {
    /// The sequence's page table. It covers this step's drafts too.
    pub pages: &'a [PageId],
    pub ring: RingId,
}

/// Asks for the log-probabilities of prompt tokens.
pub struct Scoring<'a> {
    /// The row of the span that predicts the first of `targets`.
    pub first_row: usize,
    pub targets: &'a [TokenId],
    pub alternatives: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub scores: Vec<Logprobs>,
    /// Of `Span::embedded_rows`, `[rows, hidden]`.
    pub states: Vec<f32>,
    pub drafts: Vec<TokenId>,
    /// The accepted drafts, which are now in the KV cache, and then one new token.
    pub sampled: Vec<Sampled>,
    /// Why there is no next token.
    pub fault: Option<Fault>,
}

/// An error that ends one sequence. The other sequences in the step go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The logits were not numbers.
    NotNumbers,
    Panic,
}

/// Turns a panic into a fault. This is for a sampler's work: it is the only part of a step that follows a
/// request's own settings and grammar, and it changes no state but that sequence's.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| Fault::Panic)
}

impl Outcome {
    pub fn accepted_drafts(&self) -> usize {
        self.sampled.len().saturating_sub(1)
    }
}
