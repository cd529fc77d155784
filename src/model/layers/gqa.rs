//! Grouped-query attention (GQA). A token stores a key and a value in the KV cache for each KV
//! head, which a group of query heads shares.

use anyhow::Result;

use super::adapter::reorder_heads;
use crate::{
    backend::{Backend, BiasAndNorm, GroupedHeads, Rope},
    model::{
        batches::Batches, kv_cache::LayerCache, loader::Loader, spec::GqaSpec, workspace::Workspace,
    },
};

/// Some GGUFs have the three projections in one tensor.
const MERGED: &str = "attn_qkv";

pub struct Gqa<B: Backend> {
    query: B::Matrix,
    key: B::Matrix,
    value: B::Matrix,
    output: B::Matrix,
    /// For the queries, the keys and the values.
    biases_and_norms: Option<[BiasAndNorm<B>; 3]>,
    heads: GroupedHeads,
    rope: Rope<B>,
}

impl<B: Backend> Gqa<B> {
    pub fn load(loader: &Loader<B>, spec: GqaSpec, rope: Rope<B>) -> Result<Self> {
        let (GqaSpec { heads, has_biases, has_norms }, hidden) = (spec, loader.config.hidden);
        let (queries, keys) = (heads.query_heads * heads.width, heads.kv_heads * heads.width);
        let merged = loader
            .has(MERGED)
            .then(|| loader.host_matrix(MERGED, [queries + 2 * keys, hidden]))
            .transpose()?;
        let part = |role, first, rows| {
            let matrix = match &merged {
                Some(merged) => loader.upload(MERGED, &[merged.take_rows(first, rows)]),
                None => loader.matrix(role, [rows, hidden]),
            }?;
            let mut changes = loader.changes(role, [rows, hidden])?;
            for change in changes.iter_mut().filter(|_| role != "attn_v") {
                reorder_heads(change, heads.width, rope.pairing);
            }
            loader.adapt(matrix, &changes)
        };
        let bias = |role, first: usize, len| match merged {
            Some(_) => {
                let all = loader.host_vector(&format!("{MERGED}.bias"), queries + 2 * keys)?;
                Ok(loader.backend.load_vector(all[first..first + len].into()))
            }
            None => loader.vector(&format!("{role}.bias"), len),
        };
        let norm = |role| {
            loader.norm_over(&format!("{role}_norm"), heads.width, loader.config.norm_epsilon)
        };
        let after = |role, first, len, has_norm: bool| {
            anyhow::Ok(BiasAndNorm {
                bias: has_biases.then(|| bias(role, first, len)).transpose()?,
                norm: has_norm.then(|| norm(role)).transpose()?,
            })
        };
        let biases_and_norms = [
            after("attn_q", 0, queries, has_norms)?,
            after("attn_k", queries, keys, has_norms)?,
            after("attn_v", queries + keys, keys, false)?,
        ];
        Ok(Self {
            biases_and_norms: (has_biases || has_norms).then_some(biases_and_norms),
            query: part("attn_q", 0, queries)?,
            key: part("attn_k", queries, keys)?,
            value: part("attn_v", queries + keys, keys)?,
            output: loader.adapted_matrix("attn_output", [hidden, queries])?,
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
        if let Some([query, key, value]) = &self.biases_and_norms {
            backend.bias_and_norm([
                (&mut b.queries, query),
                (&mut b.keys, key),
                (&mut b.values, value),
            ]);
        }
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
        if let Some([_, key, value]) = &self.biases_and_norms {
            backend.bias_and_norm([(&mut b.keys, key), (&mut b.values, value)]);
        }
        backend.store_grouped(
            &mut b.keys,
            &b.values,
            &self.rope,
            &batches[cache.batch],
            &mut cache.kv,
        );
    }
}
