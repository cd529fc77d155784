//! The loaded model, as `/v1/models` lists it.

use serde::Serialize;
use utoipa::ToSchema;

use crate::pooling::Pooling;

#[derive(Clone, Serialize, ToSchema)]
pub struct ModelCard {
    pub id: String,
    aliases: Vec<String>,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// Most tokens in one request, prompt and output together.
    max_model_len: usize,
    task: Task,
    meta: ModelFacts,
}

/// What a model was made for.
#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ModelTask)]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

impl Task {
    pub fn of(pooling: Option<Pooling>) -> Self {
        match pooling {
            None => Self::Generate,
            Some(Pooling::Rank) => Self::Rerank,
            Some(_) => Self::Embed,
        }
    }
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
    pub fn new(id: String, aliases: Vec<String>, task: Task, meta: ModelFacts) -> Self {
        let created = jiff::Timestamp::now().as_second();
        Self {
            id,
            aliases,
            object: "model",
            created,
            owned_by: "xingserve",
            max_model_len: meta.n_ctx,
            task,
            meta,
        }
    }
}
