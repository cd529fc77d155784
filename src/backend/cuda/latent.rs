//! MLA: the expanded form for bulk rows, and the absorbed form for all others.

use super::{
    attention::{Heads, Job, runs},
    buffer::{Buffer, Vector},
    expanded::UpProjection,
    kv_cache::{KvCache, paging},
    matmul::Product,
    matrix::Matrix,
    state::Cuda,
};
use crate::backend::{
    operands::{Batch, Rope},
    ops::{Backend, LatentHeads},
};

impl Cuda {
    pub(super) fn launch_latent(
        &mut self,
        queries: &Buffer,
        weights: &LatentHeads<
            impl Backend<Matrix = Matrix, Vector = Vector, UpProjection = UpProjection>,
        >,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &KvCache,
        out: &mut Buffer,
    ) {
        let LatentHeads { absorb, expand, up_projection, scale } = weights;
        let (count, latent) = (absorb.count, absorb.outputs);
        let paging = paging(batch, queries.rows, cache);
        let absorbed_heads = Heads {
            count,
            kv_heads: 1,
            key_width: cache.width,
            value_width: latent,
            value_column: 0,
            is_q8_0: paging.is_q8_0 == 1,
            scale: *scale,
            window: None,
            query_gain: None,
        };
        let expanded = up_projection
            .as_ref()
            .and_then(|weights| Some((weights, weights.heads(cache.width - latent, *scale)?)));
        out.reshape(queries.rows, count * expand.outputs);
        for run in runs(batch, &self.is_bulk) {
            let (rows, is_bulk) = (run.rows.clone(), run.is_bulk);
            let out = out.view().slice(rows.clone());
            let job = |heads, absorbed, out| Job {
                run,
                heads,
                queries,
                absorbed,
                rope,
                batch,
                paging,
                out,
            };
            if let Some((weights, heads)) = expanded.filter(|_| is_bulk) {
                self.expanded.attend(&mut self.attention, weights, &job(heads, None, out));
                continue;
            }
            let [absorbed, attended] = [&mut self.absorbed, &mut self.attended].map(|buffer| {
                buffer.reshape(rows.len(), count * latent);
                buffer.view()
            });
            self.matmul.run(&[Product::new(absorb, queries.view().slice(rows), absorbed)]);
            self.attention.run(&job(absorbed_heads, Some(absorbed), attended));
            self.matmul.run(&[Product::new(expand, attended, out)]);
        }
    }
}
