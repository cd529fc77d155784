//! The IQ1, IQ2 and IQ3 formats. The magnitudes of eight weights, or in IQ3 four, are one *point* of
//! a fixed codebook, which ggml calls a grid. A block stores the points' indices, and the signs
//! apart from them.
//!
//! In IQ1, a point's values are -1, 0 or 1, and an eighth is added to all of them or taken away.
//! That choice plays the part of a sign here: see `Format::levels`.
//!
//! The grids are part of the formats, which come from ggml. `lattices.bin` holds all six, in 16
//! bits a point. Nibble `n` has weight `n`'s index in `Format::levels`. In a point of eight weights,
//! that takes two bits, and the other two are weight `n + 4`'s. `tests/fixtures/generate.py` writes
//! that file.

use std::array::from_fn;

use half::f16;

use super::{
    blocks::{UnpackedBlock, field},
    format::Format,
};

const FILE: &[[u8; 2]] = include_bytes!("lattices.bin").as_chunks().0;

/// Kernels load whole vectors of points.
#[repr(align(64))]
struct Points([u16; FILE.len() + 1]);

static POINTS: Points = {
    let (mut points, mut i) = ([0; _], 0);
    while i < FILE.len() {
        points[i] = u16::from_le_bytes(FILE[i]);
        i += 1;
    }
    Points(points)
};

/// What sets one of these formats apart.
#[derive(Clone, Copy)]
pub struct Lattice {
    /// The weights in a point.
    pub point_len: usize,
    pub index_bits: usize,
    pub signs: Signs,
    /// For each 32 weights.
    pub scales: usize,
    /// A power of two by which all weights are multiplied.
    pub gain: f32,
    /// Where its grid starts in `POINTS`.
    first_point: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Signs {
    Each,
    /// Of each eight weights, an even number is negative, so seven bits tell all their signs.
    Even,
    /// So many weights in a row share one.
    Shared(usize),
}

impl Format {
    pub const fn lattice(self) -> Option<Lattice> {
        let (point_len, index_bits, signs, scales, gain, first_point) = match self {
            Self::Iq2Xxs => (8, 8, Signs::Even, 1, 0.125, 0),
            Self::Iq2Xs => (8, 9, Signs::Even, 2, 0.125, 256),
            Self::Iq2S => (8, 10, Signs::Each, 2, 0.125, 768),
            Self::Iq3Xxs => (4, 8, Signs::Even, 1, 0.25, 1792),
            Self::Iq3S => (4, 9, Signs::Each, 1, 1.0, 2048),
            Self::Iq1S => (8, 11, Signs::Shared(32), 1, 0.125, 2560),
            Self::Iq1M => (8, 11, Signs::Shared(8), 2, 0.125, 2560),
            _ => return None,
        };
        Some(Lattice { point_len, index_bits, signs, scales, gain, first_point })
    }
}

impl Lattice {
    /// The points, and one more: x86 can gather only 32 bits at a time.
    #[inline(always)]
    pub fn grid(self) -> &'static [u16] {
        &POINTS.0[self.first_point..][..=1 << self.index_bits]
    }
}

/// A block of 256 weights, with its fields taken apart.
pub struct LatticeBlock {
    pub factor: f16,
    /// The index of each point. With eight weights to a point, only the first half is used.
    pub points: [u16; 64],
    /// A bit for each weight.
    pub signs: [u8; 32],
    /// Each 16 weights are multiplied by `2 * scale + 1`.
    pub scales: [u8; 16],
}

/// Eight sign bits from the low seven of `bits`.
fn with_parity(bits: u32) -> u8 {
    (bits & 127 | (bits & 127).count_ones() << 7) as u8
}

impl LatticeBlock {
    #[inline(always)]
    pub fn read(format: Format, block: &[u8]) -> Self {
        // All but IQ1_M start with their factor.
        let (factor, b) = (f16::from_le_bytes([block[0], block[1]]), &block[2..]);
        let short = |b: &[u8], at: usize| u16::from_le_bytes([b[at], b[at + 1]]);
        let word = |at: usize| u32::from_le_bytes(from_fn(|i| b[at + i]));
        let index = |low: u8, high: u8| u16::from_le_bytes([low, high]);
        let all_if = |bit: u8| 255 * bit;
        match format {
            // For each 32 weights: four indices, then a u32 of four sets of signs and a scale.
            Format::Iq2Xxs => Self::of::<32>(
                factor,
                |i| b[i / 4 * 8 + i % 4].into(),
                |i| with_parity(word(i / 4 * 8 + 4) >> (i % 4 * 7)),
                |i| b[i / 2 * 8 + 7] >> 4,
            ),
            // 32 u16s, each an index and seven signs; then the scales.
            Format::Iq2Xs => Self::of::<32>(
                factor,
                |i| short(b, 2 * i) & 511,
                |i| with_parity((short(b, 2 * i) >> 9).into()),
                |i| field::<4, 1>(&b[64..], i),
            ),
            // The indices' low bytes, the signs, the indices' top two bits, then the scales.
            Format::Iq2S => Self::of::<32>(
                factor,
                |i| index(b[i], field::<2, 1>(&b[64..], i)),
                |i| b[32 + i],
                |i| field::<4, 1>(&b[72..], i),
            ),
            // 64 indices, then u32s of signs and scales as in IQ2_XXS.
            Format::Iq3Xxs => Self::of::<64>(
                factor,
                |i| b[i].into(),
                |i| with_parity(word(64 + i / 4 * 4) >> (i % 4 * 7)),
                |i| b[64 + i / 2 * 4 + 3] >> 4,
            ),
            // The indices' low bytes, their top bits, the signs, then the scales.
            Format::Iq3S => Self::of::<64>(
                factor,
                |i| index(b[i], field::<1, 1>(&b[64..], i)),
                |i| b[72 + i],
                |i| field::<4, 1>(&b[104..], i / 2),
            ),
            // The indices' low bytes. Then for each 32 weights, a u16 of four indices' top three
            // bits, a scale of three bits, and the sign.
            Format::Iq1S => Self::of::<32>(
                factor,
                |i| index(b[i], (short(b, 32 + i / 4 * 2) >> (i % 4 * 3)) as u8 & 7),
                |i| all_if(b[33 + i / 4 * 2] >> 7),
                |i| b[33 + i / 2 * 2] >> 4 & 7,
            ),
            // The indices' low bytes, then for each a nibble of its top bits and its sign. Four u16s
            // follow, each with four scales of three bits and a nibble of the factor.
            Format::Iq1M => Self::of::<32>(
                f16::from_bits((0..4).map(|i| short(block, 48 + 2 * i) >> 12 << (4 * i)).sum()),
                |i| index(block[i], field::<4, 1>(&block[32..], i) & 7),
                |i| all_if(field::<4, 1>(&block[32..], i) >> 3),
                |i| (short(block, 48 + i / 4 * 2) >> (i % 4 * 3)) as u8 & 7,
            ),
            _ => unreachable!("{format} has no grid"),
        }
    }

    #[inline(always)]
    fn of<const POINTS: usize>(
        factor: f16,
        point: impl Fn(usize) -> u16,
        signs: impl Fn(usize) -> u8,
        scale: impl Fn(usize) -> u8,
    ) -> Self {
        let points = from_fn(|i| if i < POINTS { point(i) } else { 0 });
        Self { factor, points, signs: from_fn(signs), scales: from_fn(scale) }
    }
}

impl UnpackedBlock {
    pub(super) fn set_points(&mut self, lattice: Lattice, block: &LatticeBlock) {
        let (len, sign_bit) = (lattice.point_len, if lattice.point_len == 8 { 2 } else { 3 });
        (self.factor, self.gain) = (block.factor, lattice.gain);
        self.scales = block.scales.map(|scale| 2 * scale as i8 + 1);
        for (i, codes) in self.codes.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let point = lattice.grid()[usize::from(block.points[4 * i / len])] >> (4 * i % len / 2);
            let signs = block.signs[i / 2] >> (i % 2 * 4);
            *codes = from_fn(|n| {
                (point >> (4 * n)) as u8 & ((1 << sign_bit) - 1) | (signs >> n & 1) << sign_bit
            });
        }
    }
}
