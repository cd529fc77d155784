//! Drafts tokens with a second, smaller model.
//!
//! Its KV cache uses the trunk's page numbers, so it needs no manager of its own, and a prefix hit is
//! a hit for both models. But it is filled only for sequences that are about to draft: a prompt whose
//! reply never drafts costs nothing.

use std::ops::Range;

use anyhow::Result;

use super::step::{Drafts, Outcome, Span};
use crate::{
    backend::{Backend, PAGE_TOKENS},
    model::{Decoder, HostBatch, PageId},
    token::TokenId,
};

/// The most rows in one call of `catch_up`, which holds up all sequences.
pub const CATCH_UP_ROWS: usize = 256;
/// A sequence that lacks no more than this many rows gets them along with its first draft.
pub const SMALL_GAP: usize = 4;

pub struct DraftModel<B: Backend> {
    pub(super) decoder: Decoder<B>,
    pub(super) hidden: B::Buffer,
    /// The two vocabularies may differ in their padding. Ids below this are in both.
    shared_tokens: usize,
    /// For each page, how many of its first positions this model has computed.
    filled: Vec<u8>,
}

impl<B: Backend> DraftModel<B> {
    /// `decoder` must have as many `pages` as the trunk, and no rings.
    pub fn new(decoder: Decoder<B>, pages: usize, trunk_vocabulary: usize) -> Self {
        Self {
            hidden: decoder.hidden_states(0),
            shared_tokens: decoder.config.vocabulary.min(trunk_vocabulary),
            filled: vec![0; pages],
            decoder,
        }
    }

    /// See `Worker::catch_up`.
    pub fn catch_up(&mut self, spans: &[Span], rows_per_token: f64) -> Result<usize> {
        let mut rows = HostBatch::default();
        for span in spans {
            let first = self.first_missing(span);
            let worthwhile = SMALL_GAP + 1..=(rows_per_token * span.tokens_left as f64) as usize;
            if self.is_asked(span) && worthwhile.contains(&(span.start - first)) {
                let end = span.start.min(first + CATCH_UP_ROWS - rows.rows());
                self.push(&mut rows, span, &[], first..end);
            }
        }
        let count = rows.rows();
        if count > 0 {
            self.forward(rows, &[])?;
            self.decoder.synchronize()?;
        }
        Ok(count)
    }

    /// Adds to each outcome the drafts that its span asks for, unless that span has yet to catch up.
    pub fn propose(&mut self, spans: &[Span], outcomes: &mut [Outcome]) -> Result<()> {
        let is_ready =
            |span: &Span| self.is_asked(span) && span.start - self.first_missing(span) <= SMALL_GAP;
        let mut drafting = Vec::from_iter(spans.iter().zip(outcomes).filter(|(s, _)| is_ready(s)));
        while !drafting.is_empty() {
            let (mut rows, mut last_rows) = (HostBatch::default(), Vec::new());
            for (span, Outcome { drafts, .. }) in &drafting {
                let last = span.start + drafts.len();
                let first = if drafts.is_empty() { self.first_missing(span) } else { last };
                self.push(&mut rows, span, drafts, first..last + 1);
                last_rows.push(rows.rows() - 1);
            }
            self.forward(rows, &last_rows)?;
            let best = self.decoder.logits(&self.hidden, last_rows.into_iter()).best_tokens()?;
            for ((_, outcome), token) in drafting.iter_mut().zip(best) {
                outcome.drafts.push(self.shared(token));
            }
            drafting.retain(|(span, outcome)| outcome.drafts.len() < span.drafts.count());
        }
        Ok(())
    }

    /// Forgets the rows that no longer match the trunk's: those of rejected drafts, and those that an
    /// earlier holder of a page has left.
    pub fn observe(&mut self, spans: &[Span], outcomes: &[Outcome]) {
        for (span, outcome) in spans.iter().zip(outcomes) {
            let own = if let Drafts::ByModel(_) = span.drafts { outcome.drafts.len() } else { 0 };
            // The last draft has had no row in this model.
            let valid_end = span.start + own.min(1 + outcome.accepted_drafts());
            let end = span.start + span.tokens.len() + outcome.drafts.len();
            for page in valid_end / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
                let filled = &mut self.filled[span.kv.pages[page].index()];
                *filled = valid_end.saturating_sub(page * PAGE_TOKENS).min((*filled).into()) as u8;
            }
        }
    }

    /// For a page whose content in the trunk has come from elsewhere.
    pub fn forget(&mut self, page: PageId) {
        self.filled[page.index()] = 0;
    }

    pub(super) fn forward(&mut self, rows: HostBatch, wanted: &[usize]) -> Result<()> {
        let kept = (wanted.is_empty() && self.decoder.can_skip_rows()).then_some(wanted);
        self.decoder.finish(self.decoder.begin(rows)?, kept, &mut self.hidden)
    }

    fn is_asked(&self, span: &Span) -> bool {
        matches!(span.drafts, Drafts::ByModel(count @ 1..) if span.start + count <= self.decoder.config.context)
    }

    /// The first position that this model lacks, or else the span's start.
    fn first_missing(&self, span: &Span) -> usize {
        let filled = span.kv.pages.iter().map(|page| usize::from(self.filled[page.index()]));
        let gap = filled.enumerate().find(|&(_, filled)| filled < PAGE_TOKENS);
        gap.map_or(span.start, |(page, filled)| span.start.min(page * PAGE_TOKENS + filled))
    }

    /// The rows count as computed at once, so that sequences which share a page fill it only once.
    fn push(&mut self, rows: &mut HostBatch, span: &Span, drafts: &[TokenId], at: Range<usize>) {
        let tokens = span.earlier.iter().chain(span.tokens).chain(drafts);
        let tokens = tokens.skip(at.start).take(at.len()).map(|&token| self.shared(token));
        rows.push(tokens, at.start, span.kv.pages, span.kv.ring);
        for position in at {
            let page = span.kv.pages[position / PAGE_TOKENS];
            self.filled[page.index()] = (position % PAGE_TOKENS + 1) as u8;
        }
    }

    /// Padding that only one of the models has becomes token 0, which can only spoil a draft.
    fn shared(&self, token: TokenId) -> TokenId {
        if token.index() < self.shared_tokens { token } else { TokenId(0) }
    }
}
