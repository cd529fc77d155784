//! Multi-head latent attention: bulk rows take the expanded form, and all others the absorbed form.

use super::{
    attention::{AttentionScratch, KvSharing},
    expanded::{ExpandedScratch, UpProjection},
    kernels::{Packed, attention::HeadShape},
    kv_cache::KvCache,
    machine::Machine,
    view::MatrixView,
};
use crate::backend::{
    host::Rows,
    operands::Batch,
    ops::{Backend, LatentHeads},
};

#[derive(Default)]
pub struct LatentAttention {
    expanded: ExpandedScratch,
    absorbed: Absorbed,
    /// The queries and the output of the rows that are not bulk, if there are rows of both kinds.
    picked: [Rows; 2],
}

#[derive(Default)]
struct Absorbed {
    attention: AttentionScratch,
    /// `[rows, heads, latent]`: the queries in the latent space.
    queries: Rows,
    /// `[rows, heads, latent]`: the output, before the value's up-projection.
    attended: Rows,
}

impl LatentAttention {
    /// `Backend::attend_latent`, for queries that already have RoPE.
    pub fn attend<B: Backend<Matrix = Packed, Index = Vec<u32>, UpProjection = UpProjection>>(
        &mut self,
        machine: &mut Machine,
        queries: &Rows,
        heads: &LatentHeads<B>,
        (batch, is_bulk): (&Batch<B>, &[bool]),
        cache: &KvCache,
        out: &mut Rows,
    ) {
        let all = Vec::from_iter(0..queries.rows());
        let Some(up) = heads.up_projection.as_ref().filter(|_| is_bulk.contains(&true)) else {
            return self.absorbed.attend(machine, queries, heads, (batch, &all), cache, out);
        };
        let (bulk, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|&row| is_bulk[row]);
        out.reshape(queries.rows(), heads.expand.count * heads.expand.outputs);
        for rows in bulk.chunk_by(|&a, &b| batch.tables[a] == batch.tables[b]) {
            self.expanded.attend(machine, queries, (up, heads.scale), (batch, rows), cache, out);
        }
        if others.is_empty() {
            return;
        }
        let [picked, picked_out] = &mut self.picked;
        picked.reshape(others.len(), queries.width());
        machine
            .pool
            .each_row([picked.into()], |i, [query]| query.copy_from_slice(queries.row(others[i])));
        self.absorbed.attend(machine, picked, heads, (batch, &others), cache, picked_out);
        machine.pool.each_row([MatrixView::from(out)], |row, [out]| {
            if let Ok(i) = others.binary_search(&row) {
                out.copy_from_slice(picked_out.row(i));
            }
        });
    }
}

impl Absorbed {
    /// Row `i` of `queries` and of `out` is the batch's row `rows[i]`.
    fn attend<B: Backend<Matrix = Packed, Index = Vec<u32>>>(
        &mut self,
        machine: &mut Machine,
        queries: &Rows,
        LatentHeads { absorb, expand, scale, .. }: &LatentHeads<B>,
        (batch, rows): (&Batch<B>, &[usize]),
        cache: &KvCache,
        out: &mut Rows,
    ) {
        let (latent, nope_dim, key_width) = (absorb.outputs, absorb.inputs, cache.width);
        machine.project_heads(queries, absorb, &mut self.queries);
        let query_width = queries.width() / absorb.count;
        let query = |row, head| {
            let rotated = &queries.row(row)[head * query_width..][nope_dim..query_width];
            [&self.queries.row(row)[head * latent..][..latent], rotated]
        };
        let sharing = KvSharing {
            kv_heads: 1,
            group: absorb.count,
            columns: |_| (0..key_width, 0..latent),
            shape: HeadShape { key_parts: [latent, key_width - latent], value: latent },
            scale: *scale,
            window: None,
        };
        self.attention.attend(machine, query, sharing, (batch, rows), cache, &mut self.attended);
        machine.project_heads(&self.attended, expand, out);
    }
}
