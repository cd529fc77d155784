//! `GET /openapi.json`, generated from the wire types.

use axum::Json;
use utoipa::{OpenApi, ToSchema};

use super::{
    chat, completions, generation::GenerationFields, messages, metrics, native, responses,
    sampler_fields::SamplerFields, shape::ShapeFields, status, thinking::ThinkingFields, tokenize,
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
    #[serde(flatten)]
    shape: ShapeFields,
}

/// The same for a route that takes a conversation.
pub type ExchangeRequest<Input> = GenerationRequest<ThinkingFields, Input>;

#[derive(ToSchema)]
#[expect(dead_code, reason = "it is only described")]
pub struct ChatRequest<Own, Input> {
    #[serde(flatten)]
    #[schema(inline)]
    rest: GenerationRequest<Own, Input>,
    #[serde(flatten)]
    thinking: ThinkingFields,
}

#[derive(OpenApi)]
#[openapi(paths(
    chat::chat,
    responses::respond,
    responses::input_tokens,
    messages::create_message,
    messages::count_tokens,
    completions::complete,
    native::complete_natively,
    tokenize::tokenize,
    tokenize::detokenize,
    tokenize::apply_template,
    status::health,
    status::models,
    status::model,
    status::props,
    status::model_info,
    status::slots,
    metrics::metrics,
))]
struct Document;

pub async fn openapi() -> Json<utoipa::openapi::OpenApi> {
    Json(Document::openapi())
}
