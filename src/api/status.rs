//! `GET /health` and `/v1/models`.

use axum::Json;
use serde::Serialize;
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
