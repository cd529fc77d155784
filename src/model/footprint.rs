//! The memory that a model's weights and activations take, worked out before anything is loaded.

use super::{
    config::ModelConfig,
    spec::{AttentionSpec, FeedForwardSpec, GqaSpec, LayerSpec, Scope},
};
use crate::{
    backend::packed_bytes,
    quant::Format,
    weights::{Checkpoint, TensorKind},
};

/// NVIDIA's driver rounds an allocation up to a multiple of this, unless it is smaller than half.
const GPU_GRANULE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Default)]
pub struct WeightBytes {
    pub on_gpu: usize,
    pub on_cpu: usize,
}

impl WeightBytes {
    fn add(&mut self, format: Format, weights: usize, is_own_allocation: bool) {
        let bytes = packed_bytes(format, weights);
        let is_rounded = is_own_allocation && bytes > GPU_GRANULE_BYTES / 2;
        self.on_gpu += if is_rounded { bytes.next_multiple_of(GPU_GRANULE_BYTES) } else { bytes };
        // The CPU packs BF16 into 12 bits.
        self.on_cpu += if format == Format::Bf16 { bytes / 4 * 3 } else { bytes };
    }
}

#[derive(Clone, Copy, Default)]
pub struct LayerFootprint {
    /// The routed ones.
    pub experts: WeightBytes,
    pub rest: WeightBytes,
}

/// The embedding stays in its file, and is not among the weights.
pub struct Footprint {
    /// The trunk's layers, and then the MTP heads.
    pub layers: Vec<LayerFootprint>,
    /// With the final norm, what the MTP heads need of the trunk, and any draft model.
    pub lm_head: WeightBytes,
    /// A generous estimate of the bytes of activations for one row of a step.
    pub per_row: usize,
    /// A draft model, with its own `per_row`.
    pub draft_model: Option<(ModelConfig, usize)>,
}

impl Footprint {
    /// `mtp` is the checkpoint that the MTP heads come from, if they are to be loaded.
    pub fn of(config: &ModelConfig, trunk: &Checkpoint, mtp: Option<&Checkpoint>) -> Self {
        let (count, is_tied) = (config.layers.len(), !trunk.has("output.weight"));
        let heads = mtp.map_or(0, |_| config.mtp_heads.len());
        let mut layers = vec![LayerFootprint::default(); count + heads];
        let (mut lm_head, mut embedding) = (WeightBytes::default(), 0);
        let in_heads = mtp
            .into_iter()
            .flat_map(Checkpoint::sizes)
            .filter(|t| t.layer.is_some_and(|layer| (count..count + heads).contains(&layer)));
        for tensor in trunk.sizes().filter(|t| t.layer < Some(count)).chain(in_heads) {
            let (format, weights) = (tensor.format, tensor.weights);
            if matches!(tensor.kind, TensorKind::Embedding) {
                embedding = packed_bytes(format, weights).max(embedding);
            }
            match (tensor.kind, tensor.layer) {
                (TensorKind::Embedding, layer) if layer.is_some() || !is_tied => {}
                (TensorKind::RoutedExperts, Some(layer)) => {
                    layers[layer].experts.add(format, weights, false)
                }
                (_, Some(layer)) => layers[layer].rest.add(format, weights, true),
                (_, None) => lm_head.add(format, weights, true),
            }
        }
        for (layer, spec) in layers.iter_mut().zip(&config.layers) {
            layer.rest.add(Format::F16, up_projection_weights(spec), true);
        }
        if heads > 0 {
            // For drafts, a GPU keeps the embedding, and the CPU a two-bit sketch of the LM head.
            lm_head.on_gpu += embedding;
            lm_head.on_cpu += config.vocabulary * config.hidden / 32 * 9;
        }
        let per_row = size_of::<f32>() * activations_per_row(config);
        Self { layers, lm_head, per_row, draft_model: None }
    }

    /// A draft model runs whole on the device that has the LM head.
    pub fn with_draft_model(mut self, config: &ModelConfig, checkpoint: &Checkpoint) -> Self {
        let draft = Self::of(config, checkpoint, None);
        let layers = draft.layers.iter().flat_map(|layer| [layer.experts, layer.rest]);
        for part in layers.chain([draft.lm_head]) {
            self.lm_head.on_gpu += part.on_gpu;
            self.lm_head.on_cpu += part.on_cpu;
        }
        Self { draft_model: Some((config.clone(), draft.per_row)), ..self }
    }

    /// The size of each layer's routed experts.
    pub fn expert_bytes(&self) -> Vec<usize> {
        self.layers.iter().map(|layer| layer.experts.on_gpu).collect()
    }
}

/// MLA's expanded form keeps a second copy of these, in 16 bits.
fn up_projection_weights(layer: &LayerSpec) -> usize {
    match layer.attention {
        AttentionSpec::Mla(mla) if matches!(mla.scope, Scope::Full) => {
            mla.heads * (mla.nope_dim + mla.value_dim) * mla.latent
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
        AttentionSpec::Gqa(GqaSpec { heads, .. }) => heads.query_heads * heads.width,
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
