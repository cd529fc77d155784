//! A folder's three files of settings, with Transformers' defaults and the user's overrides.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::{files::read_json, generation, multimodal, text};
use crate::weights::{
    dialect::{Dialect, FindDialect},
    gguf,
    overrides::KeyOverride,
};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";

/// Other names that Transformers accepts for a key.
const ALIASES: [(&str, &str); 2] =
    [("num_local_experts", "n_routed_experts"), ("num_experts", "n_routed_experts")];

pub struct FolderSettings {
    pub config: Value,
    /// `generation_config.json`. Older folders keep its settings in `config.json`.
    pub generation: Value,
    pub generation_file: &'static str,
    /// `tokenizer_config.json`. An error in it is put off until the tokenizer is needed.
    pub tokenizer: Result<Value>,
    /// Keys of `config` that only an override has set.
    pub invented: BTreeSet<String>,
    /// Whether the user has said to add no BOS, even if `tokenizer.json` does.
    pub forbids_bos: bool,
    /// Whether `config` is that of a text model inside a larger one.
    pub is_multimodal: bool,
}

fn model_type(config: &Map<String, Value>) -> &str {
    config.get("model_type").and_then(Value::as_str).unwrap_or_default()
}

impl FolderSettings {
    pub fn read(
        folder: &Path,
        overrides: &[KeyOverride],
        find_dialect: FindDialect,
    ) -> Result<Self> {
        let mut config = read_json(folder, CONFIG)?.context("the folder has no config.json")?;
        let is_multimodal = find_dialect(model_type(&config)).is_multimodal
            && multimodal::unwrap_config(&mut config);
        let (generation, generation_file) = match read_json(folder, GENERATION_CONFIG)? {
            Some(generation) => (generation, GENERATION_CONFIG),
            None => (config.clone(), CONFIG),
        };
        for (alias, key) in ALIASES {
            config.extend(config.get(alias).cloned().map(|value| (key.to_owned(), value)));
        }
        let dialect = find_dialect(model_type(&config));
        if let Value::Object(defaults) = (dialect.config_defaults)(model_type(&config)) {
            for (key, value) in defaults {
                config.entry(key).or_insert(value);
            }
        }
        let mut settings = Self {
            config: config.into(),
            generation: generation.into(),
            generation_file,
            tokenizer: text::read_settings(folder).map(Value::from),
            invented: BTreeSet::new(),
            forbids_bos: false,
            is_multimodal,
        };
        for (key, value) in overrides {
            settings
                .set(key, value.clone(), dialect)
                .with_context(|| format!("--override-kv {key}"))?;
        }
        Ok(settings)
    }

    /// `key` is a key of one of the three files, or its name in a GGUF.
    fn set(&mut self, key: &str, value: Value, dialect: &Dialect) -> Result<()> {
        let key =
            gguf::config_name(key, dialect).or(key.strip_prefix("tokenizer.ggml.")).unwrap_or(key);
        if key == "eos_token_id" {
            self.config[key] = value.clone();
        }
        if generation::is_key(key) {
            self.generation[key] = value;
        } else if text::is_key(key) {
            self.forbids_bos |= key == "add_bos_token" && value == false;
            if let Ok(tokenizer) = &mut self.tokenizer {
                tokenizer[key] = value;
            }
        } else {
            self.set_in_config(key, value)?;
        }
        Ok(())
    }

    /// RoPE's settings are in `rope_scaling` or, since Transformers 5, in `rope_parameters`. An override
    /// goes to whichever the file uses.
    fn set_in_config(&mut self, key: &str, value: Value) -> Result<()> {
        let has_members =
            |key: &&str| self.config[key].as_object().is_some_and(|members| !members.is_empty());
        let rope = ["rope_scaling", "rope_parameters"]
            .into_iter()
            .find(has_members)
            .unwrap_or("rope_scaling");
        let (outer, key) = match key.split_once('.') {
            None if key == "rope_theta" => (Some(rope), key),
            None => (None, key),
            Some(("rope_scaling" | "rope_parameters", "type")) => (Some(rope), "rope_type"),
            Some(("rope_scaling" | "rope_parameters", key)) => (Some(rope), key),
            Some((outer, key)) => (Some(outer), key),
        };
        let object = match outer {
            Some(outer) => &mut self.config[outer],
            None => &mut self.config,
        };
        ensure!(object.is_object() || object.is_null(), "{CONFIG} has no such object");
        if object.get(key).is_none() {
            self.invented.insert(outer.map_or(key.to_owned(), |outer| format!("{outer}.{key}")));
        }
        object[key] = value;
        Ok(())
    }
}
