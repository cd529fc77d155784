//! Multi-head latent attention (MLA).
//!
//! A token stores one latent vector and one RoPE key in the KV cache, for all heads. In the
//! *absorbed* form, each query is projected into the latent space, attends to the latents, and the
//! result is projected out of that space. For bulk rows, a back end may use the *expanded* form,
//! which makes each head's keys and values from the latents.

use anyhow::{Result, ensure};

use super::{adapter::merged, indexer::Indexer};
use crate::{
    backend::{Backend, Batch, LatentHeads, Norm, PAGE_TOKENS, Rope, TAPS},
    model::{
        batches::Batches,
        host_batch::{HostBatch, PageId, RingId},
        kv_cache::{ConvolutionInputs, LayerCache},
        loader::Loader,
        spec::{AttentionSpec, MlaSpec, Scope},
        workspace::Workspace,
    },
    token::TokenId,
    weights::HostMatrix,
};

pub struct Mla<B: Backend> {
    /// Gives the queries, or their low-rank form if there is a `query_up`.
    query: B::Matrix,
    query_up: Option<(Norm<B>, B::Matrix)>,
    /// Gives the latent and the RoPE key, side by side.
    latent_down: B::Matrix,
    latent_norm: Norm<B>,
    heads: LatentHeads<B>,
    output: B::Matrix,
    rope: Rope<B>,
    /// The weights of each [`Convolution`], `[TAPS, channels]`.
    taps: Option<[B::Vector; 3]>,
    sinks: Option<Sinks<B>>,
    indexer: Option<Indexer<B>>,
}

#[derive(Clone, Copy)]
enum Convolution {
    Query,
    Latent,
    Output,
}

struct Sinks<B: Backend> {
    /// KV rows, before the latent's norm.
    rows: HostMatrix,
    /// Sinks have no position, so they are stored under a RoPE whose frequencies are zero.
    rope: Rope<B>,
}

impl<B: Backend> Mla<B> {
    pub fn load(loader: &Loader<B>, spec: MlaSpec, rope: Rope<B>) -> Result<Self> {
        let MlaSpec {
            heads, query_rank, norm_epsilon, latent, nope_dim, rope_dim, value_dim, ..
        } = spec;
        let (hidden, queries) = (loader.config.hidden, heads * (nope_dim + rope_dim));
        let query_up = |rank| {
            anyhow::Ok((
                loader.norm_over("attn_q_a_norm", rank, norm_epsilon)?,
                loader.adapted_matrix("attn_q_b", [queries, rank])?,
            ))
        };
        let attention = AttentionSpec::Mla(spec);
        ensure!(
            query_rank.is_some() || !spec.has_convolutions && attention.indexer().is_none(),
            "convolutions and an indexer need a low-rank query"
        );
        let indexer = |(indexer, rank)| Indexer::load(loader, indexer, rank, rope_dim);
        Ok(Self {
            query: match query_rank {
                Some(rank) => loader.adapted_matrix("attn_q_a", [rank, hidden]),
                None => loader.adapted_matrix("attn_q", [queries, hidden]),
            }?,
            query_up: query_rank.map(query_up).transpose()?,
            latent_down: loader.adapted_matrix("attn_kv_a_mqa", [latent + rope_dim, hidden])?,
            latent_norm: loader.norm_over("attn_kv_a_norm", latent, norm_epsilon)?,
            heads: load_heads(loader, spec)?,
            output: loader.adapted_matrix("attn_output", [hidden, heads * value_dim])?,
            sinks: (spec.scope.sinks() > 0).then(|| load_sinks(loader, spec, &rope)).transpose()?,
            taps: attention
                .convolutions()
                .map(|channels| load_taps(loader, channels))
                .transpose()?,
            indexer: attention.indexer().zip(query_rank).map(indexer).transpose()?,
            rope,
        })
    }

    pub fn forward(
        &self,
        workspace: &mut Workspace<B>,
        batches: &mut Batches<B>,
        cache: &mut LayerCache<B>,
    ) {
        let Workspace { backend, buffers: b, .. } = workspace;
        let LayerCache { kv, batch, index_keys, convolutions, .. } = cache;
        let query = if self.query_up.is_some() { &mut b.low_rank } else { &mut b.queries };
        backend.project(&b.normed, [&self.query, &self.latent_down], [query, &mut b.keys]);
        self.convolve(Convolution::Query, backend, &mut b.low_rank, batches, convolutions);
        self.convolve(Convolution::Latent, backend, &mut b.keys, batches, convolutions);

        // `store_latent` also applies the low-rank query's norm, which saves a kernel launch.
        let low_rank = self.query_up.as_ref().map(|(norm, _)| (&mut b.low_rank, norm));
        backend.store_latent(
            (&mut b.keys, &self.latent_norm),
            low_rank,
            &self.rope,
            &batches[*batch],
            kv,
        );
        if let (Some(indexer), Some(keys)) = (&self.indexer, index_keys) {
            indexer.select(backend, b, &self.rope, &mut batches[*batch], keys);
        }
        if let Some((_, up)) = &self.query_up {
            backend.project(&b.low_rank, [up], [&mut b.queries]);
        }
        backend.attend_latent(
            &mut b.queries,
            &self.heads,
            &self.rope,
            &batches[*batch],
            kv,
            &mut b.attended,
        );
        self.convolve(Convolution::Output, backend, &mut b.attended, batches, convolutions);
        backend.project(&b.attended, [&self.output], [&mut b.update]);
    }

    /// Does nothing in a layer without convolutions.
    fn convolve(
        &self,
        which: Convolution,
        backend: &mut B,
        x: &mut B::Buffer,
        batches: &Batches<B>,
        inputs: &mut Option<ConvolutionInputs<B>>,
    ) {
        if let (Some(taps), Some(ConvolutionInputs { rings, batch })) = (&self.taps, inputs) {
            backend.convolve(
                x,
                &taps[which as usize],
                &batches[*batch],
                &mut rings[which as usize],
            );
        }
    }

    /// Fills the KV cache without attending.
    pub fn store(
        &self,
        workspace: &mut Workspace<B>,
        batches: &Batches<B>,
        cache: &mut LayerCache<B>,
    ) {
        let Workspace { backend, buffers: b, .. } = workspace;
        backend.project(&b.normed, [&self.latent_down], [&mut b.keys]);
        let latent = (&mut b.keys, &self.latent_norm);
        backend.store_latent(latent, None, &self.rope, &batches[cache.batch], &mut cache.kv);
    }

    /// Writes the sinks to their rows of a new KV cache, as if they were a short sequence's tokens.
    pub fn store_sinks(
        &self,
        Workspace { backend, buffers: b, .. }: &mut Workspace<B>,
        cache: &mut LayerCache<B>,
    ) {
        let Some(sinks) = &self.sinks else { return };
        let page_starts = cache.sinks.clone().step_by(PAGE_TOKENS);
        let pages = Vec::from_iter(page_starts.map(|row| PageId((row / PAGE_TOKENS) as u32)));
        let (mut rows, mut batch) = (HostBatch::default(), Batch::new(backend, None));
        rows.push((0..cache.sinks.len() as u32).map(TokenId), 0, &pages, RingId::default());
        rows.upload(backend, 0, &mut batch);
        backend.upload_rows(&sinks.rows, 1, &mut b.keys);
        backend.store_latent(
            (&mut b.keys, &self.latent_norm),
            None,
            &sinks.rope,
            &batch,
            &mut cache.kv,
        );
    }
}

fn load_sinks<B: Backend>(loader: &Loader<B>, spec: MlaSpec, rope: &Rope<B>) -> Result<Sinks<B>> {
    let (MlaSpec { latent, rope_dim, .. }, count) = (spec, spec.scope.sinks());
    let latents = loader.host_matrix("attn_param_sink_kv", [count, latent])?.to_f32();
    let keys = loader.host_matrix("attn_param_sink_k_pe", [count, rope_dim])?.to_f32();
    let rows = latents.chunks(latent).zip(keys.chunks(rope_dim));
    let rows = Vec::from_iter(rows.flat_map(|(latent, key)| [latent, key].concat()));
    let frequencies = loader.backend.load_vector(vec![0.0; rope_dim / 2]);
    Ok(Sinks {
        rows: HostMatrix::from_f32(&rows, latent + rope_dim),
        rope: Rope { frequencies, magnitude: 1.0, ..*rope },
    })
}

fn load_taps<B: Backend>(
    loader: &Loader<B>,
    [query, latent, output]: [usize; 3],
) -> Result<[B::Vector; 3]> {
    let load = |role, channels| -> Result<_> {
        let by_channel = loader.host_matrix(role, [channels, TAPS])?;
        Ok(loader.backend.load_vector(by_channel.transposed().to_f32()))
    };
    Ok([
        load("attn_qa_conv", query)?,
        load("attn_compresskv_conv", latent)?,
        load("attn_o_conv", output)?,
    ])
}

/// The matrices into and out of the latent space. Hugging Face folders and old GGUFs hold both in
/// `attn_kv_b`. Newer GGUFs hold them apart, with the first one already transposed.
fn load_heads<B: Backend>(loader: &Loader<B>, spec: MlaSpec) -> Result<LatentHeads<B>> {
    let MlaSpec { heads, latent, nope_dim, value_dim, scale, .. } = spec;
    let joined_shape = [heads * (nope_dim + value_dim), latent];
    let split = |joined: HostMatrix| -> [Vec<HostMatrix>; 2] {
        let joined = joined.split(heads);
        let absorb = joined.iter().map(|head| head.take_rows(0, nope_dim).transposed()).collect();
        [absorb, joined.iter().map(|head| head.take_rows(nope_dim, value_dim)).collect()]
    };
    let ([mut absorb, mut expand], roles) = if loader.has("attn_k_b") || !loader.has("attn_kv_b") {
        let absorb = loader.host_stack("attn_k_b", [heads, latent, nope_dim])?;
        (
            [absorb, loader.host_stack("attn_v_b", [heads, value_dim, latent])?],
            ["attn_k_b", "attn_v_b"],
        )
    } else {
        (split(loader.host_matrix("attn_kv_b", joined_shape)?), ["attn_kv_b"; 2])
    };
    let changes = loader.changes("attn_kv_b", joined_shape)?;
    if !changes.is_empty() {
        let halves = absorb.iter().zip(&expand);
        let joined = Vec::from_iter(
            halves.flat_map(|(key, value)| [key.transposed().to_f32(), value.to_f32()].concat()),
        );
        [absorb, expand] = split(merged(&HostMatrix::from_f32(&joined, latent), &changes)?);
    }
    // An MTP head never gets bulk rows.
    let may_expand =
        matches!(spec.scope, Scope::Full) && loader.layer < Some(loader.config.layers.len());
    let up_projection = may_expand.then(|| loader.backend.load_up_projection(&absorb, &expand));
    Ok(LatentHeads {
        up_projection: up_projection.transpose()?.flatten(),
        absorb: loader.upload(roles[0], &absorb)?,
        expand: loader.upload(roles[1], &expand)?,
        scale,
    })
}
