//! What the engine tells onlookers.

use std::time::{Duration, Instant};

use super::{
    request::{Occupant, Progress},
    scheduler::Load,
};

/// Totals are since the start.
#[derive(Clone, Default)]
pub struct Stats {
    pub load: Load,
    pub occupants: Vec<Occupant>,
    /// Of the step that is running now.
    pub step_start: Option<Instant>,
    pub steps: u64,
    /// The sequences in each step, added up.
    pub spans: u64,
    pub longest_sequence: usize,
    /// A step's time is shared out by its rows.
    pub prompt_time: Duration,
    pub generation_time: Duration,
    /// Computed, so not counting prefix hits.
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    /// Spans that had drafts.
    pub draft_rounds: u64,
    pub drafts: u64,
    /// By the draft's place in its span.
    pub accepted_drafts: Vec<u64>,
}

impl Stats {
    pub(super) fn count_step<'a>(
        &mut self,
        time: Duration,
        rows: usize,
        spans: impl Iterator<Item = &'a Progress>,
    ) {
        let mut prompt_rows = 0;
        for Progress { prompt_tokens, outcome, .. } in spans {
            prompt_rows += *prompt_tokens as u32;
            self.spans += 1;
            self.generated_tokens += outcome.sampled.len() as u64;
            self.draft_rounds += u64::from(!outcome.drafts.is_empty());
            self.drafts += outcome.drafts.len() as u64;
            let accepted = &mut self.accepted_drafts;
            accepted.resize(accepted.len().max(outcome.drafts.len()), 0);
            accepted.iter_mut().take(outcome.accepted_drafts()).for_each(|count| *count += 1);
        }
        let prompt_time = time * prompt_rows / rows.max(1) as u32;
        self.steps += 1;
        self.prompt_tokens += u64::from(prompt_rows);
        self.prompt_time += prompt_time;
        self.generation_time += time - prompt_time;
    }
}
