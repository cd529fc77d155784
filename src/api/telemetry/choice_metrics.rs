//! The metrics that the front end measures itself, for each choice. The rest come from the engine.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

/// Counters with one label.
pub type CountsBy<Value> = Family<[(&'static str, Value); 1], Counter>;

/// `first_token` and `between_tokens` are observed as tokens come, and the others when a choice
/// finishes.
pub struct ChoiceMetrics {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub whole: Histogram,
    pub queue: Histogram,
    pub prefill: Histogram,
    pub decode: Histogram,
    pub per_token: Histogram,
    pub prompt_tokens: Histogram,
    pub generated_tokens: Histogram,
    ends: CountsBy<&'static str>,
}

impl Default for ChoiceMetrics {
    fn default() -> Self {
        // 1, 2, 5, 10, 20 and so on, in units of `1 / per_one`.
        let buckets = |per_one: f64, decades: i32| {
            let decade = |power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power) / per_one);
            Histogram::new((0..decades).flat_map(decade))
        };
        let (seconds, tokens) = (|| buckets(1e3, 7), || buckets(1.0, 6));
        let ends = CountsBy::default();
        // Each series starts at 0, because Prometheus sees no increase in one that first appears at
        // 1.
        for reason in ["stop", "length", "abort", "error"] {
            ends.get_or_create(&[("finished_reason", reason)]).inc_by(0);
        }
        Self {
            first_token: seconds(),
            between_tokens: seconds(),
            whole: seconds(),
            queue: seconds(),
            prefill: seconds(),
            decode: seconds(),
            per_token: seconds(),
            prompt_tokens: tokens(),
            generated_tokens: tokens(),
            ends,
        }
    }
}

impl ChoiceMetrics {
    pub fn count_end(&self, finish_reason: &'static str) {
        let reason = if finish_reason == "tool_calls" { "stop" } else { finish_reason };
        self.ends.get_or_create(&[("finished_reason", reason)]).inc();
    }

    pub fn register(&self, vllm: &mut Registry) {
        let histograms = [
            ("time_to_first_token_seconds", "From arrival to the first token", &self.first_token),
            ("inter_token_latency_seconds", "Between a stream's steps", &self.between_tokens),
            ("e2e_request_latency_seconds", "From arrival to the last token", &self.whole),
            ("request_queue_time_seconds", "Waiting for a slot", &self.queue),
            ("request_prefill_time_seconds", "Reading the prompt", &self.prefill),
            ("request_decode_time_seconds", "From the first token to the last", &self.decode),
            ("request_time_per_output_token_seconds", "A choice's mean", &self.per_token),
            ("request_prompt_tokens", "Tokens in a prompt", &self.prompt_tokens),
            ("request_generation_tokens", "Tokens in a choice", &self.generated_tokens),
        ];
        for (name, help, histogram) in histograms {
            vllm.register(format!("vllm:{name}"), help, histogram.clone());
        }
        vllm.register("vllm:request_success", "Choices that have ended", self.ends.clone());
    }
}
