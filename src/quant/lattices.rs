//! The IQ2 and IQ3 formats. The magnitudes of eight weights (IQ2) or four (IQ3) are one *point* of
//! a fixed codebook, which ggml calls a grid. A block stores the points' indices, and the signs
//! apart from them. Each function here takes a block's bytes after its f16 factor.
//!
//! The grids are part of the formats, which come from ggml. `lattices.bin` holds all five, in 16
//! bits a point: for each weight, the index of its magnitude in `Format::levels`, in two bits (IQ2)
//! or three (IQ3). `tests/fixtures/generate.py` writes that file.

use std::array::from_fn;

use super::blocks::{UnpackedBlock, field};

const POINTS: &[[u8; 2]] = include_bytes!("lattices.bin").as_chunks().0;
/// Where each grid starts in `POINTS`.
const IQ2_XXS: usize = 0;
const IQ2_XS: usize = 256;
const IQ2_S: usize = 768;
const IQ3_XXS: usize = 1792;
const IQ3_S: usize = 2048;

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(from_fn(|i| bytes[at + i]))
}

/// Eight sign bits from the low seven of `bits`: the number of negative weights is always even.
fn with_parity(bits: u32) -> u8 {
    (bits & 127 | (bits & 127).count_ones() << 7) as u8
}

impl UnpackedBlock {
    /// Fills the block from three look-ups. `POINTS[point(i)]` has the magnitudes of the `i`th run
    /// of `N` weights. `signs(i)` has the signs of the `i`th run of 8. The `i`th run of 16 has the
    /// scale `2 * scale(i) + 1`.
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

/// For each 32 weights: four index bytes, then a u32 of four 7-bit sign sets and a 4-bit scale.
pub fn iq2_xxs(b: &[u8], block: &mut UnpackedBlock) {
    block.set_points::<8>(
        0.125,
        |i| IQ2_XXS + usize::from(b[i / 4 * 8 + i % 4]),
        |i| with_parity(word(b, i / 4 * 8 + 4) >> (i % 4 * 7)),
        |i| b[i / 2 * 8 + 7] >> 4,
    );
}

/// 32 u16s, each a 9-bit index and seven signs; then 4-bit scales.
pub fn iq2_xs(b: &[u8], block: &mut UnpackedBlock) {
    block.set_points::<8>(
        0.125,
        |i| IQ2_XS + (word(b, 2 * i) & 511) as usize,
        |i| with_parity(word(b, 2 * i) >> 9),
        |i| field::<4, 1>(&b[64..], i),
    );
}

/// The indices' low bytes, the signs, the indices' top two bits, then 4-bit scales.
pub fn iq2_s(b: &[u8], block: &mut UnpackedBlock) {
    block.set_points::<8>(
        0.125,
        |i| IQ2_S + usize::from(u16::from_le_bytes([b[i], field::<2, 1>(&b[64..], i)])),
        |i| b[32 + i],
        |i| field::<4, 1>(&b[72..], i),
    );
}

/// 64 index bytes, then u32s of signs and scales as in IQ2_XXS.
pub fn iq3_xxs(b: &[u8], block: &mut UnpackedBlock) {
    block.set_points::<4>(
        0.25,
        |i| IQ3_XXS + usize::from(b[i]),
        |i| with_parity(word(b, 64 + i / 4 * 4) >> (i % 4 * 7)),
        |i| b[64 + i / 2 * 4 + 3] >> 4,
    );
}

/// The indices' low bytes, their top bits, the signs, then 4-bit scales.
pub fn iq3_s(b: &[u8], block: &mut UnpackedBlock) {
    block.set_points::<4>(
        1.0,
        |i| IQ3_S + usize::from(u16::from_le_bytes([b[i], field::<1, 1>(&b[64..], i)])),
        |i| b[72 + i],
        |i| field::<4, 1>(&b[104..], i / 2),
    );
}
