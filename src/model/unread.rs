//! Refuses a model that has a setting or a tensor which nothing has read, and which could change
//! its results.
//!
//! Published settings are full of notes about training and tools, so an unread one passes unless it is
//! known to matter. An unread tensor is refused unless it is known to be harmless.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    config::ModelConfig,
    families::family_of,
    loader::Loader,
    rope,
    trunk::{Layers, LmHead, token_matrices},
};
use crate::{
    backend::reference::Reference,
    weights::{Checkpoint, UnreadSetting, is_neutral},
};

/// Suffixes of the names of tensors that repeat what the settings or other tensors say, or that only
/// serve engines which quantise their activations.
const HARMLESS_TENSORS: [&str; 11] = [
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "position_ids",
    "masked_bias",
    "attn_kv_b.weight",
    ".input_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

/// For a setting that changes a transformer's maths, the value with which it changes nothing.
fn neutral_value(key: &str) -> Option<Value> {
    Some(match key {
        "alibi"
        | "attention_bias"
        | "attention_chunk_size"
        | "attention_multiplier"
        | "attn_logit_softcapping"
        | "clip_qkv"
        | "final_logit_softcapping"
        | "llama_4_scaling"
        | "mlp_bias"
        | "query_pre_attn_scalar"
        | "rope_scaling.alpha"
        | "router_logit_softcapping"
        | "sliding_window"
        | "swiglu_limit"
        | "use_parallel_residual"
        | "use_qk_norm" => json!(0),
        "embedding_multiplier"
        | "is_causal"
        | "logit_scale"
        | "logits_scaling"
        | "no_rope_layers"
        | "partial_rotary_factor"
        | "residual_multiplier"
        | "rope_ratio"
        | "rotary_pct" => json!(1),
        "hidden_activation" => json!("silu"),
        "layer_types" => json!("full_attention"),
        // Any other unread RoPE setting is assumed to be a factor, and so harmless only at 1.
        // `finetuned` is only a note on training.
        _ => match key.split_once('.')? {
            ("rope_scaling" | "rope_parameters", member) if member != "finetuned" => json!(1),
            _ => return None,
        },
    })
}

pub fn check_settings(config: &ModelConfig, checkpoint: &Checkpoint) -> Result<()> {
    let unread = checkpoint.unread_settings();
    let windows_are_off = unread.iter().any(|s| s.key == "use_sliding_window" && *s.value == false);
    for UnreadSetting { key, value, spelling, is_invented } in &unread {
        let Some(neutral) = neutral_value(key) else {
            ensure!(!is_invented, "--override-kv {spelling}: the model has no such setting");
            continue;
        };
        let is_idle_window = key == "sliding_window"
            && (windows_are_off
                || value.as_u64().is_some_and(|window| window >= config.context as u64));
        if !is_neutral(value, &neutral) && !is_idle_window {
            let kind = if neutral.is_string() { "str" } else { "int" };
            bail!(
                "{spelling} = {:.80} is not supported; if the model does without it, pass --override-kv {spelling}={kind}:{}",
                value.to_string(),
                neutral.to_string().trim_matches('"'),
            );
        }
    }
    Ok(())
}

/// Runs the loader without moving any weights, so a tensor that is missing, misshapen or left
/// over is named at once.
pub fn check_tensors(config: &ModelConfig, checkpoint: &Checkpoint) -> Result<()> {
    let dry_run = checkpoint.dry_run();
    let top = Loader::new(&Reference, &dry_run, config);
    ensure!(
        top.in_layer(0).has("attn_norm") || !config.has_mtp(checkpoint),
        "this file holds only an MTP head; pass it with -md, and the model with -m"
    );
    token_matrices(&top)?;
    Layers::load(&top, 0..config.layers.len(), || ())?;
    LmHead::load(&top)?;
    // An MTP head changes only speed, so an unread tensor in it is harmless.
    let is_draft =
        |layer: usize| layer >= config.layers.len() && top.in_layer(layer).has("nextn.enorm");
    let mut unread = dry_run.unread_tensors();
    unread.retain(|tensor| {
        !(tensor.is_blank
            || tensor.name == rope::DIVISORS
            || tensor.layer.is_some_and(is_draft)
            || HARMLESS_TENSORS.iter().any(|end| tensor.name.ends_with(end)))
    });
    let names = Vec::from_iter(unread.iter().take(3).map(|tensor| format!("{:.120}", tensor.name)));
    let more = if unread.len() > names.len() {
        format!(" and {} more", unread.len() - names.len())
    } else {
        String::new()
    };
    ensure!(
        unread.is_empty(),
        "a {} model with these settings has no use for tensor {}{more}, so its results would be wrong",
        family_of(checkpoint)?.name,
        names.join(", ")
    );
    Ok(())
}
