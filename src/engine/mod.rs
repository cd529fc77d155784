//! The thread that owns the model, and runs every request's sequences in shared steps.
//!
//! Tokens go in and tokens come out; text, model families and devices are unknown here. Dropping a
//! request's receiver cancels it. Nothing that the front end asks waits for a step.

mod depth;
mod lookup;
mod pages;
mod request;
mod rings;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io,
    ops::RangeInclusive,
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use self::{
    depth::DepthPolicy,
    scheduler::Scheduler,
    sequence::{Depths, SequenceId},
};
pub use self::{
    request::{Finish, Limits, Occupant, Prompt, PromptError, Request, Update},
    scheduler::{Capacity, Load},
};
use crate::worker::Worker;

/// Totals are since the start.
#[derive(Clone, Default)]
pub struct Stats {
    pub load: Load,
    pub occupants: Vec<Occupant>,
    pub steps: u64,
    /// A step's time is shared out by its rows.
    pub prompt_time: Duration,
    pub generation_time: Duration,
    /// Computed, so not counting prefix hits.
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub drafts: u64,
    pub accepted_drafts: u64,
}

/// Bounds on a sequence's drafts in one step.
#[derive(Clone)]
pub struct Drafting {
    pub draft_block: RangeInclusive<usize>,
    pub most_looked_up: usize,
}

type Submission = (Request, UnboundedSender<Update>);

pub struct Engine {
    submissions: mpsc::Sender<Submission>,
    stats: Arc<Mutex<Stats>>,
    thread: JoinHandle<()>,
}

impl Engine {
    pub fn start(
        worker: Box<dyn Worker + Send>,
        capacity: Capacity,
        drafting: Drafting,
    ) -> io::Result<Self> {
        let (submissions, inbox) = mpsc::channel();
        let stats = Arc::default();
        let core = Core {
            worker,
            scheduler: Scheduler::new(capacity),
            policy: DepthPolicy::new(drafting.draft_block),
            most_looked_up: drafting.most_looked_up,
            listeners: HashMap::new(),
            stats: Stats::default(),
            shared_stats: Arc::clone(&stats),
        };
        let thread =
            thread::Builder::new().name("engine".to_owned()).spawn(move || core.run(&inbox))?;
        Ok(Self { submissions, stats, thread })
    }

    /// The last update has a `finish`. If the channel closes without one, the engine has died.
    pub fn submit(&self, request: Request) -> UnboundedReceiver<Update> {
        let (listener, updates) = unbounded_channel();
        let _ = self.submissions.send((request, listener));
        updates
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn stats(&self) -> Stats {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

struct Core {
    worker: Box<dyn Worker + Send>,
    scheduler: Scheduler,
    policy: DepthPolicy,
    most_looked_up: usize,
    listeners: HashMap<SequenceId, UnboundedSender<Update>>,
    stats: Stats,
    shared_stats: Arc<Mutex<Stats>>,
}

impl Core {
    fn run(mut self, inbox: &mpsc::Receiver<Submission>) {
        let mut ids = (0..).map(SequenceId);
        loop {
            let first = match self.listeners.is_empty().then(|| inbox.recv()) {
                Some(Err(mpsc::RecvError)) => return,
                first => first.and_then(Result::ok),
            };
            for ((request, listener), id) in first.into_iter().chain(inbox.try_iter()).zip(&mut ids)
            {
                self.scheduler.add(id, request);
                self.listeners.insert(id, listener);
            }
            for (id, _) in self.listeners.extract_if(|_, listener| listener.is_closed()) {
                self.scheduler.cancel(id);
            }
            self.publish_stats();
            if !self.listeners.is_empty()
                && let Err(error) = self.step()
            {
                return tracing::error!("the engine has stopped: {error:#}");
            }
        }
    }

    fn step(&mut self) -> anyhow::Result<()> {
        let start = Instant::now();
        let running = self.scheduler.load().running;
        let draft_block = self.policy.choose(running);
        // In a crowd a wrong draft's row costs as much as any other, so there are fewer.
        let lookup = self.most_looked_up.div_ceil(running.max(1));
        let lookup = if self.policy.is_settled(running, draft_block) { lookup } else { 0 };
        self.scheduler.plan(Depths { draft_block, lookup });
        self.publish_stats();
        let mut step = self.scheduler.step();
        let is_typical =
            step.iter().all(|span| span.tokens.len() == 1 && span.given_drafts.is_none());
        let outcomes = self.worker.run(&mut step)?;
        let end = Instant::now();
        let modelled = outcomes.iter().zip(&step).filter(|(_, span)| span.given_drafts.is_none());
        let modelled = Vec::from_iter(modelled.map(|(outcome, _)| outcome));
        self.policy.observe(&modelled, is_typical.then_some(end - start));

        let rows: usize = step.iter().map(|span| span.tokens.len() + span.drafts).sum();
        let progress = self.scheduler.commit(outcomes);
        let prompt_rows: usize = progress.iter().map(|(_, progress)| progress.prompt_tokens).sum();
        let prompt_time = (end - start) * prompt_rows as u32 / rows.max(1) as u32;
        self.stats.steps += 1;
        self.stats.prompt_time += prompt_time;
        self.stats.generation_time += (end - start) - prompt_time;
        for (_, progress) in &progress {
            self.stats.prompt_tokens += progress.prompt_tokens as u64;
            self.stats.generated_tokens += progress.outcome.sampled.len() as u64;
            self.stats.drafts += progress.outcome.drafts.len() as u64;
            self.stats.accepted_drafts += progress.outcome.accepted_drafts() as u64;
        }
        self.publish_stats();
        for (id, progress) in progress {
            let is_last = progress.finish.is_some();
            // A listener that has left is noticed before the next step.
            let _ = self.listeners[&id].send(Update { progress, step: start..end });
            if is_last {
                self.listeners.remove(&id);
            }
        }
        Ok(())
    }

    fn publish_stats(&mut self) {
        self.stats.load = self.scheduler.load();
        let stats = Stats { occupants: self.scheduler.occupants().collect(), ..self.stats };
        *self.shared_stats.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}
