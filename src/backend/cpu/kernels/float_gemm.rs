//! The product of float weights with f32 activations. A prepared tile is `[columns / 4, rows, 4]`.
//!
//! The inner loop is one FMA for each vector of weights and each row, with the activation broadcast
//! and the sums in registers. Below about four rows it is bound by memory bandwidth, and above by
//! the FMAs.
//!
//! With few rows, weights are converted to f32 in that loop. With many, a *strip* of weights is
//! converted first, and stays in the L1 cache while all tiles use it.
#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::{array::from_fn, ops::Range};

use super::{
    float_layouts::{F32, FLOAT_BLOCK, FloatLayout},
    gemm::{Gemm, even_runs},
    lanes::{load, store},
    packed::Panels,
    panel::{BlockReader, CACHE_LINE, Palette},
    read_order::ReadOrder,
};
use crate::backend::cpu::{
    simd::{MAX_LANES, Simd},
    view::MatrixView,
};

/// With more rows than this, weights are converted in strips.
const MAX_DIRECT_ROWS: usize = 16;
/// A strip is this many columns of two panels.
const STRIP_COLUMNS: usize = 256;

#[repr(align(64))]
struct Strip([f32; 2 * STRIP_COLUMNS * MAX_LANES]);

pub struct FloatGemm<S, L>(pub S, pub L);

impl<S: Simd, L: FloatLayout> Gemm for FloatGemm<S, L> {
    fn tile_rows(&self, rows: usize) -> usize {
        match S::REGISTERS {
            ..16 => 4,
            16 if rows > MAX_DIRECT_ROWS => 6,
            _ => 8,
        }
    }

    fn row_words(&self, columns: usize) -> usize {
        columns
    }

    fn reads_lone_row_in_place(&self) -> bool {
        true
    }

    fn panels_at_once(&self, rows: usize, read_order: ReadOrder) -> usize {
        if rows == 1 && read_order == ReadOrder::MultiStream && S::REGISTERS <= 16 { 4 } else { 2 }
    }

    fn prepare(&self, rows: &[&[f32]], _: &[bool], tile: &mut [u32]) {
        if let [row] = rows {
            return tile.copy_from_slice(bytemuck::cast_slice(row));
        }
        let blocks: &mut [[f32; FLOAT_BLOCK]] = bytemuck::cast_slice_mut(tile);
        for (block, out) in blocks.chunks_exact_mut(rows.len()).enumerate() {
            out.iter_mut().zip(rows).for_each(|(out, row)| *out = row.as_chunks().0[block]);
        }
    }

    fn multiply(&self, weights: Panels, prepared: &[u32], mut out: MatrixView) {
        let (x, inputs) = (bytemuck::cast_slice::<_, f32>(prepared), weights.matrix.inputs);
        let tiles = even_runs(0..out.rows(), self.tile_rows(out.rows()));
        let outliers = weights.outliers(self.0);
        if out.rows() > MAX_DIRECT_ROWS {
            self.multiply_widened(weights, x, &Vec::from_iter(tiles.clone()), &mut out);
        } else {
            for rows in tiles.clone() {
                let x = &x[rows.start * inputs..rows.end * inputs];
                self.multiply_tile(weights, x, true, &mut out.rows_mut(rows));
            }
        }
        // Only `SlimBf16` has outliers: the weights that it stored as zero.
        for rows in tiles {
            for (output, column, weight) in outliers.clone() {
                let block = rows.start * inputs + column / FLOAT_BLOCK * rows.len() * FLOAT_BLOCK;
                let x = x[block + column % FLOAT_BLOCK..].iter().step_by(FLOAT_BLOCK);
                rows.clone().zip(x).for_each(|(row, x)| out.row_mut(row)[output] += weight * x);
            }
        }
    }

    /// With few inputs, the traffic to `out` takes the time, so each tile goes along its rows in order.
    fn multiply_add(&self, weights: Panels, prepared: &[u32], mut out: MatrixView) {
        let (x, inputs) = (bytemuck::cast_slice::<_, f32>(prepared), weights.matrix.inputs);
        for rows in even_runs(0..out.rows(), self.tile_rows(out.rows())) {
            let x = &x[rows.start * inputs..rows.end * inputs];
            self.multiply_tile(weights, x, false, &mut out.rows_mut(rows));
        }
    }
}

impl<S: Simd, L: FloatLayout> FloatGemm<S, L> {
    /// The path for few rows. It multiplies as many panels at once as it can, while keeping
    /// registers free to convert weights to f32. Even `ReadOrder::Sequential` gets two if it can, to
    /// hide FMA latency. AVX-512 gets no more than two, since with four the compiler does not
    /// unroll the inner loop.
    fn multiply_tile(&self, weights: Panels, x: &[f32], is_first: bool, out: &mut MatrixView) {
        let is_multi_stream = weights.matrix.read_order == ReadOrder::MultiStream;
        match (out.rows(), S::REGISTERS > 16) {
            (1, false) if is_multi_stream && weights.count > 2 => {
                self.sweep::<4, 1>(weights, x, is_first, out)
            }
            (1, _) if weights.count == 1 => self.sweep::<1, 1>(weights, x, is_first, out),
            (1, _) => self.sweep::<2, 1>(weights, x, is_first, out),
            (2, _) => self.sweep::<2, 2>(weights, x, is_first, out),
            (3, _) => self.sweep::<2, 3>(weights, x, is_first, out),
            (4, _) => self.sweep::<2, 4>(weights, x, is_first, out),
            (5, true) => self.sweep::<2, 5>(weights, x, is_first, out),
            (6, true) => self.sweep::<2, 6>(weights, x, is_first, out),
            (7, true) => self.sweep::<2, 7>(weights, x, is_first, out),
            (_, true) => self.sweep::<2, 8>(weights, x, is_first, out),
            (5, false) => self.sweep::<1, 5>(weights, x, is_first, out),
            (6, false) => self.sweep::<1, 6>(weights, x, is_first, out),
            (7, false) => self.sweep::<1, 7>(weights, x, is_first, out),
            (_, false) => self.sweep::<1, 8>(weights, x, is_first, out),
        }
    }

    fn sweep<const PANELS: usize, const ROWS: usize>(
        &self,
        weights: Panels,
        x: &[f32],
        is_first: bool,
        out: &mut MatrixView,
    ) {
        let (palette, prefetch_bytes) =
            (&weights.matrix.palette, weights.matrix.read_order.prefetch_bytes(PANELS, ROWS));
        for (i, in_streams) in weights.in_streams::<PANELS>().enumerate() {
            // Streams may go over the last panel twice, which would add it twice.
            let indices =
                if is_first { in_streams } else { from_fn(|p| weights.clamp(i * PANELS + p)) };
            let panels = indices.map(|index| weights.panel(index));
            let tile = Tile { panels, indices, palette, prefetch_bytes, x, is_first };
            tile.add::<S, L, ROWS>(self.0, out);
        }
    }

    /// The path for many rows. While the tiles use one strip, each prefetches a share of the next.
    fn multiply_widened(
        &self,
        weights: Panels,
        x: &[f32],
        tiles: &[Range<usize>],
        out: &mut MatrixView,
    ) {
        let (inputs, mut strip) = (weights.matrix.inputs, Strip([0.0; _]));
        for start in (0..inputs).step_by(STRIP_COLUMNS) {
            let columns = start..inputs.min(start + STRIP_COLUMNS);
            let len = columns.len() * S::LANES;
            for indices in weights.in_pairs() {
                for (&index, out) in indices.iter().zip(strip.0.chunks_exact_mut(len)) {
                    self.widen(weights.panel(index), &weights.matrix.palette, start, out);
                }
                let panels = from_fn(|p| bytemuck::cast_slice(&strip.0[p * len..][..len]));
                let bytes = |column: usize| column / L::COLUMNS * L::BYTES * S::LANES;
                let next = |index: usize| {
                    &weights.panel(weights.clamp(index + 2))[bytes(start)..bytes(columns.end)]
                };
                let mut next_strip =
                    indices.into_iter().flat_map(|index| next(index).chunks(CACHE_LINE));
                let lines = (2 * bytes(columns.len())).div_ceil(CACHE_LINE * tiles.len());
                for rows in tiles {
                    next_strip.by_ref().take(lines).for_each(|line| self.0.prefetch(line.as_ptr()));
                    let x = &x[rows.start * inputs + start * rows.len()..]
                        [..columns.len() * rows.len()];
                    let tile = Tile {
                        panels,
                        indices,
                        palette: &[0; _],
                        prefetch_bytes: 0,
                        x,
                        is_first: start == 0,
                    };
                    tile.add_widened(self.0, &mut out.rows_mut(rows.clone()));
                }
            }
        }
    }

    /// Converts a panel's columns from `first_column` on, until `out`, `[columns, lanes]`, is full.
    fn widen(&self, panel: &[u8], palette: &Palette, first_column: usize, out: &mut [f32]) {
        let (s, block_bytes) = (self.0, L::BYTES * S::LANES);
        let blocks = panel[first_column / L::COLUMNS * block_bytes..].chunks_exact(block_bytes);
        s.vectorize(
            #[inline(always)]
            || {
                for (block, out) in blocks.zip(out.chunks_exact_mut(L::COLUMNS * S::LANES)) {
                    let reader = BlockReader::of(s, block);
                    for column in 0..L::COLUMNS {
                        store(s, L::weights(reader, column, palette), column, out);
                    }
                }
            },
        );
    }
}

/// The micro-kernel's operands: a run of columns of a few panels, and of a few rows in `x`.
struct Tile<'a, const PANELS: usize> {
    panels: [&'a [u8]; PANELS],
    /// Each panel's number, which says where in a row its outputs go.
    indices: [usize; PANELS],
    palette: &'a Palette,
    prefetch_bytes: usize,
    x: &'a [f32],
    /// Whether the sums start from zero. Otherwise they continue from what is in the output.
    is_first: bool,
}

impl Tile<'_, 2> {
    fn add_widened<S: Simd>(&self, s: S, out: &mut MatrixView) {
        match out.rows() {
            3 => self.add::<S, F32, 3>(s, out),
            4 => self.add::<S, F32, 4>(s, out),
            5 => self.add::<S, F32, 5>(s, out),
            6 => self.add::<S, F32, 6>(s, out),
            7 => self.add::<S, F32, 7>(s, out),
            _ => self.add::<S, F32, 8>(s, out),
        }
    }
}

impl<const PANELS: usize> Tile<'_, PANELS> {
    fn add<S: Simd, L: FloatLayout, const ROWS: usize>(&self, s: S, out: &mut MatrixView) {
        s.vectorize(
            #[inline(always)]
            || {
                let blocks =
                    self.x.as_chunks().0.as_chunks().0.chunks_exact(L::COLUMNS / FLOAT_BLOCK);
                let block_bytes = L::BYTES * S::LANES;
                assert!(self.panels.iter().all(|panel| panel.len() == blocks.len() * block_bytes));
                assert_eq!(out.rows(), ROWS);
                let mut sums = [[s.splat(0.0); ROWS]; PANELS];
                for r in 0..if self.is_first { 0 } else { ROWS } {
                    for p in 0..PANELS {
                        sums[p][r] = load(s, self.indices[p], out.row_mut(r));
                    }
                }
                for (block, x) in blocks.enumerate() {
                    // SAFETY: the panels' lengths were checked above.
                    let readers = self.panels.map(|panel| unsafe {
                        BlockReader::of_block(s, panel, block, block_bytes)
                    });
                    for part in 0..L::COLUMNS / FLOAT_BLOCK {
                        self.add_columns::<S, L, ROWS>(readers, part, &x[part], &mut sums);
                    }
                }
                for r in 0..ROWS {
                    for p in 0..PANELS {
                        store(s, sums[p][r], self.indices[p], out.row_mut(r));
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn add_columns<S: Simd, L: FloatLayout, const ROWS: usize>(
        &self,
        readers: [BlockReader<S>; PANELS],
        part: usize,
        x: &[[f32; FLOAT_BLOCK]; ROWS],
        sums: &mut [[S::Floats; ROWS]; PANELS],
    ) {
        let s = readers[0].simd;
        for column in 0..FLOAT_BLOCK {
            let mut weights = [s.splat(0.0); PANELS];
            for p in 0..PANELS {
                if column == 0 {
                    readers[p].prefetch_beyond(part, L::COLUMNS / FLOAT_BLOCK, self.prefetch_bytes);
                }
                weights[p] = L::weights(readers[p], part * FLOAT_BLOCK + column, self.palette);
            }
            for r in 0..ROWS {
                for p in 0..PANELS {
                    sums[p][r] = s.mul_add(weights[p], s.splat(x[r][column]), sums[p][r]);
                }
            }
        }
    }
}
