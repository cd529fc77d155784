//! Downloads models from a Hugging Face hub or a mirror, into the cache that `huggingface_hub`
//! uses.
//!
//! [`fetch`] lists the files of the repository's `main` (`client`), picks those of the wanted model
//! (`choose`), and downloads what the cache lacks (`download`). If any of that fails, or the new
//! revision cannot be served, it falls back on a complete revision from the cache.

mod address;
mod cache;
mod choose;
mod client;
mod download;
mod environment;
mod listing;
mod preview;
mod proxy;
mod retry;
mod smaller;
mod transport;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use self::{
    cache::{RepoCache, inside},
    choose::{ModelFiles, ModelFilter},
    client::{Client, Listing},
    download::{Check, Download},
    transport::Transport,
};
pub use self::{
    download::Room,
    listing::{Cached, cached},
    smaller::TooLarge,
};
use super::locate::files_under;
use crate::progress;

/// How long a failing request may be retried. It outlasts the five minutes after which the hub
/// resets its rate limits.
const RETRY_LIMIT: Duration = Duration::from_secs(15 * 60);
const RETRY_LIMIT_WITH_A_CACHED_COPY: Duration = Duration::from_secs(3);

/// The model that the user asked for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// `owner/repo` or `owner/repo:quant`.
    pub name: &'a str,
    pub file: Option<&'a str>,
    pub token: Option<&'a str>,
    pub offline: bool,
}

/// Downloads what the cache lacks, and returns the model's path in it.
pub fn fetch(wanted: Wanted, check: Check) -> Result<PathBuf> {
    let (repository, quant) = wanted.name.split_once(':').unwrap_or((wanted.name, ""));
    // The error does not quote the name, which may be a URL with a password.
    ensure!(
        repository.split('/').count() == 2 && inside(Path::new(""), repository).is_ok(),
        "-hf takes owner/repo or owner/repo:quant"
    );
    // `:latest`, Ollama's tag for the default, counts as no quant.
    let quant = Some(quant).filter(|quant| !["", "latest"].contains(quant));
    let filter = ModelFilter { quant, file: wanted.file };
    fetch_from(repository, filter, wanted, check).map_err(|error| {
        // The errors of `check` name the model already.
        let is_named = error.to_string() == wanted.name;
        if is_named { error } else { error.context(wanted.name.to_owned()) }
    })
}

fn fetch_from(
    repository: &str,
    filter: ModelFilter,
    wanted: Wanted,
    check: Check,
) -> Result<PathBuf> {
    let cache = RepoCache::of(repository)?;
    let snapshots = cache.snapshots();
    let copies =
        Vec::from_iter(snapshots.iter().filter_map(|snapshot| complete_in(snapshot, filter)));
    // A single copy needs no check: there is no other to prefer, and loading it will report any
    // fault.
    let best_copy = || match &copies[..] {
        [only] => Some(only.clone()),
        several => several.iter().find(|path| check(path).is_ok()).or(several.first()).cloned(),
    };
    if wanted.offline || environment::is_on("TRANSFORMERS_OFFLINE") {
        let path =
            best_copy().with_context(|| format!("offline, and not in {}", cache.root.display()))?;
        tracing::info!("offline; using {}", path.display());
        return Ok(path);
    }
    let current = || -> Result<PathBuf> {
        let _task = progress::announce("asking the hub");
        let transport = Transport::new(environment::endpoint()?, environment::token(wanted.token));
        let retry_limit =
            if copies.is_empty() { RETRY_LIMIT } else { RETRY_LIMIT_WITH_A_CACHED_COPY };
        let client = Client { transport, repository, retry_limit };
        let Listing { commit, files } = client.list()?;
        let snapshot = cache.snapshot(&commit)?;
        let is_cached = |name: &str| {
            snapshots.iter().any(|snapshot| inside(snapshot, name).is_ok_and(|path| path.exists()))
        };
        let choice = filter.choose(&files, is_cached)?;
        if let ModelFiles::Gguf(shards) = &choice {
            tracing::info!("using {} from {repository}", shards[0]);
        }
        let download = Download {
            client: &client,
            cache: &cache,
            commit: &commit,
            snapshot: &snapshot,
            check,
        };
        let path = download.model(&choice, &files).map_err(|mut error| {
            if let Some(too_large) = error.downcast_mut::<TooLarge>() {
                too_large.smaller_model = download.smaller_model(&files);
            }
            error
        })?;
        if copies.iter().any(|copy| !copy.starts_with(&snapshot)) {
            check(&path)?;
        }
        if let Err(error) = cache.set_main(&commit) {
            tracing::warn!("cannot note the revision in {}: {error}", cache.root.display());
        }
        Ok(path)
    };
    current().or_else(|error| {
        let Some(path) = best_copy() else { return Err(error) };
        tracing::warn!("{error:#}; using the cached copy of {repository}, {}", path.display());
        Ok(path)
    })
}

/// The wanted model's path, if the snapshot has all of its weights.
fn complete_in(snapshot: &Path, filter: ModelFilter) -> Option<PathBuf> {
    let files = files_under(snapshot).ok()?;
    let choice = filter.choose(&files, |_| true).ok()?;
    let is_complete = choice.weights_in(snapshot).ok()?.iter().all(|name| files.contains(name));
    choice.path_in(snapshot).ok().filter(|_| is_complete)
}
