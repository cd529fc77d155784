//! MLA in its expanded form, for bulk rows.
//!
//! The absorbed form spends 1,088 multiply-adds on each pair of a query and a position, at Xing4.0's
//! sizes. Making a head's real key and value from the latent costs 131,072, but each pair then takes
//! only 320. That pays from about 170 rows on.
//!
//! The context is expanded a *stretch* at a time, for all heads, and then all queries take that
//! stretch in. Both halves divide into many tasks.

use std::{f32::consts::LOG2_E, ops::Range};

use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::{
    kernels::{
        Kernels,
        attention::{CHUNK_TOKENS, HeadShape, Layout, Query, clear},
    },
    kv_cache::KvCache,
    machine::Machine,
    view::MatrixView,
};
use crate::{
    backend::{
        host::{KvSpan, Rows},
        memory::Memory,
        operands::Batch,
        scratch::{Scratch, huge_pages},
    },
    weights::HostMatrix,
};

/// A stretch of all heads should stay in the L3 cache.
const STRETCH_CHUNKS: usize = 4;
const TASK_QUERIES: usize = 128;

/// Each head's up-projections, from a latent to the key and the value, rounded to i16.
pub struct UpProjection {
    /// `[heads, bundles of nope_dim + value rows]`
    words: MmapMut,
    heads: usize,
    latent: usize,
    nope_dim: usize,
    value: usize,
}

impl UpProjection {
    /// `absorb` is `[heads, latent, nope_dim]`, and `expand` is `[heads, value, latent]`.
    pub fn new(
        kernels: &dyn Kernels,
        absorb: &[HostMatrix],
        expand: &[HostMatrix],
    ) -> Result<Self> {
        let (heads, latent, nope_dim, value) =
            (absorb.len(), absorb[0].rows, absorb[0].columns, expand[0].rows);
        let shape = HeadShape { key_parts: [latent, 0], value: 0 };
        let head_words = (nope_dim + value).div_ceil(kernels.lanes())
            * Layout::new(shape, kernels.lanes()).bundle_words();
        let mut words = huge_pages(heads * head_words * size_of::<u32>())
            .context("no memory is left for the weights")?;
        cast_slice_mut(&mut words).par_chunks_mut(head_words).enumerate().for_each(
            |(head, out)| {
                let by_latent = absorb[head].to_f32();
                let key_rows = (0..nope_dim)
                    .flat_map(|row| by_latent[row..].iter().step_by(nope_dim).copied());
                let weights = Vec::from_iter(key_rows.chain(expand[head].to_f32()));
                let rows = Vec::from_iter(
                    weights.chunks(latent).map(|values| Query::whole(values, shape, 0)),
                );
                kernels.round_queries(shape, &rows, 1.0, out);
            },
        );
        Ok(Self { words, heads, latent, nope_dim, value })
    }

    fn head(&self, head: usize) -> &[u32] {
        let len = self.words.len() / self.heads;
        cast_slice(&self.words[head * len..][..len])
    }
}

/// The working memory of the expanded form.
#[derive(Default)]
pub struct ExpandedScratch {
    /// `[heads, STRETCH_CHUNKS, chunk]`
    stretch: Scratch<u32>,
    /// `[tasks, bundles, bundle]`
    bundles: Scratch<u32>,
    /// `[tasks, bundles, result]`
    results: Scratch<f32>,
}

impl ExpandedScratch {
    /// Fills the `rows` of `out`, which belong to one sequence. `queries` has had its RoPE.
    pub fn attend(
        &mut self,
        Machine { pool, kernels, profiler, .. }: &mut Machine,
        queries: &Rows,
        (up, scale): (&UpProjection, f32),
        (batch, rows): (&Batch<impl Memory<Index = Vec<u32>>>, &[usize]),
        cache: &KvCache,
        out: &mut Rows,
    ) {
        let shape =
            HeadShape { key_parts: [up.nope_dim, cache.width - up.latent], value: up.value };
        let (layout, key_len) = (Layout::new(shape, kernels.lanes()), queries.width() / up.heads);
        let (lanes, chunk_words) = (layout.lanes, layout.chunk_words());
        let groups = Vec::from_iter(rows.chunks(TASK_QUERIES));
        let (tasks, task_bundles) = (up.heads * groups.len(), groups[0].len().div_ceil(lanes));
        let (task_words, task_values) =
            (task_bundles * layout.bundle_words(), task_bundles * layout.result_values());
        self.stretch.reserve(up.heads * STRETCH_CHUNKS * chunk_words);
        self.bundles.reserve(tasks * task_words);
        self.results.reserve(tasks * task_values);
        let bundles = MatrixView::new(&mut self.bundles, task_words);
        let (results, out) =
            (MatrixView::new(&mut self.results, task_values), MatrixView::from(out));

        let history = batch.history(rows[rows.len() - 1]);
        let Range { start, end } = history.positions;
        let chunks = Vec::from_iter(
            (0..end)
                .step_by(CHUNK_TOKENS)
                .map(|first| first.max(start)..end.min(first + CHUNK_TOKENS)),
        );
        for (index, chunks) in chunks.chunks(STRETCH_CHUNKS).enumerate() {
            let lap = profiler.lap("attention: expand");
            let stretch = &mut self.stretch[..up.heads * chunks.len() * chunk_words];
            pool.each_row([MatrixView::new(stretch, chunk_words)], |task, [chunk]| {
                let span = KvSpan { positions: chunks[task % chunks.len()].clone(), ..history };
                let latents = cache.head((0..cache.width, 0..up.latent), span, scale);
                kernels.expand(&latents, up.head(task / chunks.len()), shape, chunk);
            });
            drop(lap);

            let _lap = profiler.lap("attention: bulk rows");
            pool.run(tasks, |task| {
                // Later rows see more positions, so they go first.
                let (head, rows) =
                    (task / groups.len(), groups[groups.len() - 1 - task % groups.len()]);
                let count = rows.len().div_ceil(lanes);
                // SAFETY: each task has its own row of both.
                let (mut bundles, mut results) = unsafe {
                    (
                        bundles.part(task..task + 1, 0..count * layout.bundle_words()),
                        results.part(task..task + 1, 0..count * layout.result_values()),
                    )
                };
                let (bundles, results) = (bundles.row_mut(0), results.row_mut(0));
                if index == 0 {
                    let query = |&row: &usize| {
                        let values = &queries.row(row)[head * key_len..][..key_len];
                        Query::whole(values, shape, batch.history(row).positions.end)
                    };
                    kernels.round_queries(
                        shape,
                        &Vec::from_iter(rows.iter().map(query)),
                        scale * LOG2_E,
                        bundles,
                    );
                    results
                        .chunks_exact_mut(layout.result_values())
                        .for_each(|result| clear(result, lanes));
                }
                let own = stretch[head * chunks.len() * chunk_words..].chunks_exact(chunk_words);
                for (chunk, positions) in own.zip(chunks) {
                    kernels.fold(shape, chunk, positions.clone(), bundles, results);
                }
                if chunks[chunks.len() - 1].end == end {
                    let columns = head * up.value..(head + 1) * up.value;
                    // SAFETY: each task has its own rows of one head.
                    let own = |&row: &usize| unsafe { out.part(row..row + 1, columns.clone()) };
                    let mut outs =
                        Vec::from_iter(rows.iter().map(own).map(MatrixView::into_first_row));
                    for (result, outs) in
                        results.chunks(layout.result_values()).zip(outs.chunks_mut(lanes))
                    {
                        kernels.finish(result, outs);
                    }
                }
            });
        }
    }
}
