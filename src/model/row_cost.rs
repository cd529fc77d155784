//! Estimates the work of one row in one layer, so that steps can be budgeted by work and not by rows.

use super::{
    config::ModelConfig,
    spec::{AttentionSpec, FeedForwardSpec, GqaSpec, LayerSpec, Scope},
};

/// In multiply-adds, as a mean over the trunk's layers.
#[derive(Clone, Copy)]
pub struct RowCost {
    /// Of the weights, which is all that a row with no context costs.
    pub base: f64,
    /// Added for a row that is not bulk, where the CPU runs its experts and a GPU those of bulk rows.
    pub per_other_row: f64,
    /// For each earlier position.
    pub per_position: f64,
    /// Replaces `per_position` for a bulk row.
    pub per_bulk_position: f64,
    /// Added for each of the first `bound` positions, by layers with a window or an indexer.
    pub per_bounded_position: f64,
    pub bound: usize,
}

impl RowCost {
    /// Every row costs the same, whatever its context.
    pub const FLAT: Self = Self {
        base: 1.0,
        per_other_row: 0.0,
        per_position: 0.0,
        per_bulk_position: 0.0,
        per_bounded_position: 0.0,
        bound: 0,
    };

    pub fn of(config: &ModelConfig) -> Self {
        // Whole numbers add up exactly in any order, so a chunk's cost is the sum of its rows' costs.
        let mean = |cost: &dyn Fn(&LayerSpec) -> f64| {
            (config.layers.iter().map(cost).sum::<f64>() / config.layers.len() as f64).ceil()
        };
        let bound =
            config.layers.iter().map(|layer| most_attended(layer.attention)).max().unwrap_or(0);
        Self {
            base: mean(&|layer| weights(layer, config.hidden)),
            per_other_row: 0.0,
            per_position: mean(&|layer| per_position(layer.attention, false)),
            per_bulk_position: mean(&|layer| per_position(layer.attention, true)),
            per_bounded_position: mean(&|layer| {
                attending(layer.attention) * most_attended(layer.attention) as f64
                    / bound.max(1) as f64
            }),
            bound,
        }
    }

    pub fn at(&self, position: usize, is_bulk: bool) -> f64 {
        let per_position = if is_bulk { self.per_bulk_position } else { self.per_position };
        self.base
            + if is_bulk { 0.0 } else { self.per_other_row }
            + per_position * position as f64
            + self.per_bounded_position * position.min(self.bound) as f64
    }
}

/// How many weights a row is multiplied with. Small matrices, such as routers, are left out.
fn weights(layer: &LayerSpec, hidden: usize) -> f64 {
    let attention = match layer.attention {
        AttentionSpec::Mla(mla) => {
            let queries = mla.heads * (mla.nope_dim + mla.rope_dim);
            mla.query_rank.map_or(hidden * queries, |rank| rank * (hidden + queries))
                + mla.heads * mla.latent * (mla.nope_dim + mla.value_dim)
                + mla.heads * mla.value_dim * hidden
        }
        AttentionSpec::Gqa(GqaSpec { heads, .. }) => 2 * heads.query_heads * heads.width * hidden,
    };
    let width = match layer.feed_forward {
        FeedForwardSpec::Dense { width } => width,
        FeedForwardSpec::Moe(moe) => moe.routing.chosen * moe.width + moe.shared_width,
    };
    (attention + hidden * (layer.attention.kv_width() + 3 * width)) as f64
}

/// The cost of attending to one position as it lies in the KV cache.
fn attending(attention: AttentionSpec) -> f64 {
    let heads = match attention {
        AttentionSpec::Mla(mla) => mla.heads,
        AttentionSpec::Gqa(GqaSpec { heads, .. }) => heads.query_heads,
    };
    (heads * attention.head_widths().iter().sum::<usize>()) as f64
}

/// The cost that each position adds, however long the context is.
fn per_position(attention: AttentionSpec, is_bulk: bool) -> f64 {
    match (attention.scope(), attention) {
        (Scope::Window { .. }, _) => 0.0,
        (_, AttentionSpec::Gqa(GqaSpec { heads, .. })) if heads.window.is_some() => 0.0,
        (Scope::Indexed { indexer, .. }, _) => (indexer.heads * indexer.width) as f64,
        (Scope::Full, AttentionSpec::Mla(mla)) if is_bulk => {
            (mla.heads * (mla.nope_dim + mla.rope_dim + mla.value_dim)) as f64
        }
        (Scope::Full, _) => attending(attention),
    }
}

/// The most positions that a window or an indexer lets a row attend to, or 0 if there is neither.
fn most_attended(attention: AttentionSpec) -> usize {
    match (attention.scope(), attention) {
        (_, AttentionSpec::Gqa(GqaSpec { heads, .. })) => heads.window.unwrap_or(0),
        (Scope::Full, _) => 0,
        (Scope::Window { positions, .. }, _) => positions,
        (Scope::Indexed { indexer, .. }, _) => indexer.top_k,
    }
}
