//! The token counts and times of a choice or a request, which replies, the log and the metrics
//! all report.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// Prompt tokens that have been computed so far. After a preemption they count again.
    pub computed_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
    pub drafts: usize,
    pub accepted_drafts: usize,
    pub queue_time: Duration,
    /// From leaving the queue to the first token.
    pub prompt_time: Duration,
    /// From the first token to the latest.
    pub generation_time: Duration,
}

impl Tally {
    /// The totals of a request with `n` choices for each prompt. Each prompt counts once.
    pub fn total(choices: impl IntoIterator<Item = Self>, n: usize) -> Self {
        let mut total = Self::default();
        for (index, choice) in choices.into_iter().enumerate() {
            total.add(choice, index % n == 0);
        }
        total
    }

    pub fn add(&mut self, choice: Self, counts_prompt: bool) {
        if counts_prompt {
            self.prompt_tokens += choice.prompt_tokens;
            self.cached_tokens += choice.cached_tokens;
        }
        self.completion_tokens += choice.completion_tokens;
        self.reasoning_tokens += choice.reasoning_tokens;
        self.drafts += choice.drafts;
        self.accepted_drafts += choice.accepted_drafts;
        self.queue_time = self.queue_time.max(choice.queue_time);
        self.prompt_time = self.prompt_time.max(choice.prompt_time);
        self.generation_time = self.generation_time.max(choice.generation_time);
    }

    /// Prefill speed, over the prompt tokens that were not in the KV cache.
    pub fn prompt_per_second(&self) -> f64 {
        per_second(self.prompt_tokens - self.cached_tokens, self.prompt_time)
    }

    /// Decode speed. The first token is left out, because it comes from the prefill.
    pub fn generated_per_second(&self) -> f64 {
        per_second(self.completion_tokens.saturating_sub(1), self.generation_time)
    }
}

fn per_second(tokens: usize, time: Duration) -> f64 {
    let milliseconds = time.as_secs_f64() * 1e3;
    if milliseconds > 0.0 { 1e3 * tokens as f64 / milliseconds } else { 0.0 }
}
