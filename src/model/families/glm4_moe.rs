//! GLM-4.5, 4.5-Air, 4.6 and 4.7: grouped-query attention with partial RoPE, DeepSeek-V3's experts, and
//! an MTP head.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    deepseek2,
    llama::{self, Variant},
};
use crate::{
    model::{config::ModelConfig, family::Family},
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "glm4_moe",
    architectures: &["glm4_moe", "glm4moe"],
    configure,
    dialect: Dialect {
        config_defaults,
        tensor_names: &[("post_attention_norm.weight", "post_attention_layernorm.weight")],
        gguf_rope_interleave: false,
        ..Dialect::USUAL
    },
    sampling: None,
    chat_template: None,
};

fn config_defaults(_model_type: &str) -> Value {
    json!({
        "vocab_size": 151_552, "hidden_size": 4096, "intermediate_size": 10_944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "attention_bias": false, "use_qk_norm": false, "moe_intermediate_size": 1408,
        "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "first_k_dense_replace": 1, "norm_topk_prob": true,
    })
}

#[derive(Deserialize)]
struct Settings {
    /// A GGUF lacks these two, so there the tensors tell.
    attention_bias: Option<bool>,
    use_qk_norm: Option<bool>,
    partial_rotary_factor: Option<f64>,
    rope_parameters: Option<RopeParameters>,
}

#[derive(Deserialize)]
struct RopeParameters {
    partial_rotary_factor: Option<f64>,
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let s: Settings = checkpoint.config()?;
    let has = |name: &str| checkpoint.has(&format!("blk.0.{name}"));
    let share = s.rope_parameters.and_then(|rope| rope.partial_rotary_factor);
    let variant = Variant {
        has_biases: s.attention_bias.unwrap_or_else(|| has("attn_q.bias") || has("attn_qkv.bias")),
        has_norms: s.use_qk_norm.unwrap_or_else(|| has("attn_q_norm.weight")),
        rotated_share: Some(share.or(s.partial_rotary_factor).unwrap_or(0.5)),
        query_gain: None,
    };
    let mut config = llama::configure_variant(checkpoint, variant, |_| None)?;
    for layer in config.layers.iter_mut().chain(&mut config.mtp_heads) {
        layer.feed_forward_norm = "post_attention_norm";
    }
    deepseek2::with_moe(config, checkpoint)
}
