//! Reads llama-server's INI file of presets. A section is a model, `[*]` is for all of them, and a key is
//! a flag's long or short name or its variable.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, Command, CommandFactory};

use super::{
    flags::{Flags, ListedModel},
    hints,
    llama_server::{Fate, Setting},
    switch::switch,
};

const FOR_ALL: &str = "*";
/// Keys that llama-server has only in this file, and that have no effect here.
const IGNORED_KEYS: [&str; 3] = ["version", "stop-timeout", "dedup-cache-models"];

/// By a flag's long name: the argument that sets it, or none for a switch that is off.
type Section = BTreeMap<String, Option<String>>;

/// `others` are the models that are offered elsewhere, to which `[*]` applies too.
pub fn read(text: &str, others: &[String]) -> Result<Vec<ListedModel>> {
    let (command, mut current) = (Flags::command(), None);
    let mut sections =
        BTreeMap::from_iter(others.iter().map(|name| (name.clone(), Section::new())));
    for (line, number) in text.lines().zip(1..) {
        let line = without_comment(line).trim();
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            current = Some(name.trim());
            sections.entry(name.trim().to_owned()).or_default();
        } else if !line.is_empty() {
            let mut add = || {
                let (key, value) =
                    line.split_once('=').context("expected [name] or key = value")?;
                let Some((flag, argument)) = setting(&command, key.trim(), unquoted(value.trim()))?
                else {
                    return Ok(());
                };
                let section = current.context("a setting must follow a model's [name], or [*]")?;
                sections.entry(section.to_owned()).or_default().insert(flag, argument);
                anyhow::Ok(())
            };
            add().with_context(|| format!("line {number}"))?;
        }
    }
    let for_all = sections.remove(FOR_ALL).unwrap_or_default();
    let listed = |(name, own): (String, Section)| {
        let merged = Section::from_iter(for_all.clone().into_iter().chain(own));
        ListedModel { name, arguments: merged.into_values().flatten().collect() }
    };
    Ok(sections.into_iter().map(listed).collect())
}

/// A comment starts a line or follows whitespace, so a path may hold `#` and `;`.
fn without_comment(line: &str) -> &str {
    let starts_comment =
        |&at: &usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    &line[..line
        .match_indices([';', '#'])
        .map(|(at, _)| at)
        .find(starts_comment)
        .unwrap_or(line.len())]
}

fn unquoted(value: &str) -> &str {
    let inside =
        |quote| value.strip_prefix(quote)?.strip_suffix(quote).filter(|rest| !rest.contains(quote));
    inside('"').or(inside('\'')).unwrap_or(value)
}

/// `None` for a key that has no effect.
fn setting(command: &Command, key: &str, value: &str) -> Result<Option<(String, Option<String>)>> {
    let dashed = key.trim_start_matches('-').replace('_', "-");
    let is_named = |flag: &&Arg| {
        let longs = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
        longs
            .map(str::to_owned)
            .chain(flag.get_short().map(String::from))
            .any(|name| name == dashed)
            || flag.get_env().is_some_and(|name| name == key)
    };
    let is_on = || switch(value).map_err(|problem| anyhow!("{key}: {problem}"));
    if let Some((flag, long)) =
        command.get_arguments().find(is_named).and_then(|flag| Some((flag, flag.get_long()?)))
    {
        let argument = match flag.get_action().takes_values() {
            true => Some(format!("--{long}={value}")),
            false => is_on()?.then(|| format!("--{long}")),
        };
        return Ok(Some((long.to_owned(), argument)));
    }
    let theirs = [format!("--{dashed}"), format!("-{dashed}"), key.to_owned()]
        .iter()
        .find_map(|name| Setting::find(name));
    match theirs.map(|setting| (setting.fate, setting.values())) {
        Some((Fate::Means(ours), _)) => match ours.split_once('=') {
            Some((ours, fixed)) if is_on()? => setting(command, ours, fixed),
            Some(_) => Ok(None),
            None => setting(command, ours, value),
        },
        Some((Fate::Refused(remedy), values)) if values > 0 || is_on()? => {
            bail!("{key} is not supported; {remedy}")
        }
        None if !IGNORED_KEYS.contains(&key) => {
            bail!("unknown key {key:?}; {}", hints::for_flag(key, command))
        }
        _ => Ok(None),
    }
}
