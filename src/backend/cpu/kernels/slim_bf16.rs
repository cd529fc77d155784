//! Lossless compression of BF16 weights to 12 bits, so that decode reads a quarter less.
//!
//! A BF16's high byte is its sign and all but one bit of its exponent, and a trained matrix uses
//! few values of it. So a weight keeps its low byte, and a nibble picks its high byte from the
//! matrix's *palette* of 16, whose first entry is zero. The few *outliers* that the palette lacks
//! are stored as zero, and their products are added afterwards from a sparse list.

use std::cmp::Reverse;

use half::bf16;

use super::{
    float_layouts::{FLOAT_BLOCK, FloatLayout, widen_bf16},
    panel::{BlockReader, LaneWriter, Palette, PanelLayout},
};
use crate::{backend::cpu::simd::Simd, weights::HostMatrix};

/// A matrix with a larger share of outliers stays plain BF16, since multiplying one outlier takes
/// about as long as multiplying 30 packed weights.
pub const MAX_OUTLIER_SHARE: f64 = 0.003;
const SAMPLED_WEIGHTS: usize = 1 << 17;

#[derive(Clone, Copy)]
pub struct Outlier {
    /// The weight's row, counted through the whole stack with its panels' padding.
    pub output: u32,
    pub column: u32,
    pub weight: f32,
}

/// A block is the low bytes of four weights, then their four nibbles.
pub struct SlimBf16;

impl PanelLayout for SlimBf16 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 6;
}

impl SlimBf16 {
    /// The block as plain BF16, two columns to a word.
    #[inline(always)]
    pub fn pairs<S: Simd>(block: BlockReader<S>, palette: &Palette) -> [S::Words; 2] {
        block.simd.interleave(block.words(0), block.simd.look_up(palette, block.nibbles(4)))
    }
}

impl FloatLayout for SlimBf16 {
    #[inline(always)]
    fn weights<S: Simd>(block: BlockReader<S>, column: usize, palette: &Palette) -> S::Floats {
        widen_bf16(block.simd, Self::pairs(block, palette)[column / 2], column % 2)
    }
}

pub struct SlimEncoder {
    pub palette: Palette,
    /// For each high byte, its index in the palette, or 0 if it has none.
    nibbles: [u8; 256],
}

impl SlimEncoder {
    /// Chooses the palette from a sample of the rows. `None` if that would leave too many outliers.
    pub fn fit(stack: &[HostMatrix]) -> Option<Self> {
        let HostMatrix { rows, columns, .. } = stack[0];
        let stride = (stack.len() * rows * columns / SAMPLED_WEIGHTS).clamp(1, stack.len() * rows);
        let mut counts = [0usize; 256];
        for row in (0..stack.len() * rows).step_by(stride) {
            for &[_, high] in stack[row / rows].row(row % rows).as_chunks().0 {
                counts[usize::from(high)] += 1;
            }
        }
        let mut by_count = Vec::from_iter(0..=u8::MAX);
        by_count[1..].sort_by_key(|&high| Reverse(counts[usize::from(high)]));
        let total =
            |highs: &[u8]| highs.iter().map(|&h| counts[usize::from(h)] as f64).sum::<f64>();
        let mut encoder = Self { palette: [0; 16], nibbles: [0; 256] };
        for (nibble, &high) in by_count[..16].iter().enumerate() {
            encoder.palette[nibble] = high as i8;
            encoder.nibbles[usize::from(high)] = nibble as u8;
        }
        (total(&by_count[16..]) <= MAX_OUTLIER_SHARE * total(&by_count)).then_some(encoder)
    }

    /// Packs one block, and calls `outlier` with the column and value of each outlier in it.
    #[inline]
    pub fn pack(&self, source: &[u8], out: &mut LaneWriter, mut outlier: impl FnMut(usize, f32)) {
        let (mut lows, mut nibbles) = ([0; 4], [0; 4]);
        for (column, &[low, high]) in source.as_chunks().0[..4].iter().enumerate() {
            let nibble = self.nibbles[usize::from(high)];
            // Palette entry 0 is used only for an exact zero. A zero high byte with another low
            // byte could be a subnormal, which some processors multiply slowly.
            if nibble != 0 {
                lows[column] = low;
                nibbles[column] = nibble;
            } else if [low, high] != [0, 0] {
                outlier(column, bf16::from_le_bytes([low, high]).to_f32());
            }
        }
        out.bytes_to_interleave(0, lows);
        out.nibbles_to_interleave(4, nibbles);
    }
}
