//! The defaults for fields that a request leaves out.

use anyhow::{Result, anyhow, ensure};
use serde_json::{Map, Value};

use super::{
    flags::{Flags, positive, seconds},
    model::Model,
};
use crate::{
    api::{Body, Defaults},
    sampler_fields::LayeredSettings,
};

/// An encoder has no `model` here, and no use for most of these.
pub fn for_requests(flags: &Flags, model: Option<&Model>) -> Result<Defaults> {
    Ok(Defaults {
        sampler: model.map(|model| sampler(flags, model)).transpose()?.unwrap_or_default(),
        max_tokens: flags
            .n_predict
            .try_into()
            .ok()
            .or(model.and_then(|model| model.checkpoint.max_tokens))
            .unwrap_or(usize::MAX),
        max_output_tokens: flags.max_output_tokens.map_or(usize::MAX, |most| most.get() as usize),
        fields: fields(flags),
        template_variables: template_variables(flags),
        reasoning_format: flags.reasoning_format,
        reasoning_budget: positive(flags.reasoning_budget),
        quotes_control_tokens: !flags.parse_special,
        reuse_prefix: flags.cache_prompt && !flags.no_cache_prompt,
        infill_tokens: flags.batch_size.get() as usize,
        keep_alive: seconds(flags.sse_ping_interval),
    })
}

fn fields(flags: &Flags) -> Vec<(&'static str, Value)> {
    let stops =
        Vec::from_iter(flags.reverse_prompt.iter().filter(|stop| !stop.is_empty()).cloned());
    let effort = flags.reasoning_effort.as_str();
    let fields = [
        (!stops.is_empty()).then(|| ("stop", stops.into())),
        flags.ignore_eos.then(|| ("ignore_eos", true.into())),
        flags.special.then(|| ("skip_special_tokens", false.into())),
        // Of a request's ways to give an effort, this one yields to the others, and sets a budget
        // without turning reasoning on.
        (!["default", "auto", "none"].contains(&effort))
            .then(|| ("output_config.effort", effort.into())),
    ];
    fields.into_iter().flatten().collect()
}

fn template_variables(flags: &Flags) -> Map<String, Value> {
    let mut variables = flags.chat_template_kwargs.clone().unwrap_or_default();
    let mut set = |name: &str, value: Value| variables.insert(name.to_owned(), value);
    let effort = flags.reasoning_effort.as_str();
    if !["default", "auto"].contains(&effort) {
        set("reasoning_effort", effort.into());
    }
    let has_no_room = flags.reasoning_budget == 0 || effort == "none";
    if let Some(thinks) = flags.reasoning.or(has_no_room.then_some(false)) {
        set("enable_thinking", thinks.into());
    }
    // Templates have no common name for this choice. These are the ones that llama-server sets.
    if let Some(keeps) = flags.reasoning_preserve {
        for name in ["preserve_reasoning", "preserve_thinking"] {
            set(name, keeps.into());
        }
        for name in ["clear_thinking", "truncate_history_thinking", "drop_thinking"] {
            set(name, (!keeps).into());
        }
    }
    variables
}

/// The flags beat the model's file, which beats what its makers recommend for the family.
pub fn sampler(flags: &Flags, model: &Model) -> Result<LayeredSettings> {
    let mut sampler = LayeredSettings::default();
    let recommended = toml::from_str(model.family.sampling.unwrap_or_default())?;
    for layer in [recommended, model.checkpoint.sampling.clone()] {
        let blame = |problem: String| anyhow!("{}: {problem}", model.typed);
        let fields = Body::new(layer).read().map_err(|error| blame(error.error.message))?;
        sampler = sampler.overlay(fields).map_err(|error| blame(error.to_string()))?;
    }
    let vocabulary = model.config.vocabulary;
    for &(token, bias) in &flags.logit_bias {
        ensure!(
            token.index() < vocabulary,
            "--logit-bias: token {} is outside the vocabulary of {vocabulary}",
            token.0
        );
        sampler.settings.logit_bias.push((token, bias));
    }
    sampler
        .overlay_flags(flags.sampler.clone())
        .map_err(|error| anyhow!("the sampler flags: {error}"))
}
