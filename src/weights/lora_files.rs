//! Reads a LoRA adapter from a PEFT folder, or from llama.cpp's GGUF.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::{
    checkpoint::Tensors,
    config::is_neutral,
    folder, gguf,
    lora::{Adapter, AdapterScale},
    tensor::Tensor,
};

const PEFT_CONFIG: &str = "adapter_config.json";
const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
/// PEFT's settings for variants of LoRA whose arithmetic is another.
const OTHER_KINDS: [&str; 8] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "fan_in_fan_out",
    "layer_replication",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];
/// With these values of `init_lora_weights`, PEFT changes the base model before it adds the adapter.
const CHANGING_INITS: [&str; 6] = ["astra", "pissa", "olora", "corda", "loftq", "lora_ga"];

impl Adapter {
    /// `path` is a GGUF, a PEFT folder, or one of that folder's two files.
    pub fn open(path: &Path, strength: f32) -> Result<Self> {
        ensure!(path.exists(), "no such file or folder");
        let is_in_folder = [PEFT_CONFIG, PEFT_WEIGHTS].iter().any(|name| path.ends_with(name));
        let path = path.parent().filter(|_| is_in_folder).unwrap_or(path);
        if path.is_file() {
            Self::open_gguf(path, strength)
        } else {
            Self::open_peft(path, strength)
        }
    }

    fn open_gguf(path: &Path, strength: f32) -> Result<Self> {
        let (keys, tensors) = gguf::read_container(path)?;
        let text = |key| keys.get(key).and_then(Value::as_str);
        ensure!(text("adapter.type") == Some("lora"), "this GGUF is not a LoRA adapter");
        const ALORA: &str = "adapter.alora.invocation_tokens";
        ensure!(!keys.contains_key(ALORA), "key {ALORA}: activated LoRA is not supported");
        let alpha = keys.get("adapter.lora.alpha").and_then(Value::as_f64).unwrap_or(0.0) as f32;
        Ok(Self {
            architecture: Some(text("general.architecture").unwrap_or_default().to_owned()),
            scale: AdapterScale { strength, alpha, is_rank_stabilized: false },
            factors: pair_up(tensors, [".lora_a", ".lora_b"], str::to_owned)?,
        })
    }

    fn open_peft(path: &Path, strength: f32) -> Result<Self> {
        let config = folder::read_json(path, PEFT_CONFIG)?;
        let config = config.context(format!("this folder has no {PEFT_CONFIG}"))?;
        let scale = peft_scale(&config, strength).context(PEFT_CONFIG)?;
        let mut tensors = Tensors::default();
        folder::read_shard(&path.join(PEFT_WEIGHTS), &mut tensors).context(PEFT_WEIGHTS)?;
        if let Some((name, kind)) = tensors.of_other_types.iter().min() {
            bail!("tensor {name:.120}: type {kind} is not supported");
        }
        let base = |module: &str| {
            folder::unwrap_name(module.trim_start_matches("base_model.model.")) + ".weight"
        };
        let factors = pair_up(tensors.usable, [".lora_A.weight", ".lora_B.weight"], base)?;
        Ok(Self { architecture: None, scale, factors })
    }
}

fn peft_scale(config: &Map<String, Value>, strength: f32) -> Result<AdapterScale> {
    let get = |key| config.get(key).unwrap_or(&Value::Null);
    ensure!(
        get("peft_type") == "LORA",
        "peft_type {:.80} is not supported",
        get("peft_type").to_string()
    );
    for key in OTHER_KINDS {
        let is_empty = get(key).as_object().is_some_and(Map::is_empty);
        ensure!(is_empty || is_neutral(get(key), &false.into()), "{key} is not supported");
    }
    let init = get("init_lora_weights").as_str().unwrap_or_default().to_lowercase();
    ensure!(
        !CHANGING_INITS.iter().any(|kind| init.starts_with(kind)),
        "init_lora_weights {init:.80} is not supported; have PEFT convert the adapter to plain LoRA"
    );
    // 8 is PEFT's default.
    let alpha = config.get("lora_alpha").map_or(Some(8.0), Value::as_f64);
    let alpha = alpha.context("lora_alpha is not a number")? as f32;
    let strength = if alpha == 0.0 { 0.0 } else { strength };
    Ok(AdapterScale { strength, alpha, is_rank_stabilized: get("use_rslora") == true })
}

/// `endings` are those of the names of `A` and `B`. `base` turns the rest into the changed matrix's name.
fn pair_up(
    mut tensors: HashMap<String, Tensor>,
    endings: [&str; 2],
    base: impl Fn(&str) -> String,
) -> Result<HashMap<String, [Tensor; 2]>> {
    let stems = Vec::from_iter(
        tensors.keys().filter_map(|name| name.strip_suffix(endings[0])).map(str::to_owned),
    );
    let mut factors = HashMap::new();
    for stem in stems {
        let [a, b] = endings.map(|ending| {
            let tensor = tensors.remove(&format!("{stem}{ending}"));
            tensor.with_context(|| format!("tensor {stem:.120}{ending} is missing"))
        });
        factors.insert(base(&stem), [a?, b?]);
    }
    if let Some(name) = tensors.keys().min() {
        bail!("tensor {name:.120} is not supported: only pairs of low-rank matrices are");
    }
    ensure!(!factors.is_empty(), "the adapter holds no tensors");
    Ok(factors)
}
