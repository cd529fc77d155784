//! The API keys that the operator gave. If there is any sign that a key was meant but none arrived,
//! the server refuses to start, so that it never runs open by mistake.

use std::{env, sync::LazyLock};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::flags::Flags;
use crate::{
    api::{ApiKey, ApiKeys},
    weights::read_text,
};

/// The variables that set keys, and near misses of their names.
static KEY_VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = "(?i)^(LLAMA(_?CPP|_SERVER)?|XINGSERVE|VLLM)(_ARG)?_API_?KEYS?(_FILE)?$";
    Regex::new(pattern).expect("it is a regex")
});
/// What is left of a key when no shell or templating tool filled it in. Anyone could guess it.
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|^(\$(env:)?[A-Z_][A-Z0-9_]*|%\w+%|["']+)$"#;
    Regex::new(pattern).expect("it is a regex")
});

/// Empty only if nobody asked for a key.
pub fn read(flags: &Flags) -> Result<Vec<ApiKey>> {
    let mut keys = Vec::new();
    // The file comes first, so that a key that is given in both ways keeps its name.
    if let Some(path) = &flags.api_key_file {
        let from_file = read_text(path).and_then(|text| checked(text.lines().map(key_and_name)));
        keys = from_file.with_context(|| path.display().to_string())?;
        ensure!(!keys.is_empty(), "{}: the file holds no key", path.display());
    }
    keys.extend(checked(flags.api_key.iter().map(|key| (key.as_str(), ""))).context("api-key")?);
    if keys.is_empty() {
        const REMEDY: &str = "give a key, or remove the setting to serve without one";
        ensure!(flags.api_key.is_empty(), "api-key is empty; {REMEDY}");
        let is_for_keys = |name: &str| KEY_VARIABLE.is_match(name);
        match env::vars_os().find(|(name, _)| name.to_str().is_some_and(is_for_keys)) {
            Some((name, value)) if value.is_empty() => {
                bail!("{} is empty; {REMEDY}", name.display())
            }
            Some((name, _)) => {
                bail!("{} is not read; use LLAMA_API_KEY or LLAMA_ARG_API_KEY_FILE", name.display())
            }
            None => {}
        }
    }
    Ok(keys)
}

/// Puts the key file's present keys in force, unless it has become unusable.
pub fn reread(flags: &Flags, keys: &ApiKeys) {
    if flags.api_key_file.is_none() {
        return tracing::warn!("SIGHUP changes nothing, because there is no --api-key-file");
    }
    match read(flags) {
        Ok(new) => {
            keys.replace(new);
            tracing::info!("reread the key file");
            log_names(keys);
        }
        Err(error) => {
            let cause = format!("{error:#}");
            tracing::error!(cause, "the key file is unusable, so the old keys stay in force");
        }
    }
}

/// In the order in which the keys were given, which tells whose digest is whose.
pub fn log_names(keys: &ApiKeys) {
    let names = Vec::from_iter(keys.names().into_iter().map(|name| name.0));
    tracing::info!(names = names.join(", "), "API keys in force");
}

/// The name is the line's comment, which starts at a `#` that begins the line or follows whitespace.
fn key_and_name(line: &str) -> (&str, &str) {
    let starts_comment =
        |&at: &usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    let comment = line.match_indices('#').map(|(at, _)| at).find(starts_comment);
    comment.map_or((line, ""), |at| (&line[..at], &line[at + 1..]))
}

fn checked<'a>(given: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Vec<ApiKey>> {
    let given = given.map(|(key, name)| (key.trim(), name.trim()));
    let check = |(key, name)| {
        ensure!(
            !PLACEHOLDER.is_match(key),
            "a key looks like a variable that was not expanded; write the key itself, or set LLAMA_API_KEY"
        );
        Ok(ApiKey::new(key, name))
    };
    given.filter(|(key, _)| !key.is_empty()).map(check).collect()
}
