//! A checkpoint from a GGUF file, or from the shards of a split one.

mod container;
mod extent;
mod metadata;
#[cfg(test)]
pub mod testing;
mod text;

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

pub use self::extent::ends_inside_header;
pub use self::metadata::config_name;
use self::{container::Container, metadata::Metadata};
use super::{
    checkpoint::{Checkpoint, Naming, Tensors},
    dialect::FindDialect,
    overrides::KeyOverride,
    sentences::SentenceSettings,
    tensor::{Bytes, Tensor},
};

pub fn open(
    path: &Path,
    overrides: &[KeyOverride],
    find_dialect: FindDialect,
) -> Result<Checkpoint> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let read = |path: &Path| Container::parse(&Bytes::map(path)?);
    let mut model = read(path)?;
    let shards = model.metadata.get("split.count").and_then(Value::as_u64).unwrap_or(1);
    if shards > 1 {
        let named = Shard::parse(&name).filter(|shard| u64::from(shard.count) == shards);
        let named = named.with_context(|| {
            format!("this is one of {shards} shards, whose names must end like -00001-of-{shards:05}.gguf")
        })?;
        for number in (1..=named.count).filter(|&number| number != named.number) {
            let name = Shard { number, ..named }.file_name();
            let shard = read(&path.with_file_name(&name)).context(format!("shard {name}"))?;
            model.metadata.extend(shard.metadata);
            model.tensors.extend(shard.tensors);
        }
    }
    ensure!(
        !model.metadata.contains_key("adapter.type"),
        "this is an adapter; pass it with --lora, and its model with -m"
    );
    ensure!(!model.tensors.is_empty(), "the file holds no tensors");
    let is_new =
        |(key, _): &&KeyOverride| !model.metadata.contains_key(key) && !key.starts_with("general.");
    let invented = Vec::from_iter(overrides.iter().filter(is_new));
    model.metadata.extend(overrides.iter().cloned());
    let metadata = Metadata::new(model.metadata, find_dialect)?;
    let (config, sampling, text) =
        (metadata.config(&model.tensors)?, metadata.sampling()?, metadata.text());
    let pooling = metadata.optional(&format!("{}.pooling_type", metadata.architecture));
    for (key, _) in invented {
        ensure!(
            metadata.was_asked_for(key) || text.is_err(),
            "--override-kv {key}: a {} model has no such key",
            metadata.architecture
        );
    }
    let tensors = Tensors { usable: model.tensors, ..Tensors::default() };
    let mut checkpoint = Checkpoint::new(config, tensors, Naming::Gguf);
    (checkpoint.sampling, checkpoint.text) = (sampling, text);
    checkpoint.sentences = pooling.and_then(SentenceSettings::of_code);
    Ok(checkpoint)
}

/// One file's metadata and tensors, with no meaning given to them.
pub fn read_container(path: &Path) -> Result<(Map<String, Value>, HashMap<String, Tensor>)> {
    Container::parse(&Bytes::map(path)?).map(|file| (file.metadata, file.tensors))
}

/// A file name of the form `stem-00001-of-00003.gguf`.
#[derive(Clone, Copy)]
pub struct Shard<'a> {
    pub stem: &'a str,
    pub number: u16,
    pub count: u16,
}

impl<'a> Shard<'a> {
    pub fn parse(file_name: &'a str) -> Option<Self> {
        let (rest, count) = file_name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        Some(Self { stem, number: number.parse().ok()?, count: count.parse().ok()? })
    }

    pub fn file_name(self) -> String {
        format!("{}-{:05}-of-{:05}.gguf", self.stem, self.number, self.count)
    }
}
