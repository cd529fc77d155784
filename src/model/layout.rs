//! The rows of one forward pass, as the host lays them out.

use crate::{
    backend::{Batch, Memory, PAGE_TOKENS},
    token::TokenId,
};

/// A page of the cache: the same run of rows in every layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Default)]
pub struct Layout {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    tables: Vec<u32>,
    pages: Vec<u32>,
}

impl Layout {
    pub fn clear(&mut self) {
        let Self { tokens, positions, tables, pages } = self;
        [tokens, positions, tables, pages].into_iter().for_each(Vec::clear);
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// Adds consecutive tokens of the sequence that owns `pages`, the first at position `start`.
    pub fn push(
        &mut self,
        tokens: impl IntoIterator<Item = TokenId>,
        start: usize,
        pages: &[PageId],
    ) {
        for (position, token) in (start as u32..).zip(tokens) {
            self.tokens.push(token.0);
            self.positions.push(position);
            self.tables.push(self.pages.len() as u32);
        }
        self.pages.extend(pages.iter().map(|page| page.0));
    }

    pub(super) fn append(&mut self, other: &Self) {
        self.tokens.extend(&other.tokens);
        self.positions.extend(&other.positions);
        self.tables.extend(other.tables.iter().map(|table| table + self.pages.len() as u32));
        self.pages.extend(&other.pages);
    }

    /// Whether a row of each is cached in the same place.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.places().any(|place| other.places().any(|others| others == place))
    }

    /// Each row's page, and its offset there.
    fn places(&self) -> impl Iterator<Item = (u32, usize)> {
        self.positions.iter().zip(&self.tables).map(|(&position, &table)| {
            let position = position as usize;
            (self.pages[table as usize + position / PAGE_TOKENS], position % PAGE_TOKENS)
        })
    }

    /// Only some of the rows.
    pub(super) fn picked(&self, rows: &[usize]) -> Self {
        let [tokens, positions, tables] = [&self.tokens, &self.positions, &self.tables]
            .map(|all| rows.iter().map(|&row| all[row]).collect());
        Self { tokens, positions, tables, pages: self.pages.clone() }
    }

    pub(super) fn upload<M: Memory>(
        &self,
        memory: &M,
        first_position: usize,
        batch: &mut Batch<M>,
    ) {
        memory.write_index(&mut batch.tokens, &self.tokens);
        memory.write_index(&mut batch.positions, &self.positions);
        memory.write_index(&mut batch.tables, &self.tables);
        memory.write_index(&mut batch.pages, &self.pages);
        batch.first_position = first_position;
    }
}
