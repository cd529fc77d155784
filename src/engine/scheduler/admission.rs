//! Decides which sequences run: shares out the slots, and the room in the KV cache.
//!
//! **Slots.** A free slot goes to the tenant that holds the fewest, and there to the request that holds
//! the fewest. On a tie it goes to whoever has waited longest since last getting one. If no slot is
//! free, a waiting sequence preempts one of a tenant or request that holds at least two more than its own.
//!
//! **Room.** A sequence gets a *ticket*, a serial number, when its turn first comes, whether or not it
//! fits in the KV cache then. If it does not fit, others may pass it. But as soon as it would fit without
//! the sequences that have later tickets, it preempts them. So passing never delays it. When running
//! sequences outgrow the KV cache, the latest ticket is preempted too. Any one sequence fits, so the
//! earliest ticket always finishes.

use std::{
    collections::{HashMap, HashSet},
    mem,
};

use super::config::SchedulerConfig;
use crate::{
    backend::PAGE_TOKENS,
    engine::{
        kv_cache::KvCacheManager,
        request::Tenant,
        sequence::{RequestId, Sequence, SequenceId},
        slot::Slot,
    },
};

/// Long prompts leave one part in this many of the KV cache free, so that a short one can still start.
const HEADROOM_SHARE: usize = 16;

pub struct Admission {
    config: SchedulerConfig,
    pub kv_cache: KvCacheManager,
    /// In the order of their tickets.
    pub running: Vec<Slot>,
    waiting: Vec<Sequence>,
    /// Counts arrivals, admissions and tickets, to put them in order.
    clock: u64,
    /// When each tenant last got a slot.
    tenant_turns: HashMap<Tenant, u64>,
    /// Whether anything has changed that could let a waiting sequence in.
    is_worth_trying: bool,
    pub preemptions: u64,
}

impl Admission {
    pub fn new(config: SchedulerConfig, kv_cache: KvCacheManager) -> Self {
        Self {
            config,
            kv_cache,
            running: Vec::new(),
            waiting: Vec::new(),
            clock: 0,
            tenant_turns: HashMap::new(),
            is_worth_trying: false,
            preemptions: 0,
        }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Puts a sequence at the end of its tenant's queue.
    pub fn enqueue(&mut self, mut sequence: Sequence) {
        (sequence.waiting_since, sequence.ticket) = (self.tick(), None);
        self.waiting.push(sequence);
        self.is_worth_trying = true;
    }

    /// Takes a sequence out, whether it is running or waiting.
    pub fn remove(&mut self, id: SequenceId) -> Option<Sequence> {
        self.is_worth_trying = true;
        let Some(index) = self.running.iter().position(|slot| slot.sequence.id == id) else {
            return self.waiting.extract_if(.., |sequence| sequence.id == id).next();
        };
        let Slot { sequence, kv, suspended, .. } = self.running.remove(index);
        self.kv_cache.release(kv, suspended.is_some());
        Some(sequence)
    }

    pub fn preempt(&mut self, id: SequenceId) {
        let sequence = self.remove(id);
        self.waiting.extend(sequence);
        self.preemptions += 1;
    }

    /// Makes room for the running sequences' new tokens, and then starts all that can start.
    pub fn update(&mut self) {
        self.grow_running();
        if !mem::take(&mut self.is_worth_trying) {
            return;
        }
        // A sequence gets one try. That bounds the work, and one that is preempted here stays out.
        let mut tried = HashSet::from_iter(self.running.iter().map(|slot| slot.sequence.id));
        while self.admit_next(&mut tried) {}
        // A prefill adds pages to the prefix cache, which may be what a waiting sequence lacks.
        self.is_worth_trying |= self.running.iter().any(|slot| !slot.is_decoding());
    }

    fn grow_running(&mut self) {
        let mut next = 0;
        while let Some(Slot { sequence, kv, .. }) = self.running.get_mut(next) {
            if self.kv_cache.reserve(kv, sequence.tokens.len()) {
                next += 1;
            } else {
                self.preempt(self.running[self.running.len() - 1].sequence.id);
            }
        }
    }

    /// Starts the first waiting sequence that can start, and says whether there was one.
    fn admit_next(&mut self, tried: &mut HashSet<SequenceId>) -> bool {
        let held = SlotCounts::of(&self.running);
        self.waiting.sort_by_cached_key(|sequence| {
            let [tenant, request] = held.of_owners(sequence);
            let tenant_turn = self.tenant_turns.get(&sequence.request.tenant).copied();
            (tenant, tenant_turn, request, sequence.waiting_since, sequence.id)
        });
        let mut blocked_tenants = HashSet::new();
        for index in 0..self.waiting.len() {
            let sequence = &self.waiting[index];
            let displaced = match self.running.len() < self.config.slots {
                true => None,
                false => match held.displaced_by(sequence, &self.running) {
                    None => continue,
                    displaced => displaced,
                },
            };
            if self.waits_for_prefix(sequence) {
                self.is_worth_trying = true;
                continue;
            }
            let (tenant, is_new_try) = (sequence.request.tenant, tried.insert(sequence.id));
            if is_new_try && let Some(leaving) = self.who_must_leave(sequence, displaced) {
                let sequence = self.waiting.remove(index);
                leaving.into_iter().for_each(|id| self.preempt(id));
                // With its ticket, the displaced sequence could preempt this one in turn, without end.
                if let Some(displaced) =
                    self.waiting.iter_mut().find(|other| Some(other.id) == displaced)
                {
                    displaced.ticket = None;
                }
                self.start(sequence);
                return true;
            }
            // Only one sequence of each tenant keeps a place, so that a long queue books nothing ahead.
            if blocked_tenants.insert(tenant) && sequence.ticket.is_none() {
                self.waiting[index].ticket = Some(self.tick());
            }
        }
        false
    }

    /// Whether a running sequence is about to compute a part of this one's prompt, which will then be in
    /// the prefix cache. A short prompt waits only for another choice of its own request.
    fn waits_for_prefix(&self, sequence: &Sequence) -> bool {
        let Some(reuse) = sequence.prefix_reuse() else { return false };
        let reusable = sequence.content().prefix(reuse.most_tokens);
        self.running.iter().any(|Slot { sequence: other, kv, .. }| {
            let next_page_end = (kv.computed() + 1).next_multiple_of(PAGE_TOKENS);
            reusable.shares_pages_with(other.content(), next_page_end / PAGE_TOKENS) && {
                let cached = self.kv_cache.cached_len(reusable);
                let is_long = sequence.tokens.len() - cached > self.config.step_rows;
                cached < next_page_end && (is_long || other.request_id == sequence.request_id)
            }
        })
    }

    /// The running sequences that must be preempted so that this one fits: the one that it has
    /// `displaced` from a slot, and as few later tickets as will do. `None` if that is not enough.
    fn who_must_leave(
        &self,
        sequence: &Sequence,
        displaced: Option<SequenceId>,
    ) -> Option<Vec<SequenceId>> {
        let is_displaced = |slot: &&Slot| Some(slot.sequence.id) == displaced;
        let has_passed =
            |slot: &&Slot| sequence.ticket.is_some() && slot.sequence.ticket > sequence.ticket;
        let passers =
            self.running.iter().rev().filter(has_passed).filter(|slot| !is_displaced(slot));
        let mut may_leave = self.running.iter().find(is_displaced).into_iter().chain(passers);

        let mut room = self.kv_cache.room_for(sequence.content(), sequence.prefix_reuse());
        let headroom =
            (self.kv_cache.pages() / HEADROOM_SHARE).min(self.config.step_rows / PAGE_TOKENS);
        let mut leaving = Vec::new();
        loop {
            let may_fill = room.needed() <= headroom || leaving.len() == self.running.len();
            let fits = room.needed() + if may_fill { 0 } else { headroom } <= room.available();
            if fits && (displaced.is_none() || !leaving.is_empty()) {
                return Some(leaving);
            }
            let slot = may_leave.next()?;
            room.add(&slot.kv);
            leaving.push(slot.sequence.id);
        }
    }

    fn start(&mut self, mut sequence: Sequence) {
        let kv = self.kv_cache.admit(sequence.content(), sequence.prefix_reuse());
        let now = self.tick();
        sequence.ticket.get_or_insert(now);
        self.tenant_turns.insert(sequence.request.tenant, now);
        for sibling in
            self.waiting.iter_mut().filter(|other| other.request_id == sequence.request_id)
        {
            sibling.waiting_since = now;
        }
        let place = self.running.partition_point(|slot| slot.sequence.ticket < sequence.ticket);
        self.running.insert(place, Slot::new(sequence, kv));
    }
}

/// How many slots each tenant and each request holds.
#[derive(Default)]
struct SlotCounts {
    tenants: HashMap<Tenant, usize>,
    requests: HashMap<RequestId, usize>,
}

impl SlotCounts {
    fn of(running: &[Slot]) -> Self {
        let mut counts = Self::default();
        for Slot { sequence, .. } in running {
            *counts.tenants.entry(sequence.request.tenant).or_default() += 1;
            *counts.requests.entry(sequence.request_id).or_default() += 1;
        }
        counts
    }

    /// The counts of the sequence's tenant and of its request.
    fn of_owners(&self, sequence: &Sequence) -> [usize; 2] {
        [self.tenants.get(&sequence.request.tenant), self.requests.get(&sequence.request_id)]
            .map(|count| count.copied().unwrap_or(0))
    }

    /// The running sequence whose slot would be shared more evenly if it went to this `waiting` one.
    fn displaced_by(&self, waiting: &Sequence, running: &[Slot]) -> Option<SequenceId> {
        let [tenant, request] = self.of_owners(waiting);
        let holds_more = |other: &&Sequence| match self.of_owners(other) {
            [_, theirs] if other.request.tenant == waiting.request.tenant => theirs >= request + 2,
            [theirs, _] => theirs >= tenant + 2,
        };
        let candidates = running.iter().map(|slot| &slot.sequence).filter(holds_more);
        candidates.max_by_key(|other| (self.of_owners(other), other.ticket)).map(|other| other.id)
    }
}
