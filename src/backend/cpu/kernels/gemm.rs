//! The interface of a matrix product's kernel, which serves for both GEMV and GEMM.
//!
//! Activations are first *prepared* in *tiles* of a few rows, in the type and order in which the
//! kernel reads them. Each output has its own lane, and is summed over the columns from first to
//! last. So the way that rows are cut into tiles cannot change a result.

use std::ops::Range;

use super::{packed::Panels, read_order::ReadOrder};
use crate::backend::cpu::view::MatrixView;

pub const MAX_TILE_ROWS: usize = 16;

/// The kernel for one packing of weights on one instruction set.
pub trait Gemm: Sync {
    /// The most rows in a tile, given the product's total `rows`. The caller makes tiles of about
    /// equal size with `even_runs`, since a short last tile would unpack all the weights for little
    /// work.
    fn tile_rows(&self, rows: usize) -> usize;
    /// The size of one prepared row, in u32s.
    fn row_words(&self, columns: usize) -> usize;
    /// Whether a tile of one row is just that row's f32 values, so that it needs no preparing.
    fn reads_lone_row_in_place(&self) -> bool {
        false
    }
    /// How many panels the kernel reads together, in a product of so many `rows`. It is fastest on a
    /// multiple of that.
    fn panels_at_once(&self, rows: usize, read_order: ReadOrder) -> usize;
    /// `is_bulk` has an entry for each row, or none if no row is bulk.
    fn prepare(&self, rows: &[&[f32]], is_bulk: &[bool], tile: &mut [u32]);
    /// `out[i][j] = rows[i] · weights[j]`, with the rows' tiles one after another in `prepared`.
    fn multiply(&self, weights: Panels, prepared: &[u32], out: MatrixView);
    /// Adds the product to `out`. This is for a LoRA adapter's F16 matrix with few inputs, so only the
    /// float kernel has it.
    fn multiply_add(&self, _weights: Panels, _prepared: &[u32], _out: MatrixView) {
        unreachable!("adapters are loaded as F16")
    }
}

/// Cuts `range` into the fewest runs of at most `longest`, all of about the same length.
pub fn even_runs(
    range: Range<usize>,
    longest: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let runs = range.len().div_ceil(longest);
    let edge = move |run: usize| range.start + run * range.len() / runs;
    (0..runs).map(move |run| edge(run)..edge(run + 1))
}
