//! The tile for quantised weights, on int8 activations.
//!
//! A group of columns is an exact integer dot product, which is then scaled into an f32 sum. Codes
//! are unpacked once for all rows. One row is bound by memory, more by the byte multiplies.

use std::marker::PhantomData;

use super::{
    Q8Block,
    fields::Fields,
    layouts::{Codes, QuantizedLayout},
    tiling::{Input, Tile},
};
use crate::backend::cpu::simd::Simd;

const PREFETCH_BYTES: usize = 1024;
const STEP_COLUMNS: usize = 16;

pub struct Quantized<L>(PhantomData<L>);

impl<L: QuantizedLayout> Tile for Quantized<L> {
    type Activation = Q8Block;
    const TAKES_TWO_PANELS: bool = false;

    fn max_rows<S: Simd>() -> usize {
        8
    }

    fn row<'a>(input: &Input<'a>, row: usize, columns: usize) -> &'a [Q8Block] {
        let start = row * input.floats.width() + input.column;
        assert!(start.is_multiple_of(Q8Block::LEN));
        &input.blocks[start / Q8Block::LEN..][..columns / Q8Block::LEN]
    }

    #[inline(always)]
    fn multiply<S: Simd, const PANELS: usize, const ROWS: usize>(
        simd: S,
        panels: [&[u8]; PANELS],
        rows: [&[Q8Block]; ROWS],
    ) -> [[S::Floats; ROWS]; PANELS] {
        let (blocks, block_bytes) =
            (rows[0].len() * Q8Block::LEN / L::COLUMNS, L::BYTES * S::LANES);
        assert!(rows.iter().all(|row| row.len() == rows[0].len()));
        assert!(panels.iter().all(|panel| panel.len() == blocks * block_bytes));
        let group_columns = L::GROUP_STEPS * STEP_COLUMNS;

        let mut sums = [[simd.splat(0.0); ROWS]; PANELS];
        for block in 0..blocks {
            for (panel, sums) in panels.iter().zip(&mut sums) {
                // SAFETY: the panels' lengths were checked above.
                let fields = unsafe { Fields::of_block(simd, panel, block, block_bytes) };
                fields.prefetch_ahead(PREFETCH_BYTES.max(block_bytes));
                for group in 0..L::COLUMNS / group_columns {
                    let at =
                        block * (L::COLUMNS / Q8Block::LEN) + group * group_columns / Q8Block::LEN;
                    let mut x = [&rows[0][at]; ROWS];
                    for r in 1..ROWS {
                        // SAFETY: this row is as long as the first, which was just indexed.
                        x[r] = unsafe { rows[r].get_unchecked(at) };
                    }
                    add_group::<S, L, ROWS>(fields, group, x, sums);
                }
            }
        }
        sums
    }
}

#[inline(always)]
fn add_group<S: Simd, L: QuantizedLayout, const ROWS: usize>(
    fields: Fields<S>,
    group: usize,
    x: [&Q8Block; ROWS],
    sums: &mut [S::Floats; ROWS],
) {
    let s = fields.simd;
    let mut dots = [s.splat_word(0); ROWS];
    for step in 0..L::GROUP_STEPS {
        let step = group * L::GROUP_STEPS + step;
        add_step::<S, L, ROWS>(s, L::step(fields, step), x, step % 2 * 4, &mut dots);
    }
    let (scale, offset) = L::scale_and_offset(fields, group);
    for r in 0..ROWS {
        sums[r] = s.mul_add(s.convert(dots[r]), s.mul(scale, s.splat(x[r].scale)), sums[r]);
        if let Some(offset) = offset {
            let minus_sum =
                if L::GROUP_STEPS == 1 { x[r].minus_half_sums[group % 2] } else { x[r].minus_sum };
            sums[r] = s.mul_add(offset, s.splat(minus_sum), sums[r]);
        }
    }
}

#[inline(always)]
fn add_step<S: Simd, L: QuantizedLayout, const ROWS: usize>(
    s: S,
    codes: [S::Words; 4],
    x: [&Q8Block; ROWS],
    first_quad: usize,
    dots: &mut [S::Words; ROWS],
) {
    if matches!(L::CODES, Codes::Signed) {
        for (quad, codes) in (first_quad..).zip(codes) {
            for r in 0..ROWS {
                dots[r] = s.dot_signed(dots[r], codes, s.splat_word(x[r].quads[quad]));
            }
        }
        return;
    }
    for r in 0..ROWS {
        let quads = &x[r].quads[first_quad..][..4];
        let (a, b) = (s.splat_word(quads[0]), s.splat_word(quads[1]));
        let (c, d) = (s.splat_word(quads[2]), s.splat_word(quads[3]));
        dots[r] = if matches!(L::CODES, Codes::Narrow) {
            s.dot_unsigned(dots[r], codes, [a, b, c, d])
        } else {
            let first_half = s.dot_unsigned(dots[r], [codes[0], codes[1]], [a, b]);
            s.dot_unsigned(first_half, [codes[2], codes[3]], [c, d])
        };
    }
}
