//! The prompt cache's storage on disk: a bounded folder of entries, with one file for each.
//!
//! An entry is a page of the KV cache or a ring, but here its payload is only bytes. One thread
//! writes and another reads, so no caller waits for the disk. Whatever goes wrong with a file, the
//! result is a miss.
//!
//! The folder is the only record, so it survives a kill and several servers may share it. A file's
//! modification time says when it was last used. Each entry is kept a little older than its parent,
//! the page before it, so that eviction takes a prompt's tail before its head.

mod counters;
mod digest;
mod entry;
mod folder;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result};

pub use self::{
    counters::Counters,
    digest::{Digest, ring_key},
    reader::{Found, Lookup, Message, Next},
};
use self::{folder::Folder, reader::Reader, writer::Writer};

/// Dropping it ends all lookups, and waits a moment for the queued writes.
pub struct DiskCache {
    reader: Reader,
    writer: Writer,
    counters: Arc<Counters>,
}

impl DiskCache {
    /// Creates the folder if it is missing, and fails unless it can be listed and written to.
    pub fn check_folder(folder: &Path) -> Result<()> {
        Folder::new(folder, Digest([0; 32])).check()
    }

    /// `fingerprint` stands for all that determines the payloads, besides their keys. Entries with
    /// other fingerprints are never found, but they count towards `most_bytes` and are evicted alike.
    pub fn open(folder: &Path, most_bytes: u64, fingerprint: Digest) -> Result<Self> {
        let (folder, counters) = (Folder::new(folder, fingerprint), Arc::<Counters>::default());
        folder.check()?;
        let start = || -> std::io::Result<Self> {
            let writer = Writer::start(folder.clone(), most_bytes, Arc::clone(&counters))?;
            Ok(Self { reader: Reader::start(folder, Arc::clone(&counters))?, writer, counters })
        };
        start().context("cannot start the prompt cache")
    }

    /// Whether the queue of writes is short enough to take more. `save` itself sets no limit.
    pub fn has_room(&self) -> bool {
        self.writer.has_room()
    }

    /// Queues an entry. Entries are written in order, and one whose `parent` is not on disk by then is
    /// left out, since no lookup could reach it.
    pub fn save(&self, key: Digest, parent: Option<Digest>, payload: Vec<u8>) {
        self.writer.save(key, parent, payload);
    }

    pub fn look_up(&self, lookup: Lookup) -> Found {
        self.reader.look_up(lookup)
    }

    pub fn counters(&self) -> Arc<Counters> {
        Arc::clone(&self.counters)
    }
}
