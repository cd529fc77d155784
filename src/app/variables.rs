//! Environment variables of llama-server and vLLM that none of our flags reads directly. Each has
//! the fate of its flag.

use std::env;

use anyhow::{Result, anyhow, bail};
use clap::CommandFactory;

use super::{
    flags::Flags,
    llama_server::{Fate, Setting},
    switch::switch,
};

const PREFIX: &str = "LLAMA_ARG_";
const NEGATIVE_PREFIX: &str = "LLAMA_ARG_NO_";

struct Variable {
    name: String,
    value: String,
    /// `None` if llama-server does not know it either.
    fate: Option<Fate>,
}

/// The settings that variables make under other names, each as a long flag's name and its value.
pub fn under_other_names() -> Result<Vec<(&'static str, String)>> {
    let setting = |Variable { value, fate, .. }| {
        let Some(Fate::Means(ours)) = fate else { return None };
        let (flag, fixed) = ours.split_once('=').map_or((ours, value), |(f, v)| (f, v.to_owned()));
        Some((flag.trim_start_matches('-'), fixed))
    };
    Ok(read()?.into_iter().filter_map(setting).collect())
}

/// The variables that are set and have no effect. Fails if one must not be ignored.
pub fn ignored() -> Result<Vec<String>> {
    let mut ignored = Vec::new();
    for Variable { name, fate, .. } in read()? {
        match fate {
            Some(Fate::Means(_)) => {}
            Some(Fate::Ignored) => ignored.push(name),
            Some(Fate::Refused(remedy)) => bail!("{name} is not supported; {remedy}"),
            None => ignored.push(format!("{name} (unknown)")),
        }
    }
    Ok(ignored)
}

/// Sorted by name, so that the environment's order does not decide between two names of a setting.
fn read() -> Result<Vec<Variable>> {
    let (command, mut variables) = (Flags::command(), Vec::new());
    for (name, value) in env::vars_os().filter(|(_, value)| !value.is_empty()) {
        let is_ours = command.get_arguments().any(|flag| flag.get_env() == Some(&name));
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        if !is_ours && (name.starts_with(PREFIX) || Setting::find(&name).is_some()) {
            let fate = fate(&name, &value)?;
            variables.push(Variable { name: name.into(), value: value.into(), fate });
        }
    }
    variables.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(variables)
}

/// A switch that is off means its opposite: `LLAMA_ARG_UI=0` is `LLAMA_ARG_NO_UI=1`.
fn fate(name: &str, value: &str) -> Result<Option<Fate>> {
    let opposite = match name.strip_prefix(NEGATIVE_PREFIX) {
        Some(rest) => format!("{PREFIX}{rest}"),
        None => name.replacen(PREFIX, NEGATIVE_PREFIX, 1),
    };
    let is_switch = |setting: &Setting| setting.values() == 0 && !setting.may_take_switch();
    Ok(match (Setting::find(name), Setting::find(&opposite).filter(is_switch)) {
        (None, None) => None,
        (Some(setting), _) if !is_switch(&setting) => Some(setting.fate),
        (if_on, if_off) => {
            let is_on = switch(value).map_err(|problem| anyhow!("{name}: {problem}"))?;
            Some((if is_on { if_on } else { if_off }).map_or(Fate::Ignored, |setting| setting.fate))
        }
    })
}
