//! The oracle: every op in plain f32, a row at a time, on dequantised weights and an f32 cache.
//! It is held to the golden fixtures, and the fast back ends are held to it.

use std::ops::Range;

use anyhow::Result;

use super::{
    Backend, Batch, Entry, Glu, GroupedHeads, LatentHeads, Memory, Mixture, Norm, PAGE_TOKENS,
    Residual, Rope,
    host::{History, OnHost, Rows},
    rowwise::{Gates, add_scaled, mean_of_streams, route, sigmoid, write_back},
};
use crate::weights::HostMatrix;

pub struct Reference;

impl OnHost for Reference {}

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

fn glu(glu: &Glu<Vec<Rows>>, expert: usize, x: &[f32]) -> Vec<f32> {
    let (gate, up) = (multiply(&glu.gate[expert], x), multiply(&glu.up[expert], x));
    let product: Vec<f32> = gate.iter().zip(up).map(|(&g, up)| g * sigmoid(g) * up).collect();
    multiply(&glu.down[expert], &product)
}

/// One head. `key` and `value` are columns of the cache.
pub(super) fn attend(
    query: &[f32],
    scale: f32,
    cache: &Rows,
    history: &History,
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
    type Experts = Glu<Vec<Rows>>;
    type Cache = Rows;
    const CACHE_VALUE_BYTES: usize = size_of::<f32>();

    fn load_matrix(&self, stack: &[HostMatrix]) -> Result<Vec<Rows>> {
        Ok(stack.iter().map(|matrix| Rows::new(matrix.to_f32(), matrix.columns)).collect())
    }

    fn load_experts(&self, _layer: usize, stacks: Glu<Vec<HostMatrix>>) -> Result<Self::Experts> {
        stacks.try_map(|stack| self.load_matrix(&stack))
    }

    fn cache(&self, pages: usize, width: usize) -> Result<Rows> {
        Ok(self.buffer(pages * PAGE_TOKENS, width))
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
        entry: &Entry<Self>,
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
            match &entry.hyper {
                Some(hyper) => {
                    let projected = multiply(&hyper.projection[0], streams);
                    Gates::of(hyper, &entry.norm).open(streams, &projected, mixing, collapsed);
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
        cache: &mut Rows,
    ) {
        if let Some((x, norm)) = beside {
            (0..x.rows()).for_each(|row| norm.apply_in_place(x.row_mut(row)));
        }
        for row in 0..latent.rows() {
            let (latent, history) = (latent.row_mut(row), batch.history(row));
            norm.apply_in_place(&mut latent[..norm.weight.len()]);
            rope.rotate(latent, latent.len(), history.position());
            cache.row_mut(history.cache_row(history.position())).copy_from_slice(latent);
        }
    }

    fn attend_latent(
        &mut self,
        queries: &mut Rows,
        heads: &LatentHeads<Self>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &Rows,
        out: &mut Rows,
    ) {
        let (latent, content) = (heads.absorb[0].rows(), heads.absorb[0].width());
        let head_width = content + rope.width();
        *out = map_rows(queries.rows(), |row| {
            let (queries, history) = (queries.row_mut(row), batch.history(row));
            rope.rotate(queries, head_width, history.position());
            let head = |(head, query): (usize, &[f32])| {
                let mut absorbed = multiply(&heads.absorb[head], &query[..content]);
                absorbed.extend(&query[content..]);
                let key = 0..cache.width();
                let attended = attend(&absorbed, heads.scale, cache, &history, key, 0..latent);
                multiply(&heads.expand[head], &attended)
            };
            queries.chunks_exact(head_width).enumerate().flat_map(head).collect()
        });
    }

    fn store_grouped(
        &mut self,
        keys: &mut Rows,
        values: &Rows,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut Rows,
    ) {
        for row in 0..keys.rows() {
            let history = batch.history(row);
            rope.rotate(keys.row_mut(row), rope.width(), history.position());
            let cached = cache.row_mut(history.cache_row(history.position()));
            cached.copy_from_slice(&[keys.row(row), values.row(row)].concat());
        }
    }

    fn attend_grouped(
        &mut self,
        queries: &mut Rows,
        heads: GroupedHeads,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &Rows,
        out: &mut Rows,
    ) {
        *out = map_rows(queries.rows(), |row| {
            let (queries, history) = (queries.row_mut(row), batch.history(row));
            rope.rotate(queries, heads.width, history.position());
            let head = |(head, query): (usize, &[f32])| {
                let (key, value) = heads.columns(head / heads.group());
                attend(query, heads.scale, cache, &history, key, value)
            };
            queries.chunks_exact(heads.width).enumerate().flat_map(head).collect()
        });
    }

    fn glu(&mut self, x: &Rows, weights: &Glu<Vec<Rows>>, out: &mut Rows) {
        *out = map_rows(x.rows(), |row| glu(weights, 0, x.row(row)));
    }

    fn mixture(&mut self, x: &Rows, mixture: &Mixture<Self>, out: &mut Rows) {
        *out = map_rows(x.rows(), |row| {
            let x = x.row(row);
            let mut sum = glu(&mixture.shared, 0, x);
            let mut logits = multiply(&mixture.router[0], x);
            for choice in route(&mut logits, &mixture.bias, mixture.routing) {
                add_scaled(&mut sum, choice.weight, &glu(&mixture.experts, choice.expert, x));
            }
            sum
        });
    }
}
