//! Decides what each step computes. It has no model and no thread, and reads no clock.
//!
//! There are no phases. Each sequence has some tokens that are not yet in the KV cache, and each step
//! spends a budget on computing those. Decoding, chunked prefill, a prefix hit and resuming
//! after preemption are all that one operation.
//!
//! One rule shares whatever is scarce: **between tenants (API keys) first, then between a tenant's
//! requests, however much each asks for.** `admission` applies it to the slots and the KV cache, and
//! `rows` and `prefill` to the work of a step. `api/queue.rs` applies it to the places in the
//! queue.

mod admission;
mod config;
mod prefill;
mod rows;

use std::{collections::HashMap, sync::Arc, time::Duration};

pub use self::config::SchedulerConfig;
use self::{admission::Admission, rows::RowSharing};
use super::{
    kv_cache::KvCacheManager,
    request::{Occupant, Progress, Request},
    sequence::{RequestId, Sequence, SequenceId},
    slot::{Share, Slot},
    speculation::DraftLimits,
};
use crate::worker::{Outcome, Step};

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub running: usize,
    /// Sequences that have been submitted and hold no slot. Only `Engine::stats` fills this in.
    pub waiting: usize,
    pub pages_held: usize,
    pub preemptions: u64,
    /// The prompt tokens of all sequences that have started, and how many of them were prefix hits.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

/// Each sequence's rows in the next step. No sequence may be cancelled or paused between `plan` and
/// `commit`.
#[must_use]
pub struct StepPlan {
    shares: Vec<Share>,
    /// The sequences that have just got a slot for the first time, each with its prefix hit in tokens.
    pub started: Vec<(SequenceId, usize)>,
    /// The prompt tokens' part of all rows, from 0 to 1. A row counts once for each layer that it runs.
    pub prompt_part: f64,
}

pub struct Scheduler {
    config: SchedulerConfig,
    admission: Admission,
    rows: RowSharing,
    /// Sequences whose clients have fallen behind in reading.
    paused: Vec<Sequence>,
    prompt_tokens: u64,
    cached_tokens: u64,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig, kv_cache: KvCacheManager) -> Self {
        Self {
            config,
            admission: Admission::new(config, kv_cache),
            rows: RowSharing::new(config),
            paused: Vec::new(),
            prompt_tokens: 0,
            cached_tokens: 0,
        }
    }

    /// Queues a sequence for each choice. Their ids count up from `first`.
    pub fn add(&mut self, first: SequenceId, request: Request) {
        let options = Arc::new(request.options);
        for (id, choice) in (first.0..).map(SequenceId).zip(request.choices) {
            let request = (RequestId(first.0), Arc::clone(&options));
            self.admission.enqueue(Sequence::new(id, request, choice, self.config.context));
        }
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.paused.retain(|sequence| sequence.id != id);
        self.admission.remove(id);
    }

    pub fn pause(&mut self, is_behind: impl Fn(SequenceId) -> bool) {
        let running = self.admission.running.iter().map(|slot| slot.sequence.id);
        for id in Vec::from_iter(running.filter(|&id| is_behind(id))) {
            self.paused.extend(self.admission.remove(id));
        }
    }

    /// Resumed sequences join the end of the queue, and usually find their tokens in the prefix cache.
    pub fn resume(&mut self, has_caught_up: impl Fn(SequenceId) -> bool) {
        for sequence in self.paused.extract_if(.., |sequence| has_caught_up(sequence.id)) {
            self.admission.enqueue(sequence);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.admission.is_empty()
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.admission.running.len(),
            waiting: 0,
            pages_held: self.admission.kv_cache.pages_held(),
            preemptions: self.admission.preemptions,
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
        }
    }

    pub fn occupants(&self) -> impl Iterator<Item = Occupant> {
        self.admission.running.iter().map(|slot| slot.sequence.describe())
    }

    /// Starts the sequences that can start. It comes before each `plan`.
    pub fn admit(&mut self) {
        self.admission.update();
    }

    /// The running sequences and the KV cache, for the prompt cache on disk.
    pub fn holdings(&mut self) -> (&mut [Slot], &mut KvCacheManager) {
        (&mut self.admission.running, &mut self.admission.kv_cache)
    }

    /// `step_time` is how long the last step took. `draft_limits` is told how many sequences decode.
    pub fn plan(
        &mut self,
        step_time: Duration,
        draft_limits: impl FnOnce(usize) -> DraftLimits,
    ) -> StepPlan {
        let (Admission { running, kv_cache, .. }, mut started) = (&mut self.admission, Vec::new());
        for Slot { sequence, kv, .. } in running
            .iter_mut()
            .filter(|slot| slot.sequence.cached_tokens.is_none() && !slot.is_restoring())
        {
            sequence.cached_tokens = Some(kv.computed());
            self.prompt_tokens += sequence.prompt_len as u64;
            self.cached_tokens += kv.computed() as u64;
            started.push((sequence.id, kv.computed()));
        }
        let shares = self.rows.share(running, kv_cache, step_time, draft_limits);
        let plan = StepPlan { shares, started, prompt_part: 0.0 };
        let (mut prompt_rows, mut rows) = (0, 0);
        for (slot, share) in plan.slots(running) {
            prompt_rows += slot.prompt_tokens(share) * share.layers.len();
            rows += (share.tokens + share.drafts.count()) * share.layers.len();
        }
        StepPlan { prompt_part: prompt_rows as f64 / rows.max(1) as f64, ..plan }
    }

    /// The planned step, for the worker.
    pub fn step(&mut self, plan: &StepPlan) -> Step<'_> {
        let Admission { running, kv_cache, .. } = &mut self.admission;
        let spans = plan.slots(running).map(|(slot, share)| slot.span(share)).collect();
        Step { kv_copies: kv_cache.take_copies(), spans }
    }

    /// Takes the worker's outcomes, one for each span. A span that is suspended has no progress.
    pub fn commit(
        &mut self,
        plan: StepPlan,
        outcomes: Vec<Outcome>,
    ) -> Vec<(SequenceId, Progress)> {
        let Admission { running, kv_cache, .. } = &mut self.admission;
        let advance = |((slot, share), outcome): ((&mut Slot, &Share), _)| {
            Some((share.sequence, slot.advance(share, outcome, kv_cache)?))
        };
        let progress = Vec::from_iter(plan.slots(running).zip(outcomes).filter_map(advance));
        for (id, _) in progress.iter().filter(|(_, progress)| progress.finish.is_some()) {
            self.admission.remove(*id);
        }
        progress
    }

    #[cfg(test)]
    pub fn preempt(&mut self, id: SequenceId) {
        self.admission.preempt(id);
    }

    #[cfg(test)]
    pub fn suspended_chunks(&self) -> usize {
        self.admission.running.iter().filter(|slot| slot.suspended.is_some()).count()
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert!(self.suspended_chunks() <= prefill::MOST_SUSPENDED_CHUNKS);
        assert!(self.admission.running.len() <= self.config.slots);
        self.admission.kv_cache.audit(self.admission.running.iter().map(|slot| &slot.kv));
    }
}

impl StepPlan {
    /// Each share with its slot, in the plan's order.
    fn slots<'s>(&self, running: &'s mut [Slot]) -> impl Iterator<Item = (&'s mut Slot, &Share)> {
        let mut by_id: HashMap<_, _> =
            running.iter_mut().map(|slot| (slot.sequence.id, slot)).collect();
        self.shares.iter().map(move |share| {
            (by_id.remove(&share.sequence).expect("a planned sequence is running"), share)
        })
    }
}
