//! The limits within which the scheduler shares.

use crate::model::RowCost;

#[derive(Clone, Copy)]
pub struct SchedulerConfig {
    /// How many sequences can run at once.
    pub slots: usize,
    /// The most rows in one pass.
    pub step_rows: usize,
    /// Bounds the prefill in a step that someone is waiting for, because it gives them a token: to the
    /// work of this many rows with no context, through all layers.
    pub shared_prompt_rows: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The layers over which a chunk of prefill can be spread: the model's, or 1 to keep chunks whole.
    pub layers: usize,
    pub row_cost: RowCost,
}
