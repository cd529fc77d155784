//! The scheduler's one way into the KV cache: admit, reserve, commit and release.
//!
//! A sequence that holds a page holds all pages before it too, and releases them from the end. So
//! the pool never evicts a page before the pages that follow it, and every indexed page stays reachable.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    mem,
};

use super::{
    content::Content,
    pages::PagePool,
    prefix_index::PrefixIndex,
    rings::Rings,
    unsaved::{DiskEntry, Unsaved, UnsavedQueue},
};
use crate::{
    backend::PAGE_TOKENS,
    model::{PageId, RING_REWIND, RingId},
    worker::{KvCopies, KvTable},
};

/// A ring is saved at least this many tokens before the prompt's end. A chat prompt ends with the
/// template's generation prompt, such as `<think>`, which the next turn's prompt often does not repeat.
const UNSETTLED_TOKENS: usize = 4;

#[derive(Clone, Copy)]
pub struct KvCacheCapacity {
    pub pages: usize,
    /// At least one for each slot, or 0 for a model without sliding windows or convolutions.
    pub rings: usize,
}

/// How a sequence may use the prefix cache.
#[derive(Clone, Copy)]
pub struct PrefixReuse {
    /// The most tokens that it may take from the cache.
    pub most_tokens: usize,
    /// A ring is saved near the prompt's end, because later prompts are likely to match up to there.
    pub prompt_len: usize,
}

/// A running sequence's part of the KV cache.
pub struct Allocation {
    pages: Vec<PageId>,
    computed: usize,
    ring: RingId,
    /// Gets a copy of `ring` at the end of the running step, to be saved at the next fork.
    backup: Option<RingId>,
    /// A *fork* is a prefix length, in pages, after which later prompts are likely to diverge from this
    /// sequence: the end of its own prefix match, and the end of its prompt. The ring is saved at each
    /// fork, so that those prompts get a prefix hit. These lie ahead, in ascending order.
    forks: Vec<usize>,
}

impl Allocation {
    /// How many of the sequence's tokens are in the KV cache.
    pub fn computed(&self) -> usize {
        self.computed
    }

    pub fn table(&self) -> KvTable<'_> {
        KvTable { pages: &self.pages, ring: self.ring }
    }

    /// How many tokens lie before the next fork.
    fn fork_distance(&self) -> Option<usize> {
        self.forks.first().map(|fork| fork * PAGE_TOKENS - self.computed)
    }

    /// The longest chunk after which the ring can still be saved for the next fork. It may overshoot
    /// the last fork by `RING_REWIND` tokens: the ring then still holds what resuming there needs.
    fn longest_chunk(&self) -> usize {
        let overshoot = if self.forks.len() == 1 { RING_REWIND } else { 0 };
        self.fork_distance().map_or(usize::MAX, |distance| distance + overshoot)
    }
}

/// Counts whether a sequence would fit, if some running ones were released.
pub struct Room<'a> {
    pool: &'a PagePool,
    /// The pages of its prefix that others hold. Sharing them takes no room.
    shared: HashSet<PageId>,
    pages: usize,
    /// For each page, how many of its holders would be released.
    leaving: HashMap<PageId, usize>,
    available: usize,
}

impl<'a> Room<'a> {
    fn new(pool: &'a PagePool, prefix: &[PageId], pages: usize) -> Self {
        let shared = prefix.iter().copied().filter(|&page| pool.holders(page) > 0).collect();
        Self { pool, shared, pages, leaving: HashMap::new(), available: pool.available() }
    }

    /// In pages, as is `available`.
    pub fn needed(&self) -> usize {
        self.pages - self.shared.len()
    }

    pub fn available(&self) -> usize {
        self.available
    }

    /// Counts an allocation as released.
    pub fn add(&mut self, allocation: &Allocation) {
        for &page in &allocation.pages {
            let leaving = self.leaving.entry(page).or_default();
            *leaving += 1;
            if *leaving == self.pool.holders(page) {
                self.available += 1;
                self.shared.remove(&page);
            }
        }
    }
}

pub struct KvCacheManager {
    pages: PagePool,
    prefixes: PrefixIndex,
    rings: Rings,
    /// For the next step.
    copies: KvCopies,
    unsaved: UnsavedQueue,
}

impl KvCacheManager {
    pub fn new(capacity: KvCacheCapacity) -> Self {
        Self {
            pages: PagePool::new(capacity.pages),
            prefixes: PrefixIndex::default(),
            rings: Rings::new(capacity.rings),
            copies: KvCopies::default(),
            unsaved: UnsavedQueue::default(),
        }
    }

    pub fn pages_held(&self) -> usize {
        self.pages.held()
    }

    pub fn pages(&self) -> usize {
        self.pages.held() + self.pages.available()
    }

    /// How many tokens of `content` are in the prefix cache.
    pub fn cached_len(&self, content: Content) -> usize {
        self.prefixes.find(content).len() * PAGE_TOKENS
    }

    /// The pages of the longest prefix that a sequence can go on from, and how many pages match in all.
    fn match_prefix(&self, content: Content, reuse: Option<PrefixReuse>) -> (Vec<PageId>, usize) {
        let mut pages =
            self.prefixes.find(content.prefix(reuse.map_or(0, |reuse| reuse.most_tokens)));
        let matched_pages = pages.len();
        while pages.pop_if(|&mut page| !self.rings.can_resume_after(page)).is_some() {}
        (pages, matched_pages)
    }

    /// Counts what `admit` would need, and what there is. It changes nothing.
    pub fn room_for(&self, content: Content, reuse: Option<PrefixReuse>) -> Room<'_> {
        let (prefix, _) = self.match_prefix(content, reuse);
        Room::new(&self.pages, &prefix, content.tokens.len().div_ceil(PAGE_TOKENS))
    }

    /// Takes room for all of `content`, starting with its longest cached prefix. The caller must have
    /// made sure with `room_for` that it fits, and that there is a free slot.
    pub fn admit(&mut self, content: Content, reuse: Option<PrefixReuse>) -> Allocation {
        let (pages, matched_pages) = self.match_prefix(content, reuse);
        let (ring, source) =
            self.rings.resume_after(pages.last().copied()).expect("there is a ring for each slot");
        self.copies.before.extend(source.map(|source| (source, ring)));
        pages.iter().for_each(|&page| self.pages.hold(page));
        let forks = reuse.map_or(BTreeSet::new(), |PrefixReuse { prompt_len, .. }| {
            [matched_pages, prompt_len.saturating_sub(UNSETTLED_TOKENS) / PAGE_TOKENS].into()
        });
        let computed = pages.len() * PAGE_TOKENS;
        let forks = Vec::from_iter(forks.into_iter().filter(|&fork| fork > pages.len()));
        let mut allocation = Allocation { pages, computed, ring, backup: None, forks };
        assert!(self.reserve(&mut allocation, content.tokens.len()), "the pages have been counted");
        allocation
    }

    /// Grows the allocation to hold `len` tokens, and says whether there was room.
    pub fn reserve(&mut self, allocation: &mut Allocation, len: usize) -> bool {
        while allocation.pages.len() * PAGE_TOKENS < len {
            let Some(page) = self.pages.allocate() else { return false };
            self.prefixes.remove(page);
            self.rings.forget(page);
            allocation.pages.push(page);
        }
        true
    }

    /// How many of the sequence's next `tokens` a new chunk should have. That is fewer only if it has
    /// to end at a fork, to save the ring there.
    pub fn chunk_len(&self, allocation: &Allocation, tokens: usize) -> usize {
        let is_too_long = tokens > allocation.longest_chunk() && self.rings.can_allocate();
        allocation.fork_distance().filter(|_| is_too_long).unwrap_or(tokens)
    }

    /// Prepares for the step that runs the last layer of a chunk of `tokens`.
    pub fn prepare_commit(&mut self, allocation: &mut Allocation, tokens: usize) {
        let reaches_fork = allocation.fork_distance().is_some_and(|distance| distance <= tokens);
        if reaches_fork && tokens <= allocation.longest_chunk() {
            allocation.backup = self.rings.allocate();
            self.copies.after.extend(allocation.backup.map(|backup| (allocation.ring, backup)));
        }
    }

    /// What the worker must copy in the step that has just been planned.
    pub fn take_copies(&mut self) -> KvCopies {
        mem::take(&mut self.copies)
    }

    /// Records a chunk whose last layer is done. `computed` is all of the sequence's tokens that are now in the KV
    /// cache. Pages that have become full can be shared from now on. Rejected drafts need no undoing:
    /// they lie past the end.
    pub fn commit(&mut self, allocation: &mut Allocation, computed: Content) {
        let Allocation { pages, backup, forks, .. } = allocation;
        for index in allocation.computed / PAGE_TOKENS..computed.full_pages() {
            let own = pages[index];
            let indexed = self.prefixes.insert(own, computed, &pages[..index]);
            if indexed != own {
                self.pages.hold(indexed);
                self.pages.release(own, false);
                pages[index] = indexed;
            } else {
                self.unsaved.push(Unsaved::Page(own));
            }
        }
        allocation.computed = computed.tokens.len();
        if let Some(backup) = backup.take() {
            self.rings.release(backup, &pages[..forks[0]], forks.len() == 1);
            self.unsaved.push(Unsaved::RingAfter(pages[forks[0] - 1]));
        }
        forks.retain(|&fork| fork > computed.full_pages());
    }

    /// The full pages stay cached until their room is needed. So does the ring, unless the sequence
    /// `is_between_layers`: its unfinished chunk has then overwritten the ring in the first layers.
    pub fn release(&mut self, allocation: Allocation, is_between_layers: bool) {
        let Allocation { pages, computed, ring, .. } = allocation;
        let ring_prefix = if is_between_layers { &[] } else { &pages[..computed / PAGE_TOKENS] };
        self.rings.release(ring, ring_prefix, false);
        ring_prefix
            .last()
            .into_iter()
            .for_each(|&page| self.unsaved.push(Unsaved::RingAfter(page)));
        for page in pages.into_iter().rev() {
            self.pages.release(page, self.prefixes.contains(page));
        }
    }

    /// From now on, new pages and saved rings are queued for `next_unsaved`.
    pub fn track_unsaved(&mut self) {
        self.unsaved = UnsavedQueue::new(2 * self.pages());
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    /// No copy of a ring may be pending.
    pub fn next_unsaved(&mut self) -> Option<DiskEntry> {
        self.unsaved.pop(&self.prefixes, &self.rings)
    }

    /// Takes note that the disk holds the sequence's first `stored` pages. What memory holds beyond
    /// them is queued again. If the disk holds more, an earlier prompt diverged there, so that
    /// becomes a fork.
    pub fn compare_with_disk(&mut self, allocation: &mut Allocation, stored: usize) {
        let Allocation { pages, computed, forks, .. } = allocation;
        for &page in pages[..*computed / PAGE_TOKENS].iter().skip(stored) {
            self.unsaved.push(Unsaved::Page(page));
            self.unsaved.push(Unsaved::RingAfter(page));
        }
        if stored * PAGE_TOKENS > *computed
            && let Err(place) = forks.binary_search(&stored)
        {
            forks.insert(place, stored);
        }
    }

    /// A ring for `commit_restored`, if there is one to spare.
    pub fn spare_ring(&mut self) -> Option<RingId> {
        self.rings.allocate()
    }

    /// Like `commit`, for pages that have come from the disk, and so need no saving. `spare_ring` holds
    /// the ring at their end, and is saved for them.
    pub fn commit_restored(
        &mut self,
        allocation: &mut Allocation,
        restored: Content,
        spare_ring: Option<RingId>,
    ) {
        let unsaved = mem::take(&mut self.unsaved);
        self.commit(allocation, restored);
        self.unsaved = unsaved;
        if let Some(ring) = spare_ring {
            self.rings.release(ring, &allocation.pages[..restored.full_pages()], true);
        }
    }

    /// Checks the page, prefix and ring accounting against all live `allocations`.
    #[cfg(test)]
    pub fn audit<'a>(&self, allocations: impl Iterator<Item = &'a Allocation> + Clone) {
        self.prefixes.audit();
        self.rings.audit(allocations.clone().map(|allocation| allocation.ring));
        let held = allocations.flat_map(|allocation| allocation.pages.iter().copied());
        self.pages.audit(held, |page| self.prefixes.contains(page));
    }
}
