//! The model families that can be run. All that is particular to one is in its file.

mod deepseek;
mod deepseek2;
mod glm4_moe;
mod llama;
mod mistral;
mod mistral3;
mod openpangu;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod smollm3;
mod xing4_0;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{encoder, family::Family};
use crate::weights::{Checkpoint, Dialect};

pub const FAMILIES: &[Family] = &[
    xing4_0::FAMILY,
    deepseek::FAMILY,
    deepseek2::FAMILY,
    openpangu::FAMILY,
    llama::FAMILY,
    smollm3::FAMILY,
    mistral::FAMILY,
    mistral3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    glm4_moe::FAMILY,
];

pub fn family_of(checkpoint: &Checkpoint) -> Result<&'static Family> {
    #[derive(Deserialize)]
    struct Settings {
        model_type: String,
    }
    let Settings { model_type } = checkpoint.config()?;
    find(&model_type).with_context(|| {
        let names =
            Vec::from_iter(FAMILIES.iter().map(|family| family.name).chain(encoder::ARCHITECTURES));
        let (others, last) = names.split_at(names.len() - 1);
        format!(
            "architecture {model_type:?} is not supported ({} and {} are)",
            others.join(", "),
            last[0]
        )
    })
}

/// A file of an unknown architecture still opens, so that [`family_of`] can name it.
pub fn find_dialect(architecture: &str) -> &'static Dialect {
    if encoder::ARCHITECTURES.contains(&architecture) {
        return &encoder::DIALECT;
    }
    find(architecture).map_or(&Dialect::USUAL, |family| &family.dialect)
}

fn find(architecture: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.architectures.contains(&architecture))
}
