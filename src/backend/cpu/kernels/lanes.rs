//! Loads and stores of vectors that may overhang the end of a row, prefetching and transposition.

use super::panel::CACHE_LINE;
use crate::backend::cpu::simd::{MAX_LANES, Simd};

/// Loads vector number `panel` of `row`. Lanes beyond the row's end are zero.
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

/// Stores `sums` as vector number `panel` of `row`. Lanes beyond the row's end are dropped.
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

/// In decode, reading the weights pushes all else out of the caches. A short op then spends its time
/// waiting for memory, unless it asks for all its data at once.
#[inline(always)]
pub fn prefetch_all<T>(simd: impl Simd, values: &[T]) {
    let start = values.as_ptr().cast::<u8>();
    (0..size_of_val(values))
        .step_by(CACHE_LINE)
        .for_each(|at| simd.prefetch(start.wrapping_add(at)));
}

/// Transposes the square that the first `LANES` vectors make up.
#[inline(always)]
pub fn transpose<S: Simd>(simd: S, square: &mut [S::Words; MAX_LANES]) {
    for _ in 0..S::LANES.ilog2() {
        let before = *square;
        for i in 0..S::LANES / 2 {
            [square[2 * i], square[2 * i + 1]] = simd.zip(before[i], before[S::LANES / 2 + i]);
        }
    }
}
