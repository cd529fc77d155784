//! The environment variables of `huggingface_hub` (`HF_HOME`, `HF_ENDPOINT` and so on), with the
//! meanings and defaults that it gives them.

use std::{env, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use regex::{Captures, Regex};

use super::address::{Address, HUB};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub struct AccessToken {
    pub secret: String,
    /// Whether `hf auth login` saved it. Such a token is meant for the hub itself, and not for a
    /// mirror.
    pub is_saved_login: bool,
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn is_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
}

pub fn timeout(name: &str) -> Duration {
    let given =
        variable(name).and_then(|text| Duration::try_from_secs_f64(text.parse().ok()?).ok());
    given.filter(|time| !time.is_zero()).unwrap_or(DEFAULT_TIMEOUT).min(LONGEST_TIMEOUT)
}

pub fn endpoint() -> Result<Address> {
    let text = variable("HF_ENDPOINT").unwrap_or_else(|| HUB.to_owned());
    let endpoint = Address::parse(&text).context("HF_ENDPOINT")?;
    // An unescaped `/` in a password would make the user's name pass for the host.
    ensure!(
        endpoint.login.is_some() || !text.contains('@'),
        "HF_ENDPOINT: a user and a password must be percent-encoded"
    );
    Ok(endpoint)
}

pub fn cache_folder() -> Result<PathBuf> {
    let given = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    given.unwrap_or_else(|| Ok(hub_home()?.join("hub")))
}

pub fn token(given: Option<&str>) -> Option<AccessToken> {
    let token = |text: &str, is_saved_login| {
        let secret = text.trim_start_matches('\u{feff}').trim().to_owned();
        (!secret.is_empty()).then_some(AccessToken { secret, is_saved_login })
    };
    let saved = || {
        let file = path("HF_TOKEN_PATH").unwrap_or_else(|| Ok(hub_home()?.join("token")));
        let file = file.ok().filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))?;
        token(&fs::read_to_string(file).ok()?, true)
    };
    (given.and_then(|text| token(text, false)))
        .or_else(|| token(&variable("HUGGING_FACE_HUB_TOKEN")?, false))
        .or_else(saved)
}

fn hub_home() -> Result<PathBuf> {
    path("HF_HOME").unwrap_or_else(|| {
        let user_cache = path("XDG_CACHE_HOME").unwrap_or_else(|| Ok(home()?.join(".cache")));
        Ok(user_cache?.join("huggingface"))
    })
}

fn home() -> Result<PathBuf> {
    env::home_dir().context("there is no home folder; set HF_HOME to a full path")
}

/// The path in a variable, with `~` and `$NAME` expanded. No shell does that for a value in a
/// systemd unit, in a compose file or between single quotes.
fn path(name: &'static str) -> Option<Result<PathBuf>> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(Ok(value.into())) };
    Some(expand_home(expand_variables(text).into()).context(name))
}

fn expand_variables(text: &str) -> String {
    let pattern =
        if cfg!(windows) { r"\$(\w+)|\$\{(\w+)\}|%(\w+)%" } else { r"\$(\w+)|\$\{(\w+)\}" };
    let value = |found: &Captures| {
        let (whole, [name]) = found.extract();
        env::var(name).unwrap_or_else(|_| whole.to_owned())
    };
    Regex::new(pattern).expect("the pattern is a constant").replace_all(text, value).into_owned()
}

fn expand_home(path: PathBuf) -> Result<PathBuf> {
    let mut parts = path.components();
    let Some(user) = parts.next().and_then(|first| first.as_os_str().to_str()?.strip_prefix('~'))
    else {
        return Ok(path);
    };
    let home = home()?;
    ensure!(home.ends_with(user), "the home folder of {user} is not known; give a full path");
    Ok(home.join(parts))
}
