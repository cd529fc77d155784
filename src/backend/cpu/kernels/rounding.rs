//! Activations as int8, for quantised weights.

use bytemuck::{Pod, Zeroable};

use super::elementwise::ROUNDER;

/// `x[i] ≈ scale * codes[i]`
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Block {
    /// Four codes to a word.
    pub quads: [u32; 8],
    pub scale: f32,
    /// Minus the sum of the rounded values, which a weight's offset multiplies.
    pub minus_sum: f32,
    /// The same for the second half alone.
    pub minus_second_sum: f32,
    /// Where the integer sums of the whole block and of its halves start, so that a weight's zero
    /// drops out of them.
    pub start: i32,
    pub half_starts: [i32; 2],
}

/// What the weights ask of their activations.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// The code of a weight of zero.
    pub zero: u8,
    /// Keeps the sums of two quads' products with any unsigned bytes up to 241 within 16 bits.
    /// That saves half of the multiplies on x86 without VNNI, and costs up to two bits
    /// where all values are large and of one sign, but usually less than one.
    pub has_headroom: bool,
}

/// With headroom: the most that the positive or the negative codes of one sum may add up to.
pub const HEADROOM_SUM: i32 = i16::MAX as i32 / 241;

impl Q8Block {
    pub const LEN: usize = 32;

    #[inline(always)]
    pub fn of(x: &[f32; Self::LEN], rounding: Rounding) -> Self {
        let mut scale = largest(x) / 127.0;
        if rounding.has_headroom {
            // Rounding adds at most 2 to four codes, and their sum is a whole number.
            scale = scale.max(largest(&one_sided_sums(x)) / (HEADROOM_SUM as f32 - 1.25));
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
}

/// Magnitudes order like their bits, and an integer maximum vectorises. It also keeps a NaN.
#[inline(always)]
fn largest(x: &[f32]) -> f32 {
    f32::from_bits(x.iter().fold(0, |max, x| max.max(x.abs().to_bits())))
}

/// A 16-bit sum takes the same two bytes of quad `i` and of quad `i + 4`.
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
