//! One layer: attention, then feed-forward.
//!
//! A single op, the *boundary*, writes one sub-block's output to the residual and reads the next one's
//! input from it. A layer's last boundary is also the next layer's first, so the caller of `forward`
//! runs it, with the next layer's `entry`.

use anyhow::Result;

use super::{feed_forward::FeedForward, gqa::Gqa, hyper::load_entry, mla::Mla};
use crate::{
    backend::{Backend, KernelNeeds, Norm, Residual, ResidualEntry, Rope},
    model::{
        batches::Batches,
        kv_cache::{KvCacheSize, LayerCache},
        loader::Loader,
        spec::{AttentionSpec, GqaSpec, LayerSpec},
        workspace::Workspace,
    },
};

enum Attention<B: Backend> {
    Mla(Box<Mla<B>>),
    Gqa(Gqa<B>),
}

pub struct Layer<B: Backend> {
    spec: LayerSpec,
    /// How attention reads the residual.
    pub entry: ResidualEntry<B>,
    attention: Attention<B>,
    feed_forward_entry: ResidualEntry<B>,
    feed_forward: FeedForward<B>,
    /// For the outputs of attention and of feed-forward.
    output_norms: Option<[Norm<B>; 2]>,
}

impl<B: Backend> Layer<B> {
    /// `streams_norm` is the norm that ends the layer before. It runs in this layer's entry.
    pub fn load(
        loader: &Loader<B>,
        spec: &LayerSpec,
        streams_norm: Option<Norm<B>>,
    ) -> Result<Self> {
        let [attention_hyper, feed_forward_hyper] =
            spec.hyper_connections.map_or([None; 2], |both| both.map(Some));
        let rope = Rope {
            frequencies: loader.backend.load_vector(spec.rope.frequencies.clone()),
            pairing: spec.rope.pairing,
            magnitude: spec.rope.magnitude,
            unrotated_tail: spec.attention.unrotated_tail(2 * spec.rope.frequencies.len()),
        };
        let output_norms =
            || anyhow::Ok([loader.norm("post_attention_norm")?, loader.norm("post_ffw_norm")?]);
        Ok(Self {
            spec: spec.clone(),
            entry: ResidualEntry {
                streams_norm,
                ..load_entry(loader, "attn_norm", attention_hyper)?
            },
            attention: match spec.attention {
                AttentionSpec::Mla(mla) => Attention::Mla(Box::new(Mla::load(loader, mla, rope)?)),
                AttentionSpec::Gqa(gqa) => Attention::Gqa(Gqa::load(loader, gqa, rope)?),
            },
            feed_forward_entry: load_entry(loader, spec.feed_forward_norm, feed_forward_hyper)?,
            feed_forward: FeedForward::load(loader, spec.feed_forward)?,
            output_norms: spec.has_output_norms.then(output_norms).transpose()?,
        })
    }

    pub fn new_cache(
        &self,
        workspace: &mut Workspace<B>,
        batches: &mut Batches<B>,
        size: KvCacheSize,
    ) -> Result<LayerCache<B>> {
        let mut cache = LayerCache::new(&workspace.backend, self.spec.attention, size, batches)?;
        if let Attention::Mla(mla) = &self.attention {
            mla.store_sinks(workspace, &mut cache);
        }
        Ok(cache)
    }

    /// Runs from just after `entry` to just before the next layer's.
    pub fn forward(
        &self,
        workspace: &mut Workspace<B>,
        residual: &mut Residual<B>,
        batches: &mut Batches<B>,
        cache: &mut LayerCache<B>,
    ) {
        match &self.attention {
            Attention::Mla(mla) => mla.forward(workspace, batches, cache),
            Attention::Gqa(gqa) => gqa.forward(workspace, batches, cache),
        }
        if let Some([norm, _]) = &self.output_norms {
            workspace.norm_update(norm);
        }
        workspace.cross(residual, &self.feed_forward_entry);
        self.feed_forward.forward(workspace);
        if let Some([_, norm]) = &self.output_norms {
            workspace.norm_update(norm);
        }
    }

    /// Only fills the KV cache, for rows whose output nobody needs. The layer must have full
    /// attention and no convolutions.
    pub fn store(
        &self,
        workspace: &mut Workspace<B>,
        batches: &Batches<B>,
        cache: &mut LayerCache<B>,
    ) {
        match &self.attention {
            Attention::Mla(mla) => mla.store(workspace, batches, cache),
            Attention::Gqa(gqa) => gqa.store(workspace, batches, cache),
        }
    }
}

/// Refuses a layer that is beyond the limits of the back end's kernels.
pub fn check_limits<B: Backend>(spec: &LayerSpec) -> Result<()> {
    let [key_width, value_width] = spec.attention.head_widths();
    B::check_needs(KernelNeeds {
        streams: spec.residual_streams(),
        experts: spec.feed_forward.moe().map_or(0, |moe| moe.experts),
        key_width,
        value_width,
        head_columns: match spec.attention {
            AttentionSpec::Mla(_) => key_width,
            AttentionSpec::Gqa(_) => key_width + value_width,
        },
        has_window: matches!(spec.attention, AttentionSpec::Gqa(GqaSpec { heads, .. }) if heads.window.is_some()),
        index_query_width: spec
            .attention
            .indexer()
            .map_or(0, |indexer| indexer.heads * indexer.width),
    })
}
