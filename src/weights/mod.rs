//! Model files: GGUF, Hugging Face folders, and downloads of both.
//!
//! This module reads files into a [`Checkpoint`]. What the settings and tensors mean is left to
//! `model`.

mod checkpoint;
mod config;
mod dialect;
mod digest;
mod embedding;
mod folder;
mod fp8;
mod gguf;
pub mod hub;
mod locate;
mod lora;
mod lora_files;
mod names;
mod overrides;
mod sentences;
mod tensor;
pub mod vocabulary;

use std::path::Path;

use anyhow::Result;

#[cfg(test)]
pub use self::gguf::testing::GgufFile;
use self::locate::{Location, locate};
pub use self::{
    checkpoint::Checkpoint,
    config::{UnreadSetting, is_neutral},
    dialect::{Dialect, FindDialect},
    digest::of_file as file_digest,
    embedding::Embedding,
    folder::read_text,
    locate::models_in,
    lora::{Adapter, LowRankChange},
    names::TensorKind,
    overrides::{KeyOverride, RopeOverrides},
    tensor::{HostMatrix, Tensor},
};

pub fn open(
    path: &Path,
    overrides: &[KeyOverride],
    find_dialect: FindDialect,
) -> Result<Checkpoint> {
    match locate(path)? {
        Location::Gguf(file) => gguf::open(&file, overrides, find_dialect),
        Location::Folder(folder) => folder::open(&folder, overrides, find_dialect),
    }
}
