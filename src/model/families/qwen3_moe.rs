//! Qwen3-MoE and Qwen3-Coder: Qwen3's attention, and softmax-routed experts with no shared one.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama::{self, Variant};
use crate::{
    backend::{MAX_CHOSEN_EXPERTS, Routing},
    model::{
        config::ModelConfig,
        family::Family,
        setting::{Count, Width, size},
        spec::{FeedForwardSpec, MoeSpec},
    },
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "qwen3_moe",
    architectures: &["qwen3_moe", "qwen3moe"],
    configure,
    dialect: Dialect { config_defaults, gguf_rope_interleave: false, ..Dialect::USUAL },
    sampling: None,
    chat_template: None,
};

fn config_defaults(_model_type: &str) -> Value {
    json!({
        "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "sliding_window": 4096, "moe_intermediate_size": 768,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
    })
}

#[derive(Deserialize)]
struct Settings {
    n_routed_experts: Count,
    num_experts_per_tok: Count,
    moe_intermediate_size: Width,
    /// A GGUF lacks this, and llama.cpp always normalises.
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<Count>,
    mlp_only_layers: Option<Vec<usize>>,
    use_sliding_window: Option<bool>,
    sliding_window: Option<usize>,
    /// Qwen3-Coder sets this. Transformers ignores it, and always has the norms.
    #[serde(rename = "use_qk_norm")]
    _use_qk_norm: Option<bool>,
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let s: Settings = checkpoint.config()?;
    let window = s.sliding_window.filter(|&size| size > 0 && s.use_sliding_window == Some(true));
    let variant = Variant { has_norms: true, ..Variant::default() };
    let mut config = llama::configure_variant(checkpoint, variant, |_| window)?;

    let (experts, chosen) = (size(s.n_routed_experts), size(s.num_experts_per_tok));
    ensure!(
        chosen <= experts.min(MAX_CHOSEN_EXPERTS),
        "cannot route to {chosen} of {experts} experts"
    );
    let normalize = s.norm_topk_prob.unwrap_or(true);
    let routing = Routing { chosen, is_softmax: true, groups: None, normalize, scale: 1.0 };
    let moe = MoeSpec { experts, width: size(s.moe_intermediate_size), shared_width: 0, routing };
    let (step, dense) =
        (s.decoder_sparse_step.map_or(1, size), s.mlp_only_layers.unwrap_or_default());
    for (number, layer) in config.layers.iter_mut().enumerate() {
        if (number + 1).is_multiple_of(step) && !dense.contains(&number) {
            layer.feed_forward = FeedForwardSpec::Moe(moe);
        }
    }
    Ok(config)
}
