//! A folder's safetensors files.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, bail};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::Value;

use super::files::read_json;
use crate::{
    quant::Format,
    weights::{
        checkpoint::Tensors,
        tensor::{Bytes, Tensor},
    },
};

pub const SHARD_INDEX: &str = "model.safetensors.index.json";
const SINGLE_SHARD: &str = "model.safetensors";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// The weight files. As in Transformers, a single file beats an index that was left beside it.
pub fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    let index = read_json(folder, SHARD_INDEX)?.filter(|_| !folder.join(SINGLE_SHARD).exists());
    let Some(index) = index else { return Ok([SINGLE_SHARD.to_owned()].into()) };
    let files = index.get("weight_map").and_then(Value::as_object);
    let files = files.context(format!("{SHARD_INDEX}: no weight_map"))?;
    Ok(files.values().filter_map(Value::as_str).map(str::to_owned).collect())
}

pub fn read(folder: &Path, is_tied: bool) -> Result<Tensors> {
    let mut tensors = Tensors::default();
    for name in shard_names(folder)? {
        read_shard(&folder.join(&name), &mut tensors).context(format!("shard {name}"))?;
    }
    let usable = &mut tensors.usable;
    // A model that was saved without its LM head has no `model.` before its names.
    if usable.contains_key("embed_tokens.weight") {
        let with_prefix = |name| if name == HEAD { name } else { format!("model.{name}") };
        *usable = usable.drain().map(|(name, tensor)| (with_prefix(name), tensor)).collect();
    }
    if is_tied
        && !usable.contains_key(EMBEDDING)
        && let Some(shared) = usable.remove(HEAD)
    {
        usable.insert(EMBEDDING.to_owned(), shared);
    }
    Ok(tensors)
}

pub fn read_shard(path: &Path, tensors: &mut Tensors) -> Result<()> {
    let file = Bytes::map(path)?;
    let (header_len, header) = match SafeTensors::read_metadata(&file) {
        Err(
            SafeTensorError::MetadataIncompleteBuffer
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::HeaderTooSmall,
        ) => bail!(
            "the file is cut off or damaged: its length does not match its header; is the download finished?"
        ),
        header => header.context("not a safetensors file")?,
    };
    let data = size_of::<u64>() + header_len;
    for (name, info) in header.tensors() {
        let mut bytes = file.slice(data + info.data_offsets.0..data + info.data_offsets.1);
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            Dtype::F8_E4M3 if !name.ends_with("_scale_inv") => Format::Fp8,
            Dtype::F64 => {
                let narrow = |&wide| (f64::from_le_bytes(wide) as f32).to_le_bytes();
                bytes = Vec::from_iter(bytes.as_chunks().0.iter().flat_map(narrow)).into();
                Format::F32
            }
            other => {
                tensors.of_other_types.insert(name, other.to_string());
                continue;
            }
        };
        tensors.usable.insert(name, Tensor { format, shape: info.shape.clone(), bytes });
    }
    Ok(())
}
