//! Mistral Small 3.1 and later, Devstral and Ministral 3: Mistral, perhaps with queries that grow
//! with their position. Their folders also hold a vision tower, which is not loaded.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{llama::Variant, mistral};
use crate::{
    backend::QueryGain,
    model::{
        config::ModelConfig,
        family::Family,
        setting::{Width, size},
    },
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "mistral3",
    architectures: &["mistral3", "ministral3"],
    configure,
    dialect: Dialect {
        config_defaults,
        is_multimodal: true,
        gguf_keys: &[("rope.scaling.yarn_log_multiplier", "rope_scaling.mscale_all_dim")],
        ..Dialect::USUAL
    },
    sampling: None,
    chat_template: None,
};

fn config_defaults(_model_type: &str) -> Value {
    json!({
        "vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 34,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
    })
}

#[derive(Deserialize)]
struct Settings {
    rope_parameters: Option<RopeSettings>,
    rope_scaling: Option<RopeSettings>,
    /// A GGUF's `llama_4_scaling_beta`.
    llama_4_scaling: Option<f32>,
}

#[derive(Default, Deserialize)]
struct RopeSettings {
    llama_4_scaling_beta: Option<f32>,
    original_max_position_embeddings: Option<Width>,
    /// A copy of the model's own setting.
    #[serde(rename = "max_position_embeddings")]
    _context: Option<u64>,
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let s: Settings = checkpoint.config()?;
    let rope = s.rope_parameters.or(s.rope_scaling).unwrap_or_default();
    let beta = rope.llama_4_scaling_beta.or(s.llama_4_scaling).filter(|&beta| beta != 0.0);
    let query_gain = beta.map(|beta| {
        ensure!(beta.is_finite(), "llama_4_scaling_beta is out of range");
        let period = (rope.original_max_position_embeddings)
            .context("llama_4_scaling_beta needs RoPE's original_max_position_embeddings")?;
        Ok(QueryGain { beta, period: size(period) })
    });
    let variant = Variant { query_gain: query_gain.transpose()?, ..Variant::default() };
    mistral::configure_variant(checkpoint, variant)
}
