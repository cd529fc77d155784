//! What the CPU and reference back ends share: buffers in host memory, and look-ups in a batch's
//! page tables.

use std::{mem, ops::Range};

use anyhow::Result;

pub use super::rows::Rows;
use super::{
    memory::{Memory, ParkedRows},
    operands::{Batch, PAGE_TOKENS, Residual, Selection},
    ops::{Backend, ResidualEntry},
};
use crate::{
    token::{Shortlist, TailRequest, best_token},
    weights::{Embedding, HostMatrix},
};

/// A range of one sequence's positions, and the page table that finds them in the KV cache.
#[derive(Clone)]
pub struct KvSpan<'a> {
    pub pages: &'a [u32],
    /// Whether `pages` is a selection's list of cache rows. `positions` then index that list.
    pub is_listed: bool,
    pub positions: Range<usize>,
}

impl KvSpan<'_> {
    /// The cache row that holds `position`.
    pub fn cache_row(&self, position: usize) -> usize {
        if self.is_listed {
            return self.pages[position] as usize;
        }
        self.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    /// Keeps only the last positions, if there is a `window`.
    pub fn within(mut self, window: Option<usize>) -> Self {
        let start = window.map_or(0, |window| self.positions.end.saturating_sub(window));
        self.positions.start = self.positions.start.max(start);
        self
    }

    /// The last position of the span. In a row's `history`, that is the row's own.
    pub fn position(&self) -> usize {
        self.positions.end - 1
    }
}

impl<M: Memory<Index = Vec<u32>>> Batch<M> {
    /// All of a row's context, up to and including its own position.
    pub(super) fn history(&self, row: usize) -> KvSpan<'_> {
        let positions = self.first_position..self.positions[row] as usize + 1;
        KvSpan { pages: &self.pages[self.tables[row] as usize..], is_listed: false, positions }
    }

    /// What a row attends to: its list in the selection, or else its whole context.
    pub(super) fn visible(&self, row: usize) -> KvSpan<'_> {
        let Some(selection) = &self.selection else { return self.history(row) };
        let positions = 0..selection.count(self.relative_position(row) + 1);
        KvSpan {
            pages: &selection.cache_rows[row * selection.width()..],
            is_listed: true,
            positions,
        }
    }

    /// A row's position, counted from `first_position`.
    pub(super) fn relative_position(&self, row: usize) -> usize {
        self.positions[row] as usize - self.first_position
    }

    /// The cache rows of a convolution's two earlier inputs, oldest first, and of the row's own.
    /// The earlier ones are `None` at a sequence's first two positions.
    pub(super) fn taps(&self, row: usize) -> (Option<[usize; 2]>, usize) {
        let (history, position) = (self.history(row), self.positions[row] as usize);
        let earlier = || [2, 1].map(|back| history.cache_row(position - back));
        ((self.relative_position(row) >= 2).then(earlier), history.cache_row(position))
    }

    /// Writes a row's list in the selection to `out`: the sinks, then the best positions in order.
    /// `scores` has a score for each position, and is not read if all positions fit.
    pub(super) fn select_top_k(&self, row: usize, scores: &[f32], out: &mut [u32]) {
        let Some(Selection { sinks, most, .. }) = &self.selection else { return };
        let history = self.history(row);
        let mut best = Vec::from_iter(history.positions.clone());
        if best.len() > *most {
            best.select_nth_unstable_by(*most, |&a, &b| {
                scores[b].total_cmp(&scores[a]).then(a.cmp(&b))
            });
            best.truncate(*most);
            best.sort_unstable();
        }
        let rows =
            sinks.clone().chain(best.into_iter().map(|position| history.cache_row(position)));
        out.iter_mut().zip(rows).for_each(|(out, row)| *out = row as u32);
    }
}

impl<B: Backend<Buffer = Rows, Vector = Vec<f32>>> Residual<B> {
    /// Reshapes the buffers that `Backend::boundary` writes.
    pub(super) fn shape_for(&mut self, entry: &ResidualEntry<B>, out: &mut Rows) {
        let (rows, hidden) = (self.streams.rows(), entry.norm.weight.len());
        let streams = self.streams.width() / hidden;
        self.mixing.reshape(rows, streams + streams * streams);
        self.collapsed.reshape(rows, hidden);
        out.reshape(rows, hidden);
    }
}

/// Marks a back end whose buffers are in host memory, and so gives it `Memory`.
pub trait OnHost: Send + 'static {
    fn shortlist(&mut self, logits: &[f32]) -> Option<Shortlist> {
        Shortlist::of(logits)
    }
}

impl<T: OnHost> Memory for T {
    type Vector = Vec<f32>;
    type Buffer = Rows;
    type Index = Vec<u32>;
    type Embedding = Embedding;

    fn load_vector(&self, values: Vec<f32>) -> Vec<f32> {
        values
    }

    fn buffer(&self, rows: usize, width: usize) -> Rows {
        let mut buffer = Rows::default();
        buffer.reshape(rows, width);
        buffer
    }

    fn index(&self) -> Vec<u32> {
        Vec::new()
    }

    fn write_index(&self, index: &mut Vec<u32>, values: &[u32]) {
        values.clone_into(index);
    }

    fn read_index<'a>(&mut self, index: &'a mut Vec<u32>) -> Result<&'a [u32]> {
        Ok(index)
    }

    fn reshape(&self, buffer: &mut Rows, rows: usize, width: usize) {
        buffer.reshape(rows, width);
    }

    fn read<'a>(&'a mut self, buffer: &'a Rows, rows: Range<usize>) -> Result<&'a [f32]> {
        Ok(&buffer.values()[rows.start * buffer.width()..rows.end * buffer.width()])
    }

    fn shortlists(
        &mut self,
        logits: &Rows,
        _: impl Fn(usize) -> Option<TailRequest>,
    ) -> Result<Vec<Option<Shortlist>>> {
        Ok(logits.values().chunks_exact(logits.width()).map(|row| self.shortlist(row)).collect())
    }

    fn choose_best(&mut self, logits: &Rows, tokens: &mut Vec<u32>, first: usize) {
        for (token, row) in
            tokens[first..].iter_mut().zip(logits.values().chunks_exact(logits.width()))
        {
            *token = best_token(row).0;
        }
    }

    fn load_embedding(&self, matrix: HostMatrix) -> Result<Embedding> {
        Embedding::new(matrix)
    }

    fn embed_chosen(
        &self,
        embedding: &Embedding,
        tokens: &Vec<u32>,
        moves: &Vec<u32>,
        out: &mut Rows,
    ) -> Result<()> {
        for &[place, row] in moves.as_chunks().0 {
            let found = embedding.rows(&[tokens[place as usize]])?;
            found.format.dequantize(&found.bytes, out.row_mut(row as usize));
        }
        Ok(())
    }

    fn upload_rows(&mut self, rows: &HostMatrix, copies: usize, out: &mut Rows) {
        out.reshape(rows.rows, copies * rows.columns);
        for row in 0..rows.rows {
            let (first, rest) = out.row_mut(row).split_at_mut(rows.columns);
            rows.format.dequantize(rows.row(row), first);
            rest.chunks_exact_mut(rows.columns).for_each(|copy| copy.copy_from_slice(first));
        }
    }

    fn move_to_host(&mut self, buffer: &mut Rows) -> Box<dyn ParkedRows> {
        Box::new(mem::take(buffer))
    }

    fn move_from_host(&mut self, rows: Box<dyn ParkedRows>, out: &mut Rows) -> Result<()> {
        *out = rows.into_rows()?;
        Ok(())
    }

    fn copy_rows(&self, from: &Rows, moves: &Vec<u32>, to: &mut Rows) {
        for &[source, target] in moves.as_chunks().0 {
            to.row_mut(target as usize).copy_from_slice(from.row(source as usize));
        }
    }
}
