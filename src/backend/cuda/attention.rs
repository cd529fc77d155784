//! Launches attention, for MLA and GQA. `kernels/attention.cu` explains row tiles and chains.

use std::{ops::Range, sync::Arc};

use bytemuck::Zeroable;

use super::{
    allocation::Allocation,
    arguments::*,
    buffer::{Buffer, Index, Vector, View},
    device::Device,
    kernel::{ATTEND_SHAPES, Kernel},
    positions::{paging_from, reach, rotation},
    queue::Launch,
};
use crate::backend::{
    memory::Memory,
    operands::{Batch, QueryGain, Rope},
};

/// Bounds the scratch memory for the chains' results. Rows are launched in slabs that fit in it.
pub const PARTIALS_BYTES: usize = 128 << 20;
/// The grid's count of chains is rounded up to a power of two, and to at least this. So the launches
/// seldom change as a context grows, and CUDA graphs are reused.
const MIN_CHAINS: usize = 4;

/// The query heads, and the KV heads that they read.
#[derive(Clone, Copy, Default)]
pub struct Heads {
    pub count: usize,
    pub kv_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Where the values start in a cache row. 0 for MLA, whose value is the first part of its key.
    pub value_column: usize,
    pub is_q8_0: bool,
    pub scale: f32,
    pub window: Option<usize>,
    pub query_gain: Option<QueryGain>,
}

impl Heads {
    /// The narrowest variant of the kernel that they fit.
    pub fn variant(&self) -> Option<usize> {
        ATTEND_SHAPES.iter().position(|shape| {
            self.key_width <= shape.key as usize
                && self.value_width <= shape.value as usize
                && (shape.is_q8_0 == 1) == self.is_q8_0
                && (self.window.is_none() || shape.key as usize == WINDOW_KEY)
                && (shape.is_latent == 0 || self.value_column == 0)
        })
    }
}

/// Consecutive rows of a batch that attend in the same way.
#[derive(Clone)]
pub struct Run {
    pub rows: Range<usize>,
    pub is_bulk: bool,
}

/// A run of bulk rows is all of one sequence. Under sparse attention, no row counts as bulk.
pub fn runs(batch: &Batch<impl Memory<Index = Index>>, is_bulk: &[bool]) -> Vec<Run> {
    let bulk_table = |(row, &table)| {
        (batch.selection.is_none() && is_bulk.get(row) == Some(&true)).then_some(table)
    };
    let (kinds, mut end) =
        (Vec::from_iter(batch.tables.values.iter().enumerate().map(bulk_table)), 0);
    let run = |alike: &[Option<u32>]| {
        end += alike.len();
        Run { rows: end - alike.len()..end, is_bulk: alike[0].is_some() }
    };
    kinds.chunk_by(Option::eq).map(run).collect()
}

/// The queries of a run, and where its results go.
pub struct Job<'a, M: Memory> {
    pub run: Run,
    pub heads: Heads,
    /// `[batch rows, heads, head width]`, before RoPE.
    pub queries: &'a Buffer,
    /// For MLA's absorbed form, `[run rows, heads, latent]`. It replaces the part of each query that
    /// gets no RoPE.
    pub absorbed: Option<View>,
    pub rope: &'a Rope<M>,
    pub batch: &'a Batch<M>,
    /// For the batch's first row.
    pub paging: Paging,
    /// `[run rows, heads, value_width]`
    pub out: View,
}

pub struct Attention {
    device: Arc<Device>,
    /// The chains' results, or the indexer's scores.
    pub partials: Allocation,
    packed_queries: Allocation,
}

/// The rows of one launch.
pub struct Slab {
    pub arguments: AttendArguments,
    /// The most positions that one of them attends to.
    pub longest: usize,
    variant: usize,
    tiles: usize,
}

impl Attention {
    pub fn new(device: &Arc<Device>) -> Self {
        let [partials, packed_queries] = [(); 2].map(|()| Allocation::empty(device));
        Self { device: Arc::clone(device), partials, packed_queries }
    }

    pub fn run<M: Memory<Index = Index, Vector = Vector>>(&mut self, job: &Job<M>) {
        for slab in self.prepare(job) {
            slab.attend(&self.device);
            slab.merge(&self.device);
        }
    }

    /// Packs the queries, and divides the run into slabs.
    pub fn prepare<M: Memory<Index = Index, Vector = Vector>>(
        &mut self,
        job: &Job<M>,
    ) -> Vec<Slab> {
        let Job { run, heads, batch, out, .. } = job;
        assert_eq!((out.rows, out.width), (run.rows.len(), heads.count * heads.value_width));
        let variant = heads.variant().expect("the widths have passed `check_needs`");
        let packed_row_bytes = heads.count * 2 * ATTEND_SHAPES[variant].key as usize;
        let packed = self.packed_queries.reserve(run.rows.len() * packed_row_bytes);
        self.pack(job, ATTEND_SHAPES[variant].key);

        let tuning = self.device.tuning;
        let chains = |longest: usize| match run.is_bulk {
            true => 1,
            false => (longest.div_ceil(tuning.attention_chunk).next_power_of_two())
                .max(MIN_CHAINS)
                .min(tuning.attention_chains),
        };
        let partials_bytes = |rows: usize, longest: usize| {
            rows * heads.count * chains(longest) * (heads.value_width + 2) * size_of::<f32>()
        };
        let mut slabs: Vec<(Vec<Range<usize>>, usize)> = Vec::new();
        // Under sparse attention, each row has its own list of cache rows.
        let sharing = match batch.selection {
            Some(_) => 1,
            None => ATTEND_SHAPES[variant].queries as usize * heads.kv_heads / heads.count,
        };
        let fitting = PARTIALS_BYTES / partials_bytes(1, u32::MAX as usize);
        for tile in row_tiles(job, sharing.min(fitting).max(1)) {
            let positions = batch.positions.values[tile.end - 1] as usize + 1;
            let own = batch.selection.as_ref().map_or(positions, |s| s.count(positions));
            match slabs.last_mut() {
                Some((tiles, longest))
                    if tiles.len() < ATTEND_MAX_ROW_TILES
                        && partials_bytes(tile.end - tiles[0].start, own.max(*longest))
                            <= PARTIALS_BYTES =>
                {
                    *longest = own.max(*longest);
                    tiles.push(tile);
                }
                _ => slabs.push((vec![tile], own)),
            }
        }
        let bytes = |(tiles, longest): &(Vec<Range<usize>>, usize)| {
            partials_bytes(tiles.iter().map(Range::len).sum(), *longest)
        };
        let partials = self.partials.reserve(slabs.iter().map(bytes).fold(0, usize::max));

        let slab = |(tiles, longest): (Vec<Range<usize>>, usize)| {
            let (first, skipped) = (tiles[0].start, tiles[0].start - run.rows.start);
            let mut arguments = AttendArguments {
                paging: paging_from(job.paging, first),
                queries: packed + (skipped * packed_row_bytes) as u64,
                partials,
                out: out.slice(skipped..out.rows).address,
                heads: heads.count as u32,
                kv_heads: heads.kv_heads as u32,
                key_width: heads.key_width as u32,
                value_width: heads.value_width as u32,
                value_column: heads.value_column as u32,
                start: 0,
                end: i32::MAX as u32,
                window: heads.window.unwrap_or(usize::MAX).min(i32::MAX as usize / 2) as u32,
                chunk_tokens: tuning.attention_chunk as u32,
                chains: chains(longest) as u32,
                scale: heads.scale * std::f32::consts::LOG2_E,
                ..Zeroable::zeroed()
            };
            for (end, tile) in arguments.row_tiles[1..].iter_mut().zip(&tiles) {
                *end = (tile.end - first) as u32;
            }
            Slab { arguments, longest, variant, tiles: tiles.len() }
        };
        slabs.into_iter().map(slab).collect()
    }

    fn pack<M: Memory<Index = Index, Vector = Vector>>(&self, job: &Job<M>, packed_width: u32) {
        let (queries, count) = (job.queries.view().slice(job.run.rows.clone()), job.heads.count);
        let (rotation, plain) =
            (rotation(job.rope, queries.width / count), job.absorbed.unwrap_or(queries));
        let paging = paging_from(job.paging, job.run.rows.start);
        let gain = job.heads.query_gain.unwrap_or(QueryGain { beta: 0.0, period: 1 });
        let arguments = PackArguments {
            rotation,
            positions: paging.positions,
            plain: plain.address,
            queries: queries.address,
            out: self.packed_queries.address(),
            first_position: paging.first_position,
            plain_width: (job.heads.key_width - reach(job.rope)) as u32,
            plain_step: (plain.width / count) as u32,
            packed_width,
            gain_beta: gain.beta,
            gain_period: gain.period.min(i32::MAX as usize) as u32,
        };
        assert!(plain.rows == queries.rows && arguments.plain_width <= arguments.plain_step);
        let launch = Launch::new(Kernel::PackQueries, [queries.rows, count, 1], ROW_THREADS, 0);
        // SAFETY: the shapes were checked, and the packed queries were given their room.
        unsafe { self.device.queue().push(launch, &arguments) };
    }
}

/// Cuts a run into tiles of at `most` so many rows, each of one sequence.
fn row_tiles<'a, M: Memory<Index = Index>>(
    job: &'a Job<M>,
    most: usize,
) -> impl Iterator<Item = Range<usize>> + 'a {
    let Job { run, batch, .. } = job;
    let sequences = batch.tables.values[run.rows.clone()].chunk_by(u32::eq);
    sequences.flat_map(move |rows| rows.chunks(most)).scan(run.rows.start, |end, tile| {
        *end += tile.len();
        Some(*end - tile.len()..*end)
    })
}

/// The shared memory of `KvTiles` in `kernels/kv_tiles.cuh`, with the header before it.
pub fn kv_tiles_bytes(shape: AttendShape) -> usize {
    let columns = shape.key + if shape.is_latent == 1 { 0 } else { shape.value };
    HEADER_BYTES
        + 2 * shape.tokens as usize * (columns as usize + KV_TILE_PADDING) * size_of::<u16>()
}

pub fn block_threads(shape: AttendShape) -> usize {
    (shape.queries * shape.parts) as usize / MMA_ROWS * 32
}

impl Slab {
    pub fn attend(&self, device: &Device) {
        let (a, shape) = (&self.arguments, ATTEND_SHAPES[self.variant]);
        let head_tiles = a.kv_heads * (a.heads / a.kv_heads).div_ceil(shape.queries);
        let scores = if shape.parts > 1 { shape.parts * shape.queries * shape.tokens } else { 0 };
        let launch = Launch::new(
            Kernel::Attend,
            [self.tiles, a.chains as usize, head_tiles as usize],
            block_threads(shape),
            kv_tiles_bytes(shape) + scores as usize * size_of::<f32>(),
        );
        // SAFETY: `prepare` has sized the queries and the partial results for these rows, and the
        // batch's tables name pages of the KV cache.
        unsafe { device.queue().push(launch.variant(self.variant), a) };
    }

    pub fn merge(&self, device: &Device) {
        let a = &self.arguments;
        let grid = [a.row_tiles[self.tiles] as usize, a.heads as usize, 1];
        let threads = (a.value_width as usize).next_multiple_of(32);
        let launch = Launch::new(Kernel::MergeChains, grid, threads, 8 * a.chains as usize);
        // SAFETY: as above, and `prepare` has checked the output's shape.
        unsafe { device.queue().push(launch, a) };
    }
}
