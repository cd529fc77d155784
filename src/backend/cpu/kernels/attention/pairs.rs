//! Dot products of vectors that have been rounded to i16, with two codes in each word.
//!
//! One instruction multiplies twice as many i16s as f32s, and the sum is exact. Each vector is
//! scaled so that its Euclidean norm fits in an i16. By Cauchy-Schwarz, no dot product of two such
//! vectors overflows an i32. Queries, keys and values keep about 11 bits, as an f16 does. A softmax
//! weight is rounded to one part in 32,700 of its chunk's sum.
#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use bytemuck::{cast, cast_slice_mut};

use crate::backend::cpu::{
    kernels::{elementwise::ROUNDER, values::Values},
    simd::Simd,
};

/// The norm of a vector of codes. The margin below `i16::MAX` allows for rounding.
pub const CODE_NORM: f32 = 32_700.0;

/// How many words hold the codes of so many values. The last vector is padded with zeros.
pub fn words_for(values: usize, lanes: usize) -> usize {
    values.div_ceil(2 * lanes) * lanes
}

/// The sum of the squares of `x`.
#[inline(always)]
pub fn squares<S: Simd>(s: S, x: impl Values) -> f32 {
    let mut sums = [s.splat(0.0); 2];
    for index in 0..x.len().div_ceil(2 * S::LANES) {
        let two = x.load_two(s, index);
        for i in 0..2 {
            sums[i] = s.mul_add(two[i], two[i], sums[i]);
        }
    }
    s.sum_lanes(s.add(sums[0], sums[1]))
}

/// What one unit of a code is worth, in a vector with that sum of `squares`. It is never zero.
#[inline(always)]
pub fn scale_for(squares: f32) -> f32 {
    (squares + 1e-16).sqrt() * (1.0 / CODE_NORM)
}

/// Rounds `values[i] * factors[i]`, and joins the two results in each lane.
#[inline(always)]
pub fn round_pair<S: Simd>(s: S, values: [S::Floats; 2], factors: [S::Floats; 2]) -> S::Words {
    let low = cast(s.mul_add(values[0], factors[0], s.splat(ROUNDER)));
    let high = cast(s.mul_add(values[1], factors[1], s.splat(ROUNDER)));
    s.xor(s.mask(low, 0xffff), s.shift_left(high, 16))
}

/// Writes the codes of `x * factor`. A word holds two values that lie `LANES` apart. That needs no
/// shuffle, and a dot product does not mind the order if both sides share it.
#[inline(always)]
pub fn round_vector<S: Simd>(s: S, x: impl Values, factor: f32, codes: &mut [u32]) {
    for (index, out) in cast_slice_mut::<_, S::Words>(codes).iter_mut().enumerate() {
        *out = round_pair(s, x.load_two(s, index), [s.splat(factor); 2]);
    }
}

/// The micro-kernel: `out[i][b] = Σ vectors[b][j] · words[i * across + j * along]`, in registers.
#[inline(always)]
pub fn tile<S: Simd, const BUNDLES: usize, const HEIGHT: usize>(
    s: S,
    vectors: [&[S::Words]; BUNDLES],
    words: &[u32],
    [across, along]: [usize; 2],
) -> [[S::Words; BUNDLES]; HEIGHT] {
    let len = vectors[0].len();
    let last = (HEIGHT - 1) * across + len.saturating_sub(1) * along;
    assert!(last < words.len() && vectors[BUNDLES - 1].len() == len && BUNDLES <= 2);
    let mut sums = [[s.splat_word(0); BUNDLES]; HEIGHT];
    for j in 0..len {
        for i in 0..HEIGHT {
            for b in 0..BUNDLES {
                // SAFETY: just checked: all `vectors` are equally long, and the last word exists.
                let (codes, word) = unsafe {
                    (*vectors[b].get_unchecked(j), *words.get_unchecked(i * across + j * along))
                };
                sums[i][b] = s.dot_pairs(sums[i][b], codes, word);
            }
        }
    }
    sums
}
