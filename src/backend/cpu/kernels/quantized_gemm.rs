//! The product of quantised weights with int8 activations. A prepared tile is a [`Q8Tile`].
//!
//! Each group of 32 columns is an exact integer dot product, which is then scaled into an f32 sum.
//! A group's codes are unpacked into registers once, and used for all rows of the tile. With one or
//! two rows, the kernel is bound by memory bandwidth. With more rows, it is bound by the int8
//! multiplies.

use super::{
    activations::{Q8Block, Rounding},
    gemm::{Gemm, MAX_TILE_ROWS, even_runs},
    lanes::store,
    packed::Panels,
    panel::{BlockReader, Palette},
    q8_tile::Q8Tile,
    quantized_layouts::{Codes, Factors, LOW_BITS, QuantizedLayout, bias},
    read_order::ReadOrder,
};
use crate::backend::cpu::{
    simd::{ByteProduct, Simd},
    view::MatrixView,
};

pub struct QuantizedGemm<S, L>(pub S, pub L);

impl<S: Simd, L: QuantizedLayout> Gemm for QuantizedGemm<S, L> {
    fn tile_rows(&self, _: usize) -> usize {
        MAX_TILE_ROWS
    }

    fn row_words(&self, columns: usize) -> usize {
        Q8Tile::row_words(columns)
    }

    fn panels_at_once(&self, rows: usize, read_order: ReadOrder) -> usize {
        match (read_order, rows) {
            _ if L::IS_BOUND_BY_UNPACKING => 1,
            (ReadOrder::MultiStream, 1) => 8,
            (ReadOrder::MultiStream, _) => 4,
            (ReadOrder::Sequential { .. }, _) => 1,
        }
    }

    fn prepare(&self, rows: &[&[f32]], is_bulk: &[bool], tile: &mut [u32]) {
        self.0.vectorize(
            #[inline(always)]
            || Q8Tile::write(tile, rows, is_bulk, L::STEP_ORDER, Self::rounding()),
        );
    }

    fn multiply(&self, weights: Panels, prepared: &[u32], mut out: MatrixView) {
        let (columns, row_words) = (weights.matrix.inputs, self.row_words(weights.matrix.inputs));
        for rows in even_runs(0..out.rows(), MAX_TILE_ROWS) {
            let words = &prepared[rows.start * row_words..rows.end * row_words];
            let (x, out) = (Q8Tile::read(words, rows.len(), columns), out.rows_mut(rows));
            match (weights.matrix.read_order, out.rows(), weights.count) {
                // The portable kernel is slow in any order, and more variants would slow the build.
                _ if const { !S::SHUFFLES_BYTES } => {
                    self.sweep::<1, MAX_TILE_ROWS>(weights, x, out)
                }
                // One row is bound by memory alone, and gains from more streams.
                (ReadOrder::MultiStream, 1, 5..) if const { !L::IS_BOUND_BY_UNPACKING } => {
                    self.sweep::<8, 1>(weights, x, out)
                }
                (ReadOrder::MultiStream, _, 3..) if const { !L::IS_BOUND_BY_UNPACKING } => {
                    self.sweep::<4, MAX_TILE_ROWS>(weights, x, out)
                }
                (_, 1, _) => self.sweep::<1, 1>(weights, x, out),
                _ => self.sweep::<1, MAX_TILE_ROWS>(weights, x, out),
            }
        }
    }
}

impl<S: Simd, L: QuantizedLayout> QuantizedGemm<S, L> {
    /// Multiplies one tile by all of `weights`, `PANELS` panels at a time.
    fn sweep<const PANELS: usize, const MAX_ROWS: usize>(
        &self,
        weights: Panels,
        x: Q8Tile,
        mut out: MatrixView,
    ) {
        let s = self.0;
        s.vectorize(
            #[inline(always)]
            || {
                let rows = out.rows().clamp(1, MAX_ROWS);
                let levels = weights
                    .matrix
                    .palette
                    .map(|level| level.wrapping_add_unsigned(Self::rounding().zero));
                let mut sums = [[s.splat(0.0); PANELS]; MAX_ROWS];
                for indices in weights.in_streams::<PANELS>() {
                    let panels = indices.map(|index| weights.panel(index));
                    self.add_panels(
                        panels,
                        &levels,
                        weights.matrix.read_order.prefetch_bytes(PANELS, rows),
                        x,
                        &mut sums[..rows],
                    );
                    for (row, sums) in sums[..rows].iter_mut().enumerate() {
                        for (sums, index) in sums.iter_mut().zip(indices) {
                            store(s, *sums, index, out.row_mut(row));
                            *sums = s.splat(0.0);
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn rounding() -> Rounding {
        let zero = match L::CODES {
            Codes::Small { zero, .. } => zero,
            Codes::Bytes if S::PRODUCT != ByteProduct::Unsigned => 0,
            Codes::Bytes | Codes::Levels => bias::<S>(),
        };
        let has_headroom = L::CODES == Codes::Levels && S::PRODUCT == ByteProduct::UnsignedIn16Bits;
        Rounding { zero, has_headroom }
    }

    /// Runs through all columns of `panels`, adding into `sums`, `[rows, PANELS]`.
    #[inline(always)]
    fn add_panels<const PANELS: usize>(
        &self,
        panels: [&[u8]; PANELS],
        levels: &Palette,
        prefetch_bytes: usize,
        x: Q8Tile,
        sums: &mut [[S::Floats; PANELS]],
    ) {
        let (s, groups, block_bytes) = (self.0, L::COLUMNS / Q8Block::LEN, L::BYTES * S::LANES);
        let (rows, blocks) = (sums.len(), x.blocks.chunks_exact(groups * sums.len()));
        let mut later = x.remainders;
        assert!(panels.iter().all(|panel| panel.len() == blocks.len() * block_bytes));
        for (block, x) in blocks.enumerate() {
            for group in 0..groups {
                let (x, at) = (&x[group * rows..][..rows], (block * groups + group) as u32);
                let due = later;
                for (p, panel) in panels.iter().enumerate() {
                    // SAFETY: the panels' lengths were checked above.
                    let reader = unsafe { BlockReader::of_block(s, panel, block, block_bytes) };
                    reader.prefetch_beyond(group, groups, prefetch_bytes);
                    let (codes, factors) =
                        (self.codes(reader, group, levels), L::factors(reader, group));
                    for (sums, x) in sums.iter_mut().zip(x) {
                        sums[p] = self.add_group(sums[p], &codes, factors, x);
                    }
                    later = due;
                    while let [remainder, rest @ ..] = later
                        && remainder.group == at
                    {
                        // The `min` changes nothing, but lets a lone row's sums stay in registers.
                        let sum = &mut sums[(remainder.row as usize).min(rows - 1)][p];
                        *sum = self.add_group(*sum, &codes, factors, &remainder.block);
                        later = rest;
                    }
                }
            }
        }
    }

    /// A group's eight quads, as the bytes that the instruction set multiplies.
    #[inline(always)]
    fn codes(&self, reader: BlockReader<S>, group: usize, levels: &Palette) -> [S::Words; 8] {
        let (s, mut codes) = (self.0, L::quads(reader, group));
        for quad in &mut codes {
            *quad = match (L::CODES, S::PRODUCT) {
                _ if L::HAS_TABLE => s.look_up(levels, *quad),
                (Codes::Bytes, ByteProduct::Unsigned) => s.xor(*quad, s.splat_word(128 * LOW_BITS)),
                _ => *quad,
            };
        }
        codes
    }

    #[inline(always)]
    fn add_group(
        &self,
        sum: S::Floats,
        codes: &[S::Words; 8],
        factors: Factors<S::Floats>,
        x: &Q8Block,
    ) -> S::Floats {
        let s = self.0;
        let sum = match factors.offset {
            Some(offset) => s.mul_add(offset, s.splat(x.minus_sum), sum),
            None => sum,
        };
        let sum = match factors.extra_offset {
            Some(offset) => s.mul_add(offset, s.splat(x.minus_second_sum), sum),
            None => sum,
        };
        let Some(second_scale) = factors.second_scale else {
            let dot = self.dot(x.start, codes, &x.quads);
            return s.mul_add(dot, s.mul(factors.scale, s.splat(x.scale)), sum);
        };
        let first = self.dot(x.half_starts[0], &codes[..4], &x.quads[..4]);
        let second = self.dot(x.half_starts[1], &codes[4..], &x.quads[4..]);
        s.mul_add(
            s.mul_add(second, second_scale, s.mul(first, factors.scale)),
            s.splat(x.scale),
            sum,
        )
    }

    /// The integer dot product, as a float. Without VNNI, x86 sums products in 16 bits, so the
    /// quads are passed to `Simd::dot` in runs that are too short to overflow.
    #[inline(always)]
    fn dot(&self, start: i32, codes: &[S::Words], x: &[u32]) -> S::Floats {
        let s = self.0;
        let mut sums = s.splat_word(if Self::rounding().zero == 0 { 0 } else { start as u32 });
        match (L::CODES, S::PRODUCT) {
            (Codes::Small { largest, .. }, ByteProduct::UnsignedIn16Bits) => {
                let run = codes.len().min(128 / (usize::from(largest) + 1));
                for first in 0..codes.len() / run {
                    sums = s.dot(sums, &codes[first * run..][..run], &x[first * run..][..run]);
                }
            }
            (Codes::Levels, ByteProduct::UnsignedIn16Bits) => {
                for i in 0..4 {
                    sums = s.dot(sums, &[codes[i], codes[i + 4]], &[x[i], x[i + 4]]);
                }
            }

            (Codes::Bytes, ByteProduct::UnsignedIn16Bits) => sums = s.dot_signed(sums, codes, x),
            _ => sums = s.dot(sums, codes, x),
        }
        s.convert(sums)
    }
}
