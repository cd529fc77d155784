//! `GET /health`, `/v1/models`, `/props`, `/model_info` and `/slots`.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{RawQuery, State},
};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::{
    api::{
        http::error::ApiError,
        lifecycle::{Lifecycle, Ready},
        model_card::ModelCard,
        service::Service,
    },
    engine::{Occupant, Tenant},
    sampler_fields::LayeredSettings,
};

#[derive(Serialize, ToSchema)]
pub struct Health {
    status: &'static str,
}

/// Check that the server is ready
#[utoipa::path(get, path = "/health", responses((status = OK, body = Health)))]
pub async fn health(State(lifecycle): State<Arc<Lifecycle>>) -> Result<Json<Health>, ApiError> {
    let healthy = Json(Health { status: "ok" });
    if let Some(fleet) = &lifecycle.fleet {
        return if fleet.queue.is_closed() { Err(ApiError::shutting_down()) } else { Ok(healthy) };
    }
    let Ready(service) = Ready::of(&lifecycle)?;
    let step_time = service.runner.step_start().map(|start| start.elapsed());
    if let Some((time, _)) = step_time.zip(service.stall_timeout).filter(|(time, most)| time > most)
    {
        return Err(ApiError::unavailable(format!("a step has been running for {time:.0?}")));
    }
    Ok(healthy)
}

/// OpenAI's list, and Anthropic's page.
#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: [ListedModel; 1],
    has_more: bool,
    first_id: String,
    last_id: String,
}

/// Both protocols have this route, so a model has Anthropic's fields beside OpenAI's.
#[derive(Serialize, ToSchema)]
pub struct ListedModel {
    #[serde(flatten)]
    #[schema(inline)]
    card: ModelCard,
    r#type: &'static str,
    display_name: String,
    /// The epoch, which Anthropic uses for an unknown release date.
    created_at: &'static str,
    lifecycle: &'static str,
    max_input_tokens: usize,
    /// Most tokens that a request can generate.
    max_tokens: usize,
    /// Always null, as are the next three.
    capabilities: Option<Value>,
    line: Option<String>,
    deprecated_at: Option<String>,
    retires_at: Option<String>,
}

impl From<&Service> for ListedModel {
    fn from(service: &Service) -> Self {
        Self {
            card: service.card.clone(),
            r#type: "model",
            display_name: service.card.id.clone(),
            created_at: "1970-01-01T00:00:00Z",
            lifecycle: "active",
            max_input_tokens: service.limits.context,
            max_tokens: service.limits.context.min(service.defaults.max_output_tokens),
            capabilities: None,
            line: None,
            deprecated_at: None,
            retires_at: None,
        }
    }
}

/// List the models
#[utoipa::path(get, path = "/v1/models", responses((status = OK, body = ModelList)))]
pub async fn models(Ready(service): Ready) -> Json<ModelList> {
    Json(ModelList {
        object: "list",
        data: [ListedModel::from(&*service)],
        has_more: false,
        first_id: service.card.id.clone(),
        last_id: service.card.id.clone(),
    })
}

/// Describe a model
///
/// With one model, any id gives it, just as any `model` in a request does.
#[utoipa::path(get, path = "/v1/models/{id}", params(("id" = String, Path)), responses((status = OK, body = ListedModel)))]
pub async fn model(Ready(service): Ready) -> Json<ListedModel> {
    Json(ListedModel::from(&*service))
}

#[derive(Serialize, ToSchema)]
pub struct Props {
    /// `n_ctx`, and in `params` the defaults for what a request does not set.
    default_generation_settings: Value,
    total_slots: usize,
    model_alias: String,
    model_path: String,
    chat_template: String,
    /// Whether the template itself renders tools and tool calls. If not, the server writes them
    /// into the messages.
    chat_template_caps: Value,
    modalities: Value,
    build_info: &'static str,
    is_sleeping: bool,
}

/// Get the model's settings and defaults
#[utoipa::path(get, path = "/props", responses((status = OK, body = Props)))]
pub async fn props(Ready(service): Ready) -> Json<Props> {
    let params = service.defaults.sampler.describe(service.defaults.max_tokens);
    let abilities = service.template.for_tools().abilities;
    Json(Props {
        chat_template_caps: json!({"supports_tools": abilities.tools, "supports_tool_calls": abilities.calls}),
        default_generation_settings: json!({"n_ctx": service.limits.context, "params": params}),
        total_slots: service.runner.engine().map_or(0, |engine| engine.config.scheduler.slots),
        model_alias: service.card.id.clone(),
        model_path: service.model_path.clone(),
        chat_template: service.template.source.clone(),
        modalities: json!({"vision": false, "audio": false}),
        build_info: concat!("xingserve-", env!("CARGO_PKG_VERSION")),
        is_sleeping: false,
    })
}

#[derive(Serialize, ToSchema)]
pub struct ModelInfo {
    model_path: String,
    served_model_name: String,
    is_generation: bool,
}

/// Identify the model to a router
///
/// How SGLang's router discovers a worker. Also at `/server_info`.
#[utoipa::path(get, path = "/model_info", responses((status = OK, body = ModelInfo)))]
pub async fn model_info(Ready(service): Ready) -> Json<ModelInfo> {
    let (model_path, served_model_name) = (service.model_path.clone(), service.card.id.clone());
    Json(ModelInfo { model_path, served_model_name, is_generation: service.generates })
}

/// Slots are all alike and keep nothing between requests, so the busy ones are listed first,
/// beginning with the caller's own.
#[derive(Serialize, ToSchema)]
pub struct Slot {
    id: usize,
    n_ctx: usize,
    speculative: bool,
    is_processing: bool,
    #[serde(flatten)]
    #[schema(value_type = Task)]
    task: Option<Task>,
}

/// A slot has none of these if it is idle, or if it runs a request that came with another key.
#[derive(Serialize, ToSchema)]
struct Task {
    #[schema(required = false)]
    id_task: u64,
    #[schema(required = false)]
    n_prompt_tokens: usize,
    #[schema(required = false)]
    params: Value,
    /// One object, with `n_decoded` and `n_remain`.
    #[schema(required = false)]
    next_token: Value,
}

impl From<&Occupant> for Task {
    fn from(occupant: &Occupant) -> Self {
        let Occupant { id, seed, prompt_tokens, generated_tokens, max_tokens, .. } = *occupant;
        let settings = (*occupant.settings).clone();
        let mut params =
            LayeredSettings { settings, seed: Some(seed), ..LayeredSettings::default() }
                .describe(max_tokens);
        params.as_object_mut().map(|params| params.shift_remove("dry_sequence_breakers"));
        let next_token = json!([{"has_next_token": true, "n_decoded": generated_tokens, "n_remain": max_tokens - generated_tokens}]);
        Self { id_task: id, n_prompt_tokens: prompt_tokens, params, next_token }
    }
}

/// Show what each slot is doing
#[utoipa::path(get, path = "/slots", params(("fail_on_no_slot" = Option<u8>, Query)), responses((status = OK, body = [Slot])))]
pub async fn slots(
    Ready(service): Ready,
    Extension(tenant): Extension<Tenant>,
    RawQuery(query): RawQuery,
) -> Result<Json<Vec<Slot>>, ApiError> {
    let Some(engine) = service.runner.engine() else { return Ok(Json(Vec::new())) };
    let (occupants, slots) = (engine.stats().occupants, engine.config.scheduler.slots);
    if occupants.len() == slots
        && query.unwrap_or_default().split('&').any(|pair| pair == "fail_on_no_slot=1")
    {
        return Err(ApiError::unavailable("no slot is free"));
    }
    let own = Vec::from_iter(occupants.iter().filter(|occupant| occupant.tenant == tenant));
    let slot = |id| Slot {
        id,
        n_ctx: service.limits.context,
        speculative: engine.config.speculation.is_on(),
        is_processing: id < occupants.len(),
        task: own.get(id).copied().map(Task::from),
    };
    Ok(Json((0..slots).map(slot).collect()))
}
