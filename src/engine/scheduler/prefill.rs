//! Shares out one step's prefill among the prompts.
//!
//! A chunk must be large to be computed efficiently, but a step must be short, since everyone waits for
//! it. So a step has a budget of estimated work, and takes a large chunk through only as many layers as
//! that affords. The chunk is then *suspended* until a later step.
//!
//! Prompts that can finish within half of the budget go first, so a short prompt never waits for a long
//! one. The rest goes on alternate steps to the prompt with the least work left, and to the tenants in
//! turn, each for a chunk of its oldest prompt, so no prompt is starved. Both favour one prompt at a time,
//! so long prompts finish one after another, and not all at the end.

use std::{collections::HashMap, ops::Range};

use super::config::SchedulerConfig;
use crate::{
    backend::PAGE_TOKENS,
    engine::{
        kv_cache::KvCacheManager,
        request::Tenant,
        sequence::SequenceId,
        slot::{Chunk, Share, Slot},
    },
};

/// Smaller chunks waste too much, so one layer of this many rows may exceed the budget.
const EFFICIENT_CHUNK_ROWS: usize = 256;
/// Each holds its residual streams in memory. The last place is kept for the tenant whose turn it is.
pub const MOST_SUSPENDED_CHUNKS: usize = 4;

/// What a step can still spend on prefill.
struct Budget {
    work: f64,
    /// In the pass that whole spans share.
    rows: usize,
}

pub struct PrefillSharing {
    config: SchedulerConfig,
    /// Whether the last step's prefill went to a tenant's turn.
    was_turn: bool,
    /// The chunk of the latest turn: its sequence, and its first position.
    turn: Option<(SequenceId, usize)>,
    turn_count: u64,
    /// The count at each tenant's latest turn.
    tenant_turns: HashMap<Tenant, u64>,
}

impl PrefillSharing {
    pub fn new(config: SchedulerConfig) -> Self {
        Self { config, was_turn: false, turn: None, turn_count: 0, tenant_turns: HashMap::new() }
    }

    /// `rows` is the room left in the pass that whole spans share.
    pub fn share(
        &mut self,
        mut prompts: Vec<&mut Slot>,
        rows: usize,
        has_streams: bool,
        kv_cache: &mut KvCacheManager,
    ) -> Vec<Share> {
        let work = if has_streams { self.shared_work() } else { self.unshared_work(&prompts) };
        let (mut left, mut shares) = (Budget { work, rows }, Vec::new());
        prompts.sort_by_cached_key(|slot| self.work_left(slot) as u128);

        let mut half = Budget { work: work / 2.0, rows: rows / 2 };
        for slot in prompts.extract_if(.., |slot| self.take_if_short(slot, &mut half)) {
            let tokens = kv_cache.chunk_len(&slot.kv, slot.gap());
            shares.push(self.spend(slot, tokens, 0..self.config.layers, &mut left, kv_cache));
        }
        if prompts.is_empty() || left.rows == 0 {
            return shares;
        }
        // A prompt that ends in this step has its client waiting for the step, as a stream has.
        if !shares.is_empty() {
            left.work = left.work.min(self.shared_work());
        }

        // If short prompts have just run, the rule of least work has had its share of this step.
        let is_turn = !self.was_turn || !shares.is_empty();
        self.was_turn = is_turn;
        if is_turn {
            let index = self.whose_turn(&prompts);
            prompts[..=index].rotate_right(1);
        }
        let suspended = prompts.iter().filter(|slot| slot.suspended.is_some()).count();
        let (has_place, short) = (is_turn || suspended + 1 < MOST_SUSPENDED_CHUNKS, shares.len());
        for slot in prompts {
            // The first prompt always runs a layer. The others use what is left of the budget, and start
            // no chunk that would have to be suspended.
            let is_first = shares.len() == short;
            let Chunk { mut tokens, next_layer } = slot.suspended.unwrap_or_else(|| Chunk {
                tokens: kv_cache.chunk_len(&slot.kv, self.chunk_rows(slot, left.work)),
                next_layer: 0,
            });
            let affordable = (left.work / self.layer_work(slot, tokens)) as usize;
            let layers = affordable.max(is_first.into()).min(self.config.layers - next_layer);
            let may_run = if layers == self.config.layers {
                tokens = tokens.min(left.rows);
                tokens > 0
            } else {
                layers > 0 && (next_layer > 0 || is_first && has_place)
            };
            if may_run {
                let layers = next_layer..next_layer + layers;
                let share = self.spend(slot, tokens, layers, &mut left, kv_cache);
                if share.is_last && tokens == slot.gap() {
                    left.work = left.work.min(self.shared_work());
                }
                shares.push(share);
            }
        }
        shares
    }

    /// The budget of a step that someone is waiting for.
    fn shared_work(&self) -> f64 {
        let SchedulerConfig { shared_prompt_rows, layers, row_cost, .. } = self.config;
        shared_prompt_rows as f64 * layers as f64 * row_cost.base
    }

    /// With nobody waiting, chunks have their full size. Steps stay short all the same, for the sake of
    /// newcomers and cancellations.
    fn unshared_work(&self, prompts: &[&mut Slot]) -> f64 {
        let SchedulerConfig { step_rows, row_cost, .. } = self.config;
        let least = self.shared_work().max(step_rows as f64 * row_cost.base);
        let layers = prompts.iter().map(|slot| self.layer_work(slot, slot.gap().min(step_rows)));
        layers.fold(least, f64::max)
    }

    /// If the whole prompt fits in the `budget`, takes it from there.
    fn take_if_short(&self, slot: &Slot, budget: &mut Budget) -> bool {
        let is_short = slot.suspended.is_none()
            && slot.gap() <= budget.rows
            && self.work_left(slot) <= budget.work;
        if is_short {
            budget.rows -= slot.gap();
            budget.work -= self.work_left(slot);
        }
        is_short
    }

    /// The index of the prompt whose turn it is. A turn lasts until its chunk ends.
    fn whose_turn(&mut self, prompts: &[&mut Slot]) -> usize {
        let chunk_of = |slot: &Slot| Some((slot.sequence.id, slot.kv.computed()));
        let goes_on = |slot: &&mut Slot| slot.suspended.is_some() && chunk_of(slot) == self.turn;
        if let Some(index) = prompts.iter().position(goes_on) {
            return index;
        }
        let longest_waiting = (0..prompts.len()).min_by_key(|&index| {
            let sequence = &prompts[index].sequence;
            (self.tenant_turns.get(&sequence.request.tenant), sequence.ticket)
        });
        let index = longest_waiting.unwrap_or(0);
        self.turn = chunk_of(prompts[index]);
        self.turn_count += 1;
        self.tenant_turns.insert(prompts[index].sequence.request.tenant, self.turn_count);
        index
    }

    /// The size of a new chunk, if one layer of it may cost `work`.
    fn chunk_rows(&self, slot: &Slot, mut work: f64) -> usize {
        let (gap, start) = (slot.gap(), slot.kv.computed());
        let most = gap.min(self.config.step_rows);
        let affordable = (start..start + most).take_while(|position| {
            work -= self.row_work(slot, position / PAGE_TOKENS);
            work >= 0.0
        });
        if self.config.layers == 1 {
            return affordable.count().max(1);
        }
        let rows = affordable.count().max(EFFICIENT_CHUNK_ROWS).min(most);
        // The prompt is divided evenly, so that its last chunk is not tiny.
        gap.div_ceil(gap.div_ceil(rows)).next_multiple_of(PAGE_TOKENS).min(rows)
    }

    fn spend(
        &self,
        slot: &mut Slot,
        tokens: usize,
        layers: Range<usize>,
        left: &mut Budget,
        kv_cache: &mut KvCacheManager,
    ) -> Share {
        left.work -= self.layer_work(slot, tokens) * layers.len() as f64;
        let is_last = layers.end == self.config.layers;
        let share = slot.plan_prefill(tokens, layers, is_last, kv_cache);
        left.rows -= if share.is_whole() { tokens } else { 0 };
        share
    }

    fn work_left(&self, slot: &Slot) -> f64 {
        let done = |chunk: Chunk| self.layer_work(slot, chunk.tokens) * chunk.next_layer as f64;
        self.layer_work(slot, slot.gap()) * self.config.layers as f64
            - slot.suspended.map_or(0.0, done)
    }

    /// The work of the sequence's next `tokens` in one layer.
    fn layer_work(&self, slot: &Slot, tokens: usize) -> f64 {
        let (start, end) = (slot.kv.computed(), slot.kv.computed() + tokens);
        let page_work = |page: usize| {
            let rows = end.min((page + 1) * PAGE_TOKENS) - start.max(page * PAGE_TOKENS);
            rows as f64 * self.row_work(slot, page)
        };
        (start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)).map(page_work).sum()
    }

    /// The work in one layer of any row of a page.
    fn row_work(&self, slot: &Slot, page: usize) -> f64 {
        self.config.row_cost.at(page * PAGE_TOKENS, slot.sequence.bulk.has_page(page))
    }
}
