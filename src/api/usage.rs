//! Token counts and timings.

use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// Of the prompt, so far. After a preemption they count again.
    pub computed_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
    pub drafts: usize,
    pub accepted_drafts: usize,
    pub queue_time: Duration,
    /// From leaving the queue to the first token, and from there to the latest.
    pub prompt_time: Duration,
    pub generation_time: Duration,
}

impl Tally {
    /// The totals of a request with `n` choices for each prompt, which is counted once.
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
}

#[derive(Serialize, ToSchema)]
pub struct Usage {
    /// Cached ones included.
    prompt_tokens: usize,
    /// Reasoning included.
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

impl From<Tally> for Usage {
    fn from(tally: Tally) -> Self {
        Self {
            prompt_tokens: tally.prompt_tokens,
            completion_tokens: tally.completion_tokens,
            total_tokens: tally.prompt_tokens + tally.completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens: tally.cached_tokens },
            completion_tokens_details: CompletionDetails {
                reasoning_tokens: tally.reasoning_tokens,
            },
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct PromptProgress {
    total: usize,
    cache: usize,
    /// Cached tokens included.
    processed: usize,
    time_ms: u64,
}

impl From<Tally> for PromptProgress {
    fn from(tally: Tally) -> Self {
        Self {
            total: tally.prompt_tokens,
            cache: tally.cached_tokens,
            processed: tally.prompt_tokens.min(tally.cached_tokens + tally.computed_tokens),
            time_ms: tally.prompt_time.as_millis() as u64,
        }
    }
}

/// As llama-server reports them.
#[derive(Serialize, ToSchema)]
pub struct Timings {
    cache_n: usize,
    /// Not counting the cached tokens.
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_token_ms: f64,
    pub prompt_per_second: f64,
    predicted_n: usize,
    /// From the first token to the last. The two rates leave the first out, as it ends the prompt's time.
    predicted_ms: f64,
    predicted_per_token_ms: f64,
    pub predicted_per_second: f64,
    draft_n: usize,
    draft_n_accepted: usize,
}

impl From<Tally> for Timings {
    fn from(tally: Tally) -> Self {
        let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
        let prompt_n = tally.prompt_tokens - tally.cached_tokens;
        let [prompt_ms, predicted_ms] =
            [tally.prompt_time, tally.generation_time].map(|time| time.as_secs_f64() * 1e3);
        let timed_tokens = tally.completion_tokens.saturating_sub(1) as f64;
        Self {
            cache_n: tally.cached_tokens,
            prompt_n,
            prompt_ms,
            prompt_per_token_ms: ratio(prompt_ms, prompt_n as f64),
            prompt_per_second: ratio(1e3 * prompt_n as f64, prompt_ms),
            predicted_n: tally.completion_tokens,
            predicted_ms,
            predicted_per_token_ms: ratio(predicted_ms, timed_tokens),
            predicted_per_second: ratio(1e3 * timed_tokens, predicted_ms),
            draft_n: tally.drafts,
            draft_n_accepted: tally.accepted_drafts,
        }
    }
}
