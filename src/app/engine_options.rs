//! The flags that shape the engine, with their defaults filled in.

use super::flags::{CacheType, Flags, Speculation, positive};
use crate::{
    engine::SpeculationConfig,
    model::{KvCacheSize, MOST_RING_DRAFTS, ModelConfig, needs_rings},
};

pub const DEFAULT_SLOTS: usize = 16;
/// Rings beyond one for each slot, which are saved with cached prefixes. The rings of idle slots are
/// used in the same way.
const SPARE_RINGS: usize = 8;

#[derive(Clone, Copy)]
pub struct EngineOptions {
    pub slots: usize,
    /// `None` leaves it to the device.
    pub shared_prompt_rows: Option<usize>,
    pub is_kv_q8_0: bool,
    pub max_model_len: Option<usize>,
    pub fewest_model_drafts: usize,
    pub most_model_drafts: usize,
    pub most_looked_up_drafts: usize,
}

impl EngineOptions {
    pub fn of(flags: &Flags) -> Self {
        Self {
            slots: positive(flags.parallel).unwrap_or(DEFAULT_SLOTS),
            shared_prompt_rows: flags.shared_ubatch_size.map(|rows| rows.get() as usize),
            is_kv_q8_0: flags.cache_type_k == CacheType::Q8_0,
            max_model_len: flags.max_model_len.map(|len| len.get() as usize),
            fewest_model_drafts: flags.spec_draft_n_min.into(),
            most_model_drafts: flags.most_model_drafts(),
            most_looked_up_drafts: flags.most_drafts(Speculation::NgramSimple),
        }
    }

    /// The most tokens that one sequence may have, however large the KV cache is.
    pub fn longest(self, model_context: usize) -> usize {
        self.max_model_len.unwrap_or(usize::MAX).min(model_context)
    }

    /// The result has `pages: 0`, since their number may depend on the memory that the weights leave.
    pub fn kv_cache_size(self, config: &ModelConfig, step_rows: usize) -> KvCacheSize {
        KvCacheSize {
            pages: 0,
            rings: if needs_rings(config) { self.slots + SPARE_RINGS } else { 0 },
            step_rows,
            is_q8_0: self.is_kv_q8_0,
        }
    }

    /// The user's bounds on drafts, within what the model allows.
    pub fn speculation(
        self,
        config: &ModelConfig,
        has_mtp: bool,
        has_draft_model: bool,
    ) -> SpeculationConfig {
        let most = if needs_rings(config) { MOST_RING_DRAFTS } else { usize::MAX };
        let depth = match (has_mtp, has_draft_model) {
            (false, false) => 0,
            (true, _) if config.is_mtp_chained => config.mtp_heads.len(),
            _ => usize::MAX,
        };
        let depth = self.most_model_drafts.min(most).min(depth);
        SpeculationConfig {
            depth: self.fewest_model_drafts.min(depth)..=depth,
            most_looked_up: self.most_looked_up_drafts.min(most),
        }
    }
}
