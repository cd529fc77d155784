//! The loaded model, as `/v1/models` lists it.

use serde::Serialize;
use utoipa::ToSchema;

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
