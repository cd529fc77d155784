//! A tally in its wire forms: `usage`, `prompt_progress` and `timings`.

use serde::Serialize;
use utoipa::ToSchema;

use crate::api::telemetry::tally::Tally;

#[derive(Serialize, ToSchema)]
pub struct Usage {
    /// Includes the tokens that were found in the KV cache.
    prompt_tokens: usize,
    /// Includes the tokens of reasoning.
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
    /// Includes the tokens that were found in the KV cache.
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
#[derive(Clone, Copy, Serialize, ToSchema)]
pub struct Timings {
    cache_n: usize,
    /// Prompt tokens that were computed, and not found in the KV cache.
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_token_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    /// From the first token to the last. The two rates that follow leave the first token out,
    /// because it comes from the prefill.
    predicted_ms: f64,
    predicted_per_token_ms: f64,
    predicted_per_second: f64,
    draft_n: usize,
    draft_n_accepted: usize,
}

impl Timings {
    /// For a choice that goes on. During the prefill, only part of its prompt has been computed.
    pub fn so_far(tally: Tally) -> Self {
        match tally.completion_tokens {
            0 => Tally { prompt_tokens: PromptProgress::from(tally).processed, ..tally }.into(),
            _ => tally.into(),
        }
    }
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
            prompt_per_second: tally.prompt_per_second(),
            predicted_n: tally.completion_tokens,
            predicted_ms,
            predicted_per_token_ms: ratio(predicted_ms, timed_tokens),
            predicted_per_second: tally.generated_per_second(),
            draft_n: tally.drafts,
            draft_n_accepted: tally.accepted_drafts,
        }
    }
}

/// The reply of OpenAI's routes that only count a prompt's tokens.
#[derive(Serialize, ToSchema)]
pub struct InputTokens {
    object: &'static str,
    input_tokens: usize,
}

impl InputTokens {
    pub fn new(input_tokens: usize) -> Self {
        Self { object: "response.input_tokens", input_tokens }
    }
}
