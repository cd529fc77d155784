//! The panel layout of quantised weights. All formats but those of `lattice_layouts` are repacked into
//! [`PackedQuant`], under five parameters. One kernel serves them all. The CUDA kernels read the same layout
//! (`kernels/quantized.cuh`). `quant/blocks.rs` explains codes, levels, scales and factors.
//!
//! A *quad* is the codes of four consecutive weights, a byte each, in one u32: one lane's operand
//! for `vpdpbusd` or `sdot`. A *group* is eight quads: the 32 weights that are multiplied with one
//! block of int8 activations. In this file, a *step* is half a group, 16 weights.
//!
//! A row's block is `[scales | minima | factor | minima's factor | codes]`, less what its format
//! lacks. A group's codes take `BITS` words, and a shift and a mask give a quad:
//! - With 2, 4 or 8 bits, each word holds 4, 2 or 1 quads, the first in the low bits of each byte.
//! - With 3 or 5 bits, the low 2 or 4 are stored so, and the last word has all eight quads' top
//!   bits.
//! - With 6 bits, each step has three words. They hold a quad each, and the fourth quad is spread
//!   over the top two bits of their bytes.

use super::panel::{BlockReader, LaneWriter, PanelLayout};
use crate::{
    backend::cpu::simd::{ByteProduct, Simd},
    quant::{Format, UnpackedBlock},
};

/// - `BITS`: the width of a code.
/// - `ZERO`: the code of a zero weight; but see `TABLE`.
/// - `SCALES`: 0 for a block of 32 columns; 8 or 16 sub-block scales for one of 256.
/// - `MINS`: whether there are minima. With 16 scales, each shares a byte with its minimum.
/// - `FACTOR`: how the block's factor is stored.
pub struct PackedQuant<
    const BITS: usize,
    const ZERO: u8,
    const SCALES: usize,
    const MINS: bool,
    const FACTOR: usize,
>;

/// A `ZERO` of `TABLE` or more says that a code indexes the matrix's palette of levels, so formats
/// that differ only in their levels share a kernel. `TABLE + n` also promises that the levels are
/// smaller than `n` in magnitude, so the kernel can add `n` to get small unsigned bytes. MXFP4's
/// levels are -12 to 12, so it has `TABLE + 16`, and the kernel multiplies bytes of 4 to 28.
pub const TABLE: u8 = 128;
/// The type of a block's factor (ggml's `d`): an 8-bit exponent, an f16 or an f32. Each constant is
/// also that type's size in bytes.
pub const EXPONENT: usize = 1;
pub const HALF: usize = 2;
pub const SINGLE: usize = 4;

/// The lowest bit of each byte of a word.
pub const LOW_BITS: u32 = 0x0101_0101;

/// The range of the bytes that the kernel multiplies, after any look-up in the palette. It decides
/// how the kernel keeps 16-bit sums from overflowing.
#[derive(Clone, Copy, PartialEq)]
pub enum Codes {
    /// From 0 to `largest`, which is below 128. The weight's level is `code - zero`.
    Small { largest: u8, zero: u8 },
    /// Any signed bytes from the palette, plus [`bias`]: IQ4_NL and IQ4_XS.
    Levels,
    /// Any signed bytes: Q8_0. Its activations never get the coarser scale of
    /// `Rounding::has_headroom`, which would waste the precision of 8-bit weights.
    Bytes,
}

/// What is added to a signed level, for an instruction set that multiplies unsigned weights.
pub fn bias<S: Simd>() -> u8 {
    if S::PRODUCT == ByteProduct::Signed { 0 } else { 128 }
}

/// A group's weights are `scale * level - offset`.
#[derive(Clone, Copy)]
pub struct Factors<F> {
    pub scale: F,
    /// The second step's scale, if it has its own.
    pub second_scale: Option<F>,
    pub offset: Option<F>,
    /// The second step's offset minus the first's, if it has its own.
    pub extra_offset: Option<F>,
}

impl<F> Factors<F> {
    #[inline(always)]
    pub fn of(scale: F) -> Self {
        Self { scale, second_scale: None, offset: None, extra_offset: None }
    }
}

/// What the kernel needs to read a layout.
pub trait QuantizedLayout: PanelLayout {
    const CODES: Codes;
    /// Whether `quads` gives indices into the palette, which the kernel must look up.
    const HAS_TABLE: bool = false;
    /// Whether unpacking is so slow that the order in which memory is read makes no difference.
    const IS_BOUND_BY_UNPACKING: bool = false;
    /// The columns of a step, in the order in which `quads` gives them. The activations are put in the
    /// same order.
    const STEP_ORDER: [usize; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    fn quads<S: Simd>(block: BlockReader<S>, group: usize) -> [S::Words; 8];
    fn factors<S: Simd>(block: BlockReader<S>, group: usize) -> Factors<S::Floats>;
}

/// A layout that a file's quantised blocks are repacked into.
pub trait BlockLayout: QuantizedLayout {
    /// The size of each of a block's fields, in order.
    #[cfg(feature = "cuda")]
    fn field_sizes() -> Vec<usize>;
    /// Repacks each of a row's `blocks` in a file of `format`.
    fn pack<'a>(format: Format, blocks: impl Iterator<Item = (&'a [u8], LaneWriter<'a>)>);
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    PackedQuant<BITS, ZERO, SCALES, MINS, FACTOR>
{
    const FACTOR_AT: usize = if SCALES == 8 && MINS { 16 } else { SCALES };
    const CODES_AT: usize = Self::FACTOR_AT + FACTOR + if MINS { HALF } else { 0 };
    /// The bits of a code without its top one, if `BITS` is odd.
    const LOW: usize = BITS & !1;
    const LOW_MASK: u32 = ((1 << Self::LOW) - 1) * LOW_BITS;

    /// Which of a group's words holds a quad's low bits, and at what shift.
    #[inline(always)]
    const fn word_and_shift(quad: usize) -> (usize, usize) {
        if BITS == 6 { (quad - quad / 4, 0) } else { (quad * Self::LOW / 8, quad * Self::LOW % 8) }
    }

    #[inline(always)]
    fn pack_block(block: &UnpackedBlock, out: &mut LaneWriter) {
        for i in 0..SCALES {
            let step = if SCALES == 8 { 2 * i } else { i };
            let (scale, min) = (block.scales[step] as u8, block.mins[step]);
            out.field(i, [if MINS && SCALES == 16 { scale | min << 4 } else { scale }]);
            if MINS && SCALES == 8 {
                out.field(8 + i, [min]);
            }
        }
        match FACTOR {
            EXPONENT => out.field(Self::FACTOR_AT, [(block.gain.to_bits() >> 23) as u8]),
            HALF => out.field(Self::FACTOR_AT, block.factor.to_le_bytes()),
            _ => out.word(Self::FACTOR_AT, (block.factor.to_f32() * block.gain).to_bits()),
        }
        if MINS {
            out.field(Self::FACTOR_AT + FACTOR, block.min_factor.to_le_bytes());
        }
        for (group, codes) in block.codes[..Self::COLUMNS].as_chunks::<32>().0.iter().enumerate() {
            let mut words = [0; BITS];
            for (i, quad) in bytemuck::cast::<_, [u32; 8]>(*codes).into_iter().enumerate() {
                let (word, shift) = Self::word_and_shift(i);
                if BITS == 6 && i % 4 == 3 {
                    (0..3).for_each(|j| {
                        words[word - 3 + j] |= (quad >> (2 * j) & (3 * LOW_BITS)) << 6
                    });
                } else {
                    words[word] |= (quad & Self::LOW_MASK) << shift;
                }
                if BITS % 2 == 1 {
                    words[BITS - 1] |= (quad >> Self::LOW & LOW_BITS) << i;
                }
            }
            for (i, word) in words.into_iter().enumerate() {
                out.word(Self::CODES_AT + 4 * (BITS * group + i), word);
            }
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(block: BlockReader<S>, group: usize, index: usize) -> S::Words {
        let (s, (word, shift)) = (block.simd, Self::word_and_shift(index));
        let at = Self::CODES_AT + 4 * BITS * group;
        if BITS == 6 && index % 4 == 3 {
            let mut quad = s.splat_word(0);
            for j in 0..3 {
                let third = s.shift_right(block.words(at + 4 * (word - 3 + j)), 6 - 2 * j as u32);
                quad = s.xor(quad, s.mask(third, (3 * LOW_BITS) << (2 * j)));
            }
            return quad;
        }
        let low = s.mask(s.shift_right(block.words(at + 4 * word), shift as u32), Self::LOW_MASK);
        if BITS.is_multiple_of(2) {
            return low;
        }
        let top_bits = block.words(at + 4 * (BITS - 1));
        let moved = if index < Self::LOW {
            s.shift_left(top_bits, (Self::LOW - index) as u32)
        } else {
            s.shift_right(top_bits, (index - Self::LOW) as u32)
        };
        s.xor(low, s.mask(moved, LOW_BITS << Self::LOW))
    }
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    PanelLayout for PackedQuant<BITS, ZERO, SCALES, MINS, FACTOR>
{
    const COLUMNS: usize = if SCALES == 0 { 32 } else { 256 };
    const BYTES: usize = Self::CODES_AT + Self::COLUMNS * BITS / 8;
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    BlockLayout for PackedQuant<BITS, ZERO, SCALES, MINS, FACTOR>
{
    #[cfg(feature = "cuda")]
    fn field_sizes() -> Vec<usize> {
        let runs = [
            (1, Self::FACTOR_AT),
            (FACTOR, 1),
            (HALF, MINS.into()),
            (4, Self::COLUMNS * BITS / 32),
        ];
        runs.into_iter().flat_map(|(size, count)| vec![size; count]).collect()
    }

    #[inline(always)]
    fn pack<'a>(format: Format, blocks: impl Iterator<Item = (&'a [u8], LaneWriter<'a>)>) {
        let mut block = UnpackedBlock::default();
        for (source, mut out) in blocks {
            block.read(format, source);
            Self::pack_block(&block, &mut out);
        }
    }
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    QuantizedLayout for PackedQuant<BITS, ZERO, SCALES, MINS, FACTOR>
{
    const HAS_TABLE: bool = ZERO >= TABLE;
    const CODES: Codes = match (BITS, ZERO) {
        (8, _) => Codes::Bytes,
        (_, TABLE) => Codes::Levels,
        _ if Self::HAS_TABLE => {
            Codes::Small { largest: (2 * (ZERO % TABLE)).wrapping_sub(1), zero: ZERO % TABLE }
        }
        _ => Codes::Small { largest: ((1usize << BITS) - 1) as u8, zero: ZERO },
    };

    #[inline(always)]
    fn quads<S: Simd>(block: BlockReader<S>, group: usize) -> [S::Words; 8] {
        let mut quads = [block.simd.splat_word(0); 8];
        for (index, quad) in quads.iter_mut().enumerate() {
            *quad = Self::quad(block, group, index);
        }
        quads
    }

    #[inline(always)]
    fn factors<S: Simd>(block: BlockReader<S>, group: usize) -> Factors<S::Floats> {
        let (s, at) = (block.simd, Self::FACTOR_AT);
        let factor = match FACTOR {
            EXPONENT => s.reinterpret(s.mask(s.shift_left(block.signed_bytes(at), 23), 255 << 23)),
            HALF => block.halves(at),
            _ => s.reinterpret(block.words(at)),
        };
        let min_factor = if MINS { block.halves(at + FACTOR) } else { factor };
        if SCALES == 0 {
            return Factors { offset: MINS.then_some(min_factor), ..Factors::of(factor) };
        }
        if SCALES == 8 {
            let scale = s.mul(factor, s.convert(block.signed_bytes(group)));
            let offset = s.mul(min_factor, s.convert(block.signed_bytes(8 + group)));
            return Factors { offset: MINS.then_some(offset), ..Factors::of(scale) };
        }
        let (mut scales, mut offsets) = ([factor; 2], [min_factor; 2]);
        for step in 0..2 {
            let byte = block.signed_bytes(2 * group + step);
            scales[step] = s.mul(factor, s.convert(if MINS { s.mask(byte, 15) } else { byte }));
            offsets[step] = s.mul(min_factor, s.convert(s.mask(s.shift_right(byte, 4), 15)));
        }
        Factors {
            scale: scales[0],
            second_scale: Some(scales[1]),
            offset: MINS.then_some(offsets[0]),
            extra_offset: MINS.then_some(s.mul_add(offsets[0], s.splat(-1.0), offsets[1])),
        }
    }
}
