//! DeepSeek's first MoE models: Llama's attention, with the same MoE feed-forward as DeepSeek-V2.

use anyhow::Result;

use super::{deepseek2, llama};
use crate::{
    model::{config::ModelConfig, family::Family},
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "deepseek",
    architectures: &["deepseek"],
    configure,
    dialect: Dialect::USUAL,
    sampling: None,
    chat_template: None,
};

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    deepseek2::with_moe(llama::configure(checkpoint)?, checkpoint)
}
