//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values. Later layers may have a sliding
//! window.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    llama::{self, Variant},
    mistral::Windows,
};
use crate::{
    model::{config::ModelConfig, family::Family},
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "qwen2",
    architectures: &["qwen2"],
    configure,
    dialect: Dialect { config_defaults, gguf_rope_interleave: false, ..Dialect::USUAL },
    sampling: None,
    chat_template: None,
};

pub fn config_defaults(_model_type: &str) -> Value {
    json!({
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28,
    })
}

#[derive(Deserialize)]
struct Settings {
    use_sliding_window: Option<bool>,
    /// Despite its name, the number of first layers that have no window.
    max_window_layers: Option<usize>,
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    configure_variant(checkpoint, Variant { has_biases: true, ..Variant::default() })
}

pub fn configure_variant(checkpoint: &Checkpoint, variant: Variant) -> Result<ModelConfig> {
    let (windows, s): (Windows, Settings) = (checkpoint.config()?, checkpoint.config()?);
    llama::configure_variant(checkpoint, variant, |layer| {
        let window = windows.of_layer(layer, Some(layer) >= s.max_window_layers);
        window.filter(|_| s.use_sliding_window == Some(true))
    })
}
