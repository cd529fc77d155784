//! Cuts matrix products into tasks for the threads.
//!
//! The rows of activations are cut into *bands* that fit in the L2 cache, and a band into the
//! kernel's *tiles*. A task multiplies one band by a run of one matrix's panels. Matrices of the
//! same packing share their prepared activations. No choice made here changes a result.

use std::ops::Range;

use super::kernels::{Gemm, Kernels, MAX_TILE_ROWS, Packed, even_runs};
use crate::backend::scratch::Scratch;

/// Most rows in a task, so that its activations stay in the L2 cache.
const MAX_BAND_ROWS: usize = 192;
const MIN_BAND_ROWS: usize = 4;
/// The limit on a task's bytes of quantised weights, if it has several tiles. Each tile rereads the
/// weights, so they must fit in the L2 cache.
const REUSED_BYTES: usize = 256 << 10;
/// The least and most bytes of weights in any other task. Long runs read memory fastest, but tasks
/// shrink towards the end of a product, so that the threads finish together.
const STREAMED_BYTES: Range<usize> = 32 << 10..2 << 20;
/// A task takes one part in this many of a thread's share of what is left. So a thread that is three
/// times as slow as the others, such as an efficiency core, does not hold them up.
const TASKS_PER_THREAD: usize = 3;

/// The tasks of the current product. Their memory is reused for the next.
#[derive(Default)]
pub struct MatmulPlan {
    pub tiles: Vec<Band>,
    pub bands: Vec<Band>,
    pub tasks: Vec<MatmulTask>,
    /// The activations, tile after tile, as `Gemm::prepare` writes them.
    pub prepared: Scratch<u32>,
}

/// A band or a tile: rows of activations to multiply by matrix number `group` (an expert or a head)
/// of `stack`. Later stacks with the same packing reuse them, as `up` reuses those of `gate`.
pub struct Band {
    pub stack: usize,
    pub group: usize,
    pub rows: Range<usize>,
    /// Whether the rows take the kernel for bulk rows.
    pub is_bulk: bool,
    /// Where the rows lie in `prepared`.
    pub words: Range<usize>,
}

impl Band {
    pub fn gemm(&self, stacks: &[&Packed], kernels: &dyn Kernels) -> Box<dyn Gemm> {
        let packing = stacks[self.stack].packing;
        self.is_bulk
            .then(|| kernels.bulk_gemm(packing))
            .flatten()
            .unwrap_or_else(|| kernels.gemm(packing))
    }
}

pub struct MatmulTask {
    pub stack: usize,
    pub band: usize,
    pub outputs: Range<usize>,
}

/// The first of `stacks` that has the same packing as `stacks[stack]`.
fn first_alike(stacks: &[&Packed], stack: usize) -> usize {
    (0..stack).find(|&other| stacks[other].packing == stacks[stack].packing).unwrap_or(stack)
}

impl MatmulPlan {
    /// Fills `bands` and `tiles`. `rows_of(i)` gives the rows that matrix `i` of each stack
    /// multiplies. `is_bulk` has an entry for each row, or none.
    pub fn cut_rows(
        &mut self,
        stacks: &[&Packed],
        threads: usize,
        rows_of: impl Fn(usize) -> Range<usize>,
        is_bulk: &[bool],
        kernels: &dyn Kernels,
    ) {
        self.tiles.clear();
        self.bands.clear();
        // A matrix with few outputs, such as a router, can be shared among threads only by rows.
        let widest = stacks.iter().map(|s| s.count * s.outputs.div_ceil(4 * s.lanes)).max();
        let fewest_bands = (4 * threads).div_ceil(widest.unwrap_or(0).max(1));
        let mut used = 0;
        for stack in (0..stacks.len()).filter(|&stack| first_alike(stacks, stack) == stack) {
            let has_kinds =
                is_bulk.contains(&true) && kernels.bulk_gemm(stacks[stack].packing).is_some();
            for group in 0..stacks[stack].count {
                let (mut rest, band_rows) =
                    (rows_of(group), rows_of(group).len().div_ceil(fewest_bands));
                while let Some(first) = rest.clone().next() {
                    let changes = |&row: &usize| is_bulk[row] != is_bulk[first];
                    rest.start = if has_kinds {
                        rest.clone().find(changes).unwrap_or(rest.end)
                    } else {
                        rest.end
                    };
                    for rows in
                        even_runs(first..rest.start, band_rows.clamp(MIN_BAND_ROWS, MAX_BAND_ROWS))
                    {
                        let band = Band {
                            stack,
                            group,
                            rows,
                            is_bulk: has_kinds && is_bulk[first],
                            words: used..used,
                        };
                        let gemm = band.gemm(stacks, kernels);
                        for rows in even_runs(band.rows.clone(), gemm.tile_rows(band.rows.len())) {
                            let words =
                                used..used + rows.len() * gemm.row_words(stacks[stack].inputs);
                            used = words.end;
                            self.tiles.push(Band { rows, words, ..band });
                        }
                        self.bands.push(Band { words: band.words.start..used, ..band });
                    }
                }
            }
        }
        self.prepared.reserve(used);
    }

    /// Fills `tasks` from the bands.
    pub fn cut_tasks(&mut self, stacks: &[&Packed], threads: usize, kernels: &dyn Kernels) {
        let Self { bands, tasks, .. } = self;
        let products = (0..bands.len()).flat_map(|band| {
            let owner = bands[band].stack;
            let users = (0..stacks.len()).filter(move |&stack| first_alike(stacks, stack) == owner);
            users.map(move |stack| (stack, band))
        });
        let bytes_of = |(stack, _): (usize, usize)| stacks[stack].bytes_for(stacks[stack].outputs);
        let mut bytes_left: usize = products.clone().map(bytes_of).sum();
        tasks.clear();
        for (stack, band) in products {
            let (matrix, mut first) = (stacks[stack], 0);
            let is_reused = bands[band].rows.len() > MAX_TILE_ROWS && matrix.is_quantized();
            let most_bytes = if is_reused { REUSED_BYTES } else { STREAMED_BYTES.end };
            let multiple = bands[band]
                .gemm(stacks, kernels)
                .panels_at_once(bands[band].rows.len(), matrix.read_order);
            while first < matrix.outputs {
                let bytes = (bytes_left / (TASKS_PER_THREAD * threads))
                    .clamp(STREAMED_BYTES.start, most_bytes);
                let panels = bytes.div_ceil(matrix.panel_bytes).next_multiple_of(multiple);
                let outputs = first..matrix.outputs.min(first + panels * matrix.lanes);
                bytes_left -= matrix.bytes_for(outputs.len());
                first = outputs.end;
                tasks.push(MatmulTask { stack, band, outputs });
            }
        }
    }
}
