//! SmolLM3: Llama, but every fourth layer has no RoPE (NoPE).

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use crate::{
    model::{
        config::ModelConfig,
        family::Family,
        rope::RopeSpec,
        setting::{Count, size},
    },
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "smollm3",
    architectures: &["smollm3"],
    configure,
    dialect: Dialect { config_defaults, ..Dialect::USUAL },
    sampling: None,
    chat_template: None,
};

fn config_defaults(_model_type: &str) -> Value {
    json!({
        "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 11_008, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "rope_theta": 2e6, "tie_word_embeddings": true,
    })
}

/// A GGUF has neither of these.
#[derive(Deserialize)]
struct Settings {
    /// Despite its name, it has a 1 for each layer with RoPE, and a 0 for each without.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<Count>,
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let (mut config, s): (_, Settings) = (llama::configure(checkpoint)?, checkpoint.config()?);
    let (count, interval) = (config.layers.len(), s.no_rope_layer_interval.map_or(4, size));
    let by_interval = || (1..=count).map(|number| u8::from(number % interval != 0)).collect();
    let has_rope = s.no_rope_layers.unwrap_or_else(by_interval);
    ensure!(has_rope.len() >= count, "no_rope_layers has fewer than {count} entries");
    let no_rope = Arc::new(RopeSpec { frequencies: Vec::new(), ..*config.layers[0].rope });
    for (layer, _) in config.layers.iter_mut().zip(has_rope).filter(|(_, has_rope)| *has_rope == 0)
    {
        layer.rope = Arc::clone(&no_rope);
    }
    Ok(config)
}
