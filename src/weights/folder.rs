//! A checkpoint from a Hugging Face model folder.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::{Map, Value};

use super::{
    Checkpoint, Naming,
    tensor::{Bytes, Tensor, refuse_lfs_pointer},
    vocabulary::{Piece, PieceKind, TextAssets, Vocabulary, read_sentencepiece},
};
use crate::{quant::Format, token::TokenId};

pub const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER_JSON: &str = "tokenizer.json";
const TOKENIZER_MODEL: &str = "tokenizer.model";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";
const SINGLE_SHARD: &str = "model.safetensors";

/// Every file that is read besides the weights.
pub const SMALL_FILES: [&str; 7] = [
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_JSON,
    TOKENIZER_MODEL,
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
    SHARD_INDEX,
];

/// Keys of `generation_config.json`, and their names in a request. These are the ones that
/// conversion carries into a GGUF, so both forms of a model sample alike.
const SAMPLING_KEYS: [(&str, &str); 5] = [
    ("temperature", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "repeat_penalty"),
];

pub fn open(folder: &Path) -> Result<Checkpoint> {
    let config = read_json(folder, CONFIG)?.context("the folder has no config.json")?;
    let generation = read_json(folder, GENERATION_CONFIG)?.unwrap_or_default();
    let mut tensors = HashMap::new();
    for name in shard_names(folder)? {
        tensors.extend(read_shard(&folder.join(&name)).context(format!("shard {name}"))?);
    }
    let sampling: Map<String, Value> = SAMPLING_KEYS
        .iter()
        .filter_map(|(key, name)| Some((name.to_string(), generation.get(key)?.clone())))
        .collect();
    let text = read_text_assets(folder, &config, &generation);
    Ok(Checkpoint { config, sampling, text, tensors, naming: Naming::HuggingFace, narrows: false })
}

/// The weight files, by the index where there is one.
pub fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    let Some(index) = read_json(folder, SHARD_INDEX)? else {
        return Ok([SINGLE_SHARD.to_owned()].into());
    };
    let files = index["weight_map"].as_object().context(format!("{SHARD_INDEX}: no weight_map"))?;
    Ok(files.values().filter_map(Value::as_str).map(str::to_owned).collect())
}

/// A text file as an editor may have saved it: Python, too, reads CRLF as a newline.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)?;
    refuse_lfs_pointer(text.as_bytes())?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn read_if_present(folder: &Path, name: &'static str) -> Result<Option<String>> {
    let path = folder.join(name);
    path.exists().then(|| read_text(&path).context(name)).transpose()
}

fn read_json(folder: &Path, name: &'static str) -> Result<Option<Value>> {
    read_if_present(folder, name)?.map(|text| serde_json::from_str(&text).context(name)).transpose()
}

fn read_shard(path: &Path) -> Result<Vec<(String, Tensor)>> {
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
    let locate = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let offset = size_of::<u64>() + header_len + info.data_offsets.0;
        let format = match info.dtype {
            Dtype::F8_E4M3 if !name.ends_with("_scale_inv") => {
                let bytes = file.slice(offset..offset + info.data_offsets.1 - info.data_offsets.0);
                return Ok((
                    name,
                    Tensor { format: Format::Fp8, shape: info.shape.clone(), bytes },
                ));
            }
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => bail!(
                "tensor {name}: type {other} is not supported (F32, F16, BF16 and F8_E4M3 are)"
            ),
        };
        Ok((name, Tensor::locate(&file, offset, format, info.shape.clone())?))
    };
    header.tensors().into_iter().map(locate).collect()
}

/// A value that is given either alone or as a list.
fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A token that is given either as its text or as an object with options.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

fn read_text_assets(folder: &Path, config: &Value, generation: &Value) -> Result<TextAssets> {
    let settings = read_json(folder, TOKENIZER_CONFIG)?.unwrap_or_default();
    let vocabulary = if let Some(json) = read_if_present(folder, TOKENIZER_JSON)? {
        Vocabulary::Json(json)
    } else {
        let path = folder.join(TOKENIZER_MODEL);
        ensure!(path.exists(), "the folder has neither {TOKENIZER_JSON} nor {TOKENIZER_MODEL}");
        let (mut pieces, dummy_prefix) = Bytes::map(&path)
            .and_then(|file| read_sentencepiece(&file))
            .context(TOKENIZER_MODEL)?;
        mark_special_tokens(&mut pieces, &settings);
        Vocabulary::SentencePiece { pieces, dummy_prefix }
    };
    let is_default = |template: &&Value| template.is_string() || template["name"] == "default";
    let inline_template = one_or_many(&settings["chat_template"]).iter().find(is_default);
    let inline_template = inline_template.and_then(|t| t.as_str().or(t["template"].as_str()));
    let end_tokens = [config, generation].into_iter().flat_map(|c| one_or_many(&c["eos_token_id"]));
    let is_llama = config["model_type"] == "llama" && !matches!(vocabulary, Vocabulary::Json(_));
    Ok(TextAssets {
        vocabulary,
        bos_token: token_text(&settings["bos_token"]).map(str::to_owned),
        eos_token: token_text(&settings["eos_token"]).map(str::to_owned),
        add_bos: settings["add_bos_token"].as_bool().unwrap_or(is_llama),
        end_tokens: end_tokens.filter_map(Value::as_u64).map(|id| TokenId(id as u32)).collect(),
        chat_template: read_if_present(folder, CHAT_TEMPLATE)?
            .or(inline_template.map(str::to_owned)),
    })
}

/// A SentencePiece model knows no special tokens: `tokenizer_config.json` names them, and may
/// append new ones.
fn mark_special_tokens(pieces: &mut Vec<Piece>, settings: &Value) {
    let added = &settings["added_tokens_decoder"];
    while let Some(text) = token_text(&added[pieces.len().to_string()]) {
        pieces.push(Piece { text: text.to_owned(), score: 0.0, kind: PieceKind::Special });
    }
    let named = [
        "bos_token",
        "eos_token",
        "pad_token",
        "additional_special_tokens",
        "extra_special_tokens",
    ];
    let special: BTreeSet<&str> = (named.iter().flat_map(|key| one_or_many(&settings[key])))
        .chain(added.as_object().into_iter().flat_map(Map::values))
        .filter_map(token_text)
        .collect();
    for piece in pieces.iter_mut().filter(|piece| special.contains(piece.text.as_str())) {
        piece.kind = PieceKind::Special;
    }
}
