//! Cuts a matrix product into tiles of a few panels by a few rows, whose sums fit in registers.
//!
//! Every output is its own lane, summed over the columns from first to last. The shape of the tile
//! that it falls in therefore cannot change it.

use std::array::from_fn;

use super::{Panels, Q8Block, float::Float, layouts, quantized::Quantized};
use crate::{
    backend::{
        cpu::{
            simd::{MAX_LANES, Simd},
            window::Window,
        },
        host::Rows,
    },
    quant::Format,
};

/// Chosen rows of a buffer, from a given column on.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub floats: &'a Rows,
    /// The same values as int8. Only quantised weights read them.
    pub blocks: &'a [Q8Block],
    pub rows: &'a [u32],
    pub column: usize,
}

pub trait Tile {
    /// What a row of activations is made of.
    type Activation;
    /// Whether registers hold the sums of two panels. If not, a second panel only makes the
    /// compiler spill the activations that the two would share.
    const TAKES_TWO_PANELS: bool;

    fn max_rows<S: Simd>() -> usize;
    fn row<'a>(input: &Input<'a>, row: usize, columns: usize) -> &'a [Self::Activation];
    fn multiply<S: Simd, const PANELS: usize, const ROWS: usize>(
        simd: S,
        panels: [&[u8]; PANELS],
        rows: [&[Self::Activation]; ROWS],
    ) -> [[S::Floats; ROWS]; PANELS];
}

pub fn multiply<S: Simd>(simd: S, weights: Panels, input: Input, out: Window) {
    assert_eq!(input.rows.len(), out.rows());
    assert_eq!(out.width().div_ceil(S::LANES) * weights.matrix.panel_bytes, weights.bytes.len());
    let product = Product { simd, weights, input, out };
    match weights.matrix.format {
        Format::F32 => product.run::<Float<layouts::F32>>(),
        Format::F16 => product.run::<Float<layouts::F16>>(),
        Format::Bf16 => product.run::<Float<layouts::Bf16>>(),
        Format::Q8_0 => product.run::<Quantized<layouts::Q8_0>>(),
        Format::Q4_0 => product.run::<Quantized<layouts::Q4_0>>(),
        Format::Q5_0 => product.run::<Quantized<layouts::Q5_0>>(),
        Format::Iq4Nl => product.run::<Quantized<layouts::Iq4Nl>>(),
        Format::Q4K => product.run::<Quantized<layouts::Q4K>>(),
        Format::Q6K => product.run::<Quantized<layouts::Q6K>>(),
    }
}

struct Product<'a, S> {
    simd: S,
    weights: Panels<'a>,
    input: Input<'a>,
    out: Window<'a>,
}

impl<S: Simd> Product<'_, S> {
    fn run<T: Tile>(mut self) {
        let (mut first, rows) = (0, self.input.rows.len());
        while first < rows {
            let left = rows - first;
            // A last tile of one or two rows would unpack all the weights for little: halve instead.
            let wanted = if left > T::max_rows::<S>() && left < T::max_rows::<S>() + 3 {
                left.div_ceil(2)
            } else {
                left
            };
            // Few rows are bound by memory, which is read fastest as several streams.
            first += match wanted.min(T::max_rows::<S>()) {
                1 => self.sweep::<T, 4, 1>(first),
                2 => self.sweep::<T, 4, 2>(first),
                3 => self.sweep_tall::<T, 3>(first),
                4 => self.sweep_tall::<T, 4>(first),
                5 | 6 => self.sweep_tall::<T, 6>(first),
                _ => self.sweep_tall::<T, 8>(first),
            };
        }
    }

    fn sweep_tall<T: Tile, const ROWS: usize>(&mut self, first_row: usize) -> usize {
        if T::TAKES_TWO_PANELS {
            self.sweep::<T, 2, ROWS>(first_row)
        } else {
            self.sweep::<T, 1, ROWS>(first_row)
        }
    }

    /// Takes up to `ROWS` rows across all panels, and returns `ROWS`. A tile that overhangs an edge
    /// repeats the last row or panel, and the surplus is dropped.
    fn sweep<T: Tile, const PANELS: usize, const ROWS: usize>(
        &mut self,
        first_row: usize,
    ) -> usize {
        let Self { simd, weights, input, .. } = *self;
        let picked = &input.rows[first_row..input.rows.len().min(first_row + ROWS)];
        let rows: [_; ROWS] = from_fn(|r| {
            T::row(&input, picked[r.min(picked.len() - 1)] as usize, weights.matrix.inputs)
        });
        let panel_bytes = weights.matrix.panel_bytes;
        for (tile, bytes) in weights.bytes.chunks(PANELS * panel_bytes).enumerate() {
            let panels: [_; PANELS] = from_fn(|p| {
                &bytes[(p * panel_bytes).min(bytes.len() - panel_bytes)..][..panel_bytes]
            });
            let out = &mut self.out;
            simd.vectorize(
                #[inline(always)]
                || {
                    let sums = T::multiply(simd, panels, rows);
                    for r in 0..picked.len() {
                        let out = &mut out.row_mut(first_row + r)[tile * PANELS * S::LANES..];
                        for (out, sums) in out.chunks_mut(S::LANES).zip(&sums) {
                            store(simd, sums[r], out);
                        }
                    }
                },
            );
        }
        ROWS
    }
}

/// Stores as many lanes as `out` has room for.
#[inline(always)]
fn store<S: Simd>(simd: S, x: S::Floats, out: &mut [f32]) {
    if out.len() == S::LANES {
        // SAFETY: `out` holds a whole vector.
        return unsafe { simd.store(out.as_mut_ptr(), x) };
    }
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: `lanes` holds a whole vector.
    unsafe { simd.store(lanes.as_mut_ptr(), x) };
    out.copy_from_slice(&lanes[..out.len()]);
}
