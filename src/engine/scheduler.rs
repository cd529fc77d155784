//! Decides what each step computes. A pure state machine: no model, clock or thread.
//!
//! There are no phases. A sequence knows some tokens and has computed some of them, and each step
//! spends a budget of rows on closing those gaps, oldest sequence first. Decoding, chunked prefill,
//! a prefix hit and resuming after preemption are all that one operation.
//!
//! When the pool runs dry, the youngest sequence gives up its pages and waits to be recomputed. Any
//! one sequence fits the pool, so the oldest always finishes.

use std::collections::VecDeque;

use super::{
    pages::PagePool,
    request::{Occupant, Progress, Request},
    sequence::{Depths, Sequence, SequenceId},
};
use crate::{
    backend::PAGE_TOKENS,
    worker::{Outcome, Span},
};

#[derive(Clone, Copy)]
pub struct Capacity {
    /// Sequences that can run at once.
    pub slots: usize,
    pub pages: usize,
    /// At least one for each slot, or none if the model needs none.
    pub rings: usize,
    /// Rows in one step.
    pub step_rows: usize,
    /// Of those, most for prompts while another sequence is streaming, and so waiting for the step.
    pub shared_prompt_rows: usize,
    /// Tokens in one sequence.
    pub context: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub pages_held: usize,
    pub preemptions: u64,
    /// Prompt tokens of all sequences that have started, and those of them that were cached.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

pub struct Scheduler {
    capacity: Capacity,
    pool: PagePool,
    /// Both in order of arrival.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// Their readers are behind. They hold no slot and no page.
    paused: Vec<Sequence>,
    /// Only the totals are kept up to date.
    totals: Load,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        assert!(capacity.context <= capacity.pages * PAGE_TOKENS);
        let pool = PagePool::new(capacity.pages, capacity.rings);
        Self {
            capacity,
            pool,
            running: Vec::new(),
            waiting: VecDeque::new(),
            paused: Vec::new(),
            totals: Load::default(),
        }
    }

    pub fn add(&mut self, id: SequenceId, request: Request) {
        self.waiting.push_back(Sequence::new(id, request, self.capacity.context));
    }

    pub fn cancel(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        self.paused.retain(|sequence| sequence.id != id);
        for mut sequence in self.running.extract_if(.., |sequence| sequence.id == id) {
            sequence.release(&mut self.pool);
        }
    }

    pub fn pause(&mut self, is_behind: impl Fn(SequenceId) -> bool) {
        for mut sequence in self.running.extract_if(.., |sequence| is_behind(sequence.id)) {
            sequence.release(&mut self.pool);
            self.paused.push(sequence);
        }
    }

    /// They join the end of the queue, and usually find their pages still cached.
    pub fn resume(&mut self, has_caught_up: impl Fn(SequenceId) -> bool) {
        self.waiting.extend(self.paused.extract_if(.., |sequence| has_caught_up(sequence.id)));
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_held: self.capacity.pages - self.pool.available(),
            ..self.totals
        }
    }

    pub fn occupants(&self) -> impl Iterator<Item = Occupant> {
        self.running.iter().map(Sequence::describe)
    }

    /// Shares out the next step.
    pub fn plan(&mut self, depths: Depths) {
        let was_short_of_pages = self.make_room();
        let mut budget = self.capacity.step_rows;
        let mut next = 0;
        while budget > 0 && (next < self.running.len() || !was_short_of_pages && self.admit()) {
            // Streams are older than any prompt that is still being read, so they come first.
            if self.running[0].is_streaming() && !self.running[next].is_streaming() {
                budget = budget.min(self.capacity.shared_prompt_rows);
            }
            let sequence = &mut self.running[next];
            sequence.plan(budget, depths, &mut self.pool);
            budget -= sequence.share.tokens + sequence.share.drafts;
            next += 1;
        }
    }

    /// The planned step.
    pub fn step(&mut self) -> Vec<Span<'_>> {
        self.running.iter_mut().take_while(|s| s.share.tokens > 0).map(Sequence::span).collect()
    }

    /// Gives each running sequence pages for the tokens it knows. Says whether that took a
    /// preemption.
    fn make_room(&mut self) -> bool {
        let (preemptions, mut next) = (self.totals.preemptions, 0);
        while next < self.running.len() {
            if self.running[next].grow(&mut self.pool, 0) {
                next += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pool);
                self.waiting.push_front(youngest);
                self.totals.preemptions += 1;
            }
        }
        self.totals.preemptions > preemptions
    }

    fn admit(&mut self) -> bool {
        let has_slot = self.running.len() < self.capacity.slots;
        let is_new = self.waiting.front().is_some_and(|oldest| oldest.cached_tokens.is_none());
        let admitted = self.waiting.pop_front_if(|oldest| has_slot && oldest.admit(&mut self.pool));
        let Some(sequence) = admitted else { return false };
        if is_new {
            self.totals.prompt_tokens += sequence.prompt_len as u64;
            self.totals.cached_tokens += sequence.cached_tokens.unwrap_or(0) as u64;
        }
        self.running.push(sequence);
        true
    }

    /// Takes the outcomes of the planned step.
    pub fn commit(&mut self, outcomes: Vec<Outcome>) -> Vec<(SequenceId, Progress)> {
        let advance = |(sequence, outcome): (&mut Sequence, _)| {
            (sequence.id, sequence.advance(outcome, &mut self.pool))
        };
        let progress: Vec<_> = self.running.iter_mut().zip(outcomes).map(advance).collect();
        for (id, _) in progress.iter().filter(|(_, progress)| progress.finish.is_some()) {
            self.cancel(*id);
        }
        progress
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert!(self.waiting.iter().chain(&self.paused).all(|sequence| sequence.pages.is_empty()));
        self.pool.rings.audit(self.running.iter().map(|sequence| sequence.ring.own));
        self.pool.audit(self.running.iter().flat_map(|sequence| sequence.pages.iter().copied()));
    }
}
