//! BF16 weights in 12 bits, with nothing lost.
//!
//! A BF16's high byte is its sign and all but one bit of its exponent, and a trained matrix uses few
//! of those. So a weight keeps its low byte, and a nibble picks its high byte from the matrix's
//! *palette*. The few *strays* that the palette lacks are packed as zero, and added from a list.
//! Decoding then reads a quarter less.

use std::cmp::Reverse;

use half::bf16;

use super::{
    fields::{Fields, LaneWriter},
    layouts::{FLOAT_BLOCK, FloatLayout, Layout, widen_bf16},
};
use crate::{backend::cpu::simd::Simd, weights::HostMatrix};

/// The first entry is zero.
pub type Palette = [i8; 16];

/// A stray takes about as long as 30 other weights.
pub const MOST_STRAYS: f64 = 0.003;
const SAMPLED_WEIGHTS: usize = 1 << 17;

#[derive(Clone, Copy)]
pub struct Stray {
    /// Counted through the stack's padded panels.
    pub output: u32,
    pub column: u32,
    pub weight: f32,
}

/// Four low bytes, then their nibbles.
pub struct SlimBf16;

impl Layout for SlimBf16 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 6;
}

impl FloatLayout for SlimBf16 {
    #[inline(always)]
    fn weights<S: Simd>(block: Fields<S>, column: usize, palette: &Palette) -> S::Floats {
        let s = block.simd;
        let pairs = s.interleave(block.words(0), s.look_up(palette, block.nibbles(4)));
        widen_bf16(s, pairs[column / 2], column % 2)
    }
}

pub struct Slimmer {
    pub palette: Palette,
    /// For each high byte.
    nibbles: [u8; 256],
}

impl Slimmer {
    /// `None` if too many weights of a sample would be strays.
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
        let mut slimmer = Self { palette: [0; 16], nibbles: [0; 256] };
        for (nibble, &high) in by_count[..16].iter().enumerate() {
            slimmer.palette[nibble] = high as i8;
            slimmer.nibbles[usize::from(high)] = nibble as u8;
        }
        (total(&by_count[16..]) <= MOST_STRAYS * total(&by_count)).then_some(slimmer)
    }

    /// Packs one block, and passes on the column and value of each stray.
    #[inline]
    pub fn pack(&self, source: &[u8], out: &mut LaneWriter, mut stray: impl FnMut(usize, f32)) {
        let (mut lows, mut nibbles) = ([0; 4], [0; 4]);
        for (column, &[low, high]) in source.as_chunks().0[..4].iter().enumerate() {
            let nibble = self.nibbles[usize::from(high)];
            // High byte zero would be a subnormal number, which some processors multiply slowly.
            if nibble != 0 {
                lows[column] = low;
                nibbles[column] = nibble;
            } else if [low, high] != [0, 0] {
                stray(column, bf16::from_le_bytes([low, high]).to_f32());
            }
        }
        out.bytes_to_interleave(0, lows);
        out.nibbles_to_interleave(4, nibbles);
    }
}
