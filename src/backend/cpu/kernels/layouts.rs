//! How each format's blocks are packed into fields, and unpacked into vectors.
//!
//! The CUDA kernels read the quantised layouts too (`kernels/formats.cuh`).
//!
//! Packing moves bits and changes no value. A *quad* is four consecutive codes, a byte each, in
//! one word; a *step* is four quads, and a *group* two steps.

use super::{
    fields::{Fields, LaneWriter},
    slim::Palette,
};
use crate::{
    backend::cpu::simd::{ByteProduct, Simd},
    quant::{IQ4_NL_LEVELS, q4_k_scale_and_min},
};

pub trait Layout: Sync + 'static {
    /// Columns in a block, and its size once packed.
    const COLUMNS: usize;
    const BYTES: usize;
}

/// Holds a block of a file's format.
pub trait FileLayout: Layout {
    fn pack(source: &[u8], out: &mut LaneWriter);
}

pub trait FloatLayout: Layout {
    fn weights<S: Simd>(block: Fields<S>, column: usize, palette: &Palette) -> S::Floats;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Codes {
    /// From 0 to `largest`, which is below 128. The weight's level is `code - zero`.
    Small { largest: u8, zero: u8 },
    /// Signed bytes, moved up by [`bias`].
    Levels,
    /// Signed bytes of weights so fine that their activations must keep all eight bits.
    Bytes,
}

/// Makes a signed byte the kind that the processor multiplies.
pub fn bias<S: Simd>() -> u8 {
    if S::PRODUCT == ByteProduct::Signed { 0 } else { 128 }
}

/// A group's weights are `scale * level - offset`.
#[derive(Clone, Copy)]
pub struct Factors<F> {
    pub scale: F,
    /// Where the second step has a scale of its own.
    pub second_scale: Option<F>,
    pub offset: Option<F>,
}

impl<F> Factors<F> {
    #[inline(always)]
    pub fn of(scale: F) -> Self {
        Self { scale, second_scale: None, offset: None }
    }
}

pub trait QuantizedLayout: Layout {
    const CODES: Codes;
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4];
    fn factors<S: Simd>(block: Fields<S>, group: usize) -> Factors<S::Floats>;
}

const NIBBLES: u32 = 0x0f0f_0f0f;
pub const LOW_BITS: u32 = 0x0101_0101;
/// Every float row is a whole number of these.
pub const FLOAT_BLOCK: usize = 4;

#[inline(always)]
fn bytes<const N: usize>(source: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| source[at + i])
}

#[inline(always)]
fn word(source: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes(source, at))
}

#[inline(always)]
fn copy_words(source: &[u8], out: &mut LaneWriter) {
    for at in (0..source.len()).step_by(4) {
        out.word(at, word(source, at));
    }
}

/// Quad `i` of a run of nibbles as files have them: all the low ones, then all the high ones.
#[inline(always)]
fn nibble_quad(run: &[u8], i: usize) -> u32 {
    word(run, 4 * i % run.len()) >> (4 * i / run.len() * 4) & NIBBLES
}

/// Stores neighbouring quads in the two nibbles of one word, so that a step is two loads.
#[inline(always)]
fn pack_nibbles(run: &[u8], offset: usize, out: &mut LaneWriter) {
    for i in 0..run.len() / 4 {
        out.word(offset + 4 * i, nibble_quad(run, 2 * i) | nibble_quad(run, 2 * i + 1) << 4);
    }
}

#[inline(always)]
fn nibble_step<S: Simd>(block: Fields<S>, offset: usize) -> [S::Words; 4] {
    let (s, a, b) = (block.simd, block.words(offset), block.words(offset + 4));
    let (a_high, b_high) = (s.shift_right(a, 4), s.shift_right(b, 4));
    [s.mask(a, NIBBLES), s.mask(a_high, NIBBLES), s.mask(b, NIBBLES), s.mask(b_high, NIBBLES)]
}

pub struct F32;

impl Layout for F32 {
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
    fn weights<S: Simd>(block: Fields<S>, column: usize, _: &Palette) -> S::Floats {
        block.simd.reinterpret(block.words(4 * column))
    }
}

pub struct F16;

impl Layout for F16 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 2 * FLOAT_BLOCK;
}

impl FileLayout for F16 {
    fn pack(source: &[u8], out: &mut LaneWriter) {
        (0..Self::BYTES).step_by(2).for_each(|at| out.field(at, bytes::<2>(source, at)));
    }
}

impl FloatLayout for F16 {
    #[inline(always)]
    fn weights<S: Simd>(block: Fields<S>, column: usize, _: &Palette) -> S::Floats {
        block.halves(2 * column)
    }
}

/// Two columns to a word; each becomes an f32 with one shift or one mask.
pub struct Bf16;

impl Layout for Bf16 {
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
    fn weights<S: Simd>(block: Fields<S>, column: usize, _: &Palette) -> S::Floats {
        widen_bf16(block.simd, block.words(column / 2 * 4), column % 2)
    }
}

#[inline(always)]
pub fn widen_bf16<S: Simd>(s: S, pair: S::Words, which: usize) -> S::Floats {
    s.reinterpret(if which == 0 { s.shift_left(pair, 16) } else { s.mask(pair, !0xffff) })
}

/// 32 codes, then the scale.
pub struct Q8_0;

impl Layout for Q8_0 {
    const COLUMNS: usize = 32;
    const BYTES: usize = 34;
}

impl FileLayout for Q8_0 {
    fn pack(source: &[u8], out: &mut LaneWriter) {
        copy_words(&source[2..34], out);
        out.field(32, bytes::<2>(source, 0));
    }
}

impl QuantizedLayout for Q8_0 {
    const CODES: Codes = Codes::Bytes;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let at = 16 * step;
        [block.words(at), block.words(at + 4), block.words(at + 8), block.words(at + 12)]
    }

    #[inline(always)]
    fn factors<S: Simd>(block: Fields<S>, _: usize) -> Factors<S::Floats> {
        Factors::of(block.halves(32))
    }
}

/// 32 nibbles, then the scale.
pub struct Q4_0;

impl Layout for Q4_0 {
    const COLUMNS: usize = 32;
    const BYTES: usize = 18;
}

impl FileLayout for Q4_0 {
    #[inline(always)]
    fn pack(source: &[u8], out: &mut LaneWriter) {
        pack_nibbles(&source[2..18], 0, out);
        out.field(16, bytes::<2>(source, 0));
    }
}

impl QuantizedLayout for Q4_0 {
    const CODES: Codes = Codes::Small { largest: 15, zero: 8 };

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        nibble_step(block, 8 * step)
    }

    #[inline(always)]
    fn factors<S: Simd>(block: Fields<S>, _: usize) -> Factors<S::Floats> {
        Factors::of(block.halves(16))
    }
}

/// Laid out like `Q4_0`.
pub struct Iq4Nl;

impl Layout for Iq4Nl {
    const COLUMNS: usize = Q4_0::COLUMNS;
    const BYTES: usize = Q4_0::BYTES;
}

impl FileLayout for Iq4Nl {
    #[inline(always)]
    fn pack(source: &[u8], out: &mut LaneWriter) {
        Q4_0::pack(source, out);
    }
}

impl QuantizedLayout for Iq4Nl {
    const CODES: Codes = Codes::Levels;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let (mut quads, mut levels) = (nibble_step(block, 8 * step), IQ4_NL_LEVELS);
        for level in &mut levels {
            *level = level.wrapping_add_unsigned(bias::<S>());
        }
        for quad in &mut quads {
            *quad = block.simd.look_up(&levels, *quad);
        }
        quads
    }

    #[inline(always)]
    fn factors<S: Simd>(block: Fields<S>, _: usize) -> Factors<S::Floats> {
        Factors::of(block.halves(16))
    }
}

/// 32 nibbles, a word whose bytes hold quad `i`'s fifth bits at bit `i`, then the scale.
pub struct Q5_0;

impl Layout for Q5_0 {
    const COLUMNS: usize = 32;
    const BYTES: usize = 22;
}

impl FileLayout for Q5_0 {
    fn pack(source: &[u8], out: &mut LaneWriter) {
        let fifth_bits = word(source, 2);
        pack_nibbles(&source[6..22], 0, out);
        out.word(16, (0..32).map(|i| (fifth_bits >> i & 1) << (i % 4 * 8 + i / 4)).sum());
        out.field(20, bytes::<2>(source, 0));
    }
}

impl QuantizedLayout for Q5_0 {
    const CODES: Codes = Codes::Small { largest: 31, zero: 16 };

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let (s, mut quads) = (block.simd, nibble_step(block, 8 * step));
        let fifth_bits = s.shift_right(block.words(16), 4 * step as u32);
        for (i, quad) in (0..).zip(&mut quads) {
            *quad = s.xor(*quad, s.mask(s.shift_left(fifth_bits, 4 - i), LOW_BITS << 4));
        }
        quads
    }

    #[inline(always)]
    fn factors<S: Simd>(block: Fields<S>, _: usize) -> Factors<S::Floats> {
        Factors::of(block.halves(20))
    }
}

/// 8 scales and 8 minima widened to a byte each, the f16 factors of both, then 256 nibbles. In a long
/// block the scales come first, so that it is read from front to back.
pub struct Q4K;

impl Layout for Q4K {
    const COLUMNS: usize = 256;
    const BYTES: usize = 148;
}

impl FileLayout for Q4K {
    fn pack(source: &[u8], out: &mut LaneWriter) {
        for run in 0..4 {
            pack_nibbles(&source[16 + 32 * run..][..32], 20 + 32 * run, out);
        }
        for group in 0..8 {
            let (scale, min) = q4_k_scale_and_min(source, group);
            out.field(group, [scale]);
            out.field(8 + group, [min]);
        }
        out.field(16, bytes::<2>(source, 0));
        out.field(18, bytes::<2>(source, 2));
    }
}

impl QuantizedLayout for Q4K {
    const CODES: Codes = Codes::Small { largest: 15, zero: 0 };

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        nibble_step(block, 20 + 8 * step)
    }

    #[inline(always)]
    fn factors<S: Simd>(block: Fields<S>, group: usize) -> Factors<S::Floats> {
        let scale = block.simd.mul(block.halves(16), block.signed_bytes(group));
        let offset = block.simd.mul(block.halves(18), block.signed_bytes(8 + group));
        Factors { offset: Some(offset), ..Factors::of(scale) }
    }
}

/// 16 scales, their f16 factor, then 16 steps of three words. Each word holds a quad in its low
/// six bits, and a third of the step's last quad in its top two.
pub struct Q6K;

impl Layout for Q6K {
    const COLUMNS: usize = 256;
    const BYTES: usize = 210;
}

impl FileLayout for Q6K {
    fn pack(source: &[u8], out: &mut LaneWriter) {
        let quad = |index: usize| {
            let (run, i) = (index / 32, index % 32);
            let high = word(source, 128 + 32 * run + 4 * i % 32) >> (i / 8 * 2) & (3 * LOW_BITS);
            nibble_quad(&source[64 * run..][..64], i) | high << 4
        };
        for step in 0..16 {
            let last = quad(4 * step + 3);
            for i in 0..3 {
                let third = last >> (2 * i) & (3 * LOW_BITS);
                out.word(18 + 12 * step + 4 * i, quad(4 * step + i) | third << 6);
            }
            out.field(step, [source[192 + step]]);
        }
        out.field(16, bytes::<2>(source, 208));
    }
}

impl QuantizedLayout for Q6K {
    const CODES: Codes = Codes::Small { largest: 63, zero: 32 };

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let s = block.simd;
        let mut quads = [s.splat_word(0); 4];
        for i in 0..3 {
            let word = block.words(18 + 12 * step + 4 * i);
            quads[i] = s.mask(word, 63 * LOW_BITS);
            let third = s.mask(s.shift_right(word, 6 - 2 * i as u32), (3 * LOW_BITS) << (2 * i));
            quads[3] = s.xor(quads[3], third);
        }
        quads
    }

    #[inline(always)]
    fn factors<S: Simd>(block: Fields<S>, group: usize) -> Factors<S::Floats> {
        let (s, factor) = (block.simd, block.halves(16));
        let first = s.mul(factor, block.signed_bytes(2 * group));
        let second = s.mul(factor, block.signed_bytes(2 * group + 1));
        Factors { second_scale: Some(second), ..Factors::of(first) }
    }
}
