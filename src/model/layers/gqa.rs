//! Grouped-query attention (GQA). A token stores a key and a value in the KV cache for each KV
//! head, which a group of query heads shares.

use anyhow::Result;

use crate::{
    backend::{Backend, GroupedHeads, Rope},
    model::{batches::Batches, kv_cache::LayerCache, loader::Loader, workspace::Workspace},
};

/// Some GGUFs have the three projections in one tensor.
const MERGED: &str = "attn_qkv";

pub struct Gqa<B: Backend> {
    query: B::Matrix,
    key: B::Matrix,
    value: B::Matrix,
    output: B::Matrix,
    heads: GroupedHeads,
    rope: Rope<B>,
}

impl<B: Backend> Gqa<B> {
    pub fn load(loader: &Loader<B>, heads: GroupedHeads, rope: Rope<B>) -> Result<Self> {
        let hidden = loader.config.hidden;
        let (queries, keys) = (heads.query_heads * heads.width, heads.kv_heads * heads.width);
        let merged = loader
            .has(MERGED)
            .then(|| loader.host_matrix(MERGED, [queries + 2 * keys, hidden]))
            .transpose()?;
        let part = |role, first, rows| match &merged {
            Some(merged) => loader.upload(MERGED, &[merged.take_rows(first, rows)]),
            None => loader.matrix(role, [rows, hidden]),
        };
        Ok(Self {
            query: part("attn_q", 0, queries)?,
            key: part("attn_k", queries, keys)?,
            value: part("attn_v", queries + keys, keys)?,
            output: loader.matrix("attn_output", [hidden, queries])?,
            heads,
            rope,
        })
    }

    pub fn forward(
        &self,
        workspace: &mut Workspace<B>,
        batches: &Batches<B>,
        cache: &mut LayerCache<B>,
    ) {
        let Workspace { backend, buffers: b, .. } = workspace;
        let (rope, batch) = (&self.rope, &batches[cache.batch]);
        let outs = [&mut b.queries, &mut b.keys, &mut b.values];
        backend.project(&b.normed, [&self.query, &self.key, &self.value], outs);
        backend.store_grouped(&mut b.keys, &b.values, rope, batch, &mut cache.kv);
        backend.attend_grouped(&mut b.queries, self.heads, rope, batch, &cache.kv, &mut b.attended);
        backend.project(&b.attended, [&self.output], [&mut b.update]);
    }

    /// Fills the KV cache without attending.
    pub fn store(
        &self,
        workspace: &mut Workspace<B>,
        batches: &Batches<B>,
        cache: &mut LayerCache<B>,
    ) {
        let Workspace { backend, buffers: b, .. } = workspace;
        backend.project(&b.normed, [&self.key, &self.value], [&mut b.keys, &mut b.values]);
        backend.store_grouped(
            &mut b.keys,
            &b.values,
            &self.rope,
            &batches[cache.batch],
            &mut cache.kv,
        );
    }
}
