//! What a model is made of.

use std::num::{NonZeroU16, NonZeroU32};

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::{llama, rope::RopeShape, xing4_0};
use crate::{
    backend::{GroupedHeads, HyperRule, Needs, PAGE_TOKENS, Routing},
    weights::Checkpoint,
};

/// Settings are read into these, so that no product of them is zero or overflows.
pub type Count = NonZeroU16;
pub type Width = NonZeroU32;

pub fn size(setting: impl Into<NonZeroU32>) -> usize {
    setting.into().get() as usize
}

#[derive(Clone)]
pub struct Blueprint {
    pub family: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    /// Without the draft block, which follows as one more.
    pub layers: usize,
    /// Positions that the model was trained for.
    pub context: usize,
    pub(super) norm_epsilon: f32,
    pub(super) attention: AttentionShape,
    pub(super) rope: RopeShape,
    pub(super) dense_width: usize,
    pub(super) experts: Option<ExpertShape>,
    pub(super) hyper: Option<HyperRule>,
}

#[derive(Clone, Copy)]
pub enum AttentionShape {
    Latent(LatentShape),
    Grouped(GroupedHeads),
}

#[derive(Clone, Copy)]
pub struct LatentShape {
    pub heads: usize,
    pub query_rank: usize,
    pub latent: usize,
    /// The parts of a query or key without and with RoPE.
    pub content: usize,
    pub position: usize,
    pub value: usize,
    pub scale: f32,
}

#[derive(Clone, Copy)]
pub struct ExpertShape {
    /// Layers before this one are dense.
    pub first_layer: usize,
    pub count: usize,
    pub width: usize,
    pub shared_width: usize,
    pub routing: Routing,
}

impl Blueprint {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        #[derive(Deserialize)]
        struct Kind {
            model_type: String,
            hidden_act: Option<String>,
        }
        let Kind { model_type, hidden_act } = checkpoint.config()?;
        let blueprint = match model_type.as_str() {
            "xing4_0" => xing4_0::blueprint(checkpoint),
            "llama" => llama::blueprint(checkpoint),
            other => bail!("architecture {other:?} is not supported (xing4_0 and llama are)"),
        }?;
        if let Some(activation) = hidden_act {
            ensure!(activation == "silu", "activation {activation:?} is not supported");
        }
        Ok(blueprint)
    }

    /// Values that one layer caches per token.
    pub(super) fn cache_width(&self) -> usize {
        match self.attention {
            AttentionShape::Latent(shape) => shape.latent + shape.position,
            AttentionShape::Grouped(heads) => 2 * heads.cached_heads * heads.width,
        }
    }

    /// A page has rows in every layer, and keeps a hidden state for the draft block.
    pub(super) fn page_bytes(&self, has_draft: bool, value_bytes: usize) -> usize {
        let (layers, last_hidden) =
            if has_draft { (self.layers + 1, self.hidden) } else { (self.layers, 0) };
        layers * PAGE_TOKENS * self.cache_width() * value_bytes + last_hidden * size_of::<f32>()
    }

    pub(super) fn needs(&self) -> Needs {
        let (key_width, value_width, head_columns) = match self.attention {
            AttentionShape::Latent(shape) => (self.cache_width(), shape.latent, self.cache_width()),
            AttentionShape::Grouped(heads) => (heads.width, heads.width, 2 * heads.width),
        };
        let experts = self.experts.map_or(0, |shape| shape.count);
        Needs { streams: self.streams(), experts, key_width, value_width, head_columns }
    }

    pub(super) fn streams(&self) -> usize {
        self.hyper.map_or(1, |rule| rule.streams)
    }
}
