//! Holds responses in memory within a bound, and mirrors them in a folder if there is one.
//!
//! When it is full, the key that holds the most bytes loses its least recently used response. So one
//! key cannot push out the conversations of another that uses less.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    io::{self, BufWriter, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::record::{Owner, Record};

/// The name carries the format's version. Each file is a `Record` as JSON.
const FOLDER: &str = "responses-v1";

pub struct ResponseStore {
    most_bytes: usize,
    folder: Option<PathBuf>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    /// By id, each with the `clock` of its last use.
    records: HashMap<String, (Arc<Record>, u64)>,
    bytes: HashMap<Owner, usize>,
    clock: u64,
}

impl ResponseStore {
    /// Reads what an earlier server has left under `parent`.
    pub fn open(most_bytes: usize, parent: Option<&Path>) -> Self {
        let store = Self {
            most_bytes,
            folder: parent.map(|parent| parent.join(FOLDER)),
            held: Mutex::default(),
        };
        store.read_new_files();
        store
    }

    pub fn insert(&self, mut record: Record) {
        if self.most_bytes == 0 {
            return;
        }
        if record.bytes() > self.most_bytes {
            return tracing::warn!(
                "a response is not stored, because it is larger than --responses-size"
            );
        }
        if let Some(Err(error)) = self.folder.as_deref().map(|folder| write(folder, &record)) {
            tracing::warn!("a response is stored only in memory: {error:#}");
            record.is_unsaved = true;
        }
        self.hold([record]);
    }

    /// The owner's records that `is_wanted`, which then count as just used. If there are fewer than `count`,
    /// this also looks for files from another server, such as the one that this one has taken over from.
    pub fn find(
        &self,
        owner: &Owner,
        count: usize,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Vec<Arc<Record>> {
        let search = || {
            let Held { records, clock, .. } = &mut *self.held();
            *clock += 1;
            let own = records
                .values_mut()
                .filter(|(record, _)| record.owner == *owner && is_wanted(record));
            let touch = |(record, used): &mut (Arc<Record>, u64)| {
                *used = *clock;
                Arc::clone(record)
            };
            Vec::from_iter(own.filter(|(record, _)| self.is_current(record)).map(touch))
        };
        let found = search();
        if found.len() < count && self.read_new_files() { search() } else { found }
    }

    pub fn get(&self, owner: &Owner, id: &str) -> Option<Arc<Record>> {
        self.find(owner, 1, |record| record.id == id).pop()
    }

    pub fn remove(&self, record: &Record) -> io::Result<()> {
        self.remove_file(&record.id).map(|()| self.held().remove(&record.id))
    }

    /// Another server that shares the folder may have deleted it.
    fn is_current(&self, record: &Record) -> bool {
        let has_file = |folder: &Path| record.is_unsaved || file_in(folder, &record.id).exists();
        !record.has_expired() && self.folder.as_deref().is_none_or(has_file)
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hold(&self, records: impl IntoIterator<Item = Record>) {
        let mut held = self.held();
        for record in records {
            held.remove(&record.id);
            held.clock += 1;
            *held.bytes.entry(record.owner.clone()).or_default() += record.bytes();
            let used = held.clock;
            held.records.insert(record.id.clone(), (Arc::new(record), used));
        }
        let expired = held.records.iter().filter(|(_, (record, _))| record.has_expired());
        let mut gone = Vec::from_iter(expired.map(|(id, _)| id.clone()));
        gone.iter().for_each(|id| held.remove(id));
        while held.bytes.values().sum::<usize>() > self.most_bytes
            && let Some(id) = held.next_to_go()
        {
            held.remove(&id);
            gone.push(id);
        }
        drop(held);
        gone.iter().for_each(|id| _ = self.remove_file(id));
    }

    /// Returns whether there were any. A file that cannot be read is left alone.
    fn read_new_files(&self) -> bool {
        let entries = self.folder.iter().flat_map(fs::read_dir).flatten().flatten();
        let read = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let id =
                name.strip_suffix(".json").filter(|id| !self.held().records.contains_key(*id))?;
            serde_json::from_slice::<Record>(&fs::read(entry.path()).ok()?)
                .ok()
                .filter(|record| record.id == id)
        };
        let mut records = Vec::from_iter(entries.filter_map(read));
        records.sort_by_key(|record| record.created_at);
        let are_any = !records.is_empty();
        self.hold(records);
        are_any
    }

    fn remove_file(&self, id: &str) -> io::Result<()> {
        match self.folder.as_deref().map(|folder| fs::remove_file(file_in(folder, id))) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

impl Held {
    fn remove(&mut self, id: &str) {
        if let Some((record, _)) = self.records.remove(id) {
            self.bytes.entry(record.owner.clone()).and_modify(|bytes| *bytes -= record.bytes());
        }
    }

    fn next_to_go(&self) -> Option<String> {
        let (owner, _) = self.bytes.iter().max_by_key(|&(_, bytes)| bytes)?;
        let own = self.records.values().filter(|(record, _)| record.owner == *owner);
        Some(own.min_by_key(|(_, used)| used)?.0.id.clone())
    }
}

/// `id` is always one that a server has made, and never a client's.
fn file_in(folder: &Path, id: &str) -> PathBuf {
    folder.join(format!("{id}.json"))
}

/// Only the server's own user can read the file, and it gets its name only once it is whole.
fn write(folder: &Path, record: &Record) -> Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder).with_context(|| folder.display().to_string())?;
    let mut file = BufWriter::new(NamedTempFile::new_in(folder)?);
    serde_json::to_writer(&mut file, record)?;
    file.flush()?;
    file.into_inner()?.persist(file_in(folder, &record.id))?;
    Ok(())
}
