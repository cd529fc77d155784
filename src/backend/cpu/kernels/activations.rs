//! Quantises activations to int8 in blocks of 32, for products with quantised weights. Like ggml's
//! Q8_1, a block carries the sums that a weight's offset and zero point need.

use bytemuck::{Pod, Zeroable};

use super::elementwise::ROUNDER;
use crate::quant::largest_magnitude;

/// `x[i] ≈ scale * codes[i]`
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Block {
    /// Four codes to a word.
    pub quads: [u32; 8],
    pub scale: f32,
    /// `-scale * Σ codes`. A weight group's offset is multiplied by this.
    pub minus_sum: f32,
    /// The same, over the last 16 codes alone.
    pub minus_second_sum: f32,
    /// `-zero * Σ codes`. An integer dot product that starts from this needs no subtraction of the
    /// zero point from each weight.
    pub start: i32,
    /// The same for each half of the block.
    pub half_starts: [i32; 2],
}

/// How activations must be quantised for one layout of weights on one instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// The weights' zero point.
    pub zero: u8,
    /// Whether to shrink the codes where needed, so that a sum of four code-times-weight products
    /// fits in an i16. The weights are unsigned, and at most 241: IQ4_NL's highest level plus 128.
    /// On x86 without VNNI, that halves the multiply instructions. It costs the activations up to
    /// two bits of precision, if all are large and of one sign, but usually less than one bit.
    pub has_headroom: bool,
}

/// With `has_headroom`: of the four codes that feed one i16 sum, the positive ones may add up to at
/// most this, and so may the magnitudes of the negative ones.
pub const HEADROOM_SUM: i32 = i16::MAX as i32 / 241;

impl Q8Block {
    pub const LEN: usize = 32;

    #[inline(always)]
    pub fn of(x: &[f32; Self::LEN], rounding: Rounding) -> Self {
        let mut scale = largest_magnitude(x) / 127.0;
        if rounding.has_headroom {
            // Rounding four codes adds at most 2 to their sum. With a margin of 1.25, the sum is at
            // most `HEADROOM_SUM + 0.75`, and so, as an integer, at most `HEADROOM_SUM`.
            scale = scale.max(largest_magnitude(&one_sided_sums(x)) / (HEADROOM_SUM as f32 - 1.25));
        }
        let inverse = if scale > 1e-32 { 1.0 / scale } else { 0.0 };
        let mut codes = [0; Self::LEN];
        for (code, x) in codes.iter_mut().zip(x) {
            *code = (x * inverse + ROUNDER).to_bits() as i8;
        }
        let low: i32 = codes[..16].iter().map(|&code| i32::from(code)).sum();
        let high: i32 = codes[16..].iter().map(|&code| i32::from(code)).sum();
        let zero = i32::from(rounding.zero);
        Self {
            quads: bytemuck::cast(codes),
            scale,
            minus_sum: -scale * (low + high) as f32,
            minus_second_sum: -scale * high as f32,
            start: -zero * (low + high),
            half_starts: [-zero * low, -zero * high],
        }
    }

    /// What this block lacks of `x`, the values that it was made of.
    #[inline(always)]
    pub fn loss(&self, mut x: [f32; Self::LEN]) -> [f32; Self::LEN] {
        let codes: [i8; Self::LEN] = bytemuck::cast(self.quads);
        for (x, code) in x.iter_mut().zip(codes) {
            *x -= self.scale * f32::from(code);
        }
        x
    }
}

/// For each of a block's eight 16-bit sums, the larger of its positive and its negative total. Sum
/// `i` takes the values `2i`, `2i + 1`, `2i + 16` and `2i + 17`.
#[inline(always)]
fn one_sided_sums(x: &[f32; Q8Block::LEN]) -> [f32; 8] {
    let (mut sums, mut sizes, mut out) = ([0.0; 16], [0.0; 16], [0.0; 8]);
    for i in 0..16 {
        (sums[i], sizes[i]) = (x[i] + x[i + 16], x[i].abs() + x[i + 16].abs());
    }
    for i in 0..8 {
        out[i] = 0.5 * (sizes[2 * i] + sizes[2 * i + 1] + (sums[2 * i] + sums[2 * i + 1]).abs());
    }
    out
}
