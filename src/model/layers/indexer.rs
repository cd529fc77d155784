//! The indexer of sparse attention. It scores every earlier position with small heads and a KV
//! cache of its own, and the layer then attends to the best `top_k` positions only.

use anyhow::Result;

use crate::{
    backend::{Backend, Batch, Norm, Rope},
    model::{loader::Loader, spec::IndexerSpec, workspace::Buffers},
};

pub struct Indexer<B: Backend> {
    query: B::Matrix,
    key: B::Matrix,
    key_norm: Norm<B>,
    head_weights: B::Matrix,
}

impl<B: Backend> Indexer<B> {
    /// The model applies RoPE to the first `rope_dim` values of each head, and our ops apply it to
    /// the last. So those values move to the end, in queries and keys alike, which changes no score.
    pub fn load(
        loader: &Loader<B>,
        spec: IndexerSpec,
        query_rank: usize,
        rope_dim: usize,
    ) -> Result<Self> {
        let (IndexerSpec { heads, width, .. }, config) = (spec, loader.config);
        let reordered = |role, heads: usize, inputs| {
            let rows = (0..heads * width).map(|row| row / width * width + (row + rope_dim) % width);
            let stored = loader.host_matrix(role, [heads * width, inputs])?;
            loader.upload(role, &[stored.picked_rows(rows)])
        };
        let mut gains = loader.host_vector("attn_indexer_k_norm", width)?;
        gains.rotate_left(rope_dim);
        Ok(Self {
            query: reordered("attn_indexer_q_b", heads, query_rank)?,
            key: reordered("attn_indexer_k", 1, config.hidden)?,
            key_norm: Norm {
                weight: loader.backend.load_vector(gains),
                epsilon: config.norm_epsilon,
            },
            head_weights: loader.matrix("attn_indexer_weights_proj", [heads, config.hidden])?,
        })
    }

    /// Reads attention's input and its low-rank query, and fills the batch's selection.
    pub fn select(
        &self,
        backend: &mut B,
        b: &mut Buffers<B>,
        rope: &Rope<B>,
        batch: &mut Batch<B>,
        keys: &mut B::Cache,
    ) {
        backend.project(&b.normed, [&self.key, &self.head_weights], [&mut b.keys, &mut b.values]);
        backend.store_latent((&mut b.keys, &self.key_norm), None, rope, batch, keys);
        backend.project(&b.low_rank, [&self.query], [&mut b.queries]);
        backend.select(&mut b.queries, &b.values, rope, batch, keys);
    }
}
