//! Mistral: Llama, perhaps with a sliding window. llama.cpp's converter writes these models as
//! `llama`, and leaves the window out.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama::{self, Variant};
use crate::{
    model::{config::ModelConfig, family::Family},
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "mistral",
    architectures: &["mistral", "ministral"],
    configure,
    dialect: Dialect { config_defaults, ..Dialect::USUAL },
    sampling: None,
    chat_template: None,
};

fn config_defaults(_model_type: &str) -> Value {
    json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6, "sliding_window": 4096,
    })
}

#[derive(Deserialize)]
pub struct Windows {
    sliding_window: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Windows {
    /// `usually_slides` decides for a layer that `layer_types` does not list.
    pub fn of_layer(&self, layer: usize, usually_slides: bool) -> Option<usize> {
        let listed = self.layer_types.as_ref().and_then(|types| types.get(layer));
        let slides = listed.map_or(usually_slides, |kind| *kind == LayerType::SlidingAttention);
        self.sliding_window.filter(|&window| slides && window > 0)
    }
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    configure_variant(checkpoint, Variant::default())
}

pub fn configure_variant(checkpoint: &Checkpoint, variant: Variant) -> Result<ModelConfig> {
    let windows: Windows = checkpoint.config()?;
    llama::configure_variant(checkpoint, variant, |layer| windows.of_layer(layer, true))
}
