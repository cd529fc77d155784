//! The tile for F32, F16 and BF16 weights, on f32 activations.
//!
//! One fused multiply-add per weight vector and row, with the activation broadcast. From about
//! three rows on, it is bound by those; below that, by memory.

use std::marker::PhantomData;

use super::{
    fields::Fields,
    layouts::FloatLayout,
    tiling::{Input, Tile},
};
use crate::backend::cpu::simd::Simd;

const PREFETCH_BYTES: usize = 768;

pub struct Float<L>(PhantomData<L>);

impl<L: FloatLayout> Tile for Float<L> {
    type Activation = f32;
    const TAKES_TWO_PANELS: bool = true;

    fn max_rows<S: Simd>() -> usize {
        S::FLOAT_TILE_ROWS
    }

    fn row<'a>(input: &Input<'a>, row: usize, columns: usize) -> &'a [f32] {
        &input.floats.row(row)[input.column..][..columns]
    }

    #[inline(always)]
    fn multiply<S: Simd, const PANELS: usize, const ROWS: usize>(
        simd: S,
        panels: [&[u8]; PANELS],
        rows: [&[f32]; ROWS],
    ) -> [[S::Floats; ROWS]; PANELS] {
        let (blocks, block_bytes) = (rows[0].len() / L::COLUMNS, L::BYTES * S::LANES);
        assert!(rows.iter().all(|row| row.len() == blocks * L::COLUMNS));
        assert!(panels.iter().all(|panel| panel.len() == blocks * block_bytes));

        let mut sums = [[simd.splat(0.0); ROWS]; PANELS];
        for block in 0..blocks {
            for column in 0..L::COLUMNS {
                let mut weights = [simd.splat(0.0); PANELS];
                for p in 0..PANELS {
                    // SAFETY: the panels' lengths were checked above.
                    let fields = unsafe { Fields::of_block(simd, panels[p], block, block_bytes) };
                    if column == 0 {
                        fields.prefetch_ahead(PREFETCH_BYTES);
                    }
                    weights[p] = L::weights(fields, column);
                }
                for r in 0..ROWS {
                    // SAFETY: the rows' lengths were checked above.
                    let x =
                        simd.splat(unsafe { *rows[r].get_unchecked(block * L::COLUMNS + column) });
                    for p in 0..PANELS {
                        sums[p][r] = simd.mul_add(weights[p], x, sums[p][r]);
                    }
                }
            }
        }
        sums
    }
}
