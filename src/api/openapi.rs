//! `GET /openapi.json`, generated from the wire types.

use axum::Json;
use utoipa::{OpenApi, ToSchema};

use super::{
    chat, completions, generation::GenerationFields, metrics, native,
    sampler_fields::SamplerFields, status, tokenize,
};

/// The groups of fields that a generating route reads from its body.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it is only described; `Body` reads each group by itself")]
pub struct GenerationRequest<Own, Input> {
    #[serde(flatten)]
    input: Input,
    #[serde(flatten)]
    own: Own,
    #[serde(flatten)]
    generation: GenerationFields,
    #[serde(flatten)]
    sampler: SamplerFields,
}

#[derive(OpenApi)]
#[openapi(paths(
    chat::chat,
    completions::complete,
    native::complete_natively,
    tokenize::tokenize,
    tokenize::detokenize,
    tokenize::apply_template,
    status::health,
    status::models,
    status::model,
    status::props,
    status::slots,
    metrics::metrics,
))]
struct Document;

pub async fn openapi() -> Json<utoipa::openapi::OpenApi> {
    Json(Document::openapi())
}
