//! The one layout of quantised blocks, with five parameters. The CUDA kernels read it too
//! (`kernels/formats.cuh`).
//!
//! A *quad* is four consecutive codes, a byte each, in one word; a *step* is four quads, and a *group*
//! two steps. A block is its scales, minima and factors, and then for each group a word for each bit
//! of a code. Quads share words: two, four or eight bits of each in order, and an odd top bit of all
//! eight in the last word. With six bits, a step's last quad lies in the top bits of the other three.

use super::{
    fields::{Fields, LaneWriter},
    layouts::Layout,
};
use crate::{
    backend::cpu::simd::{ByteProduct, Simd},
    quant::{Block, Format},
};

/// `ZERO` is the code of a weight of zero, perhaps after `TABLE`. A block has 32 columns and no `SCALES`, or 256
/// and 8 or 16 of them. With 16, a scale shares its byte with its minimum.
pub struct Coded<
    const BITS: usize,
    const ZERO: u8,
    const SCALES: usize,
    const MINS: bool,
    const FACTOR: usize,
>;

/// A code picks its level from the matrix's palette, so formats that differ only in that share a
/// kernel. Levels that are all smaller than some power of two add it to `TABLE`, as their zero.
const TABLE: u8 = 128;
/// The kinds of factor, by their bytes.
const EXPONENT: usize = 1;
const HALF: usize = 2;
const SINGLE: usize = 4;

pub const LOW_BITS: u32 = 0x0101_0101;

pub trait LayoutUser {
    type Output;
    fn with<L: BlockLayout>(self, layout: L) -> Self::Output;
}

/// The IQ2 and IQ3 formats grow, since their points are spelled out.
pub fn with_layout<U: LayoutUser>(format: Format, user: U) -> U::Output {
    match format {
        Format::Q8_0 => user.with(Coded::<8, 0, 0, false, HALF>),
        Format::Q4_0 => user.with(Coded::<4, 8, 0, false, HALF>),
        Format::Q4_1 => user.with(Coded::<4, 0, 0, true, HALF>),
        Format::Q5_0 => user.with(Coded::<5, 16, 0, false, HALF>),
        Format::Q5_1 => user.with(Coded::<5, 0, 0, true, HALF>),
        Format::Iq4Nl => user.with(Coded::<4, TABLE, 0, false, HALF>),
        Format::Mxfp4 => user.with(Coded::<4, { TABLE + 16 }, 0, false, EXPONENT>),
        Format::Q2K => user.with(Coded::<2, 0, 16, true, HALF>),
        Format::Q3K => user.with(Coded::<3, 4, 16, false, HALF>),
        Format::Q4K => user.with(Coded::<4, 0, 8, true, HALF>),
        Format::Q5K => user.with(Coded::<5, 0, 8, true, HALF>),
        Format::Q6K => user.with(Coded::<6, 32, 16, false, HALF>),
        Format::Iq4Xs => user.with(Coded::<4, TABLE, 8, false, SINGLE>),
        Format::Iq3Xxs | Format::Iq3S => user.with(Coded::<4, { TABLE + 64 }, 8, false, SINGLE>),
        Format::Iq2Xxs | Format::Iq2Xs | Format::Iq2S => {
            user.with(Coded::<3, { TABLE + 64 }, 16, false, SINGLE>)
        }
        Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8 => unreachable!("not quantised"),
    }
}

/// The most that so many `weights` take on any back end but the reference.
pub fn packed_bytes(format: Format, weights: usize) -> usize {
    struct Size(usize);
    impl LayoutUser for Size {
        type Output = usize;

        fn with<L: BlockLayout>(self, _: L) -> usize {
            self.0 / L::COLUMNS * L::BYTES
        }
    }
    if format.is_quantized() {
        with_layout(format, Size(weights))
    } else {
        format.bytes_for(weights)
    }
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
    /// By how much the second step's offset is greater.
    pub extra_offset: Option<F>,
}

impl<F> Factors<F> {
    #[inline(always)]
    pub fn of(scale: F) -> Self {
        Self { scale, second_scale: None, offset: None, extra_offset: None }
    }
}

pub trait QuantizedLayout: Layout {
    const CODES: Codes;
    /// Whether a quad has yet to be looked up in the palette to give those.
    const HAS_TABLE: bool = false;
    fn quad<S: Simd>(block: Fields<S>, group: usize, index: usize) -> S::Words;
    fn factors<S: Simd>(block: Fields<S>, group: usize) -> Factors<S::Floats>;
}

pub trait BlockLayout: QuantizedLayout {
    fn pack(block: &Block, out: &mut LaneWriter);
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    Coded<BITS, ZERO, SCALES, MINS, FACTOR>
{
    const FACTOR_AT: usize = if SCALES == 8 && MINS { 16 } else { SCALES };
    const CODES_AT: usize = Self::FACTOR_AT + FACTOR + if MINS { HALF } else { 0 };
    /// Bits of a code that lie together.
    const LOW: usize = BITS & !1;
    const LOW_MASK: u32 = ((1 << Self::LOW) - 1) * LOW_BITS;

    /// The word and the shift of a quad's low bits.
    #[inline(always)]
    const fn place(quad: usize) -> (usize, usize) {
        if BITS == 6 { (quad - quad / 4, 0) } else { (quad * Self::LOW / 8, quad * Self::LOW % 8) }
    }
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    Layout for Coded<BITS, ZERO, SCALES, MINS, FACTOR>
{
    const COLUMNS: usize = if SCALES == 0 { 32 } else { 256 };
    const BYTES: usize = Self::CODES_AT + Self::COLUMNS * BITS / 8;
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    BlockLayout for Coded<BITS, ZERO, SCALES, MINS, FACTOR>
{
    #[inline(always)]
    fn pack(block: &Block, out: &mut LaneWriter) {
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
                let (word, shift) = Self::place(i);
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
}

impl<const BITS: usize, const ZERO: u8, const SCALES: usize, const MINS: bool, const FACTOR: usize>
    QuantizedLayout for Coded<BITS, ZERO, SCALES, MINS, FACTOR>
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
    fn quad<S: Simd>(block: Fields<S>, group: usize, index: usize) -> S::Words {
        let (s, (word, shift)) = (block.simd, Self::place(index));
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

    #[inline(always)]
    fn factors<S: Simd>(block: Fields<S>, group: usize) -> Factors<S::Floats> {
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
