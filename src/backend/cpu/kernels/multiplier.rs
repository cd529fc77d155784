//! A matrix product, for one packing of weights on one processor.
//!
//! Activations are first prepared in *tiles* of a few rows, in the form and order in which the
//! kernel reads them. Every output is its own lane, summed over the columns from first to last, so
//! the tile that it falls in cannot change it.

use std::ops::Range;

use super::{
    Packing, Panels,
    coded::{BlockLayout, LayoutUser, with_layout},
    float::Float,
    layouts,
    quantized::Quantized,
    sketch, slim,
};
use crate::{
    backend::cpu::{
        simd::{MAX_LANES, Simd},
        window::Window,
    },
    quant::Format,
};

pub const MAX_TILE_ROWS: usize = 16;

pub trait Multiplier: Sync {
    /// So many `rows` are cut into `even_runs` of at most this many. Even, since a short tile would
    /// unpack all the weights for little.
    fn tile_rows(&self, rows: usize) -> usize;
    /// The size of one prepared row.
    fn row_words(&self, columns: usize) -> usize;
    fn prepare(&self, rows: &[&[f32]], tile: &mut [u32]);
    /// `out[i][j] = rows[i] · weights[j]`, with the rows' tiles one after another in `prepared`.
    fn multiply(&self, weights: Panels, prepared: &[u32], out: Window);
}

/// Multipliers hold nothing, so the box allocates nothing.
pub fn multiplier<S: Simd>(simd: S, packing: Packing) -> Box<dyn Multiplier> {
    match packing {
        Packing::Plain(Format::F32) => Box::new(Float(simd.base(), layouts::F32)),
        Packing::Plain(Format::F16) => Box::new(Float(simd.base(), layouts::F16)),
        Packing::Plain(Format::Bf16) => Box::new(Float(simd.base(), layouts::Bf16)),
        Packing::SlimBf16 => Box::new(Float(simd.base(), slim::SlimBf16)),
        Packing::Plain(Format::Fp8) => Box::new(Float(simd.base(), layouts::Fp8)),
        Packing::Plain(format) => with_layout(format, MultiplierOn(simd)),
        Packing::Sketch => Box::new(Quantized(simd, sketch::Sketch)),
    }
}

struct MultiplierOn<S>(S);

impl<S: Simd> LayoutUser for MultiplierOn<S> {
    type Output = Box<dyn Multiplier>;

    fn with<L: BlockLayout>(self, layout: L) -> Self::Output {
        Box::new(Quantized(self.0, layout))
    }
}

/// Cuts `range` into as few runs as can be of at most `longest`, all about as long.
pub fn even_runs(range: Range<usize>, longest: usize) -> impl Iterator<Item = Range<usize>> {
    let runs = range.len().div_ceil(longest);
    let edge = move |run: usize| range.start + run * range.len() / runs;
    (0..runs).map(move |run| edge(run)..edge(run + 1))
}

/// The reverse of `store`.
#[inline(always)]
pub fn load<S: Simd>(simd: S, panel: usize, row: &[f32]) -> S::Floats {
    let sums = &row[panel * S::LANES..];
    if sums.len() >= S::LANES {
        // SAFETY: `sums` holds a whole vector.
        return unsafe { simd.load(sums.as_ptr()) };
    }
    let mut lanes = [0.0; MAX_LANES];
    lanes[..sums.len()].copy_from_slice(sums);
    // SAFETY: `lanes` holds a whole vector.
    unsafe { simd.load(lanes.as_ptr()) }
}

/// Stores the outputs of one panel, as far as `row` has room for them.
#[inline(always)]
pub fn store<S: Simd>(simd: S, sums: S::Floats, panel: usize, row: &mut [f32]) {
    let out = &mut row[panel * S::LANES..];
    if out.len() >= S::LANES {
        // SAFETY: `out` holds a whole vector.
        return unsafe { simd.store(out.as_mut_ptr(), sums) };
    }
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: `lanes` holds a whole vector.
    unsafe { simd.store(lanes.as_mut_ptr(), sums) };
    out.copy_from_slice(&lanes[..out.len()]);
}
