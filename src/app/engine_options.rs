//! The flags that shape the engine, with their defaults filled in.

use std::num::NonZeroU32;

use super::flags::{CacheType, Flags, Speculation, positive};
use crate::{
    engine::SpeculationConfig,
    model::{KvCacheSize, MOST_RING_DRAFTS, ModelConfig, needs_rings},
};

pub const DEFAULT_SLOTS: usize = 16;
/// The defaults for `--ubatch-size`. MLA's expanded form and the experts gain from large chunks, but a GPU
/// may lack the memory for them.
const GPU_STEP_ROWS: u32 = 2048;
const FEWEST_GPU_STEP_ROWS: usize = 512;
const CPU_STEP_ROWS: u32 = 1024;

fn step_rows(flags: &Flags, default: u32) -> usize {
    flags.batch_size.get().min(flags.ubatch_size.map_or(default, NonZeroU32::get)) as usize
}
/// Rings beyond one for each slot, which are saved with cached prefixes. The rings of idle slots are
/// used in the same way.
const SPARE_RINGS: usize = 8;

#[derive(Clone, Copy)]
pub struct EngineOptions {
    pub slots: usize,
    pub step_rows: usize,
    /// `None` leaves it to the device.
    pub shared_prompt_rows: Option<usize>,
    /// The KV cache's size. `None` fits it to the free memory.
    pub kv_tokens: Option<usize>,
    pub is_kv_q8_0: bool,
    pub max_model_len: usize,
    /// On a GPU, the layers below this one keep their routed experts in host memory.
    pub host_expert_layers: usize,
    pub fewest_mtp_drafts: usize,
    pub most_mtp_drafts: usize,
    pub most_looked_up_drafts: usize,
}

impl EngineOptions {
    /// With the defaults for a GPU.
    pub fn of(flags: &Flags) -> Self {
        Self {
            slots: positive(flags.parallel).unwrap_or(DEFAULT_SLOTS),
            step_rows: step_rows(flags, GPU_STEP_ROWS),
            shared_prompt_rows: flags.shared_ubatch_size.map(|rows| rows.get() as usize),
            kv_tokens: positive(flags.ctx_size),
            is_kv_q8_0: flags.cache_type_k == CacheType::Q8_0,
            max_model_len: flags.max_model_len.map_or(usize::MAX, |len| len.get() as usize),
            host_expert_layers: if flags.cpu_moe { usize::MAX } else { flags.n_cpu_moe },
            fewest_mtp_drafts: flags.spec_draft_n_min.into(),
            most_mtp_drafts: flags.most_drafts(Speculation::DraftMtp),
            most_looked_up_drafts: flags.most_drafts(Speculation::NgramSimple),
        }
    }

    /// `None` if the user has chosen the step's size, or if it is the smallest default already.
    pub fn with_smaller_steps(self, flags: &Flags) -> Option<Self> {
        let step_rows = (self.step_rows / 2).max(FEWEST_GPU_STEP_ROWS);
        (flags.ubatch_size.is_none() && step_rows < self.step_rows)
            .then_some(Self { step_rows, ..self })
    }

    pub fn for_cpu(self, flags: &Flags) -> Self {
        Self { step_rows: step_rows(flags, CPU_STEP_ROWS), ..self }
    }

    /// The result has `pages: 0`, since their number may depend on the memory that the weights leave.
    pub fn kv_cache_size(self, config: &ModelConfig) -> KvCacheSize {
        KvCacheSize {
            pages: 0,
            rings: if needs_rings(config) { self.slots + SPARE_RINGS } else { 0 },
            step_rows: self.step_rows,
            is_q8_0: self.is_kv_q8_0,
        }
    }

    /// The user's bounds on drafts, within what the model allows.
    pub fn speculation(self, config: &ModelConfig, has_mtp: bool) -> SpeculationConfig {
        let most = if needs_rings(config) { MOST_RING_DRAFTS } else { usize::MAX };
        let depth = match (has_mtp, config.is_mtp_chained) {
            (false, _) => 0,
            (true, true) => config.mtp_heads.len(),
            (true, false) => usize::MAX,
        };
        let most_mtp = self.most_mtp_drafts.min(most).min(depth);
        SpeculationConfig {
            mtp: self.fewest_mtp_drafts.min(most_mtp)..=most_mtp,
            most_looked_up: self.most_looked_up_drafts.min(most),
        }
    }
}
