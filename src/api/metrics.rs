//! `GET /metrics`: the engine's load and totals, under vLLM's names and llama-server's.

use std::sync::Arc;

use axum::{extract::State, http::header, response::IntoResponse};
use prometheus_client::{
    encoding::prometheus_text::{CONTENT_TYPE, encode},
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::ConstGauge,
        histogram::Histogram,
    },
    registry::Registry,
};

use super::{error::ApiError, lifecycle::Lifecycle};
use crate::{backend::PAGE_TOKENS, engine::Stats};

type CountsBy<Value> = Family<[(&'static str, Value); 1], Counter>;

/// Of finished choices, but for the two latencies, which are taken as tokens come.
pub struct Distributions {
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

impl Default for Distributions {
    fn default() -> Self {
        // 1, 2, 5, 10, 20 and so on, in units of `1 / per_one`.
        let buckets = |per_one: f64, decades: i32| {
            let decade = |power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power) / per_one);
            Histogram::new((0..decades).flat_map(decade))
        };
        let (seconds, tokens) = (|| buckets(1e3, 7), || buckets(1.0, 6));
        let ends = CountsBy::default();
        // A series that first appears at 1 has no increase.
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

impl Distributions {
    pub fn count_end(&self, finish_reason: &'static str) {
        let reason = if finish_reason == "tool_calls" { "stop" } else { finish_reason };
        self.ends.get_or_create(&[("finished_reason", reason)]).inc();
    }

    fn register(&self, vllm: &mut Registry) {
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

#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "text/plain")))]
pub async fn metrics(
    State(lifecycle): State<Arc<Lifecycle>>,
) -> Result<impl IntoResponse, ApiError> {
    let service = lifecycle.loaded()?;
    let stats = service.engine.stats();
    let Stats { load, prompt_tokens, generated_tokens, drafts, draft_rounds, steps, .. } = stats;
    let accepted_drafts = stats.accepted_drafts.iter().sum();
    let (running, waiting) = (load.running as f64, load.waiting as f64);
    let [prompt_seconds, generation_seconds] =
        [stats.prompt_time, stats.generation_time].map(|time| time.as_secs_f64());
    let rate = |count: u64, per: f64| if per > 0.0 { count as f64 / per } else { 0.0 };
    let cache_usage = load.pages_held as f64 / service.capacity.pages as f64;
    let gauges = [
        ("vllm:num_requests_running", "Sequences in a slot", running),
        ("vllm:num_requests_waiting", "Sequences in the queue", waiting),
        ("vllm:kv_cache_usage_perc", "Share of the cache in use, 0 to 1", cache_usage),
        ("llamacpp:requests_processing", "Sequences in a slot", running),
        ("llamacpp:requests_deferred", "Sequences in the queue", waiting),
        (
            "llamacpp:prompt_tokens_seconds",
            "Mean prompt speed",
            rate(prompt_tokens, prompt_seconds),
        ),
        (
            "llamacpp:predicted_tokens_seconds",
            "Mean generation speed",
            rate(generated_tokens, generation_seconds),
        ),
        (
            "llamacpp:n_busy_slots_per_decode",
            "Mean sequences in a step",
            rate(stats.spans, steps as f64),
        ),
        ("llamacpp:n_tokens_max", "The longest sequence so far", stats.longest_sequence as f64),
    ];
    let counts = [
        ("vllm:prompt_tokens", "Prompt tokens, cached or not", load.prompt_tokens),
        ("vllm:generation_tokens", "Tokens generated", generated_tokens),
        ("vllm:prefix_cache_queries", "Prompt tokens looked up", load.prompt_tokens),
        ("vllm:prefix_cache_hits", "Prompt tokens found cached", load.cached_tokens),
        ("vllm:num_preemptions", "Sequences preempted", load.preemptions),
        ("vllm:spec_decode_num_drafts", "Rounds of drafting", draft_rounds),
        ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", drafts),
        ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted", accepted_drafts),
        ("llamacpp:prompt_tokens", "Prompt tokens computed", prompt_tokens),
        ("llamacpp:tokens_predicted", "Tokens generated", generated_tokens),
        ("llamacpp:n_decode", "Steps", steps),
        ("llamacpp:spec_decode_num_drafts", "Rounds of drafting", draft_rounds),
        ("llamacpp:spec_decode_num_draft_tokens", "Tokens drafted", drafts),
        ("llamacpp:spec_decode_num_accepted_tokens", "Drafts accepted", accepted_drafts),
    ];
    let times = [
        ("llamacpp:prompt_seconds", "Time spent on prompts", prompt_seconds),
        ("llamacpp:tokens_predicted_seconds", "Time spent generating", generation_seconds),
    ];

    let (mut registry, model) = (Registry::default(), &service.card.id);
    for (name, help, value) in gauges {
        labelled(&mut registry, name, model).register(name, help, ConstGauge::new(value));
    }
    for (name, help, value) in counts {
        labelled(&mut registry, name, model).register(name, help, ConstCounter::new(value));
    }
    for (name, help, value) in times {
        labelled(&mut registry, name, model).register(name, help, ConstCounter::new(value));
    }
    let by_position = CountsBy::default();
    for (position, &count) in stats.accepted_drafts.iter().enumerate() {
        by_position.get_or_create(&[("position", position)]).inc_by(count);
    }
    for prefix in ["vllm", "llamacpp"] {
        let name = format!("{prefix}:spec_decode_num_accepted_tokens_per_pos");
        labelled(&mut registry, &name, model).register(
            name,
            "Drafts accepted",
            by_position.clone(),
        );
    }
    service.distributions.register(labelled(&mut registry, "vllm:", model));
    let name = "vllm:cache_config_info";
    let sizes = [("block_size", PAGE_TOKENS), ("num_gpu_blocks", service.capacity.pages)];
    labelled(&mut registry, name, model)
        .sub_registry_with_labels(
            sizes.into_iter().map(|(label, size)| (label.into(), size.to_string().into())),
        )
        .register(name, "The size of the cache's pages, and their number", ConstGauge::new(1));
    let mut text = String::new();
    encode(&mut text, &registry).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
}

/// vLLM's series carry the model's name; llama-server's do not.
fn labelled<'a>(registry: &'a mut Registry, series: &str, model: &str) -> &'a mut Registry {
    let label = ("model_name".into(), model.replace(['"', '\\', '\n'], "_").into());
    registry.sub_registry_with_labels(series.starts_with("vllm:").then_some(label).into_iter())
}
