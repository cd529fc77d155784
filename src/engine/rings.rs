//! Who holds which ring, for models whose recent state is not in the pages.
//!
//! Such a model can go on from a cached prefix only where a ring was saved, under the prefix's last
//! page. A saved ring stays until its page goes or its room is needed, and the longest unused goes
//! first. With no rings at all, every prefix will do.

use crate::{
    model::{PageId, RingId},
    worker::RingUse,
};

pub struct Rings {
    capacity: usize,
    free: Vec<RingId>,
    /// The most recently used last.
    saved: Vec<(PageId, RingId)>,
}

impl Rings {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, free: (0..capacity as u32).rev().map(RingId).collect(), saved: Vec::new() }
    }

    pub fn can_resume_after(&self, page: PageId) -> bool {
        self.capacity == 0 || self.saved.iter().any(|&(saved, _)| saved == page)
    }

    /// A ring for a sequence that goes on after `page`.
    pub fn resume_after(&mut self, page: Option<PageId>) -> Option<RingUse> {
        if self.capacity == 0 {
            return Some(RingUse::default());
        }
        let source = page.and_then(|page| self.remove(page));
        self.saved.extend(page.zip(source));
        let own = self.allocate()?;
        Some(RingUse { own, source: source.filter(|&source| source != own), backup: None })
    }

    pub fn allocate(&mut self) -> Option<RingId> {
        self.free.pop().or_else(|| (!self.saved.is_empty()).then(|| self.saved.remove(0).1))
    }

    /// Takes a ring back, which serves to go on after `page`.
    pub fn release(&mut self, ring: RingId, page: Option<PageId>) {
        match page {
            _ if self.capacity == 0 => {}
            Some(page) => {
                self.forget(page);
                self.saved.push((page, ring));
            }
            None => self.free.push(ring),
        }
    }

    pub fn forget(&mut self, page: PageId) {
        let ring = self.remove(page);
        self.free.extend(ring);
    }

    fn remove(&mut self, page: PageId) -> Option<RingId> {
        let index = self.saved.iter().position(|&(saved, _)| saved == page)?;
        Some(self.saved.remove(index).1)
    }

    /// Checks that each ring is in just one place.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = RingId>) {
        let all =
            held.chain(self.free.iter().copied()).chain(self.saved.iter().map(|saved| saved.1));
        let mut all = Vec::from_iter(all.map(RingId::index));
        all.sort_unstable();
        assert!(self.capacity == 0 || all.into_iter().eq(0..self.capacity));
    }
}
