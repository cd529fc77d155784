//! The thread that owns the model, and runs every request's sequences in shared steps.
//!
//! Tokens go in and tokens come out; text, model families and devices are unknown here. Dropping a
//! sequence's receiver cancels the sequence, and not reading it pauses the sequence. No call from the
//! front end waits for a step.

mod bulk;
mod core;
mod disk;
mod kv_cache;
mod request;
mod restore;
mod scheduler;
mod sequence;
mod slot;
mod speculation;
mod stats;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread::{self, JoinHandle},
};

use anyhow::Result;
use tokio::sync::mpsc::{Receiver, WeakSender, channel};

pub use self::{
    core::EngineConfig,
    kv_cache::KvCacheCapacity,
    request::{
        CacheScope, Choice, Finish, Limits, Occupant, Prompt, PromptError, Request, RequestOptions,
        Tenant, Update,
    },
    scheduler::SchedulerConfig,
    speculation::SpeculationConfig,
    stats::Stats,
};
use self::{
    core::{Core, Submission},
    disk::Disk,
    sequence::SequenceId,
};
use crate::{
    prompt_cache::{Counters, DiskCache},
    worker::Worker,
};

pub struct Engine {
    pub config: EngineConfig,
    /// Those of the prompt cache on disk, if there is one.
    pub disk_counters: Option<Arc<Counters>>,
    submissions: mpsc::Sender<Submission>,
    submitted: Mutex<Submitted>,
    stats: Arc<Mutex<Stats>>,
    thread: JoinHandle<()>,
}

/// The engine's thread sees arrivals and departures only between steps. This lets `stats` count them
/// in the middle of a step too.
#[derive(Default)]
struct Submitted {
    next_id: u64,
    /// A sequence is over once either end of its channel has been dropped.
    channels: Vec<(SequenceId, WeakSender<Update>)>,
}

impl Engine {
    pub fn start(
        mut worker: Box<dyn Worker + Send>,
        config: EngineConfig,
        disk: Option<DiskCache>,
    ) -> Result<Self> {
        let disk_counters = disk.as_ref().map(DiskCache::counters);
        let disk = disk.map(|cache| Disk::new(cache, &mut *worker, config.kv_cache)).transpose()?;
        let ((submissions, inbox), mut core) = (mpsc::channel(), Core::new(worker, &config));
        disk.into_iter().for_each(|disk| core.attach(disk));
        let stats = Arc::clone(&core.shared_stats);
        let thread =
            thread::Builder::new().name("engine".to_owned()).spawn(move || core.run(&inbox))?;
        Ok(Self { config, disk_counters, submissions, submitted: Mutex::default(), stats, thread })
    }

    /// Gives a channel of updates for each choice. The first update comes when the sequence gets a
    /// slot, and has only the length of its prefix hit. The last has a `finish`; if a channel closes
    /// without one, the engine has died. A sequence with `backlog` unread updates gives up its slot
    /// until half of them have been read.
    pub fn submit(&self, request: Request, backlog: usize) -> Vec<Receiver<Update>> {
        let (listeners, updates): (Vec<_>, _) =
            request.choices.iter().map(|_| channel(backlog.max(2))).unzip();
        let mut submitted = self.unfinished();
        let first = SequenceId(submitted.next_id);
        submitted.next_id += listeners.len() as u64;
        let channels = listeners.iter().map(|listener| listener.downgrade());
        submitted.channels.extend((first.0..).map(SequenceId).zip(channels));
        let _ = self.submissions.send(Submission { first, request, listeners });
        updates
    }

    fn unfinished(&self) -> MutexGuard<'_, Submitted> {
        let mut submitted = self.submitted.lock().unwrap_or_else(PoisonError::into_inner);
        submitted
            .channels
            .retain(|(_, channel)| channel.upgrade().is_some_and(|to| !to.is_closed()));
        submitted
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    /// The gauges are true at this moment, even in the middle of a step.
    pub fn stats(&self) -> Stats {
        let mut stats = self.stats.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let is_waiting = |id: &SequenceId| {
            !stats.just_finished.contains(id)
                && stats.occupants.iter().all(|occupant| occupant.id != id.0)
        };
        stats.load.waiting =
            self.unfinished().channels.iter().filter(|(id, _)| is_waiting(id)).count();
        stats
    }
}
