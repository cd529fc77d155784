//! Follows one sequence's lookup in the prompt cache on disk, and puts what arrives into its pages.
//!
//! The sequence already holds those pages, and computes nothing meanwhile. Restored pages count only
//! once the lookup has ended, and in a model with rings only if their ring has come too.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::kv_cache::{Allocation, Content, KvCacheManager};
use crate::{
    backend::PAGE_TOKENS,
    model::KvPart,
    prompt_cache::{DiskCache, Found, Lookup, Message, Next},
    worker::Worker,
};

/// If the disk is silent for so long, the sequence computes the rest of its prompt.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Restore {
    found: Found,
    has_rings: bool,
    /// The next page to arrive.
    next_page: usize,
    /// No more than this many of the sequence's pages can be restored.
    end_page: usize,
    /// How many pages the sequence could go on from.
    usable_pages: usize,
    has_answered: bool,
    last_heard: Instant,
}

/// The sequence that is being restored.
pub struct Target<'a> {
    pub content: Content<'a>,
    pub kv: &'a mut Allocation,
    pub kv_cache: &'a mut KvCacheManager,
}

impl Restore {
    pub fn begin(disk: &DiskCache, lookup: Lookup) -> Self {
        Self {
            has_rings: lookup.ring_bytes > 0,
            next_page: lookup.first_wanted,
            end_page: lookup.pages.len(),
            usable_pages: 0,
            has_answered: false,
            last_heard: Instant::now(),
            found: disk.look_up(lookup),
        }
    }

    /// Whether the sequence must wait. If memory had all its pages, the lookup only marks their files as
    /// recently used.
    pub fn holds_up(&self) -> bool {
        self.has_answered || self.next_page < self.end_page
    }

    /// Takes in the lookup's first message, if that has come, and says whether the restoring goes on.
    pub fn check_answer(&mut self, target: &mut Target) -> bool {
        if self.has_answered {
            return true;
        }
        match self.found.try_next() {
            Next::Ready(Message::Stored { pages }) => {
                target.kv_cache.compare_with_disk(target.kv, pages);
                (self.has_answered, self.last_heard) = (true, Instant::now());
                pages > self.next_page
            }
            Next::Pending => self.last_heard.elapsed() < PATIENCE,
            Next::Ready(_) | Next::Ended => false,
        }
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// Writes what has arrived, until `budget` bytes are spent, and says whether the restoring goes on.
    /// The worker must have made all copies of rings that were planned.
    pub fn advance(
        &mut self,
        mut target: Target,
        worker: &mut dyn Worker,
        budget: &mut usize,
    ) -> Result<bool> {
        let goes_on = self.check_answer(&mut target);
        if !self.has_answered || !goes_on {
            return Ok(goes_on);
        }
        // A second copy of the ring stays in memory, for other sequences with this prefix.
        let mut spare_ring = None;
        loop {
            if *budget == 0 {
                return Ok(true);
            }
            let (part, bytes) = match self.found.try_next() {
                Next::Ready(Message::Page(bytes)) => {
                    self.next_page += 1;
                    (KvPart::Page(target.kv.table().pages[self.next_page - 1]), bytes)
                }
                Next::Ready(Message::Ring(bytes)) => (KvPart::Ring(target.kv.table().ring), bytes),
                Next::Pending if self.last_heard.elapsed() < PATIENCE => return Ok(true),
                _ => break,
            };
            worker.write_kv(part, &bytes)?;
            (*budget, self.last_heard) = (budget.saturating_sub(bytes.len()), Instant::now());
            let is_ring = matches!(part, KvPart::Ring(_));
            if is_ring {
                spare_ring = target.kv_cache.spare_ring();
                spare_ring.map_or(Ok(()), |spare| worker.write_kv(KvPart::Ring(spare), &bytes))?;
            }
            if is_ring || !self.has_rings {
                self.usable_pages = self.next_page;
            }
            // The old ring has been overwritten, so commit now, before the sequence can be released.
            if is_ring || self.usable_pages == self.end_page {
                break;
            }
        }
        let Target { content, kv, kv_cache } = target;
        if self.usable_pages > 0 {
            kv_cache.commit_restored(
                kv,
                content.prefix(self.usable_pages * PAGE_TOKENS),
                spare_ring,
            );
        }
        Ok(false)
    }
}
