//! The thread that writes entries, and evicts others first so that the folder stays within its limit.

use std::{
    io::{self, ErrorKind},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::Ordering::Relaxed,
        mpsc::{self, Sender},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use super::{
    counters::Counters,
    digest::Digest,
    entry,
    folder::{AGE_PER_PAGE, Folder, StoredEntry},
};

const MOST_QUEUED_BYTES: u64 = 256 << 20;
/// How long a shutdown waits for the queue.
const DRAIN_TIME: Duration = Duration::from_secs(3);

/// Eviction needs a survey of the folder, so it frees this share of the limit at once.
const EVICTED_SHARE: u64 = 10;
/// Only a survey shows what other servers have written. There is one each time that this share of
/// the limit has been written, so each server can take a shared folder only that far over it.
const UNSURVEYED_SHARE: u64 = 20;
/// A write also starts with a survey if the last one is older than this.
const SURVEY_LIFETIME: Duration = Duration::from_secs(30);

struct Job {
    key: Digest,
    parent: Option<Digest>,
    payload: Vec<u8>,
}

/// The bytes that are queued or being written.
#[derive(Default)]
struct Backlog {
    bytes: Mutex<u64>,
    shrunk: Condvar,
}

impl Backlog {
    fn bytes(&self) -> MutexGuard<'_, u64> {
        self.bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Writer {
    jobs: Sender<Job>,
    backlog: Arc<Backlog>,
}

impl Writer {
    /// Brings the folder within its limit before it returns.
    pub fn start(folder: Folder, most_bytes: u64, counters: Arc<Counters>) -> io::Result<Self> {
        let mut store =
            Store { folder, most_bytes, counters, surveyed: Instant::now(), unsurveyed_bytes: 0 };
        let entries = store.survey()?;
        if !store.fits(0) {
            store.evict(&entries, 0);
        }
        let ((jobs, queue), backlog) = (mpsc::channel::<Job>(), Arc::<Backlog>::default());
        let writer = Self { jobs, backlog: Arc::clone(&backlog) };
        thread::Builder::new().name("cache-writer".to_owned()).spawn(move || {
            for job in queue {
                if let Err(error) = store.save(&job) {
                    store.report(&error);
                }
                *backlog.bytes() -= entry::file_bytes(job.payload.len());
                backlog.shrunk.notify_all();
            }
        })?;
        Ok(writer)
    }

    pub fn has_room(&self) -> bool {
        *self.backlog.bytes() < MOST_QUEUED_BYTES
    }

    pub fn save(&self, key: Digest, parent: Option<Digest>, payload: Vec<u8>) {
        *self.backlog.bytes() += entry::file_bytes(payload.len());
        _ = self.jobs.send(Job { key, parent, payload });
    }

    /// Waits until the queue is empty, or for `longest`.
    pub fn drain(&self, longest: Duration) {
        let backlog = &self.backlog;
        drop(backlog.shrunk.wait_timeout_while(backlog.bytes(), longest, |bytes| *bytes > 0));
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.drain(DRAIN_TIME);
    }
}

/// The writing thread's view of the folder. `counters.bytes` is its estimate of the folder's size.
struct Store {
    folder: Folder,
    most_bytes: u64,
    counters: Arc<Counters>,
    surveyed: Instant,
    unsurveyed_bytes: u64,
}

impl Store {
    fn save(&mut self, Job { key, parent, payload }: &Job) -> io::Result<()> {
        if !self.folder.path.is_dir() {
            self.folder.create()?;
            self.survey()?;
        }
        let used = match parent {
            Some(parent) => {
                self.folder.last_used(*parent).and_then(|time| time.checked_sub(AGE_PER_PAGE))
            }
            None => Some(SystemTime::now()),
        };
        let Some(used) = used else { return Ok(()) };
        // A lookup stops at the first damaged entry. Reading here finds those that lie behind it.
        if self.folder.read(*key, payload.len()).is_none() {
            let bytes = entry::file_bytes(payload.len());
            if !self.make_room(bytes, used)? {
                return Ok(());
            }
            self.folder.write(*key, payload)?;
            self.unsurveyed_bytes += bytes;
            self.counters.bytes.fetch_add(bytes, Relaxed);
            self.counters.written_bytes.fetch_add(bytes, Relaxed);
        }
        self.folder.mark_used(*key, used);
        Ok(())
    }

    /// Whether a new entry fits now. Only entries that were used before it give way to it, so a
    /// prompt that is larger than the limit keeps its head.
    fn make_room(&mut self, bytes: u64, used: SystemTime) -> io::Result<bool> {
        let is_survey_due = self.unsurveyed_bytes >= self.most_bytes / UNSURVEYED_SHARE
            || self.surveyed.elapsed() > SURVEY_LIFETIME;
        if self.fits(bytes) && !is_survey_due {
            return Ok(true);
        }
        let entries = self.survey()?;
        let older = &entries[..entries.partition_point(|entry| entry.last_used < used)];
        let older_bytes = older.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add);
        let would_fit = self.bytes_with(bytes).saturating_sub(older_bytes) <= self.most_bytes;
        if would_fit && !self.fits(bytes) {
            self.evict(older, bytes);
        }
        Ok(self.fits(bytes))
    }

    fn survey(&mut self) -> io::Result<Vec<StoredEntry>> {
        let survey = self.folder.survey()?;
        self.counters.bytes.store(survey.bytes, Relaxed);
        (self.surveyed, self.unsurveyed_bytes) = (Instant::now(), 0);
        Ok(survey.entries)
    }

    /// Removes the first of `entries`, until there is room for `new_bytes` and some to spare.
    fn evict(&self, entries: &[StoredEntry], new_bytes: u64) {
        let target = self.most_bytes - self.most_bytes / EVICTED_SHARE;
        for entry in entries.iter().take_while(|_| self.bytes_with(new_bytes) > target) {
            match entry.remove_if_unused() {
                Ok(true) => _ = self.counters.evictions.fetch_add(1, Relaxed),
                Ok(false) => continue,
                // Another server has evicted it.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    self.report(&error);
                    continue;
                }
            }
            self.counters.bytes.fetch_sub(entry.bytes, Relaxed);
        }
    }

    fn bytes_with(&self, new_bytes: u64) -> u64 {
        self.counters.bytes.load(Relaxed).saturating_add(new_bytes)
    }

    fn fits(&self, new_bytes: u64) -> bool {
        self.bytes_with(new_bytes) <= self.most_bytes
    }

    fn report(&self, error: &io::Error) {
        if self.counters.write_errors.fetch_add(1, Relaxed) == 0 {
            tracing::warn!(
                "cannot write to the prompt cache in {}: {error}; requests are still served, and \
                 further failures are only counted in /metrics",
                self.folder.path.display()
            );
        }
    }
}
