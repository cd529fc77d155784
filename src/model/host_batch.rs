//! The rows of one forward pass, as the host lays them out.

use crate::{
    backend::{Batch, Memory, PAGE_TOKENS},
    token::TokenId,
};

/// A page of the KV cache. It names the same 16 rows in every layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A ring of the KV cache (see `kv_cache.rs`). It names one circular buffer in every layer that has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RingId(pub u32);

impl RingId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A part of the KV cache that can be saved and restored, in all layers at once.
#[derive(Clone, Copy)]
pub enum KvPart {
    Page(PageId),
    Ring(RingId),
}

#[derive(Clone, Default)]
pub struct HostBatch {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    is_bulk: Vec<bool>,
    /// For each row, where its sequence's page table starts in `pages`.
    tables: Vec<u32>,
    /// The page tables of all sequences, one after another.
    pages: Vec<u32>,
    /// For each page table, its length and its sequence's ring.
    rings: Vec<(usize, RingId)>,
}

impl HostBatch {
    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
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
        ring: RingId,
    ) {
        let rows_before = self.rows();
        for (position, token) in (start as u32..).zip(tokens) {
            self.tokens.push(token.0);
            self.positions.push(position);
            self.is_bulk.push(false);
            self.tables.push(self.pages.len() as u32);
        }
        if self.rows() > rows_before {
            self.pages.extend(pages.iter().map(|page| page.0));
            self.rings.push((pages.len(), ring));
        }
    }

    /// Marks the bulk rows from `first_row` on, which are of one sequence. `bulk_pages` says for each of
    /// that sequence's first pages whether it holds bulk rows.
    pub fn mark_bulk_rows(&mut self, first_row: usize, bulk_pages: &[bool]) {
        for (is_bulk, &position) in self.is_bulk.iter_mut().zip(&self.positions).skip(first_row) {
            *is_bulk = bulk_pages.get(position as usize / PAGE_TOKENS) == Some(&true);
        }
    }

    /// For `Backend::mark_bulk_rows`.
    pub(super) fn bulk_rows(&self) -> &[bool] {
        if self.is_bulk.contains(&true) { &self.is_bulk } else { &[] }
    }

    pub fn append(&mut self, other: &Self) {
        self.tokens.extend(&other.tokens);
        self.positions.extend(&other.positions);
        self.is_bulk.extend(&other.is_bulk);
        self.tables.extend(other.tables.iter().map(|table| table + self.pages.len() as u32));
        self.pages.extend(&other.pages);
        self.rings.extend(&other.rings);
    }

    /// Whether the two batches write to a same row of the KV cache.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.places().any(|place| other.places().any(|others| others == place))
    }

    /// Each row's page, and its offset there.
    fn places(&self) -> impl Iterator<Item = (u32, usize)> {
        self.positions.iter().zip(&self.tables).map(|(&position, &table)| {
            let position = position as usize;
            (self.pages[table as usize + position / PAGE_TOKENS], position % PAGE_TOKENS)
        })
    }

    /// A batch of only some of the rows.
    pub(super) fn picked(&self, rows: &[usize]) -> Self {
        let [tokens, positions, tables] = [&self.tokens, &self.positions, &self.tables]
            .map(|all| rows.iter().map(|&row| all[row]).collect());
        let is_bulk = rows.iter().map(|&row| self.is_bulk[row]).collect();
        Self { tokens, positions, is_bulk, tables, ..self.clone() }
    }

    /// The same rows, with page tables that lead into each sequence's ring. Logical page `p` is page
    /// `p % ring_pages` of the ring, so ops that follow page tables need to know nothing of rings.
    pub(super) fn in_rings(&self, ring_pages: usize) -> Self {
        let table = |&(len, ring): &(usize, RingId)| {
            (0..len).map(move |page| (ring.index() * ring_pages + page % ring_pages) as u32)
        };
        Self { pages: self.rings.iter().flat_map(table).collect(), ..self.clone() }
    }

    /// Also lists for each row the KV rows that it attends to: the sinks, and its sliding window.
    pub(super) fn upload_with_windows<M: Memory>(
        &self,
        memory: &M,
        first_position: usize,
        batch: &mut Batch<M>,
    ) {
        self.upload(memory, first_position, batch);
        let Some(selection) = &mut batch.selection else { return };
        let mut cache_rows = vec![0; self.rows() * selection.width()];
        for (row, out) in cache_rows.chunks_mut(selection.width()).enumerate() {
            let (end, table) =
                (self.positions[row] as usize + 1, &self.pages[self.tables[row] as usize..]);
            let window = end.saturating_sub(selection.most).max(first_position)..end;
            let window =
                window.map(|p| table[p / PAGE_TOKENS] as usize * PAGE_TOKENS + p % PAGE_TOKENS);
            out.iter_mut()
                .zip(selection.sinks.clone().chain(window))
                .for_each(|(out, row)| *out = row as u32);
        }
        memory.write_index(&mut selection.cache_rows, &cache_rows);
    }

    pub(super) fn upload<M: Memory>(
        &self,
        memory: &M,
        first_position: usize,
        batch: &mut Batch<M>,
    ) {
        memory.write_index(&mut batch.positions, &self.positions);
        memory.write_index(&mut batch.tables, &self.tables);
        memory.write_index(&mut batch.pages, &self.pages);
        batch.first_position = first_position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_bulk_if_its_own_sequences_page_is() {
        let mut batch = HostBatch::default();
        for (start, bulk_pages) in [(15, &[][..]), (15, &[false, true]), (31, &[false, true])] {
            let first_row = batch.rows();
            batch.push([TokenId(0); 2], start, &[PageId(0); 3], RingId(0));
            batch.mark_bulk_rows(first_row, bulk_pages);
        }
        assert_eq!(batch.bulk_rows(), [false, false, false, true, true, false]);
        assert_eq!(batch.picked(&[1, 4]).bulk_rows(), [false, true]);
        assert!(batch.picked(&[0, 5]).bulk_rows().is_empty());
    }
}
