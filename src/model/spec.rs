//! What one layer is made of, as plain data.
//!
//! A family's file describes each layer with a [`LayerSpec`]. Loading, the forward pass, the KV
//! cache and the memory estimate all follow the spec, and never ask which family wrote it.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{
    rope::RopeSpec,
    setting::{Count, size},
};
use crate::backend::{GroupedHeads, HyperRule, MAX_STREAMS, Routing};

/// A pre-norm transformer layer: an attention sub-block, then a feed-forward sub-block.
#[derive(Clone)]
pub struct LayerSpec {
    pub attention: AttentionSpec,
    pub rope: Arc<RopeSpec>,
    pub feed_forward: FeedForwardSpec,
    /// The GGUF name of the norm before it, without `blk.N.` and `.weight`.
    pub feed_forward_norm: &'static str,
    /// One for each sub-block. Without them, the residual is a single stream that is added to.
    pub hyper_connections: Option<[HyperSpec; 2]>,
    /// Whether each sub-block's output has a norm too ("sandwich norm").
    pub has_output_norms: bool,
    /// Whether the layer ends with one norm over all residual streams.
    pub has_streams_norm: bool,
}

#[derive(Clone, Copy)]
pub enum AttentionSpec {
    Mla(MlaSpec),
    Gqa(GqaSpec),
}

/// Grouped-query attention.
#[derive(Clone, Copy)]
pub struct GqaSpec {
    pub heads: GroupedHeads,
    /// Whether the projections of queries, keys and values add a bias.
    pub has_biases: bool,
    /// Whether each head of the queries and of the keys is normed before RoPE.
    pub has_norms: bool,
}

/// Multi-head latent attention.
#[derive(Clone, Copy)]
pub struct MlaSpec {
    pub heads: usize,
    /// `q_lora_rank`. Without it, queries are projected in one step.
    pub query_rank: Option<usize>,
    /// `kv_lora_rank`.
    pub latent: usize,
    /// For the norms of the low-rank query and of the latent.
    pub norm_epsilon: f32,
    /// The widths of a query's or key's parts without and with RoPE.
    pub nope_dim: usize,
    pub rope_dim: usize,
    pub value_dim: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    pub scope: Scope,
    /// Whether the low-rank query, the latent and the heads' output each pass through a short
    /// causal convolution.
    pub has_convolutions: bool,
}

/// Which earlier positions a token attends to. Sinks are learned KV rows that every token sees.
#[derive(Clone, Copy)]
pub enum Scope {
    Full,
    Window { positions: usize, sinks: usize },
    Indexed { indexer: IndexerSpec, sinks: usize },
}

/// A small attention that scores all earlier positions, so that the layer attends to the best only.
#[derive(Clone, Copy)]
pub struct IndexerSpec {
    pub heads: usize,
    pub width: usize,
    pub top_k: usize,
}

#[derive(Clone, Copy)]
pub enum FeedForwardSpec {
    Dense { width: usize },
    Moe(MoeSpec),
}

#[derive(Clone, Copy)]
pub struct MoeSpec {
    pub experts: usize,
    /// Of one routed expert's hidden layer.
    pub width: usize,
    /// The shared experts run as one, of this width. It is 0 if there are none.
    pub shared_width: usize,
    pub routing: Routing,
}

/// A hyper-connection: how a sub-block reads from and writes to a residual of several streams.
#[derive(Clone, Copy)]
pub struct HyperSpec {
    pub rule: HyperRule,
    /// This and the next three are GGUF tensor names, without `blk.N.` and `.weight`.
    pub projection: &'static str,
    pub base: &'static str,
    pub scale: &'static str,
    /// The weights of the norm before the projection, if that norm has any.
    pub input_norm: Option<&'static str>,
}

impl LayerSpec {
    /// A layer on a single residual stream, with no norms but the usual two.
    pub fn new(
        attention: AttentionSpec,
        rope: &Arc<RopeSpec>,
        feed_forward: FeedForwardSpec,
    ) -> Self {
        Self {
            attention,
            rope: Arc::clone(rope),
            feed_forward,
            feed_forward_norm: "ffn_norm",
            hyper_connections: None,
            has_output_norms: false,
            has_streams_norm: false,
        }
    }

    pub fn residual_streams(&self) -> usize {
        self.hyper_connections.map_or(1, |[hyper, _]| hyper.rule.streams)
    }
}

impl AttentionSpec {
    /// How many values each token stores in the KV cache.
    pub fn kv_width(self) -> usize {
        match self {
            Self::Mla(mla) => mla.latent + mla.rope_dim,
            Self::Gqa(GqaSpec { heads, .. }) => 2 * heads.kv_heads * heads.width,
        }
    }

    /// The widths of one head's key and value, as they lie in the KV cache. In MLA, the value is
    /// the first part of the key.
    pub fn head_widths(self) -> [usize; 2] {
        match self {
            Self::Mla(mla) => [self.kv_width(), mla.latent],
            Self::Gqa(GqaSpec { heads, .. }) => [heads.width; 2],
        }
    }

    /// How many values of a head follow the `rotated` ones. MLA rotates a head's end, and GQA its start.
    pub fn unrotated_tail(self, rotated: usize) -> usize {
        match self {
            Self::Mla(_) => 0,
            Self::Gqa(GqaSpec { heads, .. }) => heads.width - rotated,
        }
    }

    pub fn scope(self) -> Scope {
        match self {
            Self::Mla(mla) => mla.scope,
            Self::Gqa(_) => Scope::Full,
        }
    }

    /// Whether it is full attention with no convolutions, so that a row's keys and values are all that
    /// later rows need of it.
    pub fn is_plain(self) -> bool {
        matches!(self.scope(), Scope::Full) && self.convolutions().is_none()
    }

    pub fn indexer(self) -> Option<IndexerSpec> {
        match self.scope() {
            Scope::Indexed { indexer, .. } => Some(indexer),
            Scope::Full | Scope::Window { .. } => None,
        }
    }

    /// The channels of the convolutions of the low-rank query, the latent and the heads' output.
    pub fn convolutions(self) -> Option<[usize; 3]> {
        match self {
            Self::Mla(mla) if mla.has_convolutions => {
                Some([mla.query_rank?, mla.latent, mla.heads * mla.value_dim])
            }
            _ => None,
        }
    }
}

impl Scope {
    pub fn sinks(self) -> usize {
        match self {
            Self::Full => 0,
            Self::Window { sinks, .. } | Self::Indexed { sinks, .. } => sinks,
        }
    }
}

impl FeedForwardSpec {
    pub fn moe(self) -> Option<MoeSpec> {
        match self {
            Self::Dense { .. } => None,
            Self::Moe(moe) => Some(moe),
        }
    }
}

/// The number of residual streams that a setting asks for, if the back ends can run so many.
pub fn checked_streams(setting: Count) -> Result<usize> {
    let streams = size(setting);
    ensure!((2..=MAX_STREAMS).contains(&streams), "{streams} residual streams are not supported");
    Ok(streams)
}
