//! `GET /metrics`: the engine's load and totals, under vLLM's names and llama-server's, and the
//! server's own traffic and process.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::{Extension, extract::State, http::header, response::IntoResponse};
use prometheus_client::{
    encoding::prometheus_text::{CONTENT_TYPE, encode},
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::{
    api::{
        http::{api_keys::KeyName, error::ApiError},
        lifecycle::Lifecycle,
        service::{Runner, Service},
        telemetry::{
            choice_metrics::CountsBy,
            process, prompt_cache,
            traffic::{Traffic, label_value},
        },
    },
    backend::PAGE_TOKENS,
    engine::{Engine, Stats},
    worker::EncoderWorker,
};

/// Get the metrics, in Prometheus's format
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "text/plain")))]
pub async fn metrics(
    State(lifecycle): State<Arc<Lifecycle>>,
    Extension(traffic): Extension<Arc<Traffic>>,
    viewer: Option<Extension<KeyName>>,
) -> Result<impl IntoResponse, ApiError> {
    let service = lifecycle.loaded()?;
    let (mut root, model) = (Registry::default(), label_value(&service.card.id));
    // The parent of several models merges their series, so there each carries the name.
    let (of_all, of_vllm) =
        if traffic.model.is_some() { (Some(model), None) } else { (None, Some(model)) };
    let registry = labelled(&mut root, "vllm:", of_all.as_deref());
    match &service.runner {
        Runner::Decoder(engine) => register_engine(registry, service, engine, of_vllm.as_deref()),
        Runner::Encoder(EncoderWorker { stats, .. }) => {
            for (name, help, count) in [
                ("vllm:prompt_tokens", "Prompt tokens, cached or not", &stats.tokens),
                ("llamacpp:prompt_tokens", "Prompt tokens computed", &stats.tokens),
                ("llamacpp:n_decode", "Steps", &stats.passes),
            ] {
                labelled(registry, name, of_vllm.as_deref()).register(
                    name,
                    help,
                    ConstCounter::new(count.load(Relaxed)),
                );
            }
        }
    }
    traffic.register(registry, viewer.as_deref());
    let started = process::register(registry);
    // llama-server gives the start in a header too.
    let started = started.map(|seconds| [("process-start-time-unix", seconds.to_string())]);
    let mut text = String::new();
    encode(&mut text, &root).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], started, text))
}

fn register_engine(
    registry: &mut Registry,
    service: &Service,
    engine: &Engine,
    model: Option<&str>,
) {
    let stats = engine.stats();
    let Stats { load, prompt_tokens, generated_tokens, drafts, draft_rounds, steps, .. } = stats;
    let accepted_drafts = stats.accepted_drafts.iter().sum();
    let (running, waiting) = (load.running as f64, load.waiting as f64);
    let [prompt_seconds, generation_seconds] =
        [stats.prompt_time, stats.generation_time].map(|time| time.as_secs_f64());
    let rate = |count: u64, per: f64| if per > 0.0 { count as f64 / per } else { 0.0 };
    let cache_usage = load.pages_held as f64 / engine.config.kv_cache.pages as f64;
    let gauges = [
        ("vllm:num_requests_running", "Sequences in a slot", running),
        ("vllm:num_requests_waiting", "Sequences in the queue", waiting),
        ("vllm:kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1", cache_usage),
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
        ("llamacpp:prompt_tokens_cached", "Prompt tokens found cached", load.cached_tokens),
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

    for (name, help, value) in gauges {
        labelled(registry, name, model).register(name, help, ConstGauge::new(value));
    }
    for (name, help, value) in counts {
        labelled(registry, name, model).register(name, help, ConstCounter::new(value));
    }
    for (name, help, value) in times {
        labelled(registry, name, model).register(name, help, ConstCounter::new(value));
    }
    let by_position = CountsBy::default();
    for (position, &count) in stats.accepted_drafts.iter().enumerate() {
        by_position.get_or_create(&[("position", position)]).inc_by(count);
    }
    for prefix in ["vllm", "llamacpp"] {
        let name = format!("{prefix}:spec_decode_num_accepted_tokens_per_pos");
        labelled(registry, &name, model).register(name, "Drafts accepted", by_position.clone());
    }
    service.choice_metrics.register(labelled(registry, "vllm:", model));
    let name = "vllm:cache_config_info";
    let sizes = [("block_size", PAGE_TOKENS), ("num_gpu_blocks", engine.config.kv_cache.pages)];
    labelled(registry, name, model)
        .sub_registry_with_labels(
            sizes.into_iter().map(|(label, size)| (label.into(), size.to_string().into())),
        )
        .register(name, "The size of the KV cache's pages, and their number", ConstGauge::new(1));
    if let Some(counters) = &engine.disk_counters {
        prompt_cache::register(registry, counters);
    }
}

/// The registry for a series. vLLM's series carry the model's name as a label; llama-server's do
/// not.
fn labelled<'a>(registry: &'a mut Registry, series: &str, model: Option<&str>) -> &'a mut Registry {
    let model = model.filter(|_| series.starts_with("vllm:"));
    registry.sub_registry_with_labels(
        model.map(|name| ("model_name".into(), name.to_owned().into())).into_iter(),
    )
}
