//! The online softmax, in base 2 and with a query in each lane.
//!
//! A bundle's running *result* is a list of vectors: the highest score so far, the total of
//! `2^(score - highest)`, and then the values' columns, summed with those weights.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{
    chunk::CHUNK_TOKENS,
    pairs::{CODE_NORM, round_pair},
};
use crate::backend::cpu::{
    kernels::{
        elementwise::ROUNDER,
        lanes::{prefetch_all, store, transpose},
    },
    simd::{MAX_LANES, Simd},
};

/// The highest score and the total.
pub const SOFTMAX_VECTORS: usize = 2;

/// Makes `result` that of no positions.
pub fn clear(result: &mut [f32], lanes: usize) {
    result.fill(0.0);
    result[..lanes].fill(f32::MIN);
}

/// Writes the output of each query of a bundle: the first sums of its lane, divided by its total.
#[inline(always)]
pub fn finish<S: Simd>(s: S, result: &[S::Floats], outs: &mut [&mut [f32]]) {
    outs.iter().for_each(|out| prefetch_all(s, out));
    let mut factors = [result[1]];
    cast_slice_mut::<_, f32>(&mut factors).iter_mut().for_each(|total| *total = 1.0 / *total);
    let squares = result[SOFTMAX_VECTORS..].chunks(S::LANES);
    for (index, sums) in squares.take(outs[0].len().div_ceil(S::LANES)).enumerate() {
        let mut square = [s.splat_word(0); MAX_LANES];
        for (column, &sums) in square.iter_mut().zip(sums) {
            *column = cast(s.mul(sums, factors[0]));
        }
        transpose(s, &mut square);
        for (out, &vector) in outs.iter_mut().zip(&square) {
            store(s, cast(vector), index, out);
        }
    }
}

/// `2^x` for `x <= 0`, to about 4e-6. It is exactly 1 at 0. It stops falling at `2^-64`, which adds
/// nothing to a total of at least 1, and keeps products clear of the slow subnormal numbers.
#[inline(always)]
pub fn exp2<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const SERIES: [f32; 4] = [0.055_921_976, 0.240_223_5, 0.693_121, 1.0];
    let (x, biased) = (s.max(s.splat(-64.0), x), s.splat(ROUNDER + 127.0));
    let exponent = s.add(x, biased);
    let (fraction, mut sum) = (s.sub(x, s.sub(exponent, biased)), s.splat(0.009_666_368));
    for coefficient in SERIES {
        sum = s.mul_add(sum, fraction, s.splat(coefficient));
    }
    s.mul(sum, cast(s.shift_left(cast(exponent), 23)))
}

/// Merges the softmax of further positions into `result`. Returns the factors by which the old sums
/// and the new ones must be multiplied. A query that saw none of those positions is left unchanged.
#[inline(always)]
pub fn merge<S: Simd>(
    s: S,
    result: &mut [S::Floats],
    [highest, total]: [S::Floats; 2],
) -> [S::Floats; 2] {
    let merged = s.max(result[0], highest);
    let (old, new) = (exp2(s, s.sub(result[0], merged)), exp2(s, s.sub(highest, merged)));
    (result[0], result[1]) = (merged, s.mul_add(total, new, s.mul(result[1], old)));
    [old, new]
}

/// The weights of one chunk's values, for one bundle.
pub struct Weights<'a, S: Simd> {
    /// Each word has the codes of two tokens. They include the scales of those tokens' values.
    pub codes: &'a mut [S::Words; CHUNK_TOKENS / 2],
    pub scale: S::Floats,
    /// The highest score and the total, of this chunk alone.
    pub softmax: [S::Floats; 2],
}

impl<'a, S: Simd> Weights<'a, S> {
    #[inline(always)]
    pub fn new(s: S, codes: &'a mut [S::Words; CHUNK_TOKENS / 2]) -> Self {
        Self { codes, scale: s.splat(0.0), softmax: [s.splat(0.0); 2] }
    }

    /// Each query sees the `scores` from its lane of `seen[0]` up to its lane of `seen[1]`. The other
    /// tokens change nothing for it, even if their cache rows hold NaN. `scores` is overwritten.
    #[inline(always)]
    pub fn set(
        &mut self,
        s: S,
        scores: &mut [S::Floats],
        seen: [S::Words; 2],
        value_scales: &[f32],
    ) {
        let (starts, ends) = cast_slice::<_, u32>(&seen).split_at(S::LANES);
        let seen_by_all = starts.iter().fold(0, |a, &b| a.max(b)) as usize
            ..ends.iter().fold(u32::MAX, |a, &b| a.min(b)) as usize;
        let mut highest = s.splat(f32::MIN);
        for (token, &score) in scores.iter().enumerate() {
            highest = s.max(
                highest,
                if seen_by_all.contains(&token) {
                    score
                } else {
                    masked::<S>(score, seen, token, f32::MIN)
                },
            );
        }
        let (mut total, mut sum) = (s.splat(0.0), s.splat(0.0));
        for (token, (score, &value_scale)) in scores.iter_mut().zip(value_scales).enumerate() {
            let mut power = exp2(s, s.sub(*score, highest));
            *score = s.mul(power, s.splat(value_scale));
            if !seen_by_all.contains(&token) {
                (power, *score) =
                    (masked::<S>(power, seen, token, 0.0), masked::<S>(*score, seen, token, 0.0));
            }
            (total, sum) = (s.add(total, power), s.add(sum, *score));
        }
        // The codes add up to `CODE_NORM`, so their dot product with any column of values fits an i32.
        (self.softmax, self.scale) = ([highest, total], s.mul(sum, s.splat(1.0 / CODE_NORM)));
        let mut factor = [self.scale];
        for lane in cast_slice_mut::<_, f32>(&mut factor) {
            *lane = if *lane > 0.0 { 1.0 / *lane } else { 0.0 };
        }
        let (pairs, odd) = scores.as_chunks();
        for (codes, &pair) in self.codes.iter_mut().zip(pairs) {
            *codes = round_pair(s, pair, [factor[0]; 2]);
        }
        if let &[last] = odd {
            self.codes[pairs.len()] = round_pair(s, [last, s.splat(0.0)], [factor[0]; 2]);
        }
    }
}

/// `x`, with `fill` in the lanes that do not see `token`.
#[inline(always)]
fn masked<S: Simd>(x: S::Floats, seen: [S::Words; 2], token: usize, fill: f32) -> S::Floats {
    let (mut x, token) = ([x], token as u32);
    let (starts, ends) = cast_slice::<_, u32>(&seen).split_at(S::LANES);
    for ((x, &start), &end) in cast_slice_mut::<_, f32>(&mut x).iter_mut().zip(starts).zip(ends) {
        *x = if (start <= token) & (token < end) { *x } else { fill };
    }
    x[0]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::simd::Portable;

    #[test]
    fn exp2_is_close_everywhere_and_exact_at_zero() {
        let exp2 = |x| exp2(Portable, [x; _])[0];
        for x in (0..64_000).map(|i| i as f32 / -1000.0) {
            assert!((exp2(x) / x.exp2() - 1.0).abs() < 4e-6, "{x}");
        }
        assert!(exp2(0.0) == 1.0 && exp2(f32::NEG_INFINITY) < 1e-19 && exp2(f32::NAN).is_nan());
    }
}
