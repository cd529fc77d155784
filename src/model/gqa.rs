//! Grouped-query attention: a token caches a key and a value for each group of heads.

use anyhow::Result;

use super::{loader::Loader, pass::Pass};
use crate::backend::{Backend, GroupedHeads};

pub struct Gqa<B: Backend> {
    query: B::Matrix,
    key: B::Matrix,
    value: B::Matrix,
    output: B::Matrix,
    heads: GroupedHeads,
}

impl<B: Backend> Gqa<B> {
    pub fn load(loader: &Loader<B>, heads: GroupedHeads) -> Result<Self> {
        let hidden = loader.blueprint.hidden;
        let (queries, cached) = (heads.query_heads * heads.width, heads.cached_heads * heads.width);
        Ok(Self {
            query: loader.matrix("attn_q", [queries, hidden])?,
            key: loader.matrix("attn_k", [cached, hidden])?,
            value: loader.matrix("attn_v", [cached, hidden])?,
            output: loader.matrix("attn_output", [hidden, queries])?,
            heads,
        })
    }

    pub fn forward(&self, pass: &mut Pass<B>, cache: &mut B::Cache) {
        let Pass { backend, rope, batch, buffers: b, .. } = pass;
        let outs = [&mut b.queries, &mut b.keys, &mut b.values];
        backend.project(&b.normed, [&self.query, &self.key, &self.value], outs);
        backend.store_grouped(&mut b.keys, &b.values, rope, batch, cache);
        backend.attend_grouped(&mut b.queries, self.heads, rope, batch, cache, &mut b.attended);
        backend.project(&b.attended, [&self.output], [&mut b.update]);
    }

    /// Caches the rows without attending.
    pub fn store(&self, pass: &mut Pass<B>, cache: &mut B::Cache) {
        let Pass { backend, rope, batch, buffers: b, .. } = pass;
        backend.project(&b.normed, [&self.key, &self.value], [&mut b.keys, &mut b.values]);
        backend.store_grouped(&mut b.keys, &b.values, rope, batch, cache);
    }
}
