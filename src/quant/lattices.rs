//! The IQ2 and IQ3 formats: eight or four weights' sizes are one point of a fixed set, and their
//! signs come apart. Each function takes a block's bytes after its factor.
//!
//! The sets are part of the formats, which come from ggml. `lattices.bin` lists them, a point to 16
//! bits: the number of each size in two bits or in three. `tests/fixtures/generate.py` writes it.

use std::array::from_fn;

use super::blocks::{Block, field};

const POINTS: &[[u8; 2]] = include_bytes!("lattices.bin").as_chunks().0;
/// Where each set starts.
const IQ2_XXS: usize = 0;
const IQ2_XS: usize = 256;
const IQ2_S: usize = 768;
const IQ3_XXS: usize = 1792;
const IQ3_S: usize = 2048;

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(from_fn(|i| bytes[at + i]))
}

/// Of eight signs, an even number are negative, so seven tell the last.
fn with_parity(bits: u32) -> u8 {
    (bits & 127 | (bits & 127).count_ones() << 7) as u8
}

impl Block {
    /// `point(i)` numbers the `i`th `N` sizes, `signs(i)` has the `i`th eight signs, and the scale
    /// of the `i`th 16 weights is odd: `2 * scale(i) + 1`.
    fn set_points<const N: usize>(
        &mut self,
        gain: f32,
        point: impl Fn(usize) -> usize,
        signs: impl Fn(usize) -> u8,
        scale: impl Fn(usize) -> u8,
    ) {
        let bits = if N == 8 { 2 } else { 3 };
        (self.gain, self.scales) = (gain, from_fn(|i| 2 * scale(i) as i8 + 1));
        for (i, codes) in self.codes.as_chunks_mut::<N>().0.iter_mut().enumerate() {
            let sizes = u16::from_le_bytes(POINTS[point(i)]);
            let signs = signs(i * N / 8) >> (i * N % 8);
            *codes = from_fn(|j| {
                (sizes >> (bits * j)) as u8 & ((1 << bits) - 1) | (signs >> j & 1) << bits
            });
        }
    }
}

/// For each 32 weights: four points, then a word of four times seven signs and the scale.
pub fn iq2_xxs(b: &[u8], block: &mut Block) {
    block.set_points::<8>(
        0.125,
        |i| IQ2_XXS + usize::from(b[i / 4 * 8 + i % 4]),
        |i| with_parity(word(b, i / 4 * 8 + 4) >> (i % 4 * 7)),
        |i| b[i / 2 * 8 + 7] >> 4,
    );
}

/// 32 times nine bits of a point and seven signs, then the scales.
pub fn iq2_xs(b: &[u8], block: &mut Block) {
    block.set_points::<8>(
        0.125,
        |i| IQ2_XS + (word(b, 2 * i) & 511) as usize,
        |i| with_parity(word(b, 2 * i) >> 9),
        |i| field::<4, 1>(&b[64..], i),
    );
}

/// The points' low bytes, the signs, the points' two top bits, the scales.
pub fn iq2_s(b: &[u8], block: &mut Block) {
    block.set_points::<8>(
        0.125,
        |i| IQ2_S + usize::from(u16::from_le_bytes([b[i], field::<2, 1>(&b[64..], i)])),
        |i| b[32 + i],
        |i| field::<4, 1>(&b[72..], i),
    );
}

/// The points, then words as in IQ2_XXS.
pub fn iq3_xxs(b: &[u8], block: &mut Block) {
    block.set_points::<4>(
        0.25,
        |i| IQ3_XXS + usize::from(b[i]),
        |i| with_parity(word(b, 64 + i / 4 * 4) >> (i % 4 * 7)),
        |i| b[64 + i / 2 * 4 + 3] >> 4,
    );
}

/// The points' low bytes, their top bits, the signs, the scales.
pub fn iq3_s(b: &[u8], block: &mut Block) {
    block.set_points::<4>(
        1.0,
        |i| IQ3_S + usize::from(u16::from_le_bytes([b[i], field::<1, 1>(&b[64..], i)])),
        |i| b[72 + i],
        |i| field::<4, 1>(&b[104..], i / 2),
    );
}
