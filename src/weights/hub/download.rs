//! Downloads one revision's files into the cache.
//!
//! The cheap checks come first, so that a model that cannot be served is refused before its weights
//! arrive: `config.json`, the free disk space, and then the weight files' headers (see `preview`).
//!
//! Each file is written to `blobs/<hash>.incomplete`. If an earlier run left that file behind, its
//! bytes are hashed again and only the rest is requested. The complete file is checked against the
//! hub's SHA-256, if the hub gave one, and is then renamed and linked into the snapshot.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

use super::{
    cache::{RepoCache, inside},
    choose::{self, ModelFiles},
    client::{Client, RemoteFile, hex},
    preview,
};
use crate::{progress, weights::folder};

const BUFFER_BYTES: usize = 256 << 10;

/// Fails if the model at a path cannot be served. It must not depend on the values of weights,
/// since it is also run on previews, in which they are zero.
pub type Check<'a> = &'a dyn Fn(&Path) -> Result<Room>;

/// How well a model fits in the machine's memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    Ample,
    Tight,
}

pub struct Download<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a RepoCache,
    pub commit: &'a str,
    pub snapshot: &'a Path,
    pub check: Check<'a>,
}

/// Given the header of each weight file, fails if the model cannot be served.
type Verdict<'a> = &'a dyn Fn(&[(&RemoteFile, Vec<u8>)]) -> Result<()>;

impl Download<'_> {
    /// Gets what the snapshot lacks of the chosen model, and returns the model's path.
    pub fn model(&self, choice: &ModelFiles, listed: &[String]) -> Result<PathBuf> {
        let mut small_files = Vec::new();
        if *choice == ModelFiles::Folder {
            small_files = choose::small_files(listed);
            if !small_files.iter().all(|name| self.has(name)) {
                self.files(&[folder::CONFIG.to_owned()], None)?;
                self.check_config()?;
                self.files(&small_files, None)?;
            }
        }
        let verdict = |headers: &[(&RemoteFile, Vec<u8>)]| {
            // If no preview can be written, the check is skipped, and any fault shows when the
            // model is loaded.
            let preview = preview::with_headers(self.snapshot, &small_files, headers);
            preview.map_or(Ok(()), |folder| (self.check)(&choice.path_in(folder.path())?).map(drop))
        };
        self.files(&choice.weights_in(self.snapshot)?, Some(&verdict))?;
        choice.path_in(self.snapshot)
    }

    /// Checks `config.json` alone, and fails only if something in it is "not supported". Other
    /// errors may be due to the missing tensors; a real one comes up again when the headers are
    /// checked.
    fn check_config(&self) -> Result<()> {
        let Ok(preview) = preview::with_config(self.snapshot) else { return Ok(()) };
        match (self.check)(preview.path()) {
            Err(error) if format!("{error:#}").contains("not supported") => Err(error),
            _ => Ok(()),
        }
    }

    fn has(&self, name: &str) -> bool {
        inside(self.snapshot, name).is_ok_and(|path| path.exists())
    }

    /// Brings the named files into the snapshot. If there is a `verdict`, it checks the files' headers
    /// before the first byte is stored.
    fn files(&self, names: &[String], verdict: Option<Verdict>) -> Result<()> {
        names.iter().try_for_each(|name| inside(self.snapshot, name).map(drop))?;
        if names.iter().all(|name| self.has(name)) {
            return Ok(());
        }
        let describe =
            |name: &String| self.client.describe(self.commit, name).context(name.clone());
        let files: Vec<_> = names.iter().map(describe).collect::<Result<_>>()?;

        // Each blob's lock is an open file. All servers lock in the order of the blobs' names, so
        // that they cannot deadlock.
        let _ = rlimit::increase_nofile_limit(1024 + files.len() as u64);
        let blobs = BTreeMap::from_iter(files.iter().map(|file| (&file.blob, file)));
        let _locks = Vec::from_iter(blobs.into_values().map(|file| self.cache.lock(file)));

        let is_missing = |file: &&RemoteFile| !self.has(&file.name) && !self.cache.has_blob(file);
        let missing = Vec::from_iter(files.iter().filter(is_missing));
        let kept = |file: &RemoteFile| self.cache.partial(file).metadata().map_or(0, |m| m.len());
        let lacking = missing.iter().map(|file| file.bytes.saturating_sub(kept(file)));
        self.cache.make_room(lacking.fold(0, u64::saturating_add))?;

        // An interrupted download passed the verdict when it began.
        let mut begun = None;
        if let (Some(verdict), [first, ..]) = (verdict, &missing[..])
            && missing.iter().all(|file| kept(file) == 0)
        {
            begun = Some(self.judge(&files, first, verdict)?);
        }
        for (index, file) in missing.iter().enumerate() {
            let task = match missing.len() {
                1 => "downloading".to_owned(),
                count => format!("downloading file {} of {count}", index + 1),
            };
            if !self.cache.has_blob(file) {
                self.blob(file, begun.take(), &task).context(file.name.clone())?;
            }
            self.cache.link(file, self.snapshot)?;
        }
        files.iter().try_for_each(|file| self.cache.link(file, self.snapshot))
    }

    /// Reads each file's header and asks the `verdict`. Returns a reader of the whole of `first`,
    /// which goes on with the connection that read its header.
    fn judge<'a>(
        &'a self,
        files: &'a [RemoteFile],
        first: &'a RemoteFile,
        verdict: Verdict,
    ) -> Result<Box<dyn Read + 'a>> {
        let _task = progress::announce("checking the model's headers");
        let read = |file: &'a RemoteFile, stream: &mut dyn Read| -> Result<_> {
            Ok((file, preview::read_header(&file.name, stream).context(file.name.clone())?))
        };
        let others = files.iter().filter(|file| file.name != first.name);
        let mut headers: Vec<_> = others
            .map(|file| read(file, &mut self.client.stream(file, 0)))
            .collect::<Result<_>>()?;
        let mut stream = self.client.stream(first, 0);
        let (_, header) = read(first, &mut stream)?;
        headers.push((first, header.clone()));
        verdict(&headers)?;
        Ok(Box::new(io::Cursor::new(header).chain(stream)))
    }

    /// Downloads one file, and once more if its hash is wrong. `begun` is an open reader of the
    /// whole file.
    fn blob(
        &self,
        file: &RemoteFile,
        mut begun: Option<Box<dyn Read + '_>>,
        task: &str,
    ) -> Result<()> {
        let partial = self.cache.partial(file);
        tracing::info!("downloading {} ({:.1} MB)", file.name, file.bytes as f64 / 1e6);
        for is_last_try in [false, true] {
            let sha256 = self.complete(file, &partial, begun.take(), task)?;
            if file.sha256.as_ref().is_none_or(|expected| *expected == sha256) {
                break;
            }
            fs::remove_file(&partial)?;
            if is_last_try {
                bail!(
                    "the download was damaged twice: it does not have the SHA-256 that the hub gives"
                );
            }
            tracing::warn!("{} is damaged; downloading it again", file.name);
        }
        match fs::rename(partial, self.cache.blob(file)) {
            Err(error) if !self.cache.has_blob(file) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Appends the missing bytes to `partial`, and returns the SHA-256 of the whole file.
    fn complete(
        &self,
        remote: &RemoteFile,
        partial: &Path,
        begun: Option<Box<dyn Read + '_>>,
        task: &str,
    ) -> Result<String> {
        let cannot_write = || format!("cannot write {}", partial.display());
        // Not opened in append mode, in which Windows could not truncate it.
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(partial);
        let file = file.with_context(cannot_write)?;
        if file.metadata()?.len() > remote.bytes {
            file.set_len(0).with_context(cannot_write)?;
        }
        let kept = if begun.is_some() { 0 } else { file.metadata()?.len() };
        let mut hash = Sha256::new();
        let bar = progress::begin("checking what was downloaded earlier", kept, "{percent}%");
        pump((&file).take(kept), &mut hash, &bar, |_| Ok(()))?;
        drop(bar);

        let counts = "{decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
        let bar = progress::begin(task.to_owned(), remote.bytes, counts).with_position(kept);
        bar.reset_eta();
        let source = begun.unwrap_or_else(|| Box::new(self.client.stream(remote, kept)));
        pump(source, &mut hash, &bar, |bytes| (&file).write_all(bytes).with_context(cannot_write))
            .context("the download stopped, and will resume at the next start")?;
        drop(bar);

        let _task = progress::announce("writing the download to disk");
        match file.sync_all() {
            // Some network file systems do not support syncing.
            Err(error)
                if !matches!(
                    error.kind(),
                    io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput
                ) =>
            {
                Err(error).with_context(cannot_write)
            }
            _ => Ok(hex(&hash.finalize())),
        }
    }
}

/// Passes `source` to `keep` and hashes it on the way, which saves a second pass over the file.
fn pump(
    mut source: impl Read,
    hash: &mut Sha256,
    bar: &ProgressBar,
    mut keep: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = source.read(&mut buffer)? {
        keep(&buffer[..count])?;
        hash.update(&buffer[..count]);
        bar.inc(count as u64);
    }
    Ok(())
}
