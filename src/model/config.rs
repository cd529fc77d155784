//! A whole model, described: an embedding, a list of layers, an LM head, and perhaps MTP heads.

use serde::Deserialize;

use super::{
    setting::{Count, Width, size},
    spec::{FeedForwardSpec, HyperSpec, LayerSpec},
};
use crate::weights::Checkpoint;

/// The MTP head's input projection. A layer that has this tensor is an MTP head.
pub const MTP_PROJECTION: &str = "nextn.eh_proj";

#[derive(Clone)]
pub struct ModelConfig {
    pub vocabulary: usize,
    pub hidden: usize,
    /// Positions that the model was trained for, or that the user has stretched it to.
    pub context: usize,
    /// Whether the embedding may stand in for a missing LM head.
    pub is_tied: bool,
    pub norm_epsilon: f32,
    /// The trunk: every layer but the MTP heads. There is at least one.
    pub layers: Vec<LayerSpec>,
    /// Merges the residual streams before the final norm. Without it, they are averaged.
    pub final_hyper_connection: Option<HyperSpec>,
    /// The MTP heads' specs. A file may lack their weights (see `has_mtp`). Their layer numbers follow
    /// the trunk's.
    pub mtp_heads: Vec<LayerSpec>,
    /// Whether each MTP head drafts one token and hands on to the next head. Otherwise there is a
    /// single head, which drafts to any depth by reading its own output.
    pub is_mtp_chained: bool,
}

/// The settings that every family has.
#[derive(Deserialize)]
pub struct CommonSettings {
    vocab_size: Width,
    pub hidden_size: Count,
    intermediate_size: Width,
    num_hidden_layers: Count,
    tie_word_embeddings: Option<bool>,
    rms_norm_eps: f32,
}

impl CommonSettings {
    pub fn dense(&self) -> FeedForwardSpec {
        FeedForwardSpec::Dense { width: size(self.intermediate_size) }
    }
}

impl ModelConfig {
    /// `layer(n)` gives the spec of layer `n`. It is also called for the number after the last layer,
    /// which is the MTP head.
    pub fn new(settings: &CommonSettings, layer: impl Fn(usize) -> LayerSpec) -> Self {
        let layers = size(settings.num_hidden_layers);
        Self {
            vocabulary: size(settings.vocab_size),
            hidden: size(settings.hidden_size),
            context: layer(0).rope.context,
            is_tied: settings.tie_word_embeddings == Some(true),
            norm_epsilon: settings.rms_norm_eps,
            layers: (0..layers).map(&layer).collect(),
            final_hyper_connection: None,
            mtp_heads: vec![layer(layers)],
            is_mtp_chained: false,
        }
    }

    /// The trunk's layers, then the MTP heads.
    pub fn all_layers(&self) -> impl Iterator<Item = &LayerSpec> {
        self.layers.iter().chain(&self.mtp_heads)
    }

    pub fn residual_streams(&self) -> usize {
        self.layers[0].residual_streams()
    }

    /// Whether `checkpoint` holds this model's MTP heads.
    pub fn has_mtp(&self, checkpoint: &Checkpoint) -> bool {
        let first_head = format!("blk.{}.{MTP_PROJECTION}.weight", self.layers.len());
        !self.mtp_heads.is_empty() && checkpoint.has(&first_head)
    }
}
