//! `generation_config.json`: how the publisher would have the model sample, and where it stops.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use super::files::one_or_many;
use crate::{token::TokenId, weights::config::is_neutral};

/// These have the same names and meanings in a request. The last five are llama.cpp's, whose
/// converter carries them into a GGUF.
const SAMPLING_KEYS: [&str; 11] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "xtc_probability",
    "xtc_threshold",
    "mirostat",
    "mirostat_tau",
    "mirostat_eta",
];
const OTHER_FOLLOWED_KEYS: [&str; 6] = [
    "do_sample",
    "max_new_tokens",
    "eos_token_id",
    "suppress_tokens",
    "bad_words_ids",
    "stop_strings",
];

/// Decoding options that are not supported, each with the number that turns it off, if there is one.
const UNSUPPORTED: [(&str, Option<u8>); 19] = [
    ("begin_suppress_tokens", None),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0)),
    ("encoder_repetition_penalty", Some(1)),
    ("epsilon_cutoff", Some(0)),
    ("eta_cutoff", Some(0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("guidance_scale", Some(1)),
    ("min_length", Some(0)),
    ("min_new_tokens", Some(0)),
    ("no_repeat_ngram_size", Some(0)),
    ("num_beams", Some(1)),
    ("penalty_alpha", Some(0)),
    ("sequence_bias", None),
    ("token_healing", Some(0)),
    ("top_h", None),
    ("watermarking_config", None),
];

pub struct Generation {
    pub sampling: Map<String, Value>,
    pub max_tokens: Option<usize>,
    pub banned_tokens: Vec<TokenId>,
    pub stop_strings: Vec<String>,
}

pub fn is_key(key: &str) -> bool {
    SAMPLING_KEYS.contains(&key)
        || OTHER_FOLLOWED_KEYS.contains(&key)
        || UNSUPPORTED.iter().any(|(name, _)| *name == key)
}

pub fn token_ids(ids: &Value) -> impl Iterator<Item = TokenId> {
    one_or_many(ids).iter().filter_map(|id| id.as_u64()?.try_into().ok().map(TokenId))
}

pub fn read(settings: &Value) -> Result<Generation> {
    for (key, off) in UNSUPPORTED {
        if !is_neutral(&settings[key], &off.into()) {
            bail!("{key} is not supported; remove it to run the model without it");
        }
    }
    let given = SAMPLING_KEYS.map(|key| (key.to_owned(), settings[key].clone()));
    let mut sampling = Map::from_iter(given.into_iter().filter(|(_, value)| !value.is_null()));
    if settings["do_sample"] == false {
        sampling.insert("temperature".to_owned(), 0.into());
    }
    let bad_words = one_or_many(&settings["bad_words_ids"]);
    ensure!(
        bad_words.iter().all(|word| one_or_many(word).len() <= 1),
        "bad_words_ids of several tokens are not supported; remove them to run the model without them"
    );
    let stop_strings = one_or_many(&settings["stop_strings"]).iter().filter_map(Value::as_str);
    Ok(Generation {
        sampling,
        max_tokens: settings["max_new_tokens"].as_u64().map(|tokens| tokens as usize),
        banned_tokens: bad_words
            .iter()
            .chain([&settings["suppress_tokens"]])
            .flat_map(token_ids)
            .collect(),
        stop_strings: stop_strings.map(str::to_owned).collect(),
    })
}
