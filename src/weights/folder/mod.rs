//! A checkpoint from a Hugging Face model folder.

mod files;
mod generation;
mod modules;
mod multimodal;
mod settings;
mod shards;
mod text;

use std::path::Path;

use anyhow::{Context, Result};

pub use self::{
    files::{read_json, read_text},
    multimodal::unwrap_name,
    settings::CONFIG,
    shards::{SHARD_INDEX, read_shard, shard_names},
};
use self::{
    generation::{Generation, token_ids},
    settings::{FolderSettings, GENERATION_CONFIG},
    text::{
        ADDED_TOKENS, CHAT_TEMPLATE, DEFAULT_TEMPLATE, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG,
        TOKENIZER_JSON, TOKENIZER_MODEL, TOOL_TEMPLATE, WORD_PIECES,
    },
};
use super::{
    checkpoint::{Checkpoint, Naming},
    config::RawConfig,
    dialect::FindDialect,
    fp8,
    overrides::KeyOverride,
    vocabulary::TextAssets,
};

/// Every file that is read besides the weights.
pub const SMALL_FILES: [&str; 15] = [
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_JSON,
    TOKENIZER_MODEL,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    DEFAULT_TEMPLATE,
    TOOL_TEMPLATE,
    SHARD_INDEX,
    WORD_PIECES,
    modules::MODULES,
    modules::POOLING,
    modules::TRANSFORMER,
];

pub fn open(
    folder: &Path,
    overrides: &[KeyOverride],
    find_dialect: FindDialect,
) -> Result<Checkpoint> {
    let settings = FolderSettings::read(folder, overrides, find_dialect)?;
    let dialect = find_dialect(settings.config["model_type"].as_str().unwrap_or_default());
    let Generation { sampling, max_tokens, banned_tokens, stop_strings } =
        generation::read(&settings.generation).context(settings.generation_file)?;
    let mut tensors = shards::read(folder, settings.config["tie_word_embeddings"] == true)?;
    if settings.is_multimodal {
        multimodal::unwrap_tensors(&mut tensors);
    }
    let rename = |(name, tensor): (String, _)| ((dialect.rename_folder_tensor)(&name), tensor);
    tensors.usable = tensors.usable.into_iter().map(rename).collect();
    let end_tokens = [&settings.config, &settings.generation]
        .into_iter()
        .flat_map(|file| token_ids(&file["eos_token_id"]))
        .collect();
    let text = settings
        .tokenizer
        .and_then(|tokenizer| text::read(folder, &tokenizer, settings.forbids_bos));
    let text = text.map(|text| TextAssets { end_tokens, banned_tokens, stop_strings, ..text });
    let mut config = RawConfig::new(settings.config, CONFIG);
    config.invented = settings.invented;
    fp8::check_method(&config)?;
    let mut checkpoint =
        Checkpoint::new(config, tensors, Naming::HuggingFace(dialect.tensor_names));
    (checkpoint.sampling, checkpoint.max_tokens, checkpoint.text) = (sampling, max_tokens, text);
    checkpoint.sentences = modules::read(folder);
    Ok(checkpoint)
}
