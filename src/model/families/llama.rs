//! Llama: grouped-query attention and dense feed-forward layers.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    backend::{GroupedHeads, Pairing},
    model::{
        config::{CommonSettings, ModelConfig},
        family::Family,
        rope::RopeSpec,
        setting::{Count, size},
        spec::{AttentionSpec, LayerSpec},
    },
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "llama",
    architectures: &["llama"],
    configure,
    dialect: Dialect { config_defaults, ..Dialect::USUAL },
    sampling: None,
    chat_template: None,
};

fn config_defaults(_model_type: &str) -> Value {
    json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    })
}

#[derive(Deserialize)]
struct Settings {
    num_attention_heads: Count,
    num_key_value_heads: Option<Count>,
    head_dim: Option<Count>,
    /// These two come only from a GGUF.
    qk_rope_head_dim: Option<usize>,
    rope_interleave: Option<bool>,
}

pub fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let (common, s): (CommonSettings, Settings) = (checkpoint.config()?, checkpoint.config()?);
    let query_heads = size(s.num_attention_heads);
    let kv_heads = s.num_key_value_heads.map_or(query_heads, size);
    let width = s.head_dim.map_or(size(common.hidden_size) / query_heads, size);
    ensure!(
        query_heads.is_multiple_of(kv_heads),
        "{query_heads} heads cannot share {kv_heads} evenly"
    );
    ensure!(
        width > 0 && width.is_multiple_of(16),
        "a head width of {width} is not a multiple of 16"
    );
    ensure!(
        s.qk_rope_head_dim.is_none_or(|rotated| rotated == width),
        "a rope.dimension_count other than the head's width of {width} is not supported"
    );

    let pairing =
        if s.rope_interleave.unwrap_or(false) { Pairing::Adjacent } else { Pairing::Halves };
    let rope = RopeSpec::of(checkpoint, width, pairing)?;
    let scale = 1.0 / (width as f32).sqrt();
    let attention =
        AttentionSpec::Gqa(GroupedHeads { query_heads, kv_heads, width, scale, window: None });
    Ok(ModelConfig::new(&common, |_| LayerSpec::new(attention, &rope, common.dense())))
}
