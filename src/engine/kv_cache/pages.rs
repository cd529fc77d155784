//! The pool of pages, with a count of each page's holders.
//!
//! A page that nobody holds is either *free*, or *idle*: its content may still be wanted as a cached
//! prefix. Idle pages are taken back only when no free page is left, least recently used first.

use std::collections::BTreeMap;

use crate::model::PageId;

#[derive(Default)]
struct Page {
    holders: usize,
    /// The page's key in `PagePool::idle`, valid only while the page is idle.
    released_at: u64,
}

pub struct PagePool {
    capacity: usize,
    /// Only the pages that have ever been used. The system has not yet committed memory to the rest.
    pages: Vec<Page>,
    free: Vec<PageId>,
    idle: BTreeMap<u64, PageId>,
    clock: u64,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, pages: Vec::new(), free: Vec::new(), idle: BTreeMap::new(), clock: 0 }
    }

    /// How many pages have a holder.
    pub fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// Takes a free page, or else evicts an idle one. The caller must drop the page from the prefix
    /// index.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = self.free.pop().or_else(|| self.never_used());
        let id = id.or_else(|| self.idle.pop_first().map(|(_, id)| id))?;
        self.pages[id.index()].holders = 1;
        Some(id)
    }

    fn never_used(&mut self) -> Option<PageId> {
        (self.pages.len() < self.capacity).then(|| {
            self.pages.push(Page::default());
            PageId(self.pages.len() as u32 - 1)
        })
    }

    pub fn holders(&self, id: PageId) -> usize {
        self.pages[id.index()].holders
    }

    /// Adds a holder to a page that is held or idle.
    pub fn hold(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        if page.holders == 0 {
            self.idle.remove(&page.released_at);
        }
        page.holders += 1;
    }

    pub fn release(&mut self, id: PageId, keeps_content: bool) {
        let page = &mut self.pages[id.index()];
        page.holders -= 1;
        if page.holders == 0 && keeps_content {
            self.clock += 1;
            page.released_at = self.clock;
            self.idle.insert(self.clock, id);
        } else if page.holders == 0 {
            self.free.push(id);
        }
    }

    /// Checks the counts against the pages that sequences really hold.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = PageId>, is_cached: impl Fn(PageId) -> bool) {
        let mut holders = vec![0; self.pages.len()];
        held.for_each(|id| holders[id.index()] += 1);
        let free = std::collections::HashSet::<_>::from_iter(&self.free);
        for (id, page) in (0..).map(PageId).zip(&self.pages) {
            assert_eq!(page.holders, holders[id.index()]);
            assert_eq!(free.contains(&id), page.holders == 0 && !is_cached(id));
            assert_eq!(
                self.idle.get(&page.released_at) == Some(&id),
                page.holders == 0 && is_cached(id)
            );
        }
    }
}
