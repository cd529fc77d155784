//! Multi-head latent attention, in its absorbed form: a token caches one latent and one position
//! key for all heads, and the queries are taken into the latent space to meet it.

use anyhow::Result;

use super::{blueprint::LatentShape, layer::Pass, loader::Loader};
use crate::backend::{Backend, LatentHeads, Norm};

/// The publisher's code fixes this for the two inner norms, whatever the settings say.
const INNER_NORM_EPSILON: f32 = 1e-6;

pub struct Mla<B: Backend> {
    query_down: B::Matrix,
    query_norm: Norm<B>,
    query_up: B::Matrix,
    latent_down: B::Matrix,
    latent_norm: Norm<B>,
    heads: LatentHeads<B>,
    output: B::Matrix,
}

impl<B: Backend> Mla<B> {
    pub fn load(loader: &Loader<B>, shape: LatentShape) -> Result<Self> {
        let LatentShape { heads, query_rank, latent, content, position, value, .. } = shape;
        let hidden = loader.blueprint.hidden;
        let norm = |role, len| {
            loader.vector(role, len).map(|weight| Norm { weight, epsilon: INNER_NORM_EPSILON })
        };
        Ok(Self {
            query_down: loader.matrix("attn_q_a", [query_rank, hidden])?,
            query_norm: norm("attn_q_a_norm", query_rank)?,
            query_up: loader.matrix("attn_q_b", [heads * (content + position), query_rank])?,
            latent_down: loader.matrix("attn_kv_a_mqa", [latent + position, hidden])?,
            latent_norm: norm("attn_kv_a_norm", latent)?,
            heads: load_heads(loader, shape)?,
            output: loader.matrix("attn_output", [hidden, heads * value])?,
        })
    }

    pub fn forward(&self, pass: &mut Pass<B>, cache: &mut B::Cache) {
        let Pass { backend, rope, batch, buffers: b } = pass;
        backend.project(
            &b.normed,
            [&self.query_down, &self.latent_down],
            [&mut b.low_rank, &mut b.keys],
        );
        let query = Some((&mut b.low_rank, &self.query_norm));
        backend.store_latent((&mut b.keys, &self.latent_norm), query, rope, batch, cache);
        backend.project(&b.low_rank, [&self.query_up], [&mut b.queries]);
        backend.attend_latent(&mut b.queries, &self.heads, rope, batch, cache, &mut b.attended);
        backend.project(&b.attended, [&self.output], [&mut b.update]);
    }

    /// Caches the rows without attending.
    pub fn store(&self, pass: &mut Pass<B>, cache: &mut B::Cache) {
        let Pass { backend, rope, batch, buffers: b } = pass;
        backend.project(&b.normed, [&self.latent_down], [&mut b.keys]);
        backend.store_latent((&mut b.keys, &self.latent_norm), None, rope, batch, cache);
    }
}

/// The publisher stores both per-head matrices as one; GGUF has them apart, and the first
/// already transposed.
fn load_heads<B: Backend>(loader: &Loader<B>, shape: LatentShape) -> Result<LatentHeads<B>> {
    let LatentShape { heads, latent, content, value, scale, .. } = shape;
    if !loader.has("attn_kv_b") {
        let absorb = loader.stack("attn_k_b", [heads, latent, content])?;
        return Ok(LatentHeads {
            absorb,
            expand: loader.stack("attn_v_b", [heads, value, latent])?,
            scale,
        });
    }
    let joined = loader.host_matrix("attn_kv_b", [heads * (content + value), latent])?.split(heads);
    let absorb: Result<Vec<_>> =
        joined.iter().map(|head| head.take_rows(0, content).transposed()).collect();
    let expand: Vec<_> = joined.iter().map(|head| head.take_rows(content, value)).collect();
    let (absorb, expand) =
        (loader.upload("attn_kv_b", &absorb?)?, loader.upload("attn_kv_b", &expand)?);
    Ok(LatentHeads { absorb, expand, scale })
}
