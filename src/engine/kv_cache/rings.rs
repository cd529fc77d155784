//! Tracks which sequence holds which ring. Only models with sliding windows or convolutions have rings
//! (see `model/kv_cache.rs`).
//!
//! For such a model, the pages of a cached prefix are not enough to go on from it: the ring at the
//! prefix's end is needed too. So some rings are *saved* as checkpoints, keyed by the last page of
//! their prefix. A saved ring stays until its page is evicted or its room is needed. A model without
//! rings can go on from any prefix.
//!
//! Each turn of a chat saves up to three rings, but the next turn needs only the one at the end of
//! the latest prompt. So the other rings age much faster, and the oldest ring is given up first.

use crate::model::{PageId, RingId};

struct SavedRing {
    page: PageId,
    ring: RingId,
    used_at: usize,
    /// Whether it lies at the end of a prompt that no later prompt has gone past.
    is_latest_prompt: bool,
}

pub struct Rings {
    capacity: usize,
    free: Vec<RingId>,
    saved: Vec<SavedRing>,
    /// Counts the uses of saved rings.
    clock: usize,
}

impl Rings {
    pub fn new(capacity: usize) -> Self {
        let free = (0..capacity as u32).rev().map(RingId).collect();
        Self { capacity, free, saved: Vec::new(), clock: 0 }
    }

    pub fn can_resume_after(&self, page: PageId) -> bool {
        self.capacity == 0 || self.saved_after(page).is_some()
    }

    pub fn saved_after(&self, page: PageId) -> Option<RingId> {
        self.saved.iter().find(|saved| saved.page == page).map(|saved| saved.ring)
    }

    /// Allocates a ring for a sequence whose cached prefix ends with `page`. Also returns the saved
    /// ring that it must be filled from, unless it is that very ring.
    pub fn resume_after(&mut self, page: Option<PageId>) -> Option<(RingId, Option<RingId>)> {
        if self.capacity == 0 {
            return Some((RingId::default(), None));
        }
        self.clock += 1;
        let source = self.saved.iter_mut().find(|saved| Some(saved.page) == page).map(|saved| {
            saved.used_at = self.clock;
            saved.ring
        });
        let own = self.allocate()?;
        Some((own, source.filter(|&source| source != own)))
    }

    pub fn can_allocate(&self) -> bool {
        !self.free.is_empty() || !self.saved.is_empty()
    }

    /// If no ring is free, a saved one is given up.
    pub fn allocate(&mut self) -> Option<RingId> {
        self.free.pop().or_else(|| {
            let age = |saved: &SavedRing| {
                (self.clock - saved.used_at)
                    * if saved.is_latest_prompt { 1 } else { 4 * self.capacity }
            };
            let oldest = (0..self.saved.len()).max_by_key(|&index| age(&self.saved[index]))?;
            Some(self.saved.remove(oldest).ring)
        })
    }

    /// Takes a ring back, and saves it for the `prefix` at whose end it lies, unless that is empty.
    pub fn release(&mut self, ring: RingId, prefix: &[PageId], ends_prompt: bool) {
        let Some(&page) = prefix.last().filter(|_| self.capacity > 0) else {
            return self.free.extend((self.capacity > 0).then_some(ring));
        };
        let is_latest_prompt = ends_prompt
            || self.saved.iter().any(|saved| saved.page == page && saved.is_latest_prompt);
        self.forget(page);
        for earlier in
            self.saved.iter_mut().filter(|saved| ends_prompt && prefix.contains(&saved.page))
        {
            earlier.is_latest_prompt = false;
        }
        self.clock += 1;
        self.saved.push(SavedRing { page, ring, used_at: self.clock, is_latest_prompt });
    }

    pub fn forget(&mut self, page: PageId) {
        self.free
            .extend(self.saved.extract_if(.., |saved| saved.page == page).map(|saved| saved.ring));
    }

    /// Checks that each ring is in just one place.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = RingId>) {
        let all =
            held.chain(self.free.iter().copied()).chain(self.saved.iter().map(|saved| saved.ring));
        let mut all = Vec::from_iter(all.map(RingId::index));
        all.sort_unstable();
        assert!(self.capacity == 0 || all.into_iter().eq(0..self.capacity));
    }
}
