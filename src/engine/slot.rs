//! A running sequence with its part of the KV cache, and how it takes part in a step.

use std::ops::Range;

use super::{
    kv_cache::{Allocation, KvCacheManager},
    request::{Finish, Progress},
    restore::Restore,
    sequence::{Sequence, SequenceId},
    speculation::{DraftLimits, DraftPlan},
};
use crate::{
    model::Pass,
    worker::{Outcome, Scoring, Span, contain},
};

pub struct Slot {
    pub sequence: Sequence,
    pub kv: Allocation,
    /// The last step in which it decoded.
    pub last_step: usize,
    pub suspended: Option<Chunk>,
    /// The worker's state of the suspended chunk.
    pass: Option<Pass>,
    /// Whether the prompt cache on disk has been asked for its prefix.
    pub is_looked_up: bool,
    /// That lookup, while it is under way.
    pub restore: Option<Restore>,
}

/// The sequence's next tokens, part of the way through the layers.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub tokens: usize,
    pub next_layer: usize,
}

/// One sequence's rows in a planned step.
pub struct Share {
    pub sequence: SequenceId,
    /// How many of the sequence's tokens this step computes, not counting drafts.
    pub tokens: usize,
    pub drafts: DraftPlan,
    pub layers: Range<usize>,
    /// Whether `layers` reach the model's end.
    pub is_last: bool,
}

impl Share {
    pub fn is_whole(&self) -> bool {
        self.layers.start == 0 && self.is_last
    }
}

impl Slot {
    pub fn new(sequence: Sequence, kv: Allocation) -> Self {
        Self {
            sequence,
            kv,
            last_step: 0,
            suspended: None,
            pass: None,
            is_looked_up: false,
            restore: None,
        }
    }

    /// Whether it waits for pages from the disk.
    pub fn is_restoring(&self) -> bool {
        self.restore.as_ref().is_some_and(Restore::holds_up)
    }

    /// How many of the sequence's tokens are not yet in the KV cache: 1 in decode, more in prefill.
    pub fn gap(&self) -> usize {
        self.sequence.tokens.len() - self.kv.computed()
    }

    /// Whether the client has had tokens of this sequence, and is waiting for the next.
    pub fn is_decoding(&self) -> bool {
        self.gap() == 1 && self.sequence.tokens.len() > self.sequence.prompt_len
    }

    /// How many of the share's tokens are of the prompt.
    pub fn prompt_tokens(&self, share: &Share) -> usize {
        self.sequence.prompt_len.saturating_sub(self.kv.computed()).min(share.tokens)
    }

    /// Plans some `layers` of a chunk of prefill.
    pub fn plan_prefill(
        &mut self,
        tokens: usize,
        layers: Range<usize>,
        is_last: bool,
        kv_cache: &mut KvCacheManager,
    ) -> Share {
        if is_last {
            kv_cache.prepare_commit(&mut self.kv, tokens);
        }
        Share { sequence: self.sequence.id, tokens, drafts: DraftPlan::ByModel(0), layers, is_last }
    }

    /// Plans the row of a decoding sequence, and at most `draft_rows` drafts, through all `layers`.
    pub fn plan_decode(
        &mut self,
        layers: usize,
        draft_rows: usize,
        limits: DraftLimits,
        kv_cache: &mut KvCacheManager,
    ) -> Share {
        let Self { sequence, kv, .. } = self;
        kv_cache.prepare_commit(kv, 1);
        let len = sequence.tokens.len();
        let room = if sequence.request.speculate {
            sequence.max_len.saturating_sub(len + 1).min(draft_rows)
        } else {
            0
        };
        let mut drafts = limits.choose(room, &sequence.tokens, &mut sequence.lookup);
        // Drafts are never worth a preemption.
        while drafts.count() > 0 && !kv_cache.reserve(kv, len + drafts.count()) {
            drafts.drop_last();
        }
        Share { sequence: sequence.id, tokens: 1, drafts, layers: 0..layers, is_last: true }
    }

    pub fn span(&mut self, share: &Share) -> Span<'_> {
        let Sequence { tokens, bulk, max_len, unscored, unpooled, sampler, .. } =
            &mut self.sequence;
        let (start, end) = (self.kv.computed(), self.kv.computed() + share.tokens);
        let scored = unscored.start..unscored.end.min(end);
        let scoring =
            sampler.report().filter(|_| share.is_last && !scored.is_empty()).map(|report| {
                Scoring {
                    first_row: scored.start - start,
                    targets: &tokens[scored.start + 1..=scored.end],
                    alternatives: report.alternatives,
                }
            });
        let row = |position: usize| position.clamp(start, end) - start;
        let wants_more = share.is_last && end == tokens.len() && end < *max_len;
        Span {
            tokens: &tokens[start..end],
            start,
            earlier: &tokens[..start],
            tokens_left: max_len.saturating_sub(tokens.len()),
            kv: self.kv.table(),
            bulk_pages: bulk.pages(),
            drafts: share.drafts.for_worker(tokens),
            sampler: wants_more.then_some(sampler),
            scoring,
            embedded_rows: row(unpooled.start)..row(unpooled.end),
            layers: share.layers.clone(),
            is_last: share.is_last,
            pass: &mut self.pass,
        }
    }

    /// There is no progress until a chunk's last layer is done.
    pub fn advance(
        &mut self,
        share: &Share,
        mut outcome: Outcome,
        kv_cache: &mut KvCacheManager,
    ) -> Option<Progress> {
        self.suspended = (!share.is_last)
            .then_some(Chunk { tokens: share.tokens, next_layer: share.layers.end });
        if !share.is_last {
            return None;
        }
        let prompt_tokens = self.prompt_tokens(share);
        let Self { sequence, kv, .. } = self;
        share.drafts.observe(&outcome, &mut sequence.lookup);
        let stop =
            outcome.sampled.iter().position(|s| sequence.request.stop_tokens.contains(&s.token));
        if let Some(stop) = stop {
            outcome.sampled.truncate(stop + 1);
        }
        let computed = kv.computed() + share.tokens + outcome.accepted_drafts();
        sequence.tokens.extend(outcome.sampled.iter().map(|sampled| sampled.token));
        sequence.unscored.start += outcome.scores.len();
        sequence.unpooled.start = sequence.unpooled.start.max(computed);
        kv_cache.commit(kv, sequence.content().prefix(computed));

        let is_full = sequence.tokens.len() == sequence.max_len && computed >= sequence.prompt_len;
        let finishes = [
            (stop.is_some(), Finish::StopToken),
            (is_full, Finish::Length),
            (sequence.sampler.is_known_to_be_stuck(), Finish::Stuck),
        ];
        let finish = finishes.into_iter().find_map(|(applies, finish)| applies.then_some(finish));
        let finish = outcome
            .fault
            .map(Finish::Failed)
            .or(finish)
            .or_else(|| contain(|| sequence.sampler.prepare_mask()).err().map(Finish::Failed));
        Some(Progress {
            cached_tokens: sequence.cached_tokens.unwrap_or(0),
            prompt_tokens,
            outcome,
            finish,
        })
    }
}
