//! GGUF metadata, restated in the terms that the rest of the program uses for every format.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::weights::{
    config::RawConfig,
    dialect::{Dialect, FindDialect},
    tensor::Tensor,
};

/// Keys under the architecture's prefix, and their names in `config.json`. Of two with the same
/// name, the later one wins.
const CONFIG_KEYS: &[(&str, &str)] = &[
    ("vocab_size", "vocab_size"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("nextn_predict_layers", "num_nextn_predict_layers"),
    ("rope.dimension_count", "qk_rope_head_dim"),
    ("rope.freq_base", "rope_theta"),
    ("leading_dense_block_count", "first_k_dense_replace"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_count", "n_routed_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
    ("rope.scaling.type", "rope_scaling.type"),
    ("rope.scale_linear", "rope_scaling.factor"),
    ("rope.scaling.factor", "rope_scaling.factor"),
    ("rope.scaling.original_context_length", "rope_scaling.original_max_position_embeddings"),
    ("rope.scaling.attn_factor", "rope_scaling.magnitude_factor"),
    ("rope.scaling.yarn_attn_factor", "rope_scaling.attention_factor"),
    ("rope.scaling.yarn_ext_factor", "rope_scaling.yarn_ext_factor"),
    ("rope.scaling.yarn_beta_fast", "rope_scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope_scaling.beta_slow"),
    ("rope.scaling.yarn_truncate", "rope_scaling.truncate"),
    // Most families support none of the rest. They are listed so that a model which sets one is refused.
    ("rope.scaling.alpha", "rope_scaling.alpha"),
    ("attention.causal", "is_causal"),
    ("attention.clamp_kqv", "clip_qkv"),
    ("attention.max_alibi_bias", "alibi"),
    ("attention.scale", "attention_multiplier"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.temperature_scale", "llama_4_scaling"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("embedding_scale", "embedding_multiplier"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("hidden_activation", "hidden_activation"),
    ("logit_scale", "logit_scale"),
    ("residual_scale", "residual_multiplier"),
    ("router_logit_softcapping", "router_logit_softcapping"),
    ("swiglu_clamp", "swiglu_limit"),
    ("swiglu_clamp_exp", "swiglu_limit"),
    ("swiglu_clamp_shexp", "swiglu_limit"),
    ("use_parallel_residual", "use_parallel_residual"),
];

/// llama.cpp takes a zero for these to mean that they are not set.
const UNSET_BY_ZERO: [&str; 6] = [
    "expert_weights_scale",
    "rope.scale_linear",
    "rope.scaling.factor",
    "embedding_scale",
    "logit_scale",
    "residual_scale",
];

/// Keys under `general.sampling`, and their names in a request.
const SAMPLING_KEYS: &[(&str, &str)] = &[
    ("sequence", "samplers"),
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("xtc_probability", "xtc_probability"),
    ("xtc_threshold", "xtc_threshold"),
    ("penalty_last_n", "repeat_last_n"),
    ("penalty_repeat", "repeat_penalty"),
    ("mirostat", "mirostat"),
    ("mirostat_tau", "mirostat_tau"),
    ("mirostat_eta", "mirostat_eta"),
];

/// `config.json`'s name for a key such as `llama.context_length`.
pub fn config_name(key: &str, dialect: &Dialect) -> Option<&'static str> {
    let (prefix, key) = key.split_once('.')?;
    let is_json_object =
        ["rope_scaling", "rope_parameters", "quantization_config"].contains(&prefix);
    CONFIG_KEYS
        .iter()
        .chain(dialect.gguf_keys)
        .find(|(own, _)| *own == key && !is_json_object)
        .map(|&(_, name)| name)
}

pub struct Metadata {
    keys: Map<String, Value>,
    pub architecture: String,
    pub dialect: &'static Dialect,
    asked_for: RefCell<HashSet<String>>,
}

impl Metadata {
    pub fn new(keys: Map<String, Value>, find_dialect: FindDialect) -> Result<Self> {
        let mut metadata = Self {
            keys,
            architecture: String::new(),
            dialect: &Dialect::USUAL,
            asked_for: RefCell::default(),
        };
        metadata.architecture = metadata.required("general.architecture")?;
        metadata.dialect = find_dialect(&metadata.architecture);
        const ROTATION: &str = "prism.hadamard.version";
        ensure!(!metadata.has(ROTATION), "key {ROTATION}: rotated weights are not supported");
        Ok(metadata)
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.asked_for.borrow_mut().insert(key.to_owned());
        self.keys.get(key)
    }

    pub fn was_asked_for(&self, key: &str) -> bool {
        self.asked_for.borrow().contains(key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.get(key).map(T::deserialize).transpose().with_context(|| format!("key {key}"))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("key {key} is missing"))
    }

    /// A setting may be an array with a value for each layer, and a zero where it does not apply. This
    /// gives the one value that is not zero. If there are several, it gives the array, which no family accepts.
    fn for_all_layers(&self, key: &str) -> Option<&Value> {
        let whole = self.get(key)?;
        let Value::Array(layers) = whole else { return Some(whole) };
        let mut values = layers.iter().filter(|value| value.as_f64() != Some(0.0));
        let first = values.next()?;
        Some(if values.all(|value| value == first) { first } else { whole })
    }

    fn own(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// The `config.json` that this file was converted from.
    pub fn config(&self, tensors: &HashMap<String, Tensor>) -> Result<RawConfig> {
        // llama.cpp scales linearly where a file gives a factor and no type.
        let mut config = json!({
            "model_type": self.architecture,
            "rope_scaling": {"type": "linear", "factor": 1, "magnifies_scores": true},
            "tie_word_embeddings": !tensors.contains_key("output.weight"),
            "rope_interleave": self.dialect.gguf_rope_interleave,
        });
        if let Some(Value::Array(tokens)) = self.get("tokenizer.ggml.tokens") {
            config["vocab_size"] = json!(tokens.len());
        }
        let mut spellings = HashMap::new();
        for &(key, name) in CONFIG_KEYS.iter().chain(self.dialect.gguf_keys) {
            let is_set =
                |value: &&Value| !UNSET_BY_ZERO.contains(&key) || value.as_f64() != Some(0.0);
            if let Some(value) = self.for_all_layers(&self.own(key)).filter(is_set) {
                *name.split('.').fold(&mut config, |object, step| &mut object[step]) =
                    value.clone();
                spellings.insert(name.to_owned(), self.own(key));
            }
        }
        for &list in self.dialect.gguf_lists {
            if let Some(values) = self.get(&self.own(list)) {
                config[list] = values.clone();
            }
        }

        let count = |key| self.optional::<u64>(&self.own(key));
        let blocks = count("block_count")?.unwrap_or(0);
        spellings.insert("num_hidden_layers".to_owned(), self.own("block_count"));
        let layers = blocks.saturating_sub(count("nextn_predict_layers")?.unwrap_or(0));
        // `block_count` should include the MTP heads. Some files declare a head that they lack, and count
        // only the trunk's layers.
        let has =
            |role| tensors.keys().any(|name| name.starts_with(&format!("blk.{layers}.{role}")));
        config["num_hidden_layers"] =
            json!(if has("") && !has("nextn.") { blocks } else { layers });

        // In a file with `_mla` keys, those hold the heads' real widths, and the plain keys hold the latent's.
        let [key, value] = [
            ["attention.key_length_mla", "attention.key_length"],
            ["attention.value_length_mla", "attention.value_length"],
        ]
        .map(|[own, plain]| anyhow::Ok(count(own)?.filter(|&width| width > 0).or(count(plain)?)));
        let rotated = count("rope.dimension_count")?.unwrap_or(0);
        config["qk_nope_head_dim"] = json!(key?.and_then(|width| width.checked_sub(rotated)));
        config["v_head_dim"] = json!(value?);
        config["scoring_func"] = match count("expert_gating_func")? {
            None | Some(0) => Value::Null,
            Some(1) => json!("softmax"),
            Some(2) => json!("sigmoid"),
            Some(other) => json!(other.to_string()),
        };
        // A GGUF has no key for `mscale`, which llama.cpp takes to be 1.
        if config["rope_scaling"].get("mscale_all_dim").is_some() {
            config["rope_scaling"]["mscale"] = json!(1);
        }
        let tenth: Option<f64> = self.optional(&self.own("rope.scaling.yarn_log_multiplier"))?;
        if let Some(tenth) = tenth.filter(|_| config.get("kv_lora_rank").is_some()) {
            config["rope_scaling"]["mscale"] = json!(tenth * 10.0);
            config["rope_scaling"]["mscale_all_dim"] = json!(tenth * 10.0);
        }
        let mut config = RawConfig::new(config, "metadata");
        config.spellings = spellings;
        Ok(config)
    }

    pub fn sampling(&self) -> Result<Map<String, Value>> {
        let mut sampling = Map::new();
        for (key, name) in SAMPLING_KEYS {
            sampling.extend(
                self.optional(&format!("general.sampling.{key}"))?
                    .map(|value| (name.to_string(), value)),
            );
        }
        Ok(sampling)
    }
}
