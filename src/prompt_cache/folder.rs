//! The files of the cache: their names, their times of last use, and how they come and go.
//!
//! The folder may hold other things too. Only a regular file with one of our names is ever counted
//! or removed.

use std::{
    fs::{self, DirBuilder, File, Metadata},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::{digest::Digest, entry};

/// How much older than its parent an entry is kept.
pub const AGE_PER_PAGE: Duration = Duration::from_micros(1);

/// A name is an id in hex and then one of these. A bare digest would not be safe to call ours, since
/// Hugging Face's cache and container registries name their files so.
const ENTRY_SUFFIX: &str = ".xingserve";
const PARTIAL_SUFFIX: &str = ".xingserve-part";
const ID_DIGITS: usize = 64;

/// A partial file that has not grown for this long has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
/// A time further ahead than this comes from a wrong clock, and must not keep its file for ever.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    fingerprint: Digest,
}

pub struct StoredEntry {
    path: PathBuf,
    pub bytes: u64,
    pub last_used: SystemTime,
}

#[derive(Default)]
pub struct Survey {
    /// The least recently used comes first.
    pub entries: Vec<StoredEntry>,
    /// Of the entries and the partial files together.
    pub bytes: u64,
}

impl Folder {
    pub fn new(path: &Path, fingerprint: Digest) -> Self {
        Self { path: path.to_owned(), fingerprint }
    }

    pub fn check(&self) -> Result<()> {
        self.create().context("cannot create the folder")?;
        fs::read_dir(&self.path).context("cannot list the folder")?;
        // The error's own text would name the probe, which means nothing to the user.
        let probe =
            self.partial_file(self.fingerprint).map_err(|error| io::Error::from(error.kind()));
        probe.map(drop).context("cannot write to the folder")
    }

    /// A folder that exists keeps its permissions.
    pub fn create(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.path)
    }

    pub fn path_of(&self, key: Digest) -> PathBuf {
        self.path.join(format!("{}{ENTRY_SUFFIX}", self.id_of(key)))
    }

    /// Judges by the length alone, and removes a file whose length is wrong.
    pub fn has(&self, key: Digest, payload_bytes: usize) -> bool {
        let path = self.path_of(key);
        let Some(metadata) = regular_file(&path) else { return false };
        let is_whole = metadata.len() == entry::file_bytes(payload_bytes);
        if !is_whole {
            _ = fs::remove_file(path);
        }
        is_whole
    }

    /// Removes a file that proves to be wrong, so that the entry can be written again.
    pub fn read(&self, key: Digest, payload_bytes: usize) -> Option<Vec<u8>> {
        let path = self.path_of(key);
        regular_file(&path)?;
        let payload = entry::read(File::open(&path).ok()?, self.id_of(key), payload_bytes).ok()?;
        if payload.is_none() {
            _ = fs::remove_file(path);
        }
        payload
    }

    /// The entry gets its name only once it is whole. A failure leaves no file behind.
    pub fn write(&self, key: Digest, payload: &[u8]) -> io::Result<()> {
        let mut file = self.partial_file(key)?;
        entry::write(file.as_file_mut(), self.id_of(key), payload)?;
        Ok(file.into_temp_path().persist(self.path_of(key))?)
    }

    /// `None` if there is no such entry.
    pub fn last_used(&self, key: Digest) -> Option<SystemTime> {
        regular_file(&self.path_of(key)).as_ref().map(last_used)
    }

    /// If this fails, the entry is merely evicted sooner.
    pub fn mark_used(&self, key: Digest, time: SystemTime) {
        // Windows changes the time only of a file that is open for writing.
        let file = File::options().write(true).open(self.path_of(key));
        _ = file.and_then(|file| file.set_modified(time));
    }

    /// Lists the entries of all servers and models, and removes abandoned partial files.
    pub fn survey(&self) -> io::Result<Survey> {
        let mut survey = Survey::default();
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            let name = file.file_name();
            let Some(suffix) = name.to_str().and_then(after_id) else { continue };
            let Some(metadata) = file.metadata().ok().filter(Metadata::is_file) else { continue };
            let (path, bytes, last_used) = (file.path(), metadata.len(), last_used(&metadata));
            if suffix == ENTRY_SUFFIX {
                survey.entries.push(StoredEntry { path, bytes, last_used });
            } else if !suffix.ends_with(PARTIAL_SUFFIX)
                || (is_abandoned(last_used) && fs::remove_file(path).is_ok())
            {
                continue;
            }
            survey.bytes = survey.bytes.saturating_add(bytes);
        }
        survey.entries.sort_by_key(|entry| entry.last_used);
        Ok(survey)
    }

    fn id_of(&self, key: Digest) -> Digest {
        self.fingerprint.chain(&key.0)
    }

    /// On Unix, only its owner can read it.
    fn partial_file(&self, key: Digest) -> io::Result<NamedTempFile> {
        let prefix = format!("{}.", self.id_of(key));
        tempfile::Builder::new().prefix(&prefix).suffix(PARTIAL_SUFFIX).tempfile_in(&self.path)
    }
}

impl StoredEntry {
    /// Whether the file was removed, and `false` if a lookup has used it since the survey.
    pub fn remove_if_unused(&self) -> io::Result<bool> {
        if last_used(&fs::symlink_metadata(&self.path)?) > self.last_used {
            return Ok(false);
        }
        fs::remove_file(&self.path).map(|()| true)
    }
}

fn regular_file(path: &Path) -> Option<Metadata> {
    fs::symlink_metadata(path).ok().filter(Metadata::is_file)
}

fn last_used(metadata: &Metadata) -> SystemTime {
    let is_believable = |time: &SystemTime| *time <= SystemTime::now() + CLOCK_TOLERANCE;
    metadata.modified().ok().filter(is_believable).unwrap_or(SystemTime::UNIX_EPOCH)
}

fn is_abandoned(last_written: SystemTime) -> bool {
    last_written.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
}

/// The rest of a name that starts with an id.
fn after_id(name: &str) -> Option<&str> {
    let (id, rest) = name.split_at_checked(ID_DIGITS)?;
    id.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')).then_some(rest)
}
