//! Follows one choice from the queue to its end, for the log and the metrics. It reports when it is
//! dropped, so a choice whose client has left counts too, as `abort`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    choice_metrics::ChoiceMetrics, request_log::RequestLog, tally::Tally, traffic::KeyTokens,
};
use crate::api::http::error::ApiError;

pub struct ChoiceTracker {
    metrics: Arc<ChoiceMetrics>,
    log: RequestLog,
    key_tokens: Option<KeyTokens>,
    /// Whether this choice adds the prompt's tokens to the request's log line. Only the first of a
    /// prompt's `n` choices does, so that the prompt counts once.
    counts_prompt: bool,
    pub queued: Instant,
    last_token: Option<Instant>,
    tally: Tally,
    finish_reason: &'static str,
}

impl ChoiceTracker {
    pub fn new(metrics: &Arc<ChoiceMetrics>, log: &RequestLog, counts_prompt: bool) -> Self {
        Self {
            metrics: Arc::clone(metrics),
            log: log.clone(),
            key_tokens: log.key_tokens(),
            counts_prompt,
            queued: Instant::now(),
            last_token: None,
            tally: Tally::default(),
            finish_reason: "abort",
        }
    }

    /// Takes the totals as of `now`.
    pub fn update(&mut self, tally: Tally, now: Instant) {
        if tally.completion_tokens > self.tally.completion_tokens {
            let (histogram, since) = match self.last_token.replace(now) {
                Some(last) => (&self.metrics.between_tokens, last),
                None => (&self.metrics.first_token, self.log.arrival()),
            };
            histogram.observe((now - since).as_secs_f64());
        }
        self.charge_key(tally);
        self.tally = tally;
    }

    /// Tokens count as they come. The prompt counts once the engine has begun on it.
    fn charge_key(&self, tally: Tally) {
        let Some(key) = &self.key_tokens else { return };
        let has_begun = |tally: Tally| tally.computed_tokens + tally.completion_tokens > 0;
        if self.counts_prompt && has_begun(tally) && !has_begun(self.tally) {
            key.prompt.inc_by(tally.prompt_tokens as u64);
            key.cached.inc_by(tally.cached_tokens as u64);
        }
        let generated = tally.completion_tokens.saturating_sub(self.tally.completion_tokens);
        key.generated.inc_by(generated as u64);
    }

    pub fn finish(&mut self, reason: &'static str) {
        self.finish_reason = reason;
        let (metrics, tally) = (&*self.metrics, self.tally);
        let seconds = Duration::as_secs_f64;
        metrics.whole.observe(seconds(&self.log.arrival().elapsed()));
        metrics.queue.observe(seconds(&tally.queue_time));
        metrics.prefill.observe(seconds(&tally.prompt_time));
        metrics.decode.observe(seconds(&tally.generation_time));
        if let gaps @ 1.. = tally.completion_tokens.saturating_sub(1) {
            metrics.per_token.observe(seconds(&tally.generation_time) / gaps as f64);
        }
        metrics.prompt_tokens.observe(tally.prompt_tokens as f64);
        metrics.generated_tokens.observe(tally.completion_tokens as f64);
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.finish_reason = "error";
        self.log.note_error(error);
    }
}

impl Drop for ChoiceTracker {
    fn drop(&mut self) {
        self.metrics.count_end(self.finish_reason);
        self.log.note_choice(self.tally, self.counts_prompt, self.finish_reason);
    }
}
