//! The panel layouts of F32, F16, BF16 and FP8 weights: how a block is written into fields, and
//! read back as vectors of f32. Repacking changes no weight.

use super::panel::{BlockReader, LaneWriter, Palette, PanelLayout};
use crate::{backend::cpu::simd::Simd, quant::FP8_BITS_TO_VALUE};

/// A layout that is repacked straight from a block of the file's bytes.
pub trait FileLayout: PanelLayout {
    /// The size of each of a block's fields, in order. By default they are words.
    #[cfg(feature = "cuda")]
    fn field_sizes() -> Vec<usize> {
        vec![4; Self::BYTES / 4]
    }

    fn pack(source: &[u8], out: &mut LaneWriter);
}

pub trait FloatLayout: PanelLayout {
    /// One column of the block, for all rows of the panel.
    fn weights<S: Simd>(block: BlockReader<S>, column: usize, palette: &Palette) -> S::Floats;
}

/// The columns of every float layout's block are a multiple of this.
pub const FLOAT_BLOCK: usize = 4;

#[inline(always)]
fn bytes<const N: usize>(source: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| source[at + i])
}

#[inline(always)]
fn copy_words(source: &[u8], out: &mut LaneWriter) {
    (0..source.len()).step_by(4).for_each(|at| out.field(at, bytes::<4>(source, at)));
}

pub struct F32;

impl PanelLayout for F32 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 4 * FLOAT_BLOCK;
}

impl FileLayout for F32 {
    fn pack(source: &[u8], out: &mut LaneWriter) {
        copy_words(source, out);
    }
}

impl FloatLayout for F32 {
    #[inline(always)]
    fn weights<S: Simd>(block: BlockReader<S>, column: usize, _: &Palette) -> S::Floats {
        block.simd.reinterpret(block.words(4 * column))
    }
}

pub struct F16;

impl PanelLayout for F16 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 2 * FLOAT_BLOCK;
}

impl FileLayout for F16 {
    #[cfg(feature = "cuda")]
    fn field_sizes() -> Vec<usize> {
        vec![2; Self::COLUMNS]
    }

    fn pack(source: &[u8], out: &mut LaneWriter) {
        (0..Self::BYTES).step_by(2).for_each(|at| out.field(at, bytes::<2>(source, at)));
    }
}

impl FloatLayout for F16 {
    #[inline(always)]
    fn weights<S: Simd>(block: BlockReader<S>, column: usize, _: &Palette) -> S::Floats {
        block.halves(2 * column)
    }
}

/// Two columns to a word; each becomes an f32 with one shift or one mask.
pub struct Bf16;

impl PanelLayout for Bf16 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 2 * FLOAT_BLOCK;
}

impl FileLayout for Bf16 {
    fn pack(source: &[u8], out: &mut LaneWriter) {
        copy_words(source, out);
    }
}

impl FloatLayout for Bf16 {
    #[inline(always)]
    fn weights<S: Simd>(block: BlockReader<S>, column: usize, _: &Palette) -> S::Floats {
        widen_bf16(block.simd, block.words(column / 2 * 4), column % 2)
    }
}

#[inline(always)]
pub fn widen_bf16<S: Simd>(s: S, pair: S::Words, which: usize) -> S::Floats {
    s.reinterpret(if which == 0 { s.shift_left(pair, 16) } else { s.mask(pair, !0xffff) })
}

/// An f32 scale, then a byte for each column. The scale includes `FP8_BITS_TO_VALUE`, so a byte's
/// bits need only be moved to their places in an f32.
pub struct Fp8;

impl PanelLayout for Fp8 {
    const COLUMNS: usize = 32;
    const BYTES: usize = 36;
}

impl FileLayout for Fp8 {
    #[cfg(feature = "cuda")]
    fn field_sizes() -> Vec<usize> {
        [vec![4], vec![1; Self::COLUMNS]].concat()
    }

    fn pack(source: &[u8], out: &mut LaneWriter) {
        out.word(0, (f32::from_le_bytes(bytes(source, 0)) * FP8_BITS_TO_VALUE).to_bits());
        (4..Self::BYTES).for_each(|at| out.field(at, [source[at]]));
    }
}

impl FloatLayout for Fp8 {
    #[inline(always)]
    fn weights<S: Simd>(block: BlockReader<S>, column: usize, _: &Palette) -> S::Floats {
        let s = block.simd;
        let bits = s.mask(s.shift_left(block.signed_bytes(4 + column), 20), 0x87f0_0000);
        s.mul(s.reinterpret(bits), s.reinterpret(block.words(0)))
    }
}
