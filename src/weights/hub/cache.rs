//! One repository in the cache that Hugging Face's own clients use:
//! `models--owner--repo/{refs/main, blobs/<hash>, snapshots/<commit>/<file>}`, with a lock for each
//! blob in `.locks/models--owner--repo/<hash>.lock`.

use std::{
    cmp::Reverse,
    fs::{self, File, TryLockError},
    io,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{client::RemoteFile, environment};
use crate::progress;

pub struct RepoCache {
    pub root: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn of(repository: &str) -> Result<Self> {
        let (folder, name) =
            (environment::cache_folder()?, format!("models--{}", repository.replace('/', "--")));
        Ok(Self { root: folder.join(&name), locks: folder.join(".locks").join(name) })
    }

    pub fn snapshot(&self, commit: &str) -> Result<PathBuf> {
        ensure!(!commit.contains('/'), "{commit:?} is not a revision");
        inside(&self.root.join("snapshots"), commit)
    }

    /// The cached snapshots: the one that `refs/main` names, and then the others, newest first.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let main = self.main().and_then(|commit| self.snapshot(&commit).ok());
        let entries = fs::read_dir(self.root.join("snapshots")).into_iter().flatten().flatten();
        let mut snapshots = Vec::from_iter(entries.map(|entry| entry.path()));
        snapshots.sort_by_cached_key(|path| {
            Reverse((Some(path) == main.as_ref(), path.metadata().and_then(|m| m.modified()).ok()))
        });
        snapshots
    }

    fn main(&self) -> Option<String> {
        Some(fs::read_to_string(self.root.join("refs").join("main")).ok()?.trim().to_owned())
    }

    pub fn set_main(&self, commit: &str) -> io::Result<()> {
        if self.main().as_deref() == Some(commit) {
            return Ok(());
        }
        // The file is renamed into place, so that no other process reads half of it.
        let draft = self.root.join(format!("main.{:x}.tmp", fastrand::u64(..)));
        fs::create_dir_all(self.root.join("refs"))?;
        fs::write(&draft, commit)?;
        fs::rename(draft, self.root.join("refs").join("main"))
    }

    pub fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.root.join("blobs").join(&file.blob)
    }

    pub fn has_blob(&self, file: &RemoteFile) -> bool {
        self.blob(file).metadata().is_ok_and(|blob| blob.len() == file.bytes)
    }

    /// The path of a blob until it is complete and checked. An interrupted download resumes from
    /// it.
    pub fn partial(&self, file: &RemoteFile) -> PathBuf {
        self.blob(file).with_added_extension("incomplete")
    }

    /// Creates the blobs' folder, and refuses if `bytes` more would not fit in it.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        let (blobs, remedy) = (self.root.join("blobs"), "set HF_HOME to another place");
        fs::create_dir_all(&blobs).map_err(|error| {
            anyhow::anyhow!("cannot create {}: {error}; {remedy}", blobs.display())
        })?;
        // Some network file systems report no size at all.
        if let Some(disk) = fs4::statvfs(&blobs).ok().filter(|disk| disk.total_space() > 0) {
            ensure!(
                bytes <= disk.available_space(),
                "the download needs {:.2} GB, but the disk of {} has only {:.2} GB free; make room, or {remedy}",
                bytes as f64 / 1e9,
                blobs.display(),
                disk.available_space() as f64 / 1e9,
            );
        }
        Ok(())
    }

    /// Waits for any other process that is downloading this blob. The lock lasts until the file is
    /// dropped.
    ///
    /// If the file system has no locks, the download goes on without one. Two servers then write
    /// the same bytes to the same offsets, which is harmless.
    pub fn lock(&self, file: &RemoteFile) -> Option<File> {
        let path = self.locks.join(&file.blob).with_added_extension("lock");
        fs::create_dir_all(&self.locks).ok()?;
        // Another user's lock file may be read-only, but can still be locked.
        let writable = File::options().write(true).create(true).truncate(false).open(&path);
        let lock = writable.or_else(|_| File::open(&path)).ok()?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let task = format!("waiting for another process to download {}", file.name);
            tracing::info!("{task}");
            let _task = progress::announce(task);
            lock.lock().ok()?;
        }
        Some(lock)
    }

    /// Links a complete blob into `snapshot`, under the file's name in the repository.
    pub fn link(&self, file: &RemoteFile, snapshot: &Path) -> Result<()> {
        let (blob, link) = (self.blob(file), inside(snapshot, &file.name)?);
        if link.exists() {
            return Ok(());
        }
        let folder = link.parent().unwrap_or(snapshot);
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        if link.is_symlink() && !link.exists() {
            fs::remove_file(&link)?;
        }
        let up = file.name.split('/').map(|_| "..");
        let target = PathBuf::from_iter(up.chain(["..", "blobs", &file.blob]));
        // Windows lets few users make symbolic links, and FAT has no links of any kind.
        let linked = symlink(&target, &link)
            .or_else(|_| fs::hard_link(&blob, &link))
            .or_else(|_| if link.exists() { Ok(()) } else { fs::rename(&blob, &link) });
        linked.with_context(|| format!("cannot create {}", link.display()))
    }
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    if environment::is_on("HF_HUB_DISABLE_SYMLINKS") {
        return Err(io::ErrorKind::Unsupported.into());
    }
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}

/// The path of `name` in `folder`. Names from the network must not lead out of the cache.
pub fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = |part: &str| matches!(Path::new(part).components().next(), Some(Component::Normal(first)) if first == part);
    ensure!(name.split('/').all(is_plain), "{name:?} is not a file name");
    Ok(name.split('/').fold(folder.to_owned(), |path, part| path.join(part)))
}
