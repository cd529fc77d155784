//! The indexer's choice of the positions that each row attends to.

use std::mem;

use super::{
    Cpu, Machine,
    cache::Cache,
    kernels::{CHUNK_TOKENS, Query},
    window::Window,
};
use crate::backend::{
    Batch,
    host::{History, Rows},
};

const TASK_TOKENS: usize = 10 * CHUNK_TOKENS;
/// Rows whose scores exist at a time.
const SLAB_ROWS: usize = 32;

impl Machine {
    /// As `Backend::select`, with the queries already rotated.
    pub fn select(&mut self, queries: &Rows, weights: &Rows, batch: &mut Batch<Cpu>, keys: &Cache) {
        let _lap = self.stopwatch.lap("select");
        let Self { pool, kernels, scores, .. } = self;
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
            let window = Window::from(&mut *scores);
            pool.run(rows * parts, |task| {
                let (row, start) = (task / parts, task % parts * TASK_TOKENS);
                let history = batch.history(first + row);
                let end = history.positions.end.min(start + TASK_TOKENS);
                if history.positions.len() <= most || start >= end {
                    return;
                }
                let heads = queries.row(first + row).chunks_exact(keys.width);
                let heads = Vec::from_iter(heads.map(|values| Query { values, end }));
                let head = keys.head(
                    (0..keys.width, 0..0),
                    History { positions: start..end, ..history },
                    1.0,
                );
                // SAFETY: each task has its own positions of its row.
                let mut out = unsafe { window.part(row..row + 1, start..end) };
                kernels.index(&head, &heads, weights.row(first + row), out.row_mut(0));
            });
            pool.each_row([Window::new(slab, width)], |row, [out]| {
                batch.list_best(first + row, scores.row(row), out)
            });
        }
        if let Some(selection) = &mut batch.selection {
            selection.cache_rows = cache_rows;
        }
    }
}
