//! The loop on the engine's thread: it takes requests, runs steps, and sends out their results.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::mpsc::Sender;

use super::{
    bulk::BulkPages,
    disk::Disk,
    kv_cache::{KvCacheCapacity, KvCacheManager},
    request::{Progress, Request, Update},
    scheduler::{Scheduler, SchedulerConfig},
    sequence::SequenceId,
    slot::Slot,
    speculation::{SpeculationConfig, SpeculationPolicy},
    stats::Stats,
};
use crate::{
    backend::PAGE_TOKENS,
    worker::{Outcome, Worker},
};

/// How often an engine with only paused sequences looks whether their readers have caught up.
const PAUSED_POLL: Duration = Duration::from_millis(10);
/// How often an engine that has nothing to do but wait for the disk looks whether that is ready.
const DISK_POLL: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct EngineConfig {
    pub scheduler: SchedulerConfig,
    /// It must hold at least one sequence of the longest context.
    pub kv_cache: KvCacheCapacity,
    pub speculation: SpeculationConfig,
}

pub struct Submission {
    /// The ids of the other choices count up from this one.
    pub first: SequenceId,
    pub request: Request,
    /// A channel for each choice's updates, with room for at least two.
    pub listeners: Vec<Sender<Update>>,
}

pub struct Core {
    worker: Box<dyn Worker + Send>,
    pub(super) scheduler: Scheduler,
    speculation: SpeculationPolicy,
    disk: Option<Disk>,
    listeners: HashMap<SequenceId, Sender<Update>>,
    last_step_time: Duration,
    stats: Stats,
    /// A copy of `stats` for other threads.
    pub shared_stats: Arc<Mutex<Stats>>,
}

impl Core {
    pub fn new(worker: Box<dyn Worker + Send>, config: &EngineConfig) -> Self {
        assert!(config.scheduler.context <= config.kv_cache.pages * PAGE_TOKENS);
        Self {
            worker,
            scheduler: Scheduler::new(config.scheduler, KvCacheManager::new(config.kv_cache)),
            speculation: SpeculationPolicy::new(config.speculation.clone()),
            disk: None,
            listeners: HashMap::new(),
            last_step_time: Duration::ZERO,
            stats: Stats::default(),
            shared_stats: Arc::default(),
        }
    }

    pub fn attach(&mut self, disk: Disk) {
        self.scheduler.holdings().1.track_unsaved();
        self.disk = Some(disk);
    }

    /// Returns when the `inbox` has closed and all work is done, or when the worker fails.
    pub fn run(mut self, inbox: &mpsc::Receiver<Submission>) {
        loop {
            let (slots, kv_cache) = self.scheduler.holdings();
            let is_waiting = !slots.is_empty() && slots.iter().all(Slot::is_restoring);
            let first = if is_waiting || kv_cache.has_unsaved() && self.scheduler.is_idle() {
                thread::sleep(DISK_POLL);
                None
            } else if self.listeners.is_empty() {
                let Ok(first) = inbox.recv() else { return };
                Some(first)
            } else if self.scheduler.is_idle() {
                inbox.recv_timeout(PAUSED_POLL).ok()
            } else {
                None
            };
            first.into_iter().chain(inbox.try_iter()).for_each(|submission| self.add(submission));
            if let Err(error) = self.step() {
                return tracing::error!("the engine has stopped: {error:#}");
            }
        }
    }

    pub fn add(&mut self, Submission { first, mut request, listeners }: Submission) {
        // If the back end ignores bulk marks, clear them, so that equal pages are shared.
        if !self.worker.uses_bulk_rows() {
            request.choices.iter_mut().for_each(|choice| choice.prompt.bulk = BulkPages::default());
        }
        self.scheduler.add(first, request);
        self.listeners.extend((first.0..).map(SequenceId).zip(listeners));
    }

    /// Runs one step, if there is anything to run.
    pub fn step(&mut self) -> Result<()> {
        self.follow_listeners();
        // Saving comes before admission, which may evict the pages of a sequence that has just ended.
        if let Some(disk) = &self.disk {
            let (slots, kv_cache) = self.scheduler.holdings();
            disk.save(kv_cache, &mut *self.worker)?;
            Disk::restore(slots, kv_cache, &mut *self.worker)?;
        }
        if self.scheduler.is_idle() {
            self.publish_stats();
            return Ok(());
        }
        let start = Instant::now();
        self.scheduler.admit();
        if let Some(disk) = &self.disk {
            let (slots, kv_cache) = self.scheduler.holdings();
            disk.look_up(slots, kv_cache);
        }
        let plan =
            self.scheduler.plan(self.last_step_time, |streams| self.speculation.limits(streams));
        self.stats.step_start = Some(start);
        self.publish_stats();
        for &(id, cached_tokens) in &plan.started {
            let progress = Progress {
                cached_tokens,
                prompt_tokens: 0,
                outcome: Outcome::default(),
                finish: None,
            };
            self.send(id, Update { progress, step: start..start });
        }
        let mut step = self.scheduler.step(&plan);
        let catch_up_start = Instant::now();
        let rows_per_token = self.speculation.catch_up_rows_per_token(self.last_step_time);
        let rows = self.worker.catch_up(&step.spans, rows_per_token)?;
        let catch_up = catch_up_start.elapsed();
        self.speculation.observe_catch_up(rows, catch_up);
        let outcomes = self.worker.run(&mut step)?;
        // All sequences wait for the disk, and the worker has only copied their rings.
        if outcomes.is_empty() {
            self.stats.step_start = None;
            self.publish_stats();
            return Ok(());
        }
        let end = Instant::now();
        self.last_step_time = end - start;
        self.speculation.observe(&step.spans, &outcomes, end - start - catch_up);

        self.stats.spans += step.spans.len() as u64;
        let longest = step.spans.iter().map(|span| span.start + span.tokens.len()).max();
        self.stats.longest_sequence = self.stats.longest_sequence.max(longest.unwrap_or(0));
        let prompt_part = plan.prompt_part;
        let progress = self.scheduler.commit(plan, outcomes);
        self.stats.count_step(
            end - start,
            prompt_part,
            progress.iter().map(|(_, progress)| progress),
        );
        self.stats.step_start = None;
        self.stats.just_finished = progress
            .iter()
            .filter(|(_, progress)| progress.finish.is_some())
            .map(|(id, _)| *id)
            .collect();
        // The stats come first, so that a client who has its reply finds it counted.
        self.publish_stats();
        for (id, progress) in progress {
            self.send(id, Update { progress, step: start..end });
        }
        Ok(())
    }

    fn follow_listeners(&mut self) {
        for (id, _) in self.listeners.extract_if(|_, listener| listener.is_closed()) {
            self.scheduler.cancel(id);
        }
        self.scheduler.pause(|id| self.listeners[&id].capacity() == 0);
        let has_caught_up = |to: &Sender<Update>| 2 * to.capacity() >= to.max_capacity();
        self.scheduler.resume(|id| has_caught_up(&self.listeners[&id]));
    }

    /// The channel has room, or the sequence would have been paused. A client that has left is noticed
    /// before the next step.
    fn send(&mut self, id: SequenceId, update: Update) {
        let is_last = update.progress.finish.is_some();
        let _ = self.listeners[&id].try_send(update);
        if is_last {
            self.listeners.remove(&id);
        }
    }

    fn publish_stats(&mut self) {
        self.stats.load = self.scheduler.load();
        let stats = Stats { occupants: self.scheduler.occupants().collect(), ..self.stats.clone() };
        *self.shared_stats.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}
