//! The memory that a model takes on its device, worked out before anything is loaded.

use super::{Blueprint, blueprint::AttentionShape};
use crate::{
    backend::PAGE_TOKENS,
    weights::{Checkpoint, TensorKind},
};

/// In bytes. The embedding stays in its file, and is not counted.
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a card's memory is planned"))]
pub struct Footprint {
    /// All weights but the routed experts.
    pub fixed: usize,
    /// For each layer, the draft block last.
    pub experts: Vec<usize>,
    /// Activations for one row of a step, generously.
    pub per_row: usize,
    /// Of a 16-bit cache.
    pub cache_per_token: usize,
}

impl Footprint {
    pub fn of(blueprint: &Blueprint, trunk: &Checkpoint, draft: Option<&Checkpoint>) -> Self {
        let (layers, is_tied) = (blueprint.layers, !trunk.has("output.weight"));
        let (mut fixed, mut experts) = (0, vec![0; layers + 1]);
        let (chosen, width) = blueprint.experts.map_or((0, 0), |e| (e.routing.chosen, e.width));
        let in_draft =
            draft.into_iter().flat_map(Checkpoint::sizes).filter(|t| t.layer == Some(layers));
        for tensor in trunk.sizes().filter(|t| t.layer < Some(layers)).chain(in_draft) {
            match (tensor.kind, tensor.layer) {
                (TensorKind::Embedding, layer) if layer.is_some() || !is_tied => {}
                (TensorKind::RoutedExperts, Some(layer)) => experts[layer] += tensor.bytes,
                _ => fixed += tensor.bytes,
            }
        }
        let queries = match blueprint.attention {
            AttentionShape::Latent(shape) => shape.heads * blueprint.cache_width(),
            AttentionShape::Grouped(heads) => heads.query_heads * heads.width,
        };
        let residuals = blueprint.hidden * (blueprint.streams() + chosen + 12);
        let per_row = size_of::<f32>()
            * (residuals + 5 * queries + 3 * (blueprint.dense_width + chosen * width));
        let cache_per_token = blueprint.page_bytes(draft.is_some(), 2).div_ceil(PAGE_TOKENS);
        Self { fixed, experts, per_row, cache_per_token }
    }
}
