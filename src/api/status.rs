//! `GET /health`, `/v1/models`, `/props` and `/slots`.

use axum::{Json, extract::RawQuery, http::StatusCode};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{error::ApiError, service::Ready};

#[derive(Serialize, ToSchema)]
pub struct Health {
    status: &'static str,
}

#[utoipa::path(get, path = "/health", responses((status = OK, body = Health), (status = SERVICE_UNAVAILABLE, body = ApiError)))]
pub async fn health(_: Ready) -> Json<Health> {
    Json(Health { status: "ok" })
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ModelCard {
    pub id: String,
    aliases: Vec<String>,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// Most tokens in one request, prompt and output together.
    max_model_len: usize,
    meta: ModelFacts,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct ModelFacts {
    /// The same as `max_model_len`.
    pub n_ctx: usize,
    pub n_ctx_train: usize,
    pub n_vocab: usize,
    pub n_embd: usize,
    pub n_params: usize,
    /// Bytes of weights.
    pub size: usize,
}

impl ModelCard {
    pub fn new(id: String, aliases: Vec<String>, meta: ModelFacts) -> Self {
        let created = jiff::Timestamp::now().as_second();
        Self {
            id,
            aliases,
            object: "model",
            created,
            owned_by: "xingserve",
            max_model_len: meta.n_ctx,
            meta,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: [ModelCard; 1],
}

#[utoipa::path(get, path = "/v1/models", responses((status = OK, body = ModelList)))]
pub async fn models(Ready(service): Ready) -> Json<ModelList> {
    Json(ModelList { object: "list", data: [service.card.clone()] })
}

/// Every name stands for the loaded model, here as in a request.
#[utoipa::path(get, path = "/v1/models/{id}", params(("id" = String, Path)), responses((status = OK, body = ModelCard)))]
pub async fn model(Ready(service): Ready) -> Json<ModelCard> {
    Json(service.card.clone())
}

#[derive(Serialize, ToSchema)]
pub struct Props {
    /// `n_ctx`, and the `params` that a request gets where it is silent.
    default_generation_settings: Value,
    total_slots: usize,
    model_alias: String,
    model_path: String,
    chat_template: String,
    modalities: Value,
    build_info: &'static str,
    is_sleeping: bool,
}

#[utoipa::path(get, path = "/props", responses((status = OK, body = Props)))]
pub async fn props(Ready(service): Ready) -> Json<Props> {
    let params = service.defaults.sampler.describe(service.defaults.max_tokens);
    Json(Props {
        default_generation_settings: json!({"n_ctx": service.limits.context, "params": params}),
        total_slots: service.capacity.slots,
        model_alias: service.card.id.clone(),
        model_path: service.model_path.clone(),
        chat_template: service.template.source.clone(),
        modalities: json!({"vision": false, "audio": false}),
        build_info: concat!("xingserve-", env!("CARGO_PKG_VERSION")),
        is_sleeping: false,
    })
}

/// Slots are all alike and keep nothing between requests, so the busy ones are listed first.
#[derive(Serialize, ToSchema)]
pub struct Slot {
    id: usize,
    n_ctx: usize,
    speculative: bool,
    is_processing: bool,
}

#[utoipa::path(get, path = "/slots", params(("fail_on_no_slot" = Option<u8>, Query)), responses((status = OK, body = [Slot]), (status = SERVICE_UNAVAILABLE, body = ApiError)))]
pub async fn slots(
    Ready(service): Ready,
    RawQuery(query): RawQuery,
) -> Result<Json<Vec<Slot>>, ApiError> {
    let (running, slots) = (service.engine.stats().load.running, service.capacity.slots);
    if running == slots
        && query.unwrap_or_default().split('&').any(|pair| pair == "fail_on_no_slot=1")
    {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no slot is free"));
    }
    let slot = |id| Slot {
        id,
        n_ctx: service.limits.context,
        speculative: service.can_draft,
        is_processing: id < running,
    };
    Ok(Json((0..slots).map(slot).collect()))
}
