//! Launches attention, for MLA and GQA. `kernels/attention.cu` explains its split-KV chains.

use super::{
    arguments::*,
    buffer::Buffer,
    device::{Allocation, Device},
    kernel::Kernel,
    kv_cache::{KvCache, paging, rotation},
    queue::Launch,
    state::Cuda,
};
use crate::backend::operands::{Batch, Rope};

/// Bounds the scratch memory for the chains' results. Rows are launched in slabs that fit in it.
pub const PARTIALS_BYTES: usize = 128 << 20;
/// The grid's count of split-KV chains is rounded up to a power of two, and to at least this. So
/// the launches seldom change as a context grows, and CUDA graphs are reused.
const MIN_LIVE_CHAINS: usize = 4;

/// The queries, and the shape of the KV heads that they read.
pub struct Heads<'a> {
    /// `[rows, count, head width]`, before RoPE. The kernel reads only the rotated end of each
    /// head, which for GQA is all of it.
    pub queries: &'a Buffer,
    /// For MLA, `[rows, count, latent]`: the part of each query that comes before the rotated end.
    pub absorbed: Option<&'a Buffer>,
    pub count: usize,
    pub kv_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Where the values start in a cache row. 0 for MLA, whose value is the first part of its key.
    pub value_column: usize,
    pub scale: f32,
}

pub fn launch_attention(
    device: &Device,
    partials: &mut Allocation,
    heads: Heads,
    rope: &Rope<Cuda>,
    batch: &Batch<Cuda>,
    cache: &KvCache,
    out: &mut Buffer,
) {
    let Heads { queries, count, kv_heads, key_width, value_width, value_column, .. } = heads;
    let (rows, tuning) = (queries.rows, &device.tuning);
    let longest = batch.positions.values.iter().max().map_or(0, |&last| last as usize + 1);
    let longest = batch.selection.as_ref().map_or(longest, |selection| selection.count(longest));
    let needed = longest.div_ceil(tuning.attention_chunk);
    let split = needed.next_power_of_two().max(MIN_LIVE_CHAINS).min(tuning.attention_chains);
    let live_chains = if rows <= tuning.attention_split_rows { split } else { 1 };
    let row_bytes = count * live_chains * (value_width + 2) * size_of::<f32>();
    let slab_rows = (PARTIALS_BYTES / row_bytes).clamp(1, rows.min(u16::MAX.into()));
    let arguments = AttendArguments {
        paging: paging(batch, rows, cache),
        rotation: rotation(rope, queries.width / count),
        absorbed: heads.absorbed.map_or(0, Buffer::address),
        queries: queries.address(),
        partials: if live_chains > 1 { partials.reserve(slab_rows * row_bytes) } else { 0 },
        out: out.reshape(rows, count * value_width),
        first_row: 0,
        heads: count as u32,
        kv_heads: kv_heads as u32,
        key_width: key_width as u32,
        value_width: value_width as u32,
        value_column: value_column as u32,
        chunk_tokens: tuning.attention_chunk as u32,
        chains: tuning.attention_chains as u32,
        live_chains: live_chains as u32,
        scale: heads.scale,
    };
    let columns = key_width + if value_column > 0 { value_width } else { 0 } + ATTEND_ROW_PADDING;
    let shared_bytes =
        2 * (MMA_ROWS + 2 * ATTEND_TOKENS) * columns + 4 * MMA_ROWS * ATTEND_SCORE_STEP;
    let head_tiles = kv_heads * (count / kv_heads).div_ceil(MMA_ROWS);
    for first_row in (0..rows).step_by(slab_rows) {
        let (arguments, rows) = (
            AttendArguments { first_row: first_row as u32, ..arguments },
            slab_rows.min(rows - first_row),
        );
        let attend = Launch::new(
            Kernel::Attend,
            [live_chains, head_tiles, rows],
            ATTEND_THREADS,
            shared_bytes,
        );
        let merge =
            Launch::new(Kernel::MergeChains, [count, rows, 1], value_width, 8 * live_chains);
        // With one live chain, `attend` writes the output itself, and `merge` is left out.
        // SAFETY: the widths passed `check_needs`, a split context has no more chains than the
        // grid, and the batch's tables name pages of the KV cache.
        [attend, merge]
            .into_iter()
            .take(live_chains)
            .for_each(|launch| unsafe { device.queue().push(launch, &arguments) });
    }
}
