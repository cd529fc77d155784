//! The memory that a model takes on its device, worked out before anything is loaded.

use super::{
    config::ModelConfig,
    kv_cache::KvCacheSize,
    spec::{AttentionSpec, FeedForwardSpec, LayerSpec, Scope},
};
use crate::{
    backend::{PAGE_TOKENS, packed_bytes},
    quant::Format,
    weights::{Checkpoint, TensorKind},
};

/// In bytes. The embedding stays in its file, and is not among the weights.
pub struct Footprint {
    /// All weights but the routed experts.
    pub fixed: usize,
    /// The routed experts of each layer, with the MTP heads last.
    pub experts: Vec<usize>,
    /// What MLA's expanded form takes besides the weights.
    pub up_projections: usize,
    /// The copy of the embedding that a GPU keeps for the MTP heads' drafts.
    pub draft_embedding: usize,
    /// A generous estimate of the activations for one row of a step.
    pub per_row: usize,
    pub kv_per_token: usize,
    /// All rings together.
    pub rings: usize,
}

impl Footprint {
    /// `mtp` is the checkpoint that the MTP heads come from, if they are to be loaded.
    pub fn of(
        config: &ModelConfig,
        trunk: &Checkpoint,
        mtp: Option<&Checkpoint>,
        size: KvCacheSize,
    ) -> Self {
        let (layers, is_tied) = (config.layers.len(), !trunk.has("output.weight"));
        let heads = mtp.map_or(0, |_| config.mtp_heads.len());
        let (mut fixed, mut experts) = (0, vec![0; layers + heads]);
        let mut embedding = 0;
        let in_heads = mtp
            .into_iter()
            .flat_map(Checkpoint::sizes)
            .filter(|t| t.layer.is_some_and(|layer| (layers..layers + heads).contains(&layer)));
        for tensor in trunk.sizes().filter(|t| t.layer < Some(layers)).chain(in_heads) {
            let bytes = packed_bytes(tensor.format, tensor.weights);
            if matches!(tensor.kind, TensorKind::Embedding) {
                embedding = bytes.max(embedding);
            }
            match (tensor.kind, tensor.layer) {
                (TensorKind::Embedding, layer) if layer.is_some() || !is_tied => {}
                (TensorKind::RoutedExperts, Some(layer)) => experts[layer] += bytes,
                _ => fixed += bytes,
            }
        }
        let kv = size.bytes(config, heads, Format::F16);
        Self {
            fixed,
            experts,
            up_projections: config.layers.iter().map(up_projection_bytes).sum(),
            draft_embedding: if heads > 0 { embedding } else { 0 },
            per_row: size_of::<f32>() * activations_per_row(config),
            kv_per_token: kv.page.div_ceil(PAGE_TOKENS),
            rings: size.rings * kv.ring,
        }
    }

    pub fn weights(&self) -> usize {
        self.fixed + self.experts.iter().sum::<usize>()
    }
}

fn up_projection_bytes(layer: &LayerSpec) -> usize {
    match layer.attention {
        AttentionSpec::Mla(mla) if matches!(mla.scope, Scope::Full) => {
            size_of::<i16>() * mla.heads * (mla.nope_dim + mla.value_dim) * mla.latent
        }
        _ => 0,
    }
}

/// Layers share their buffers, so each kind of buffer grows to what the widest layer needs.
fn activations_per_row(config: &ModelConfig) -> usize {
    let widest =
        |width: &dyn Fn(&LayerSpec) -> usize| config.all_layers().map(width).max().unwrap_or(0);
    let queries = widest(&|layer| match layer.attention {
        AttentionSpec::Mla(mla) => mla.heads * layer.attention.kv_width(),
        AttentionSpec::Gqa(heads) => heads.query_heads * heads.width,
    });
    let dense = widest(&|layer| match layer.feed_forward {
        FeedForwardSpec::Dense { width } => width,
        FeedForwardSpec::Moe(moe) => moe.shared_width,
    });
    let chosen = widest(&|layer| layer.feed_forward.moe().map_or(0, |moe| moe.routing.chosen));
    let expert = widest(&|layer| layer.feed_forward.moe().map_or(0, |moe| moe.width));
    config.hidden * (config.residual_streams() + chosen + 12)
        + 5 * queries
        + 3 * (dense + chosen * expert)
}
