//! The engine's counters and gauges, for metrics and status routes.

use std::time::{Duration, Instant};

use super::{
    request::{Occupant, Progress},
    scheduler::Load,
    sequence::SequenceId,
};

/// Totals are since the start.
#[derive(Clone, Default)]
pub struct Stats {
    pub load: Load,
    pub occupants: Vec<Occupant>,
    /// The sequences that ended in the last step. Their last updates may not have been sent yet.
    pub(super) just_finished: Vec<SequenceId>,
    /// When the running step began, if one is running.
    pub step_start: Option<Instant>,
    pub steps: u64,
    /// The sum over all steps of their number of sequences. Divided by `steps`, it is the mean batch
    /// size.
    pub spans: u64,
    pub longest_sequence: usize,
    /// A step's time is split between this and `generation_time`, by `StepPlan::prompt_part`.
    pub prompt_time: Duration,
    pub generation_time: Duration,
    /// Prompt tokens that were computed. Prefix hits do not count.
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    /// Spans that had drafts.
    pub draft_rounds: u64,
    pub drafts: u64,
    /// Entry `i` counts the accepted drafts that were their span's `i`-th.
    pub accepted_drafts: Vec<u64>,
}

impl Stats {
    pub(super) fn count_step<'a>(
        &mut self,
        time: Duration,
        prompt_part: f64,
        progress: impl Iterator<Item = &'a Progress>,
    ) {
        for Progress { prompt_tokens, outcome, .. } in progress {
            self.prompt_tokens += *prompt_tokens as u64;
            self.generated_tokens += outcome.sampled.len() as u64;
            self.draft_rounds += u64::from(!outcome.drafts.is_empty());
            self.drafts += outcome.drafts.len() as u64;
            let accepted = &mut self.accepted_drafts;
            accepted.resize(accepted.len().max(outcome.drafts.len()), 0);
            accepted.iter_mut().take(outcome.accepted_drafts()).for_each(|count| *count += 1);
        }
        let prompt_time = time.mul_f64(prompt_part).min(time);
        self.steps += 1;
        self.prompt_time += prompt_time;
        self.generation_time += time - prompt_time;
    }
}
