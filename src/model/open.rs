//! From a model's files to its description.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{
    config::ModelConfig,
    families::{family_of, find_dialect},
    unread::check_settings,
};
use crate::weights::{self, Checkpoint, KeyOverride};

/// Opens a GGUF file or a Hugging Face folder, in the dialect of its family.
pub fn open_checkpoint(path: &Path, overrides: &[KeyOverride]) -> Result<Checkpoint> {
    weights::open(path, overrides, find_dialect)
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
