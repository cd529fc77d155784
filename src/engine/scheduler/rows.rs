//! Shares out one step's rows among the running sequences.
//!
//! Every decoding sequence gets its row first. Drafts may take half of what is left, and whatever
//! prefill does not want. `prefill` shares out the rest.

use std::time::Duration;

use super::{config::SchedulerConfig, prefill::PrefillSharing};
use crate::engine::{
    kv_cache::KvCacheManager,
    slot::{Share, Slot},
    speculation::DraftLimits,
};

/// With more decoding sequences than rows, prefill still gets one row in this many.
const PREFILL_SHARE: usize = 4;
/// Verifying a draft under a grammar needs a mask in the middle of the step. Beside other sequences,
/// that is allowed only if so many masks take less time than a step.
const MASKS_PER_STEP: u32 = 16;

pub struct RowSharing {
    config: SchedulerConfig,
    step: usize,
    prefill: PrefillSharing,
}

impl RowSharing {
    pub fn new(config: SchedulerConfig) -> Self {
        Self { config, step: 0, prefill: PrefillSharing::new(config) }
    }

    /// `running` is in the order of tickets. `step_time` is how long the last step took.
    /// `draft_limits` is told how many sequences decode in this step.
    pub fn share(
        &mut self,
        running: &mut [Slot],
        kv_cache: &mut KvCacheManager,
        step_time: Duration,
        draft_limits: impl FnOnce(usize) -> DraftLimits,
    ) -> Vec<Share> {
        self.step += 1;
        let (SchedulerConfig { step_rows, shared_prompt_rows, layers, .. }, is_alone) =
            (self.config, running.len() == 1);
        let (mut streams, prompts): (Vec<_>, Vec<_>) =
            ready(running, step_time).into_iter().partition(|slot| slot.is_decoding());

        let mut prefill_rows: usize = prompts.iter().map(|slot| slot.gap()).sum();
        let has_streams = !streams.is_empty();
        if has_streams {
            prefill_rows = prefill_rows.min(shared_prompt_rows);
        }
        // The remainder goes round with the steps, so that the share holds even for a step of one row.
        let kept_rows = prefill_rows.min((step_rows + self.step % PREFILL_SHARE) / PREFILL_SHARE);
        streams.sort_by_key(|slot| slot.last_step);
        streams.truncate(step_rows - kept_rows);

        let mut spare_rows = step_rows - streams.len();
        let mut draft_rows = spare_rows - prefill_rows.min(spare_rows.div_ceil(2).max(kept_rows));
        let mut shares = Vec::new();
        let limits =
            if streams.is_empty() { DraftLimits::NONE } else { draft_limits(streams.len()) };
        for (left, slot) in (1..=streams.len()).rev().zip(streams) {
            let may_draft =
                is_alone || MASKS_PER_STEP * slot.sequence.sampler.mask_cost() <= step_time;
            let share = slot.plan_decode(
                layers,
                if may_draft { draft_rows.div_ceil(left) } else { 0 },
                limits,
                kv_cache,
            );
            draft_rows -= share.drafts.count();
            spare_rows -= share.drafts.count();
            slot.last_step = self.step;
            shares.push(share);
        }

        shares.extend(self.prefill.share(prompts, spare_rows, has_streams, kv_cache));
        // Whole spans must be adjacent to share one pass.
        shares.sort_by_key(|share| !share.is_whole());
        shares
    }
}

/// The slots that can take part in a step without holding it up. A sequence sits out while its next
/// grammar mask is being worked out, if that is likely to outlast the step. If all would sit out, the
/// one with the cheapest masks runs. A suspended chunk never sits out. A sequence that waits for the
/// disk always does.
fn ready(running: &mut [Slot], step_time: Duration) -> Vec<&mut Slot> {
    let (late, mut ready): (Vec<_>, Vec<_>) =
        running.iter_mut().filter(|slot| !slot.is_restoring()).partition(|slot| {
            let sampler = &slot.sequence.sampler;
            slot.suspended.is_none() && sampler.mask_cost() > step_time && sampler.is_mask_pending()
        });
    if ready.is_empty() {
        ready.extend(late.into_iter().min_by_key(|slot| slot.sequence.sampler.mask_cost()));
    }
    ready
}
