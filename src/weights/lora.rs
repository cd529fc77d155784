//! A LoRA adapter, in one form for every file format.
//!
//! An adapter changes a matrix `W` to `W + scale * B · A`, where `A` has few rows and `B` as few
//! columns. Their number is the *rank*.

use std::collections::HashMap;

use super::tensor::{HostMatrix, Tensor};

pub struct Adapter {
    /// A GGUF's `general.architecture`. Its tensors then have GGUF's names, and else Hugging Face's.
    pub architecture: Option<String>,
    pub(super) scale: AdapterScale,
    /// `A` and `B`, by the name of the matrix that they change.
    pub(super) factors: HashMap<String, [Tensor; 2]>,
}

#[derive(Clone, Copy, Debug)]
pub struct AdapterScale {
    /// The user's.
    pub strength: f32,
    /// 0 if the scale does not depend on the rank.
    pub alpha: f32,
    /// rsLoRA divides `alpha` by the root of the rank, and not by the rank.
    pub is_rank_stabilized: bool,
}

impl AdapterScale {
    pub fn at_rank(self, rank: usize) -> f32 {
        let divisor = if self.is_rank_stabilized { (rank as f32).sqrt() } else { rank as f32 };
        self.strength * if self.alpha == 0.0 { 1.0 } else { self.alpha / divisor }
    }
}

/// What one adapter adds to one matrix: `scale * up · down`.
pub struct LowRankChange {
    pub down: HostMatrix,
    pub up: HostMatrix,
    pub scale: f32,
    /// Whether the rows of queries and keys are in the order for which RoPE pairs adjacent values.
    pub pairs_adjacent: bool,
}
