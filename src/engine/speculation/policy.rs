//! Sets each step's limits on drafts, and adapts them to measured acceptance and step times.

use std::{
    ops::{Range, RangeInclusive},
    time::Duration,
};

use super::{catch_up::CatchUpBudget, depth::DepthPolicy, lookup::Lookup};
use crate::{
    token::TokenId,
    worker::{Drafts, Outcome, Span},
};

/// The user's bounds on one sequence's drafts in a step.
#[derive(Clone)]
pub struct SpeculationConfig {
    /// Of the drafts from a model.
    pub depth: RangeInclusive<usize>,
    pub most_looked_up: usize,
}

impl SpeculationConfig {
    pub fn uses_model(&self) -> bool {
        *self.depth.end() > 0
    }

    pub fn is_on(&self) -> bool {
        self.uses_model() || self.most_looked_up > 0
    }
}

pub struct SpeculationPolicy {
    depth: DepthPolicy,
    most_looked_up: usize,
    /// `None` if the user has asked for drafts in every step, whatever they cost.
    catch_up: Option<CatchUpBudget>,
    /// Whether a sequence lacked its drafts in the last step, because the draft model was behind.
    is_behind: bool,
}

impl SpeculationPolicy {
    pub fn new(SpeculationConfig { depth, most_looked_up }: SpeculationConfig) -> Self {
        let catch_up = (*depth.start() == 0).then(CatchUpBudget::default);
        Self { depth: DepthPolicy::new(depth), most_looked_up, catch_up, is_behind: false }
    }

    /// For `Worker::catch_up`.
    pub fn catch_up_rows_per_token(&self, step_time: Duration) -> f64 {
        self.catch_up.as_ref().map_or(f64::INFINITY, |budget| budget.rows_per_token(step_time))
    }

    pub fn observe_catch_up(&mut self, rows: usize, time: Duration) {
        if let Some(budget) = self.catch_up.as_mut().filter(|_| rows > 0) {
            budget.spend(rows, time);
        }
    }

    /// The draft limits for a step in which this many `sequences` decode.
    pub fn limits(&mut self, sequences: usize) -> DraftLimits {
        let depth = self.depth.choose(sequences);
        // An extra row is nearly free in a small batch but not in a large one, so sequences share the limit.
        let lookup = self.most_looked_up.div_ceil(sequences.max(1));
        // Looked-up drafts would spoil the timing of a depth that is still being measured.
        let may_look_up = self.is_behind || self.depth.is_settled(sequences, depth);
        DraftLimits { depth, lookup: if may_look_up { lookup } else { 0 } }
    }

    /// `time` is that of the step, without the draft model's time for catching up before it.
    pub fn observe(&mut self, step: &[Span], outcomes: &[Outcome], time: Duration) {
        let uses_model = |span: &Span| matches!(span.drafts, Drafts::ByModel(_));
        let is_plain_decode =
            step.iter().all(|span| span.tokens.len() == 1 && span.is_whole() && uses_model(span));
        let of_model = outcomes.iter().zip(step).filter(|(_, span)| uses_model(span));
        // A step with prompt lookup says nothing about the draft model.
        if of_model.clone().next().is_some() {
            self.is_behind = of_model.clone().any(|(o, span)| o.drafts.len() < span.drafts.count());
        }
        if let Some(budget) = &mut self.catch_up {
            let saved = self.depth.saved_seconds(outcomes, time).filter(|_| is_plain_decode);
            budget.earn(time, saved.unwrap_or(0.0));
        }
        self.depth.observe(
            &Vec::from_iter(of_model.map(|(outcome, _)| outcome)),
            is_plain_decode.then_some(time),
        );
    }
}

/// The most drafts that a sequence may take from each source in this step.
#[derive(Clone, Copy)]
pub struct DraftLimits {
    pub depth: usize,
    pub lookup: usize,
}

impl DraftLimits {
    pub const NONE: Self = Self { depth: 0, lookup: 0 };

    /// Chooses at most `room` drafts to follow `tokens`. Looked-up drafts cost nothing to make, so they
    /// are preferred whenever there are more of them.
    pub fn choose(self, room: usize, tokens: &[TokenId], lookup: &mut Lookup) -> DraftPlan {
        let (depth, most_looked_up) = (self.depth.min(room), self.lookup.min(room));
        let found = (most_looked_up > depth).then(|| lookup.propose(tokens, most_looked_up));
        found
            .filter(|found| found.len() > depth)
            .map_or(DraftPlan::ByModel(depth), DraftPlan::LookedUp)
    }
}

/// One sequence's drafts in a planned step.
pub enum DraftPlan {
    /// The MTP heads or the draft model are to make this many.
    ByModel(usize),
    /// The drafts are copies of the sequence's tokens at these positions.
    LookedUp(Range<usize>),
}

impl DraftPlan {
    pub fn count(&self) -> usize {
        match self {
            Self::ByModel(count) => *count,
            Self::LookedUp(positions) => positions.len(),
        }
    }

    pub fn drop_last(&mut self) {
        match self {
            Self::ByModel(count) => *count -= 1,
            Self::LookedUp(positions) => positions.end -= 1,
        }
    }

    /// `tokens` is the whole sequence, from which looked-up drafts are copied.
    pub fn for_worker<'a>(&self, tokens: &'a [TokenId]) -> Drafts<'a> {
        match self {
            Self::ByModel(count) => Drafts::ByModel(*count),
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
