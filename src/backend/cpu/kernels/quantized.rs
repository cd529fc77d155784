//! Products of quantised weights with int8 activations, prepared as `[groups, rows]`.
//!
//! A group of 32 columns is an exact integer dot product, which is then scaled into an f32 sum. Its
//! codes are unpacked into registers once, and the tile's rows pass by. One or two rows are bound by
//! memory, more by the byte multiplies.

use super::{
    Panels,
    coded::{Codes, Factors, LOW_BITS, QuantizedLayout, bias},
    fields::Fields,
    multiplier::{MAX_TILE_ROWS, Multiplier, even_runs, store},
    rounding::{Q8Block, Rounding},
    slim::Palette,
    walk::Walk,
};
use crate::backend::cpu::{
    simd::{ByteProduct, Simd},
    window::Window,
};

pub struct Quantized<S, L>(pub S, pub L);

impl<S: Simd, L: QuantizedLayout> Multiplier for Quantized<S, L> {
    fn tile_rows(&self, _: usize) -> usize {
        MAX_TILE_ROWS
    }

    fn row_words(&self, columns: usize) -> usize {
        columns / Q8Block::LEN * size_of::<Q8Block>() / size_of::<u32>()
    }

    fn prepare(&self, rows: &[&[f32]], tile: &mut [u32]) {
        let blocks: &mut [Q8Block] = bytemuck::cast_slice_mut(tile);
        self.0.vectorize(
            #[inline(always)]
            || {
                for (group, blocks) in blocks.chunks_exact_mut(rows.len()).enumerate() {
                    for (block, row) in blocks.iter_mut().zip(rows) {
                        *block = Q8Block::of(&row.as_chunks().0[group], Self::rounding());
                    }
                }
            },
        );
    }

    fn multiply(&self, weights: Panels, prepared: &[u32], mut out: Window) {
        let (x, groups) = (bytemuck::cast_slice(prepared), weights.matrix.inputs / Q8Block::LEN);
        for rows in even_runs(0..out.rows(), MAX_TILE_ROWS) {
            let (x, out) = (&x[rows.start * groups..rows.end * groups], out.rows_mut(rows));
            match (weights.matrix.walk, out.rows()) {
                // Plain loops are slow in any order, and slower to compile.
                _ if const { !S::SHUFFLES_BYTES } => {
                    self.sweep::<1, MAX_TILE_ROWS>(weights, x, out)
                }
                // One row is bound by memory alone, and gains by more streams.
                (Walk::Abreast, 1) => self.sweep::<8, 1>(weights, x, out),
                (Walk::Abreast, _) => self.sweep::<4, MAX_TILE_ROWS>(weights, x, out),
                (Walk::Straight { .. }, 1) => self.sweep::<1, 1>(weights, x, out),
                (Walk::Straight { .. }, _) => self.sweep::<1, MAX_TILE_ROWS>(weights, x, out),
            }
        }
    }
}

impl<S: Simd, L: QuantizedLayout> Quantized<S, L> {
    fn sweep<const PANELS: usize, const MOST_ROWS: usize>(
        &self,
        weights: Panels,
        x: &[Q8Block],
        mut out: Window,
    ) {
        let s = self.0;
        s.vectorize(
            #[inline(always)]
            || {
                let rows = out.rows().clamp(1, MOST_ROWS);
                let levels = weights
                    .matrix
                    .palette
                    .map(|level| level.wrapping_add_unsigned(Self::rounding().zero));
                let mut sums = [[s.splat(0.0); PANELS]; MOST_ROWS];
                for indices in weights.abreast::<PANELS>() {
                    let panels = indices.map(|index| weights.panel(index));
                    self.add_panels(
                        panels,
                        &levels,
                        weights.matrix.walk.prefetch_bytes(rows),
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

    #[inline(always)]
    fn add_panels<const PANELS: usize>(
        &self,
        panels: [&[u8]; PANELS],
        levels: &Palette,
        prefetch_bytes: usize,
        x: &[Q8Block],
        sums: &mut [[S::Floats; PANELS]],
    ) {
        let (s, groups, block_bytes) = (self.0, L::COLUMNS / Q8Block::LEN, L::BYTES * S::LANES);
        let (rows, blocks) = (sums.len(), x.chunks_exact(groups * sums.len()));
        assert!(panels.iter().all(|panel| panel.len() == blocks.len() * block_bytes));
        for (block, x) in blocks.enumerate() {
            for group in 0..groups {
                let x = &x[group * rows..][..rows];
                for (p, panel) in panels.iter().enumerate() {
                    // SAFETY: the panels' lengths were checked above.
                    let fields = unsafe { Fields::of_block(s, panel, block, block_bytes) };
                    fields.prefetch_beyond(group, groups, prefetch_bytes);
                    let (codes, factors) =
                        (self.codes(fields, group, levels), L::factors(fields, group));
                    for (sums, x) in sums.iter_mut().zip(x) {
                        sums[p] = self.add_group(sums[p], &codes, factors, x);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn codes(&self, fields: Fields<S>, group: usize, levels: &Palette) -> [S::Words; 8] {
        let (s, mut codes) = (self.0, [self.0.splat_word(0); 8]);
        for (index, out) in codes.iter_mut().enumerate() {
            let quad = L::quad(fields, group, index);
            *out = match (L::CODES, S::PRODUCT) {
                _ if L::HAS_TABLE => s.look_up(levels, quad),
                (Codes::Bytes, ByteProduct::Unsigned) => s.xor(quad, s.splat_word(128 * LOW_BITS)),
                _ => quad,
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

    /// Gives `Simd::dot` as many quads at a time as its sums can hold.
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
