//! What the rest of the program may know of a model family.

use anyhow::Result;

use super::config::ModelConfig;
use crate::weights::{Checkpoint, Dialect};

pub struct Family {
    /// For logs and messages.
    pub name: &'static str,
    /// Its names as a GGUF's `general.architecture`, and as `model_type` in `config.json`.
    pub architectures: &'static [&'static str],
    /// Turns a checkpoint's settings into layer specs.
    pub configure: fn(&Checkpoint) -> Result<ModelConfig>,
    /// How its files name their tensors and settings.
    pub dialect: Dialect,
    /// The sampling that its makers recommend, as TOML with a request's field names.
    pub sampling: Option<&'static str>,
    /// For a file that has no chat template, and for `--chat-template NAME`.
    pub chat_template: Option<&'static str>,
}
