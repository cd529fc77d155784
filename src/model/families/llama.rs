//! Llama: grouped-query attention and dense feed-forward layers.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    backend::{GroupedHeads, Pairing, QueryGain},
    model::{
        config::{CommonSettings, ModelConfig},
        family::Family,
        rope::RopeSpec,
        setting::{Count, size},
        spec::{AttentionSpec, GqaSpec, LayerSpec},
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

/// How a relative's attention differs from Llama's. See `GqaSpec`.
#[derive(Clone, Copy, Default)]
pub struct Variant {
    pub has_biases: bool,
    pub has_norms: bool,
    /// For partial RoPE, the share of a head that is rotated. A GGUF's own count takes precedence.
    pub rotated_share: Option<f64>,
    pub query_gain: Option<QueryGain>,
}

pub fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    configure_variant(checkpoint, Variant::default(), |_| None)
}

/// `window_of` gives a layer's sliding window, if it has one.
pub fn configure_variant(
    checkpoint: &Checkpoint,
    Variant { has_biases, has_norms, rotated_share, query_gain }: Variant,
    window_of: impl Fn(usize) -> Option<usize>,
) -> Result<ModelConfig> {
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
    let by_share = rotated_share.map_or(width, |share| (share * width as f64) as usize);
    let rotated = s.qk_rope_head_dim.unwrap_or(by_share);
    ensure!(
        rotated == width || rotated_share.is_some(),
        "a rope.dimension_count other than the head's width of {width} is not supported"
    );
    ensure!(
        (2..=width).contains(&rotated) && rotated.is_multiple_of(2),
        "RoPE cannot rotate {rotated} of a head's {width} values"
    );

    let pairing =
        if s.rope_interleave.unwrap_or(false) { Pairing::Adjacent } else { Pairing::Halves };
    let rope = RopeSpec::of(checkpoint, rotated, pairing)?;
    let scale = 1.0 / (width as f32).sqrt();
    Ok(ModelConfig::new(&common, |layer| {
        let window = window_of(layer).filter(|&window| window < rope.context);
        let heads = GroupedHeads { query_heads, kv_heads, width, scale, window, query_gain };
        let attention = AttentionSpec::Gqa(GqaSpec { heads, has_biases, has_norms });
        LayerSpec::new(attention, &rope, common.dense())
    }))
}
