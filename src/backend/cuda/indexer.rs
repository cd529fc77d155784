//! The indexer of sparse attention: one launch scores each row's context, and one selects its top
//! k. See `kernels/indexer.cu`.

use super::{
    arguments::*,
    attention::PARTIALS_BYTES,
    buffer::Buffer,
    kernel::Kernel,
    kv_cache::{KvCache, paging},
    positions::rotation,
    queue::Launch,
    state::Cuda,
};
use crate::backend::operands::{Batch, Rope};

impl Cuda {
    pub(super) fn launch_select(
        &mut self,
        queries: &Buffer,
        weights: &Buffer,
        rope: &Rope<Self>,
        batch: &mut Batch<Self>,
        keys: &KvCache,
    ) {
        let (rows, heads) = (queries.rows, weights.width);
        assert!(
            weights.rows == rows
                && queries.width == heads * keys.width
                && batch.first_position == 0
        );
        let Some(selection) = &mut batch.selection else { return };
        let (first_sink, most) = (selection.sinks.start, selection.most);
        let bytes = rows * selection.width() * size_of::<u32>();
        selection.cache_rows.memory.reserve(bytes);
        let longest = batch.positions.values.iter().max().map_or(0, |&last| last as usize + 1);
        // A power of two, so that the launches seldom change as a context grows, and graphs are
        // reused.
        let score_step = longest.next_power_of_two().max(most);
        // Rows are taken in slabs whose scores fit in the scratch memory.
        let slab_rows =
            (PARTIALS_BYTES / size_of::<f32>() / score_step).clamp(1, rows.min(u16::MAX.into()));
        let arguments = SelectArguments {
            paging: paging(batch, rows, keys),
            rotation: rotation(rope, keys.width),
            queries: queries.address(),
            weights: weights.address(),
            scores: self.attention.partials.reserve(slab_rows * score_step * size_of::<f32>()),
            first_row: 0,
            heads: heads as u32,
            score_step: score_step as u32,
            first_sink: first_sink as u32,
        };
        let tiles = if longest > most { score_step.div_ceil(ROW_THREADS) } else { 0 };
        for first_row in (0..rows).step_by(slab_rows) {
            let a = SelectArguments { first_row: first_row as u32, ..arguments };
            let rows = slab_rows.min(rows - first_row);
            let score =
                Launch::new(Kernel::IndexScores, [tiles, rows, 1], ROW_THREADS, 4 * queries.width);
            let choose =
                Launch::new(Kernel::SelectBest, [rows, 1, 1], SELECT_THREADS, 8 * SELECT_THREADS);
            for launch in [score, choose] {
                // SAFETY: the shapes were checked, and scores and selection were given their room.
                unsafe { self.device.queue().push(launch, &a) };
            }
        }
    }
}
