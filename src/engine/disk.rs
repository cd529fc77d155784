//! Moves pages and rings between the KV cache and the prompt cache on disk, between steps.
//!
//! The engine's thread only copies memory, and a bounded amount in each step. Files are read and
//! written on other threads, so a slow disk delays no stream.

use std::{
    mem, thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    kv_cache::{KvCacheCapacity, KvCacheManager},
    restore::{Restore, Target},
    slot::Slot,
};
use crate::{
    backend::PAGE_TOKENS,
    model::{KvPart, PageId, RingId},
    prompt_cache::{DiskCache, Lookup},
    worker::Worker,
};

/// The most that one step saves, and the most that it restores. Copying it takes some tens of ms.
const STEP_BYTES: usize = 128 << 20;
/// A new sequence with nothing on disk usually learns that within this time, and so misses no step.
const ANSWER_WAIT: Duration = Duration::from_millis(1);

pub struct Disk {
    cache: DiskCache,
    page_bytes: usize,
    ring_bytes: usize,
}

impl Disk {
    pub fn new(
        cache: DiskCache,
        worker: &mut dyn Worker,
        capacity: KvCacheCapacity,
    ) -> Result<Self> {
        let page_bytes = worker.read_kv(KvPart::Page(PageId(0)))?.len();
        let ring = (capacity.rings > 0).then(|| worker.read_kv(KvPart::Ring(RingId(0))));
        Ok(Self { cache, page_bytes, ring_bytes: ring.transpose()?.map_or(0, |bytes| bytes.len()) })
    }

    /// Starts a lookup for each sequence that has just got its slot.
    pub fn look_up(&self, slots: &mut [Slot], kv_cache: &mut KvCacheManager) {
        let (deadline, &Self { page_bytes, ring_bytes, .. }) = (Instant::now() + ANSWER_WAIT, self);
        for Slot { sequence, kv, restore, is_looked_up, .. } in slots {
            let is_new = !mem::replace(is_looked_up, true);
            let Some(reuse) =
                sequence.prefix_reuse().filter(|reuse| is_new && reuse.most_tokens >= PAGE_TOKENS)
            else {
                continue;
            };
            let (content, first_wanted) = (sequence.content(), kv.computed() / PAGE_TOKENS);
            let pages = content.prefix(reuse.most_tokens).digests();
            let begun = restore.insert(Restore::begin(
                &self.cache,
                Lookup { pages, first_wanted, page_bytes, ring_bytes },
            ));
            while !begun.has_answered() && begun.holds_up() && Instant::now() < deadline {
                thread::sleep(ANSWER_WAIT / 20);
                if !begun.check_answer(&mut Target { content, kv, kv_cache }) {
                    *restore = None;
                    break;
                }
            }
        }
    }

    pub fn restore(
        slots: &mut [Slot],
        kv_cache: &mut KvCacheManager,
        worker: &mut dyn Worker,
    ) -> Result<()> {
        let mut budget = STEP_BYTES;
        for Slot { sequence, kv, restore, .. } in slots {
            let target = Target { content: sequence.content(), kv, kv_cache };
            if let Some(under_way) = restore
                && !under_way.advance(target, worker, &mut budget)?
            {
                *restore = None;
            }
        }
        Ok(())
    }

    pub fn save(&self, kv_cache: &mut KvCacheManager, worker: &mut dyn Worker) -> Result<()> {
        let mut saved = 0;
        while saved < STEP_BYTES
            && self.cache.has_room()
            && let Some(entry) = kv_cache.next_unsaved()
        {
            let bytes = worker.read_kv(entry.part)?;
            saved += bytes.len();
            self.cache.save(entry.key, entry.parent, bytes);
        }
        Ok(())
    }
}
