//! Models from a Hugging Face hub, kept in the cache that its own clients use:
//! `models--owner--repo/{refs/main, blobs/<etag>, snapshots/<commit>/<file>}`.

mod choose;
mod client;

use std::{
    env, fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use self::{
    choose::{Choice, choose},
    client::{Client, Listing},
};
use super::folder;

/// Which model of a repository is wanted.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// `owner/repo` or `owner/repo:quant`.
    pub name: &'a str,
    pub file: Option<&'a str>,
    pub token: Option<&'a str>,
    pub offline: bool,
}

/// Downloads what the cache lacks and returns the model's path in it. When the hub does not
/// answer, a complete cached copy is used.
pub fn fetch(wanted: Wanted) -> Result<PathBuf> {
    let (name, quant) =
        wanted.name.split_once(':').map_or((wanted.name, None), |(n, q)| (n, Some(q)));
    ensure!(
        name.split('/').count() == 2 && stays_inside(name),
        "expected owner/repo or owner/repo:quant"
    );
    let home = hub_home()?;
    let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
    let root = cache.join(format!("models--{}", name.replace('/', "--")));
    let repository = Repository { root, quant, file: wanted.file };
    if wanted.offline {
        return repository.cached().context("offline, and not in the cache");
    }
    let saved_token = fs::read_to_string(home.join("token")).ok();
    let token = wanted.token.or(saved_token.as_deref()).map(str::trim).filter(|t| !t.is_empty());
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
    let client = Client::new(&endpoint, name, token);
    match client.list() {
        Ok(listing) => repository.download(&client, &listing),
        Err(error) => match repository.cached() {
            Ok(path) => {
                tracing::warn!("{error:#}; using the cached copy of {name}");
                Ok(path)
            }
            Err(_) => Err(error),
        },
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn hub_home() -> Result<PathBuf> {
    let user_cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let user_cache = user_cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").map(PathBuf::from).or(user_cache.map(|c| c.join("huggingface")));
    home.context("there is no home folder to download into; set HF_HOME")
}

/// Names from the network become paths, and must not lead out of the cache.
fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|c| matches!(c, Component::Normal(_)))
}

struct Repository<'a> {
    root: PathBuf,
    quant: Option<&'a str>,
    file: Option<&'a str>,
}

impl Repository<'_> {
    fn snapshot(&self, commit: &str) -> Result<PathBuf> {
        ensure!(stays_inside(commit), "{commit:?} is not a revision");
        Ok(self.root.join("snapshots").join(commit))
    }

    fn download(&self, client: &Client, listing: &Listing) -> Result<PathBuf> {
        let get =
            |name: &str| self.download_file(client, &listing.commit, name).context(name.to_owned());
        let path = self.gather(&listing.commit, &listing.files, get)?;
        let main = self.root.join("refs/main");
        // A complete cache may be read-only.
        if fs::read_to_string(&main).ok().as_ref() != Some(&listing.commit) {
            fs::create_dir_all(self.root.join("refs"))?;
            fs::write(main, &listing.commit)?;
        }
        Ok(path)
    }

    /// From the latest known revision, or else from any other.
    fn cached(&self) -> Result<PathBuf> {
        let complete_in = |commit: &str| {
            let files = files_under(&self.snapshot(commit)?)?;
            self.gather(commit, &files, |name| anyhow::bail!("{name} is missing"))
        };
        complete_in(fs::read_to_string(self.root.join("refs/main"))?.trim()).or_else(|error| {
            let mut others = fs::read_dir(self.root.join("snapshots"))?.flatten();
            others.find_map(|entry| complete_in(entry.file_name().to_str()?).ok()).ok_or(error)
        })
    }

    /// Chooses a model among `files`, and calls `get` for each file of it that is not here yet.
    fn gather(
        &self,
        commit: &str,
        files: &[String],
        get: impl Fn(&str) -> Result<()>,
    ) -> Result<PathBuf> {
        let snapshot = self.snapshot(commit)?;
        let need = |name: &str| {
            ensure!(stays_inside(name), "{name:?} is not a file name");
            if snapshot.join(name).exists() { Ok(()) } else { get(name) }
        };
        match choose(files, self.quant, self.file)? {
            Choice::Gguf(shards) => {
                shards.iter().try_for_each(|name| need(name))?;
                Ok(snapshot.join(&shards[0]))
            }
            Choice::Folder => {
                let small =
                    files.iter().filter(|name| folder::SMALL_FILES.contains(&name.as_str()));
                small.into_iter().try_for_each(|name| need(name))?;
                folder::shard_names(&snapshot)?.iter().try_for_each(|name| need(name))?;
                Ok(snapshot)
            }
        }
    }

    fn download_file(&self, client: &Client, commit: &str, name: &str) -> Result<()> {
        let remote = client.describe(commit, name)?;
        ensure!(stays_inside(&remote.etag), "{:?} is not an entity tag", remote.etag);
        let blob = self.root.join("blobs").join(&remote.etag);
        let link = self.snapshot(commit)?.join(name);
        for folder in [&blob, &link].into_iter().filter_map(|path| path.parent()) {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
        }
        // A second server that starts on the same model waits here, then finds the blob.
        let lock = fs::File::create(self.root.join(".download.lock"))?;
        lock.lock()?;
        if !blob.exists() {
            let partial = blob.with_added_extension("incomplete");
            client.download(&remote, &partial)?;
            fs::rename(partial, &blob)?;
        }
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        let up = "../".repeat(2 + name.matches('/').count());
        #[cfg(unix)]
        std::os::unix::fs::symlink(format!("{up}blobs/{}", remote.etag), link)?;
        #[cfg(not(unix))]
        fs::hard_link(blob, link)?;
        Ok(())
    }
}

fn files_under(folder: &Path) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_dir() {
            files.extend(files_under(&entry.path())?.iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    Ok(files)
}
