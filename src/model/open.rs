//! From a model's files to its description.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{
    config::ModelConfig,
    families::{family_of, find_dialect},
    unread::check_settings,
};
use crate::weights::{self, Adapter, Checkpoint, KeyOverride};

/// Opens a GGUF file or a Hugging Face folder, in the dialect of its family.
pub fn open_checkpoint(path: &Path, overrides: &[KeyOverride]) -> Result<Checkpoint> {
    weights::open(path, overrides, find_dialect)
}

/// Adds the LoRA adapter at `path`, times `strength`. `check_tensors` then checks that it fits.
pub fn add_adapter(checkpoint: &mut Checkpoint, path: &Path, strength: f32) -> Result<()> {
    let (adapter, family) = (Adapter::open(path, strength)?, family_of(checkpoint)?);
    if let Some(architecture) = adapter.architecture.as_deref() {
        // llama.cpp's converter writes a Mistral under either of these names.
        let is_mistral =
            family.name.starts_with("mistral") && ["llama", "mistral3"].contains(&architecture);
        ensure!(
            is_mistral || family.architectures.contains(&architecture),
            "this adapter is for a {architecture:.80} model, and not for a {} one",
            family.name
        );
    }
    checkpoint.add_adapter(adapter, &family.dialect);
    Ok(())
}

/// Asks the checkpoint's family for its layers, and refuses settings that the family did not follow.
pub fn read_config(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    #[derive(Deserialize)]
    struct Settings {
        hidden_act: Option<String>,
    }
    let config = (family_of(checkpoint)?.configure)(checkpoint)?;
    if let Some(activation) = checkpoint.config::<Settings>()?.hidden_act {
        ensure!(
            ["silu", "swish"].contains(&&*activation),
            "hidden_act: the activation {activation:?} is not supported"
        );
    }
    check_settings(&config, checkpoint)?;
    Ok(config)
}
