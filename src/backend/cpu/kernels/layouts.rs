//! How each format's blocks are packed into fields, and unpacked into vectors.
//!
//! The CUDA kernels read the quantised layouts too (`kernels/formats.cuh`).
//!
//! Packing moves bits and changes no value. A *quad* is four consecutive codes, a byte each, in
//! one word; a *step* is four quads.

use super::fields::{Fields, LaneWriter};
use crate::{
    backend::cpu::simd::Simd,
    quant::{IQ4_NL_LEVELS, q4_k_scale_and_min},
};

pub trait Layout {
    /// Columns in a block, and its size once packed.
    const COLUMNS: usize;
    const BYTES: usize;
    fn pack(source: &[u8], out: &mut LaneWriter);
}

pub trait FloatLayout: Layout {
    fn weights<S: Simd>(block: Fields<S>, column: usize) -> S::Floats;
}

pub enum Codes {
    Signed,
    /// Below 32.
    Narrow,
    /// Below 64.
    Wide,
}

/// `weight = scale * code - offset`, with a scale and an offset for each group of columns.
pub trait QuantizedLayout: Layout {
    const CODES: Codes;
    const GROUP_STEPS: usize = 2;
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4];
    fn scale_and_offset<S: Simd>(block: Fields<S>, group: usize) -> (S::Floats, Option<S::Floats>);
}

const NIBBLES: u32 = 0x0f0f_0f0f;
const LOW_BITS: u32 = 0x0101_0101;
/// Every float row is a whole number of these.
const FLOAT_BLOCK: usize = 4;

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
fn nibble_step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
    let (s, a, b) = (block.simd, block.words(8 * step), block.words(8 * step + 4));
    let (a_high, b_high) = (s.shift_right(a, 4), s.shift_right(b, 4));
    [s.mask(a, NIBBLES), s.mask(a_high, NIBBLES), s.mask(b, NIBBLES), s.mask(b_high, NIBBLES)]
}

/// For formats whose codes are centred on `zero`.
#[inline(always)]
fn centred<S: Simd>(simd: S, scale: S::Floats, zero: f32) -> (S::Floats, Option<S::Floats>) {
    (scale, Some(simd.mul(scale, simd.splat(zero))))
}

pub struct F32;

impl Layout for F32 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 4 * FLOAT_BLOCK;

    fn pack(source: &[u8], out: &mut LaneWriter) {
        copy_words(source, out);
    }
}

impl FloatLayout for F32 {
    #[inline(always)]
    fn weights<S: Simd>(block: Fields<S>, column: usize) -> S::Floats {
        block.simd.reinterpret(block.words(4 * column))
    }
}

pub struct F16;

impl Layout for F16 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 2 * FLOAT_BLOCK;

    fn pack(source: &[u8], out: &mut LaneWriter) {
        (0..Self::BYTES).step_by(2).for_each(|at| out.field(at, bytes::<2>(source, at)));
    }
}

impl FloatLayout for F16 {
    #[inline(always)]
    fn weights<S: Simd>(block: Fields<S>, column: usize) -> S::Floats {
        block.halves(2 * column)
    }
}

/// Two columns to a word; each becomes an f32 with one shift or one mask.
pub struct Bf16;

impl Layout for Bf16 {
    const COLUMNS: usize = FLOAT_BLOCK;
    const BYTES: usize = 2 * FLOAT_BLOCK;

    fn pack(source: &[u8], out: &mut LaneWriter) {
        copy_words(source, out);
    }
}

impl FloatLayout for Bf16 {
    #[inline(always)]
    fn weights<S: Simd>(block: Fields<S>, column: usize) -> S::Floats {
        let (s, pair) = (block.simd, block.words(column / 2 * 4));
        s.reinterpret(if column.is_multiple_of(2) {
            s.shift_left(pair, 16)
        } else {
            s.mask(pair, !0xffff)
        })
    }
}

/// 32 codes, then the scale.
pub struct Q8_0;

impl Layout for Q8_0 {
    const COLUMNS: usize = 32;
    const BYTES: usize = 34;

    fn pack(source: &[u8], out: &mut LaneWriter) {
        copy_words(&source[2..34], out);
        out.field(32, bytes::<2>(source, 0));
    }
}

impl QuantizedLayout for Q8_0 {
    const CODES: Codes = Codes::Signed;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let at = 16 * step;
        [block.words(at), block.words(at + 4), block.words(at + 8), block.words(at + 12)]
    }

    #[inline(always)]
    fn scale_and_offset<S: Simd>(block: Fields<S>, _: usize) -> (S::Floats, Option<S::Floats>) {
        (block.halves(32), None)
    }
}

/// 32 nibbles, then the scale.
pub struct Q4_0;

impl Layout for Q4_0 {
    const COLUMNS: usize = 32;
    const BYTES: usize = 18;

    #[inline(always)]
    fn pack(source: &[u8], out: &mut LaneWriter) {
        pack_nibbles(&source[2..18], 0, out);
        out.field(16, bytes::<2>(source, 0));
    }
}

impl QuantizedLayout for Q4_0 {
    const CODES: Codes = Codes::Narrow;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        nibble_step(block, step)
    }

    #[inline(always)]
    fn scale_and_offset<S: Simd>(block: Fields<S>, _: usize) -> (S::Floats, Option<S::Floats>) {
        centred(block.simd, block.halves(16), 8.0)
    }
}

/// Laid out like `Q4_0`.
pub struct Iq4Nl;

impl Layout for Iq4Nl {
    const COLUMNS: usize = Q4_0::COLUMNS;
    const BYTES: usize = Q4_0::BYTES;

    #[inline(always)]
    fn pack(source: &[u8], out: &mut LaneWriter) {
        Q4_0::pack(source, out);
    }
}

impl QuantizedLayout for Iq4Nl {
    const CODES: Codes = Codes::Signed;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let mut quads = nibble_step(block, step);
        for quad in &mut quads {
            *quad = block.simd.look_up(&IQ4_NL_LEVELS, *quad);
        }
        quads
    }

    #[inline(always)]
    fn scale_and_offset<S: Simd>(block: Fields<S>, _: usize) -> (S::Floats, Option<S::Floats>) {
        (block.halves(16), None)
    }
}

/// 32 nibbles, a word whose bytes hold quad `i`'s fifth bits at bit `i`, then the scale.
pub struct Q5_0;

impl Layout for Q5_0 {
    const COLUMNS: usize = 32;
    const BYTES: usize = 22;

    fn pack(source: &[u8], out: &mut LaneWriter) {
        let fifth_bits = word(source, 2);
        pack_nibbles(&source[6..22], 0, out);
        out.word(16, (0..32).map(|i| (fifth_bits >> i & 1) << (i % 4 * 8 + i / 4)).sum());
        out.field(20, bytes::<2>(source, 0));
    }
}

impl QuantizedLayout for Q5_0 {
    const CODES: Codes = Codes::Narrow;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let (s, mut quads) = (block.simd, nibble_step(block, step));
        let fifth_bits = s.shift_right(block.words(16), 4 * step as u32);
        for (i, quad) in (0..).zip(&mut quads) {
            *quad = s.or(*quad, s.mask(s.shift_left(fifth_bits, 4 - i), LOW_BITS << 4));
        }
        quads
    }

    #[inline(always)]
    fn scale_and_offset<S: Simd>(block: Fields<S>, _: usize) -> (S::Floats, Option<S::Floats>) {
        centred(block.simd, block.halves(20), 16.0)
    }
}

/// 256 nibbles, 8 scales and 8 minima widened to a byte each, then the f16 factors of both.
pub struct Q4K;

impl Layout for Q4K {
    const COLUMNS: usize = 256;
    const BYTES: usize = 148;

    fn pack(source: &[u8], out: &mut LaneWriter) {
        for run in 0..4 {
            pack_nibbles(&source[16 + 32 * run..][..32], 32 * run, out);
        }
        for group in 0..8 {
            let (scale, min) = q4_k_scale_and_min(source, group);
            out.field(128 + group, [scale]);
            out.field(136 + group, [min]);
        }
        out.field(144, bytes::<2>(source, 0));
        out.field(146, bytes::<2>(source, 2));
    }
}

impl QuantizedLayout for Q4K {
    const CODES: Codes = Codes::Narrow;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        nibble_step(block, step)
    }

    #[inline(always)]
    fn scale_and_offset<S: Simd>(block: Fields<S>, group: usize) -> (S::Floats, Option<S::Floats>) {
        let scale = block.simd.mul(block.halves(144), block.signed_bytes(128 + group));
        (scale, Some(block.simd.mul(block.halves(146), block.signed_bytes(136 + group))))
    }
}

/// 16 steps of three words, 16 scales, then their f16 factor. Each word holds a quad in its low
/// six bits, and a third of the step's last quad in its top two.
pub struct Q6K;

impl Layout for Q6K {
    const COLUMNS: usize = 256;
    const BYTES: usize = 210;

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
                out.word(12 * step + 4 * i, quad(4 * step + i) | third << 6);
            }
            out.field(192 + step, [source[192 + step]]);
        }
        out.field(208, bytes::<2>(source, 208));
    }
}

impl QuantizedLayout for Q6K {
    const CODES: Codes = Codes::Wide;
    const GROUP_STEPS: usize = 1;

    #[inline(always)]
    fn step<S: Simd>(block: Fields<S>, step: usize) -> [S::Words; 4] {
        let s = block.simd;
        let mut quads = [s.splat_word(0); 4];
        for i in 0..3 {
            let word = block.words(12 * step + 4 * i);
            quads[i] = s.mask(word, 63 * LOW_BITS);
            let third = s.mask(s.shift_right(word, 6 - 2 * i as u32), (3 * LOW_BITS) << (2 * i));
            quads[3] = s.or(quads[3], third);
        }
        quads
    }

    #[inline(always)]
    fn scale_and_offset<S: Simd>(block: Fields<S>, group: usize) -> (S::Floats, Option<S::Floats>) {
        centred(
            block.simd,
            block.simd.mul(block.halves(208), block.signed_bytes(192 + group)),
            32.0,
        )
    }
}
