//! Follows one choice from the queue to its end, for the log and the metrics.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    error::ApiError, metrics::Distributions, queue::Place, record::Record, service::Service,
    usage::Tally,
};

pub struct Account {
    _place: Place,
    distributions: Arc<Distributions>,
    record: Record,
    /// Only the first of a prompt's choices does.
    counts_prompt: bool,
    pub queued: Instant,
    last_token: Option<Instant>,
    tally: Tally,
    finish_reason: &'static str,
}

impl Account {
    pub fn open(service: &Service, place: Place, record: &Record, counts_prompt: bool) -> Self {
        Self {
            _place: place,
            distributions: Arc::clone(&service.distributions),
            record: record.clone(),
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
                Some(last) => (&self.distributions.between_tokens, last),
                None => (&self.distributions.first_token, self.record.arrival()),
            };
            histogram.observe((now - since).as_secs_f64());
        }
        self.tally = tally;
    }

    pub fn finish(&mut self, reason: &'static str) {
        self.finish_reason = reason;
        let (distributions, tally) = (&*self.distributions, self.tally);
        let seconds = Duration::as_secs_f64;
        distributions.whole.observe(seconds(&self.record.arrival().elapsed()));
        distributions.queue.observe(seconds(&tally.queue_time));
        distributions.prefill.observe(seconds(&tally.prompt_time));
        distributions.decode.observe(seconds(&tally.generation_time));
        if let gaps @ 1.. = tally.completion_tokens.saturating_sub(1) {
            distributions.per_token.observe(seconds(&tally.generation_time) / gaps as f64);
        }
        distributions.prompt_tokens.observe(tally.prompt_tokens as f64);
        distributions.generated_tokens.observe(tally.completion_tokens as f64);
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.finish_reason = "error";
        self.record.note_error(error);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.distributions.count_end(self.finish_reason);
        self.record.note_choice(self.tally, self.counts_prompt, self.finish_reason);
    }
}
