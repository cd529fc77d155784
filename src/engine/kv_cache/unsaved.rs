//! The queue of pages and rings that are to be written to the prompt cache on disk.
//!
//! It holds no page. If a page has been evicted or reused when its turn comes, what is saved is
//! whatever the page then holds, under that content's own key.

use std::collections::VecDeque;

use super::{prefix_index::PrefixIndex, rings::Rings};
use crate::{
    model::{KvPart, PageId},
    prompt_cache::{Digest, ring_key},
};

#[derive(Clone, Copy)]
pub enum Unsaved {
    Page(PageId),
    /// The ring that is saved for the prefix that ends with this page.
    RingAfter(PageId),
}

pub struct DiskEntry {
    pub part: KvPart,
    pub key: Digest,
    /// The key of the page before it.
    pub parent: Option<Digest>,
}

/// The default one stays empty, for a server without a cache on disk.
#[derive(Default)]
pub struct UnsavedQueue {
    queue: VecDeque<Unsaved>,
    /// Bounds the queue while the disk is stalled.
    capacity: usize,
}

impl UnsavedQueue {
    pub fn new(capacity: usize) -> Self {
        Self { queue: VecDeque::new(), capacity }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn push(&mut self, unsaved: Unsaved) {
        if self.queue.len() < self.capacity {
            self.queue.push_back(unsaved);
        }
    }

    pub fn pop(&mut self, prefixes: &PrefixIndex, rings: &Rings) -> Option<DiskEntry> {
        std::iter::from_fn(|| self.queue.pop_front()).find_map(|unsaved| match unsaved {
            Unsaved::Page(page) => {
                let (key, parent) = prefixes.digests(page)?;
                Some(DiskEntry { part: KvPart::Page(page), key, parent })
            }
            Unsaved::RingAfter(page) => {
                let (ring, (page_key, _)) = (rings.saved_after(page)?, prefixes.digests(page)?);
                Some(DiskEntry {
                    part: KvPart::Ring(ring),
                    key: ring_key(page_key),
                    parent: Some(page_key),
                })
            }
        })
    }
}
