//! Finds full pages again by their content, for prefix caching.
//!
//! A page's key is its own content and the page before it, so a chain of lookups finds the longest
//! cached prefix. Keys are compared exactly, and never by a hash alone. A page that is in the index is
//! not written again.

use std::collections::HashMap;

use super::content::{Content, PageContent};
use crate::{engine::request::CacheScope, model::PageId, prompt_cache::Digest};

/// What a page follows. A sequence's first page follows its scope.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Parent {
    Scope(CacheScope),
    Page(PageId),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    parent: Parent,
    content: PageContent,
}

impl Key {
    /// For the page of `content` that follows the pages `before`.
    fn new(content: Content, before: &[PageId]) -> Self {
        Self {
            parent: before.last().map_or(Parent::Scope(content.scope), |&page| Parent::Page(page)),
            content: content.page(before.len()),
        }
    }
}

#[derive(Default)]
pub struct PrefixIndex {
    pages: HashMap<Key, PageId>,
    /// With each page's key on disk.
    keys: HashMap<PageId, (Key, Digest)>,
}

impl PrefixIndex {
    /// The pages of the longest cached prefix of `content`.
    pub fn find(&self, content: Content) -> Vec<PageId> {
        let mut found = Vec::new();
        while found.len() < content.full_pages()
            && let Some(&page) = self.pages.get(&Key::new(content, &found))
        {
            found.push(page);
        }
        found
    }

    /// Adds the `page` of `content` that follows the pages `before`. If another page already holds the
    /// same, that one is returned instead.
    pub fn insert(&mut self, page: PageId, content: Content, before: &[PageId]) -> PageId {
        *self.pages.entry(Key::new(content, before)).or_insert_with_key(|key| {
            let digest = content.digest(before.len(), before.last().map(|page| self.keys[page].1));
            self.keys.insert(page, (key.clone(), digest));
            page
        })
    }

    pub fn contains(&self, page: PageId) -> bool {
        self.keys.contains_key(&page)
    }

    /// The keys on disk of a page and of the page before it. `None` if the page is not in the index.
    pub fn digests(&self, page: PageId) -> Option<(Digest, Option<Digest>)> {
        let (key, digest) = self.keys.get(&page)?;
        let parent = match key.parent {
            Parent::Page(parent) => Some(self.keys.get(&parent)?.1),
            Parent::Scope(_) => None,
        };
        Some((*digest, parent))
    }

    pub fn remove(&mut self, page: PageId) {
        if let Some((key, _)) = self.keys.remove(&page) {
            self.pages.remove(&key);
        }
    }

    /// Checks that the two maps agree, and that no page has outlived the page before it.
    #[cfg(test)]
    pub fn audit(&self) {
        assert_eq!(self.pages.len(), self.keys.len());
        for (page, (key, _)) in &self.keys {
            assert_eq!(self.pages[key], *page);
            assert!(!matches!(key.parent, Parent::Page(parent) if !self.contains(parent)));
        }
    }
}
