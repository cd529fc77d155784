//! All that decides what a sequence's pages hold, and so who may share them.

use crate::{
    backend::PAGE_TOKENS,
    engine::{bulk::BulkPages, request::CacheScope},
    prompt_cache::Digest,
    token::TokenId,
};

/// A sequence, or a prefix of one, as the prefix cache sees it.
#[derive(Clone, Copy)]
pub struct Content<'a> {
    pub scope: CacheScope,
    pub tokens: &'a [TokenId],
    pub bulk: &'a BulkPages,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageContent {
    pub tokens: [TokenId; PAGE_TOKENS],
    /// Bulk rows round differently, so the same tokens give other keys and values.
    pub is_bulk: bool,
}

impl Content<'_> {
    pub fn prefix(self, len: usize) -> Self {
        Self { tokens: &self.tokens[..len], ..self }
    }

    pub fn full_pages(self) -> usize {
        self.tokens.len() / PAGE_TOKENS
    }

    /// The page must be full.
    pub fn page(self, index: usize) -> PageContent {
        PageContent { tokens: self.tokens.as_chunks().0[index], is_bulk: self.bulk.has_page(index) }
    }

    /// The key of a page on disk, given that of the page `before` it. It covers the whole prefix.
    pub fn digest(self, index: usize, before: Option<Digest>) -> Digest {
        let PageContent { tokens, is_bulk } = self.page(index);
        let bytes = tokens.iter().flat_map(|token| token.0.to_le_bytes()).chain([is_bulk.into()]);
        before.unwrap_or(Digest(self.scope.0)).chain(&Vec::from_iter(bytes))
    }

    pub fn digests(self) -> Vec<Digest> {
        let mut digests = Vec::new();
        (0..self.full_pages())
            .for_each(|index| digests.push(self.digest(index, digests.last().copied())));
        digests
    }

    /// Whether both have that many full pages, and could share them.
    pub fn shares_pages_with(self, other: Self, pages: usize) -> bool {
        self.scope == other.scope
            && pages <= self.full_pages().min(other.full_pages())
            && (0..pages).all(|index| self.page(index) == other.page(index))
    }
}
