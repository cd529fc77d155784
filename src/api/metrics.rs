//! `GET /metrics`: the engine's load and totals, under vLLM's names and llama-server's.

use axum::{http::header, response::IntoResponse};
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use super::{error::ApiError, service::Ready};
use crate::{backend::PAGE_TOKENS, engine::Stats};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(Ready(service): Ready) -> Result<impl IntoResponse, ApiError> {
    let stats = service.engine.stats();
    let Stats { load, prompt_tokens, generated_tokens, drafts, accepted_drafts, steps, .. } = stats;
    let (running, waiting) = (load.running as f64, load.waiting as f64);
    let [prompt_seconds, generation_seconds] =
        [stats.prompt_time, stats.generation_time].map(|time| time.as_secs_f64());
    let rate =
        |tokens: u64, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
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
    ];
    let counts = [
        ("vllm:prompt_tokens", "Prompt tokens, cached or not", load.prompt_tokens),
        ("vllm:generation_tokens", "Tokens generated", generated_tokens),
        ("vllm:prefix_cache_queries", "Prompt tokens looked up", load.prompt_tokens),
        ("vllm:prefix_cache_hits", "Prompt tokens found cached", load.cached_tokens),
        ("vllm:num_preemptions", "Sequences preempted", load.preemptions),
        ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", drafts),
        ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted", accepted_drafts),
        ("llamacpp:prompt_tokens", "Prompt tokens computed", prompt_tokens),
        ("llamacpp:tokens_predicted", "Tokens generated", generated_tokens),
        ("llamacpp:n_decode", "Steps", steps),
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
