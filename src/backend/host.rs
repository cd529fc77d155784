//! Storage for the back ends that run in host memory.

use std::ops::Range;

use anyhow::Result;

use super::{Backend, Batch, Entry, Memory, PAGE_TOKENS, Residual, Selection, scratch::Scratch};
use crate::{token::Shortlist, weights::HostMatrix};

/// f32 values, `[rows, width]`. Reshaping clears nothing, and keeps the values unless it grows.
#[derive(Default)]
pub struct Rows {
    values: Scratch<f32>,
    rows: usize,
    width: usize,
}

impl Rows {
    pub fn new(values: Vec<f32>, width: usize) -> Self {
        let mut rows = Self::default();
        rows.reshape(values.len() / width, width);
        rows.values_mut().copy_from_slice(&values);
        rows
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn reshape(&mut self, rows: usize, width: usize) {
        self.values.reserve(rows * width);
        (self.rows, self.width) = (rows, width);
    }

    pub fn values(&self) -> &[f32] {
        &self.values[..self.rows * self.width]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values[..self.rows * self.width]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let width = self.width;
        &mut self.values_mut()[row * width..][..width]
    }
}

/// The cached positions that one row attends to.
#[derive(Clone)]
pub struct History<'a> {
    pub pages: &'a [u32],
    /// Whether each page is a single row, as in a selection.
    pub is_listed: bool,
    pub positions: Range<usize>,
}

impl History<'_> {
    /// The cache row that holds `position`.
    pub fn cache_row(&self, position: usize) -> usize {
        if self.is_listed {
            return self.pages[position] as usize;
        }
        self.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    /// The position of the row itself.
    pub fn position(&self) -> usize {
        self.positions.end - 1
    }
}

impl<M: Memory<Index = Vec<u32>>> Batch<M> {
    pub(super) fn history(&self, row: usize) -> History<'_> {
        let positions = self.first_position..self.positions[row] as usize + 1;
        History { pages: &self.pages[self.tables[row] as usize..], is_listed: false, positions }
    }

    /// The part of its history that a row attends to.
    pub(super) fn seen(&self, row: usize) -> History<'_> {
        let Some(selection) = &self.selection else { return self.history(row) };
        let positions = 0..selection.count(self.age(row) + 1);
        History {
            pages: &selection.cache_rows[row * selection.width()..],
            is_listed: true,
            positions,
        }
    }

    /// A row's position, counted from the first.
    pub(super) fn age(&self, row: usize) -> usize {
        self.positions[row] as usize - self.first_position
    }

    /// The cache rows of a convolution's inputs, oldest first. `None` where there are too few.
    pub(super) fn taps(&self, row: usize) -> (Option<[usize; 2]>, usize) {
        let (history, position) = (self.history(row), self.positions[row] as usize);
        let earlier = || [2, 1].map(|back| history.cache_row(position - back));
        ((self.age(row) >= 2).then(earlier), history.cache_row(position))
    }

    /// Writes one row of the selection. `scores` has one for each position, unless all are taken.
    pub(super) fn list_best(&self, row: usize, scores: &[f32], out: &mut [u32]) {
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
    /// Shapes what a boundary writes.
    pub(super) fn shape_for(&mut self, entry: &Entry<B>, out: &mut Rows) {
        let (rows, hidden) = (self.streams.rows(), entry.norm.weight.len());
        let streams = self.streams.width() / hidden;
        self.mixing.reshape(rows, streams + streams * streams);
        self.collapsed.reshape(rows, hidden);
        out.reshape(rows, hidden);
    }
}

/// Marks a back end whose buffers are ordinary memory.
pub trait OnHost: Send + 'static {}

impl<T: OnHost> Memory for T {
    /// Stays in the mapped file: a step reads only a few rows.
    type Table = HostMatrix;
    type Vector = Vec<f32>;
    type Buffer = Rows;
    type Index = Vec<u32>;

    fn load_table(&self, table: HostMatrix) -> HostMatrix {
        table
    }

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

    fn reshape(&self, buffer: &mut Rows, rows: usize, width: usize) {
        buffer.reshape(rows, width);
    }

    fn read<'a>(&'a mut self, buffer: &'a Rows, rows: Range<usize>) -> Result<&'a [f32]> {
        Ok(&buffer.values()[rows.start * buffer.width..rows.end * buffer.width])
    }

    fn shortlists(&mut self, logits: &Rows) -> Result<Vec<Option<Shortlist>>> {
        Ok(logits.values().chunks_exact(logits.width).map(Shortlist::of).collect())
    }

    fn embed(&mut self, table: &HostMatrix, tokens: &Vec<u32>, copies: usize, out: &mut Rows) {
        out.reshape(tokens.len(), copies * table.columns);
        for (row, &token) in tokens.iter().enumerate() {
            let (first, rest) = out.row_mut(row).split_at_mut(table.columns);
            table.format.dequantize(table.row(token as usize), first);
            rest.chunks_exact_mut(table.columns).for_each(|copy| copy.copy_from_slice(first));
        }
    }

    fn copy_rows(&self, from: &Rows, moves: &Vec<u32>, to: &mut Rows) {
        for &[source, target] in moves.as_chunks().0 {
            to.row_mut(target as usize).copy_from_slice(from.row(source as usize));
        }
    }
}
