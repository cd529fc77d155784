//! Cuts matrix products into work for the threads.
//!
//! The rows of activations are cut into *bands* that fit in the L2 cache, and a band into the
//! kernel's *tiles*. A band's product with one matrix is cut by outputs into *units* of a few panels,
//! and a thread claims a run of units at a time. Matrices with the same input and packing share their
//! prepared activations. No choice made here changes a result.

use std::{iter, ops::Range, ptr};

use super::{
    kernels::{Gemm, Kernels, MAX_TILE_ROWS, Packed, even_runs},
    matmul_input::Input,
};
use crate::backend::{host::Rows, scratch::Scratch};

/// Most rows in a band, so that its activations stay in the L2 cache.
const MAX_BAND_ROWS: usize = 192;
const MIN_BAND_ROWS: usize = 4;
/// The limit on the bytes of quantised weights in one call of a kernel, if the band has several tiles.
/// Each tile rereads the weights, so they must fit in the L2 cache.
const REUSED_BYTES: usize = 256 << 10;
/// Bounds on the bytes of weights in a unit and in a run. Long runs read memory fastest.
const MIN_UNIT_BYTES: usize = 24 << 10;
const MAX_RUN_BYTES: usize = 2 << 20;
/// About this many streams of reads in all saturate the memory, so with many threads each needs fewer.
/// Its units can then be smaller, which lets the threads finish together.
const SATURATING_STREAMS: usize = 16;

/// An input times a stack of matrices: a single one, or one for each expert or head.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    pub input: &'a Input<'a>,
    pub stack: &'a Packed,
}

/// The work of the current `Matmul`s. Its memory is reused for the next.
#[derive(Default)]
pub struct MatmulPlan {
    /// The tiles to prepare. A row that is read in place has none.
    pub tiles: Vec<Band>,
    pub bands: Vec<Band>,
    pub products: Products,
    /// The activations, tile after tile, as `Gemm::prepare` writes them.
    pub prepared: Scratch<u32>,
    /// For each matmul that has a LoRA adapter, its input in the adapter's low rank.
    pub reduced: Vec<Rows>,
}

/// A band or a tile: rows of activations for one `matrix` of one `matmul`. Later matmuls with the same input
/// and packing reuse them, as `up` reuses those of `gate`.
pub struct Band {
    pub matmul: usize,
    pub matrix: usize,
    /// Numbered as in the output.
    pub rows: Range<usize>,
    /// Whether the rows take the kernel for bulk rows.
    pub is_bulk: bool,
    /// Where the rows lie in `prepared`. Empty for one row that the kernel reads in place.
    pub words: Range<usize>,
}

impl Band {
    /// One row of the input's `x`.
    pub fn activations<'a>(&self, matmuls: &[Matmul<'a>], row: usize) -> &'a [f32] {
        let Matmul { input, stack } = matmuls[self.matmul];
        &input.part_of(input.x, self.matrix, row)[..stack.inputs]
    }

    pub fn gemm(&self, matmuls: &[Matmul], kernels: &dyn Kernels) -> Box<dyn Gemm> {
        let packing = matmuls[self.matmul].stack.packing;
        self.is_bulk
            .then(|| kernels.bulk_gemm(packing))
            .flatten()
            .unwrap_or_else(|| kernels.gemm(packing))
    }
}

/// One band times its matrix of one `matmul`.
pub struct Product {
    pub matmul: usize,
    pub band: usize,
    /// Units are numbered through all products.
    units: Range<usize>,
    unit_outputs: usize,
    /// The most units for one call of the kernel.
    call_units: usize,
}

#[derive(Default)]
pub struct Products {
    pub list: Vec<Product>,
    /// The most units that a thread may claim at a time.
    pub longest_run: usize,
}

impl Products {
    pub fn units(&self) -> usize {
        self.list.last().map_or(0, |product| product.units.end)
    }

    /// The calls of a kernel that a run of `units` takes: each one's product, and its outputs.
    pub fn calls(
        &self,
        units: Range<usize>,
        matmuls: &[Matmul],
    ) -> impl Iterator<Item = (&Product, Range<usize>)> {
        let Range { start, end } = units;
        let first = self.list.partition_point(|product| product.units.end <= start);
        let products = self.list[first..].iter();
        products.take_while(move |product| product.units.start < end).flat_map(move |product| {
            let output = |unit: usize| {
                let output = unit.saturating_sub(product.units.start) * product.unit_outputs;
                output.min(matmuls[product.matmul].stack.outputs)
            };
            let (end, len) = (output(end), product.call_units * product.unit_outputs);
            (output(start)..end)
                .step_by(len)
                .map(move |first| (product, first..end.min(first + len)))
        })
    }
}

/// The first of `matmuls` that has the same input and packing as number `own`.
pub fn first_alike(matmuls: &[Matmul], own: usize) -> usize {
    let Matmul { input, stack } = matmuls[own];
    let is_alike =
        |other: &Matmul| ptr::eq(other.input, input) && other.stack.packing == stack.packing;
    matmuls.iter().position(is_alike).unwrap_or(own)
}

/// Cuts `rows` wherever their kind changes. `is_bulk` has an entry for each row, or none.
fn runs_of_one_kind(
    mut rows: Range<usize>,
    is_bulk: &[bool],
) -> impl Iterator<Item = (Range<usize>, bool)> {
    iter::from_fn(move || {
        let first = rows.clone().next()?;
        let kinds = is_bulk.get(rows.clone()).unwrap_or_default();
        rows.start += kinds.iter().position(|&kind| kind != kinds[0]).unwrap_or(rows.len());
        Some((first..rows.start, kinds.first() == Some(&true)))
    })
}

impl MatmulPlan {
    /// Fills `bands` and `tiles`.
    pub fn cut_rows(&mut self, matmuls: &[Matmul], threads: usize, kernels: &dyn Kernels) {
        self.tiles.clear();
        self.bands.clear();
        // A matrix with few outputs, such as a router, can be shared among threads only by rows.
        let units = |stack: &Packed| stack.count * stack.outputs.div_ceil(4 * stack.lanes);
        let widest = matmuls.iter().map(|matmul| units(matmul.stack)).fold(1, usize::max);
        let fewest_bands = (4 * threads).div_ceil(widest);
        for matmul in (0..matmuls.len()).filter(|&own| first_alike(matmuls, own) == own) {
            let Matmul { input, stack } = matmuls[matmul];
            let is_bulk =
                if kernels.bulk_gemm(stack.packing).is_some() { input.is_bulk } else { &[] };
            let reads_in_place = input.up.is_none()
                && matmuls.iter().all(|matmul| matmul.stack.adapter.is_none())
                && kernels.gemm(stack.packing).reads_lone_row_in_place();
            for matrix in 0..stack.count {
                let all_rows = input.output_rows(matrix);
                for (rows, is_bulk) in runs_of_one_kind(all_rows.clone(), is_bulk) {
                    let band = Band { matmul, matrix, rows, is_bulk, words: 0..0 };
                    if band.rows.len() == 1 && reads_in_place && !is_bulk {
                        self.bands.push(band);
                        continue;
                    }
                    let most_rows = all_rows.len().div_ceil(fewest_bands);
                    for rows in even_runs(band.rows, most_rows.clamp(MIN_BAND_ROWS, MAX_BAND_ROWS))
                    {
                        self.add_with_tiles(Band { rows, words: 0..0, ..band }, matmuls, kernels);
                    }
                }
            }
        }
        self.prepared.reserve(self.prepared_words());
    }

    fn prepared_words(&self) -> usize {
        self.tiles.last().map_or(0, |tile| tile.words.end)
    }

    fn add_with_tiles(&mut self, band: Band, matmuls: &[Matmul], kernels: &dyn Kernels) {
        let (gemm, start) = (band.gemm(matmuls, kernels), self.prepared_words());
        let row_words = gemm.row_words(matmuls[band.matmul].stack.inputs);
        let word = |row: usize| start + (row - band.rows.start) * row_words;
        for rows in even_runs(band.rows.clone(), gemm.tile_rows(band.rows.len())) {
            self.tiles.push(Band { words: word(rows.start)..word(rows.end), rows, ..band });
        }
        self.bands.push(Band { words: start..self.prepared_words(), ..band });
    }

    /// Fills `products` from the bands.
    pub fn cut_outputs(&mut self, matmuls: &[Matmul], threads: usize, kernels: &dyn Kernels) {
        let Self { bands, products, .. } = self;
        products.list.clear();
        products.longest_run = usize::MAX;
        let mut first_band = 0;
        // Deciding a unit's size takes divisions, so it is done once for a run of similar bands.
        let kind = |band: &Band| (band.matmul, band.rows.len(), band.is_bulk);
        for similar in bands.chunk_by(|a, b| kind(a) == kind(b)) {
            let (band, numbers) = (&similar[0], first_band..first_band + similar.len());
            first_band = numbers.end;
            for matmul in (0..matmuls.len()).filter(|&i| first_alike(matmuls, i) == band.matmul) {
                let (stack, rows) = (matmuls[matmul].stack, band.rows.len());
                let at_once = band.gemm(matmuls, kernels).panels_at_once(rows, stack.read_order);
                let panels = unit_panels(stack, at_once, rows, threads);
                let unit_bytes = panels * stack.panel_bytes;
                let units_in = |bytes: usize| (bytes / unit_bytes).max(1);
                // A lone row's units can be narrower than its kernel, whose width is a power of two.
                let longest_run = match rows {
                    1 => 1 << units_in(MAX_RUN_BYTES).ilog2(),
                    _ => units_in(MAX_RUN_BYTES),
                };
                products.longest_run = products.longest_run.min(longest_run);
                let is_reused = rows > MAX_TILE_ROWS && stack.is_quantized();
                let call_units = if is_reused { units_in(REUSED_BYTES) } else { longest_run };
                let unit_outputs = panels * stack.lanes;
                let count = stack.outputs.div_ceil(unit_outputs);
                for band in numbers.clone() {
                    let units = products.units()..products.units() + count;
                    products.list.push(Product { matmul, band, units, unit_outputs, call_units });
                }
            }
        }
    }
}

/// How many panels a unit has, if the kernel is fastest with `at_once`.
fn unit_panels(stack: &Packed, at_once: usize, rows: usize, threads: usize) -> usize {
    let streams = if rows == 1 { SATURATING_STREAMS / threads } else { at_once };
    let fewest = MIN_UNIT_BYTES.div_ceil(stack.panel_bytes);
    at_once.min(streams).max(fewest).next_power_of_two()
}
