//! The indexer of sparse attention: scores each row's context in parallel runs of positions, then
//! selects the row's top k.

use std::mem;

use super::{kv_cache::KvCache, machine::Machine, view::MatrixView};
use crate::backend::{
    host::{KvSpan, Rows},
    memory::Memory,
    operands::Batch,
};

/// Positions that one task scores.
const TASK_TOKENS: usize = 512;
/// Rows that are scored at a time. It bounds the memory for scores in a long context.
const SLAB_ROWS: usize = 32;

impl Machine {
    /// `Backend::select`, for queries that already have RoPE. `scores` is scratch memory.
    pub fn select(
        &mut self,
        queries: &Rows,
        weights: &Rows,
        batch: &mut Batch<impl Memory<Index = Vec<u32>>>,
        keys: &KvCache,
        scores: &mut Rows,
    ) {
        let _lap = self.profiler.lap("select");
        let Self { pool, kernels, .. } = self;
        let Some(selection) = &mut batch.selection else { return };
        let (most, width, mut cache_rows) =
            (selection.most, selection.width(), mem::take(&mut selection.cache_rows));
        cache_rows.resize(queries.rows() * width, 0);
        for (first, slab) in (0..).step_by(SLAB_ROWS).zip(cache_rows.chunks_mut(SLAB_ROWS * width))
        {
            let rows = slab.len() / width;
            let longest = (first..first + rows)
                .map(|row| batch.positions[row] as usize + 1)
                .fold(0, usize::max);
            let parts = longest.div_ceil(TASK_TOKENS);
            scores.reshape(rows, longest);
            let view = MatrixView::from(&mut *scores);
            pool.run(rows * parts, |task| {
                let (row, start) = (task / parts, task % parts * TASK_TOKENS);
                let history = batch.history(first + row);
                let end = history.positions.end.min(start + TASK_TOKENS);
                if history.positions.len() <= most || start >= end {
                    return;
                }
                let head = keys.head(
                    (0..keys.width, 0..keys.width),
                    KvSpan { positions: start..end, ..history },
                    1.0,
                );
                // SAFETY: each task has its own positions of its row.
                let mut out = unsafe { view.part(row..row + 1, start..end) };
                kernels.index_scores(
                    &head,
                    queries.row(first + row),
                    weights.row(first + row),
                    out.row_mut(0),
                );
            });
            pool.each_row([MatrixView::new(slab, width)], |row, [out]| {
                batch.select_top_k(first + row, scores.row(row), out)
            });
        }
        if let Some(selection) = &mut batch.selection {
            selection.cache_rows = cache_rows;
        }
    }
}
