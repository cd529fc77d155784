//! The reference back end: every op in plain f32, a row at a time, on dequantised weights.
//!
//! It is the easiest place to read what an op computes. Tests compare it with the golden fixtures,
//! and the fast back ends with it.

use std::{io::Read, ops::Range};

use anyhow::Result;

use super::{
    host::{KvSpan, OnHost, Rows},
    memory::Memory,
    operands::{Batch, BiasAndNorm, Glu, GroupedHeads, LowRank, Norm, PAGE_TOKENS, Residual, Rope},
    ops::{Backend, ExpertsPlace, LatentHeads, Moe, ResidualEntry},
    scalar::{HyperGates, add_scaled, convolve, mean_of_streams, route, sigmoid},
};
use crate::{
    quant::{Format, to_q8_0},
    weights::HostMatrix,
};

pub struct Reference;

impl OnHost for Reference {}

/// Always stores f32. If the format is Q8_0, the values are first rounded through it.
pub struct KvCache {
    rows: Rows,
    format: Format,
}

impl KvCache {
    fn pages_mut(&mut self, pages: Range<usize>) -> &mut [u8] {
        let page = PAGE_TOKENS * self.rows.width();
        bytemuck::cast_slice_mut(&mut self.rows.values_mut()[pages.start * page..pages.end * page])
    }

    fn store(&mut self, history: &KvSpan, values: &[f32]) {
        let row = self.rows.row_mut(history.cache_row(history.position()));
        row.copy_from_slice(values);
        if self.format == Format::Q8_0 {
            let mut bytes = vec![0; self.format.bytes_for(row.len())];
            to_q8_0(row, &mut bytes);
            self.format.dequantize(&bytes, row);
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn multiply(matrix: &Rows, x: &[f32]) -> Vec<f32> {
    (0..matrix.rows()).map(|row| dot(matrix.row(row), x)).collect()
}

fn map_rows(rows: usize, row: impl FnMut(usize) -> Vec<f32>) -> Rows {
    let values: Vec<f32> = (0..rows).flat_map(row).collect();
    let width = values.len() / rows;
    Rows::new(values, width)
}

/// `streams[to] = post[to] * update + Σ comb[to][from] * streams[from]`. With one stream, it is a plain add.
fn write_back(streams: &mut [f32], mixing: &[f32], update: &[f32]) {
    let (before, count) = (streams.to_vec(), streams.len() / update.len());
    if count == 1 {
        return add_scaled(streams, 1.0, update);
    }
    let (post, comb) = mixing.split_at(count);
    for (to, stream) in streams.chunks_exact_mut(update.len()).enumerate() {
        stream.fill(0.0);
        add_scaled(stream, post[to], update);
        for (from, before) in before.chunks_exact(update.len()).enumerate() {
            add_scaled(stream, comb[to * count + from], before);
        }
    }
}

fn glu(glu: &Glu<Vec<Rows>>, expert: usize, x: &[f32]) -> Vec<f32> {
    let (gate, up) = (multiply(&glu.gate[expert], x), multiply(&glu.up[expert], x));
    let product: Vec<f32> = gate.iter().zip(up).map(|(&g, up)| g * sigmoid(g) * up).collect();
    multiply(&glu.down[expert], &product)
}

/// Attention for one query head. `key` and `value` are ranges of columns in a cache row.
pub(super) fn attend(
    query: &[f32],
    scale: f32,
    cache: &Rows,
    history: &KvSpan,
    key: Range<usize>,
    value: Range<usize>,
) -> Vec<f32> {
    let cached = || history.positions.clone().map(|p| cache.row(history.cache_row(p)));
    let scores: Vec<f32> = cached().map(|row| scale * dot(query, &row[key.clone()])).collect();
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = scores.iter().map(|score| (score - max).exp()).sum();
    let mut out = vec![0.0; value.len()];
    for (score, row) in scores.iter().zip(cached()) {
        add_scaled(&mut out, (score - max).exp() / total, &row[value.clone()]);
    }
    out
}

impl Backend for Reference {
    type Matrix = Vec<Rows>;
    type Sketch = ();
    type UpProjection = ();
    type Experts = Glu<Vec<Rows>>;
    type Cache = KvCache;
    const CACHE_FORMAT: Format = Format::F32;

    fn load_matrix(&self, stack: &[HostMatrix]) -> Result<Vec<Rows>> {
        Ok(stack.iter().map(|matrix| Rows::new(matrix.to_f32(), matrix.columns)).collect())
    }

    fn with_adapter(&self, mut matrix: Vec<Rows>, adapter: LowRank<Vec<Rows>>) -> Vec<Rows> {
        // Weights are f32 here, which is fine enough to hold the change. A dry run has no matrix.
        for row in 0..matrix.first().map_or(0, Rows::rows) {
            for (i, weight) in adapter.up[0].row(row).iter().enumerate() {
                add_scaled(matrix[0].row_mut(row), adapter.factor * weight, adapter.down[0].row(i));
            }
        }
        matrix
    }

    fn load_experts(&self, stacks: Glu<Vec<HostMatrix>>, _: ExpertsPlace) -> Result<Self::Experts> {
        stacks.try_map(|stack| self.load_matrix(&stack))
    }

    fn cache(&self, pages: usize, width: usize, format: Format) -> Result<KvCache> {
        Ok(KvCache { rows: self.buffer(pages * PAGE_TOKENS, width), format })
    }

    fn copy_pages(&mut self, KvCache { rows, .. }: &mut KvCache, from: Range<usize>, to: usize) {
        let page = PAGE_TOKENS * rows.width();
        rows.values_mut().copy_within(from.start * page..from.end * page, to * page);
    }

    fn read_pages(
        &mut self,
        cache: &mut KvCache,
        pages: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        out.extend_from_slice(cache.pages_mut(pages));
        Ok(())
    }

    fn write_pages(&mut self, cache: &mut KvCache, pages: Range<usize>, bytes: &mut &[u8]) {
        bytes.read_exact(cache.pages_mut(pages)).expect("the length has been checked");
    }

    fn norm(&mut self, parts: &[(&Rows, &Norm<Self>)], out: &mut Rows) {
        *out = map_rows(parts[0].0.rows(), |row| {
            let normed = parts.iter().flat_map(|(x, norm)| {
                let mut x = x.row(row).to_vec();
                norm.apply_in_place(&mut x);
                x
            });
            normed.collect()
        });
    }

    fn project<const N: usize>(
        &mut self,
        x: &Rows,
        matrices: [&Vec<Rows>; N],
        outs: [&mut Rows; N],
    ) {
        for (matrix, out) in matrices.into_iter().zip(outs) {
            *out = map_rows(x.rows(), |row| multiply(&matrix[0], x.row(row)));
        }
    }

    fn boundary(
        &mut self,
        residual: &mut Residual<Self>,
        update: Option<&Rows>,
        entry: &ResidualEntry<Self>,
        out: &mut Rows,
    ) {
        residual.shape_for(entry, out);
        let Residual { streams, mixing, collapsed } = residual;
        for row in 0..streams.rows() {
            let (streams, mixing) = (streams.row_mut(row), mixing.row_mut(row));
            let collapsed = collapsed.row_mut(row);
            if let Some(update) = update {
                write_back(streams, mixing, update.row(row));
            }
            if let Some(norm) = &entry.streams_norm {
                norm.apply_in_place(streams);
            }
            match &entry.hyper {
                Some(hyper) => {
                    let projected = multiply(&hyper.projection[0], streams);
                    let pre =
                        HyperGates::of(hyper, &entry.norm).compute(streams, &projected, mixing);
                    collapsed.fill(0.0);
                    for (stream, weight) in streams.chunks_exact(collapsed.len()).zip(pre) {
                        add_scaled(collapsed, weight, stream);
                    }
                }
                None => mean_of_streams(streams, collapsed),
            }
            entry.norm.apply(collapsed, out.row_mut(row));
        }
    }

    fn store_latent(
        &mut self,
        (latent, norm): (&mut Rows, &Norm<Self>),
        beside: Option<(&mut Rows, &Norm<Self>)>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut KvCache,
    ) {
        if let Some((x, norm)) = beside {
            (0..x.rows()).for_each(|row| norm.apply_in_place(x.row_mut(row)));
        }
        for row in 0..latent.rows() {
            let (latent, history) = (latent.row_mut(row), batch.history(row));
            norm.apply_in_place(&mut latent[..norm.weight.len()]);
            rope.rotate(latent, latent.len(), batch.relative_position(row));
            cache.store(&history, latent);
        }
    }

    fn convolve(
        &mut self,
        x: &mut Rows,
        taps: &Vec<f32>,
        batch: &Batch<Self>,
        inputs: &mut KvCache,
    ) {
        for row in 0..x.rows() {
            convolve(x.row_mut(row), taps, inputs.rows.values_mut(), batch.taps(row));
        }
    }

    fn select(
        &mut self,
        queries: &mut Rows,
        weights: &Rows,
        rope: &Rope<Self>,
        batch: &mut Batch<Self>,
        keys: &KvCache,
    ) {
        let (width, listed) =
            (keys.rows.width(), batch.selection.as_ref().map_or(1, |s| s.width()));
        let mut cache_rows = vec![0; queries.rows() * listed];
        for (row, out) in cache_rows.chunks_mut(listed).enumerate() {
            rope.rotate(queries.row_mut(row), width, batch.relative_position(row));
            let history = batch.history(row);
            let score = |position| {
                let key = keys.rows.row(history.cache_row(position));
                let heads = queries.row(row).chunks_exact(width).zip(weights.row(row));
                heads.fold(0.0, |sum, (query, weight)| sum + weight * dot(query, key).max(0.0))
            };
            batch.select_top_k(row, &Vec::from_iter((0..history.positions.end).map(score)), out);
        }
        if let Some(selection) = &mut batch.selection {
            selection.cache_rows = cache_rows;
        }
    }

    fn attend_latent(
        &mut self,
        queries: &mut Rows,
        heads: &LatentHeads<Self>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        KvCache { rows: cache, .. }: &KvCache,
        out: &mut Rows,
    ) {
        let (latent, nope_dim) = (heads.absorb[0].rows(), heads.absorb[0].width());
        let head_width = nope_dim + rope.width();
        *out = map_rows(queries.rows(), |row| {
            let (queries, history) = (queries.row_mut(row), batch.visible(row));
            rope.rotate(queries, head_width, batch.relative_position(row));
            let head = |(head, query): (usize, &[f32])| {
                let mut absorbed = multiply(&heads.absorb[head], &query[..nope_dim]);
                absorbed.extend(&query[nope_dim..]);
                let key = 0..cache.width();
                let attended = attend(&absorbed, heads.scale, cache, &history, key, 0..latent);
                multiply(&heads.expand[head], &attended)
            };
            queries.chunks_exact(head_width).enumerate().flat_map(head).collect()
        });
    }

    fn bias_and_norm<const N: usize>(&mut self, parts: [(&mut Rows, &BiasAndNorm<Self>); N]) {
        for (x, step) in parts {
            (0..x.rows()).for_each(|row| step.apply(x.row_mut(row)));
        }
    }

    fn store_grouped(
        &mut self,
        keys: &mut Rows,
        values: &Rows,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut KvCache,
    ) {
        for row in 0..keys.rows() {
            rope.rotate(keys.row_mut(row), rope.reach(), batch.relative_position(row));
            cache.store(&batch.history(row), &[keys.row(row), values.row(row)].concat());
        }
    }

    fn attend_grouped(
        &mut self,
        queries: &mut Rows,
        heads: GroupedHeads,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        KvCache { rows: cache, .. }: &KvCache,
        out: &mut Rows,
    ) {
        *out = map_rows(queries.rows(), |row| {
            let (queries, history) =
                (queries.row_mut(row), batch.visible(row).within(heads.window));
            let position = batch.relative_position(row);
            rope.rotate(queries, heads.width, position);
            let scale = heads.scale * heads.query_gain.map_or(1.0, |gain| gain.at(position));
            let head = |(head, query): (usize, &[f32])| {
                let (key, value) = heads.columns(head / heads.group());
                attend(query, scale, cache, &history, key, value)
            };
            queries.chunks_exact(heads.width).enumerate().flat_map(head).collect()
        });
    }

    fn glu(&mut self, x: &Rows, weights: &Glu<Vec<Rows>>, out: &mut Rows) {
        *out = map_rows(x.rows(), |row| glu(weights, 0, x.row(row)));
    }

    fn moe(&mut self, x: &Rows, moe: &Moe<Self>, out: &mut Rows) {
        *out = map_rows(x.rows(), |row| {
            let x = x.row(row);
            let mut sum =
                moe.shared.as_ref().map_or(vec![0.0; x.len()], |shared| glu(shared, 0, x));
            let mut logits = multiply(&moe.router[0], x);
            for choice in route(&mut logits, &moe.bias, moe.routing) {
                add_scaled(&mut sum, choice.weight, &glu(&moe.experts, choice.expert, x));
            }
            sum
        });
    }
}
