//! Sets each step's limits on drafts, and adapts them to measured acceptance and step times.

use std::{
    ops::{Range, RangeInclusive},
    time::Duration,
};

use super::{depth::DepthPolicy, lookup::Lookup};
use crate::{
    token::TokenId,
    worker::{Drafts, Outcome, Span},
};

/// The user's bounds on one sequence's drafts in a step.
#[derive(Clone)]
pub struct SpeculationConfig {
    pub mtp: RangeInclusive<usize>,
    pub most_looked_up: usize,
}

impl SpeculationConfig {
    pub fn uses_mtp(&self) -> bool {
        *self.mtp.end() > 0
    }

    pub fn is_on(&self) -> bool {
        self.uses_mtp() || self.most_looked_up > 0
    }
}

pub struct SpeculationPolicy {
    depth: DepthPolicy,
    most_looked_up: usize,
}

impl SpeculationPolicy {
    pub fn new(config: SpeculationConfig) -> Self {
        Self { depth: DepthPolicy::new(config.mtp), most_looked_up: config.most_looked_up }
    }

    /// The draft limits for a step in which this many `sequences` decode.
    pub fn limits(&mut self, sequences: usize) -> DraftLimits {
        let mtp = self.depth.choose(sequences);
        // An extra row is nearly free in a small batch but not in a large one, so sequences share the limit.
        let lookup = self.most_looked_up.div_ceil(sequences.max(1));
        // Looked-up drafts would spoil the timing of an MTP depth that is still being measured.
        DraftLimits { mtp, lookup: if self.depth.is_settled(sequences, mtp) { lookup } else { 0 } }
    }

    pub fn observe(&mut self, step: &[Span], outcomes: &[Outcome], time: Duration) {
        let uses_mtp = |span: &Span| matches!(span.drafts, Drafts::Mtp(_));
        let is_plain_decode =
            step.iter().all(|span| span.tokens.len() == 1 && span.is_whole() && uses_mtp(span));
        let of_mtp = outcomes.iter().zip(step).filter(|(_, span)| uses_mtp(span));
        self.depth.observe(
            &Vec::from_iter(of_mtp.map(|(outcome, _)| outcome)),
            is_plain_decode.then_some(time),
        );
    }
}

/// The most drafts that a sequence may take from each source in this step.
#[derive(Clone, Copy)]
pub struct DraftLimits {
    pub mtp: usize,
    pub lookup: usize,
}

impl DraftLimits {
    pub const NONE: Self = Self { mtp: 0, lookup: 0 };

    /// Chooses at most `room` drafts to follow `tokens`. Looked-up drafts cost nothing to make, so they
    /// are preferred whenever there are more of them.
    pub fn choose(self, room: usize, tokens: &[TokenId], lookup: &mut Lookup) -> DraftPlan {
        let (mtp, most_looked_up) = (self.mtp.min(room), self.lookup.min(room));
        let found = (most_looked_up > mtp).then(|| lookup.propose(tokens, most_looked_up));
        found.filter(|found| found.len() > mtp).map_or(DraftPlan::Mtp(mtp), DraftPlan::LookedUp)
    }
}

/// One sequence's drafts in a planned step.
pub enum DraftPlan {
    /// The MTP heads are to make this many.
    Mtp(usize),
    /// The drafts are copies of the sequence's tokens at these positions.
    LookedUp(Range<usize>),
}

impl DraftPlan {
    pub fn count(&self) -> usize {
        match self {
            Self::Mtp(count) => *count,
            Self::LookedUp(positions) => positions.len(),
        }
    }

    pub fn drop_last(&mut self) {
        match self {
            Self::Mtp(count) => *count -= 1,
            Self::LookedUp(positions) => positions.end -= 1,
        }
    }

    /// `tokens` is the whole sequence, from which looked-up drafts are copied.
    pub fn for_worker<'a>(&self, tokens: &'a [TokenId]) -> Drafts<'a> {
        match self {
            Self::Mtp(count) => Drafts::Mtp(*count),
            Self::LookedUp(positions) => Drafts::Given(&tokens[positions.clone()]),
        }
    }

    /// Tells the sequence's `lookup` how its drafts fared.
    pub fn observe(&self, outcome: &Outcome, lookup: &mut Lookup) {
        if matches!(self, Self::LookedUp(positions) if !positions.is_empty()) {
            lookup.observe(outcome.accepted_drafts() > 0);
        }
    }
}
