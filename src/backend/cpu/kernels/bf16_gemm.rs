//! The product of BF16 weights with activations that are rounded to BF16, for bulk rows. A prepared
//! tile is `[strips, rows, pairs of columns]`.
//!
//! `vdpbf16ps` does twice the multiply-adds of an FMA, and sums in f32. As in `float_gemm`, a
//! *strip* of weights is unpacked first, and stays in the L1 cache while all tiles use it.
#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::{arch::x86_64::*, ops::Range};

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{
    gemm::{Gemm, even_runs},
    lanes::{load, store},
    packed::{Packing, Panels},
    panel::{BlockReader, CACHE_LINE, PanelLayout},
    read_order::{AMD_FAMILY, ReadOrder},
    slim_bf16::SlimBf16,
};
use crate::{
    backend::cpu::{
        simd::{Avx512, Simd},
        view::MatrixView,
    },
    quant::Format,
};

const TILE_ROWS: usize = 8;
/// A strip is this many columns of two panels.
const STRIP_COLUMNS: usize = 384;
const LANES: usize = Avx512::<false>::LANES;

/// Can be made only if the processor has the instruction.
#[derive(Clone, Copy)]
pub struct Bf16Gemm(Avx512<false>);

impl Bf16Gemm {
    /// Intel's processors have the instruction too, but they run it no faster than two FMAs.
    pub fn detect() -> Option<Self> {
        let is_fast = AMD_FAMILY.is_some() && is_x86_feature_detected!("avx512bf16");
        Avx512::detect().filter(|_| is_fast).map(Self)
    }

    pub fn takes(packing: Packing) -> bool {
        matches!(packing, Packing::SlimBf16 | Packing::Plain(Format::Bf16))
    }
}

/// The bits of the nearest BF16, in the upper half. A NaN stays a NaN.
#[inline(always)]
fn round(x: f32) -> u32 {
    let bits = x.to_bits();
    (if x.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) }) & !0xffff
}

impl Gemm for Bf16Gemm {
    fn tile_rows(&self, _: usize) -> usize {
        TILE_ROWS
    }

    fn row_words(&self, columns: usize) -> usize {
        columns / 2
    }

    fn panels_at_once(&self, _: usize, _: ReadOrder) -> usize {
        2
    }

    fn prepare(&self, rows: &[&[f32]], _: &[bool], tile: &mut [u32]) {
        self.0.vectorize(
            #[inline(always)]
            || {
                for (start, out) in (0..)
                    .step_by(STRIP_COLUMNS)
                    .zip(tile.chunks_mut(STRIP_COLUMNS / 2 * rows.len()))
                {
                    for (row, out) in rows.iter().zip(out.chunks_exact_mut(out.len() / rows.len()))
                    {
                        for (out, [low, high]) in out.iter_mut().zip(row[start..].as_chunks().0) {
                            *out = round(*low) >> 16 | round(*high);
                        }
                    }
                }
            },
        );
    }

    fn multiply(&self, weights: Panels, prepared: &[u32], mut out: MatrixView) {
        let (inputs, tiles) =
            (weights.matrix.inputs, Vec::from_iter(even_runs(0..out.rows(), TILE_ROWS)));
        let strip_of = |rows: &Range<usize>, start: usize| {
            let pairs = STRIP_COLUMNS.min(inputs - start) / 2;
            (
                &prepared[(rows.start * inputs + start * rows.len()) / 2..][..pairs * rows.len()],
                pairs,
            )
        };
        let (mut strip, column_bytes) =
            ([[self.0.splat_word(0); STRIP_COLUMNS / 2]; 2], |n: usize| {
                n * weights.matrix.panel_bytes / inputs
            });
        for start in (0..inputs).step_by(STRIP_COLUMNS) {
            let bytes = column_bytes(start)..column_bytes(inputs.min(start + STRIP_COLUMNS));
            for indices in weights.in_pairs() {
                for (index, out) in indices.into_iter().zip(&mut strip) {
                    self.unpack(weights, &weights.panel(index)[bytes.clone()], out);
                }
                let next = |index: usize| {
                    weights.panel(weights.clamp(index + 2))[bytes.clone()].chunks(CACHE_LINE)
                };
                let (mut next_strip, lines) = (
                    indices.into_iter().flat_map(next),
                    (2 * bytes.len()).div_ceil(CACHE_LINE * tiles.len()),
                );
                for rows in &tiles {
                    next_strip.by_ref().take(lines).for_each(|line| self.0.prefetch(line.as_ptr()));
                    let add = [
                        add::<1>, add::<2>, add::<3>, add::<4>, add::<5>, add::<6>, add::<7>,
                        add::<8>,
                    ][rows.len() - 1];
                    // SAFETY: `self` proves that the processor has the instructions.
                    unsafe {
                        add(
                            self.0,
                            &strip,
                            strip_of(rows, start).0,
                            indices,
                            start == 0,
                            &mut out.rows_mut(rows.clone()),
                        )
                    };
                }
            }
        }
        // Only `SlimBf16` has outliers: the weights that it stored as zero.
        for rows in &tiles {
            for (output, column, weight) in weights.outliers(self.0) {
                let (x, pairs) = strip_of(rows, column / STRIP_COLUMNS * STRIP_COLUMNS);
                let x = cast_slice::<_, u16>(x)[column % STRIP_COLUMNS..].iter().step_by(2 * pairs);
                for (row, &x) in rows.clone().zip(x) {
                    out.row_mut(row)[output] += weight * f32::from_bits(u32::from(x) << 16);
                }
            }
        }
    }
}

impl Bf16Gemm {
    /// Turns some `blocks` of a panel into plain pairs of columns.
    fn unpack(self, weights: Panels, blocks: &[u8], out: &mut [__m512i]) {
        if weights.matrix.packing != Packing::SlimBf16 {
            return cast_slice_mut(out)[..blocks.len()].copy_from_slice(blocks);
        }
        self.0.vectorize(
            #[inline(always)]
            || {
                for (block, out) in
                    blocks.chunks_exact(SlimBf16::BYTES * LANES).zip(out.as_chunks_mut().0)
                {
                    *out = SlimBf16::pairs(BlockReader::of(self.0, block), &weights.matrix.palette);
                }
            },
        );
    }
}

/// The micro-kernel. `x` is `[ROWS, pairs]`. Unless `is_first`, the sums continue from `out`.
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn add<const ROWS: usize>(
    s: Avx512<false>,
    strip: &[[__m512i; STRIP_COLUMNS / 2]; 2],
    x: &[u32],
    panels: [usize; 2],
    is_first: bool,
    out: &mut MatrixView,
) {
    let (pairs, mut sums) = (x.len() / ROWS, [[s.splat(0.0); 2]; ROWS]);
    assert!(pairs <= STRIP_COLUMNS / 2);
    for r in 0..if is_first { 0 } else { ROWS } {
        for p in 0..2 {
            sums[r][p] = load(s, panels[p], out.row_mut(r));
        }
    }
    for pair in 0..pairs {
        for r in 0..ROWS {
            // SAFETY: `x` has `ROWS * pairs` words.
            let x = s.splat_word(unsafe { *x.get_unchecked(r * pairs + pair) });
            for p in 0..2 {
                sums[r][p] = _mm512_dpbf16_ps(sums[r][p], cast(strip[p][pair]), cast(x));
            }
        }
    }
    for r in 0..ROWS {
        for p in 0..2 {
            store(s, sums[r][p], panels[p], out.row_mut(r));
        }
    }
}
