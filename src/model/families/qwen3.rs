//! Qwen3: Qwen2 with a norm on each head of the queries and keys, in place of the biases.

use anyhow::Result;
use serde_json::{Value, json};

use super::{llama::Variant, qwen2};
use crate::{
    model::{config::ModelConfig, family::Family},
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "qwen3",
    architectures: &["qwen3"],
    configure,
    dialect: Dialect { config_defaults, gguf_rope_interleave: false, ..Dialect::USUAL },
    sampling: None,
    chat_template: None,
};

fn config_defaults(model_type: &str) -> Value {
    let mut defaults = qwen2::config_defaults(model_type);
    defaults["head_dim"] = json!(128);
    defaults
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    qwen2::configure_variant(checkpoint, Variant { has_norms: true, ..Variant::default() })
}
