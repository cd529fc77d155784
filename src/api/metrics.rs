//! `GET /metrics`: the engine's load and totals, under vLLM's names and llama-server's.

use axum::{http::header, response::IntoResponse};
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use super::{error::ApiError, service::Ready};
use crate::engine::Stats;

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(Ready(service): Ready) -> Result<impl IntoResponse, ApiError> {
    let Stats { load, prompt_tokens, generated_tokens, drafts, accepted_drafts } =
        service.engine.stats();
    let (running, waiting) = (load.running as f64, load.waiting as f64);
    let gauges = [
        ("vllm:num_requests_running", "Sequences in a slot", running),
        ("vllm:num_requests_waiting", "Sequences in the queue", waiting),
        (
            "vllm:kv_cache_usage_perc",
            "Share of the cache in use, 0 to 1",
            load.pages_held as f64 / service.capacity.pages as f64,
        ),
        ("llamacpp:requests_processing", "Sequences in a slot", running),
        ("llamacpp:requests_deferred", "Sequences in the queue", waiting),
    ];
    let counters = [
        ("vllm:prompt_tokens", "Prompt tokens computed", prompt_tokens),
        ("vllm:generation_tokens", "Tokens generated", generated_tokens),
        ("vllm:num_preemptions", "Sequences preempted", load.preemptions),
        ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", drafts),
        ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted", accepted_drafts),
        ("llamacpp:prompt_tokens", "Prompt tokens computed", prompt_tokens),
        ("llamacpp:tokens_predicted", "Tokens generated", generated_tokens),
    ];

    let mut registry = Registry::default();
    for (name, help, value) in gauges {
        labelled(&mut registry, name, &service.card.id).register(
            name,
            help,
            ConstGauge::new(value),
        );
    }
    for (name, help, value) in counters {
        labelled(&mut registry, name, &service.card.id).register(
            name,
            help,
            ConstCounter::new(value),
        );
    }
    let mut text = String::new();
    encode(&mut text, &registry).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
}

/// vLLM's series carry the model's name; llama-server's do not.
fn labelled<'a>(registry: &'a mut Registry, series: &str, model: &str) -> &'a mut Registry {
    let label = ("model_name".into(), model.replace(['"', '\\', '\n'], "_").into());
    registry.sub_registry_with_labels(series.starts_with("vllm:").then_some(label).into_iter())
}
