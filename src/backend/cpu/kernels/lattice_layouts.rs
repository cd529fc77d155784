//! The panel layout of the IQ1, IQ2 and IQ3 formats, which `quant/lattices.rs` explains. Their
//! weights stay indices into a grid, so they take about as much memory as in the file, and the kernel
//! looks the points up. The CUDA kernels read the same layout (`kernels/lattices.cuh`).
//!
//! A lane looks up two points at once, one in each half of its word. A row's block is an f16 factor,
//! and then these fields for each group of 32 weights:
//! - One or two words of the indices' low bytes. See `Self::point`.
//! - A word of signs, unless several weights share theirs. See `sign_place`.
//! - A few bytes, which together make up the number `extra`. From its low end, that has the indices'
//!   high bits, the scales, and any shared signs.
//!
//! Where parity gives the sign of each eighth weight, those four bits of the word of signs are free.
//! They are then the first four bits of `extra`.

use super::{
    panel::{BlockReader, LaneWriter, PanelLayout},
    quantized_layouts::{BlockLayout, Codes, Factors, LOW_BITS, QuantizedLayout},
};
use crate::{
    backend::cpu::simd::Simd,
    quant::{Format, Lattice, LatticeBlock, Levels, Signs},
};

/// `FORMAT` is a `Format as usize`.
pub struct PackedLattice<const FORMAT: usize>;

const FACTOR_BYTES: usize = 2;
const GROUPS: usize = 8;
/// In a word of signs, those of the first weight of each eight.
const FIRST_SIGNS: u32 = 0x0005_0005;

/// Where the sign of a group's `weight` lies. It is in the same nibble as the weight's magnitude
/// will be, so that one shift and one mask bring eight signs to their weights.
const fn sign_place(weight: usize) -> usize {
    weight / 8 % 2 * 16 + weight % 4 * 4 + weight / 16 * 2 + weight / 4 % 2
}

/// The signs of a group's first eight weights, in their places.
const SPREAD_SIGNS: [u32; 256] = {
    let (mut table, mut i) = ([0; 256], 0);
    while i < 256 * 8 {
        table[i / 8] |= ((i / 8) as u32 >> (i % 8) & 1) << sign_place(i % 8);
        i += 1;
    }
    table
};

/// The bits of `x` that a shift by `to - from` places brings under `mask`.
#[inline(always)]
fn moved<S: Simd>(s: S, x: S::Words, from: usize, to: usize, mask: u32) -> S::Words {
    let distance = from.abs_diff(to) as u32;
    s.mask(if from < to { s.shift_left(x, distance) } else { s.shift_right(x, distance) }, mask)
}

impl<const FORMAT: usize> PackedLattice<FORMAT> {
    const LATTICE: Lattice = Format::numbered(FORMAT).lattice().unwrap();
    const POINTS: usize = 32 / Self::LATTICE.point_len;
    const HIGH_BITS: usize = Self::LATTICE.index_bits - 8;
    const SHARED_SIGNS: usize =
        if let Signs::Shared(weights) = Self::LATTICE.signs { 32 / weights } else { 0 };
    const SCALE_BITS: usize = if Self::SHARED_SIGNS > 0 { 3 } else { 4 };
    /// Places in `extra`.
    const SCALES_AT: usize = Self::POINTS * Self::HIGH_BITS;
    const SHARED_SIGNS_AT: usize = Self::SCALES_AT + Self::LATTICE.scales * Self::SCALE_BITS;
    const FREE_BITS: usize = if matches!(Self::LATTICE.signs, Signs::Even) { 4 } else { 0 };
    /// The sizes of a group's fields.
    const WORDS: usize = Self::POINTS / 4 + (Self::SHARED_SIGNS == 0) as usize;
    const EXTRA_BYTES: usize =
        (Self::SHARED_SIGNS_AT + Self::SHARED_SIGNS - Self::FREE_BITS).div_ceil(8);
    const GROUP_BYTES: usize = 4 * Self::WORDS + Self::EXTRA_BYTES;

    /// The point of a group that one `half` of a lane finds in its look-up number `pair`. Its index
    /// has byte `2 * half + pair % 2` of word `pair / 2`.
    #[inline(always)]
    const fn point(pair: usize, half: usize) -> usize {
        if Self::POINTS == 4 { 2 * pair + half } else { pair / 2 * 4 + 2 * half + pair % 2 }
    }

    #[inline(always)]
    fn pack_group(block: &LatticeBlock, group: usize, out: &mut LaneWriter) {
        let at = FACTOR_BYTES + group * Self::GROUP_BYTES;
        let (points, signs) = (&block.points[group * Self::POINTS..], &block.signs[4 * group..]);
        for word in 0..Self::POINTS / 4 {
            let low_byte = |byte: usize| points[Self::point(2 * word + byte % 2, byte / 2)] as u8;
            out.field::<4>(at + 4 * word, std::array::from_fn(low_byte));
        }
        let mut extra = 0;
        for (i, index) in points[..Self::POINTS].iter().enumerate() {
            extra |= u32::from(index >> 8) << (i * Self::HIGH_BITS);
        }
        for (i, &scale) in block.scales[2 * group..][..Self::LATTICE.scales].iter().enumerate() {
            extra |= u32::from(scale) << (Self::SCALES_AT + i * Self::SCALE_BITS);
        }
        for (i, signs) in signs[..Self::SHARED_SIGNS].iter().enumerate() {
            extra |= u32::from(signs & 1) << (Self::SHARED_SIGNS_AT + i);
        }
        if Self::SHARED_SIGNS == 0 {
            let mut word = 0;
            for (i, &signs) in signs[..4].iter().enumerate() {
                let first = if Self::FREE_BITS > 0 { (extra >> i) as u8 } else { signs };
                word |= SPREAD_SIGNS[usize::from(signs & !1 | first & 1)] << sign_place(8 * i);
            }
            out.word(at + Self::POINTS, word);
        }
        for byte in 0..Self::EXTRA_BYTES {
            let bits = (extra >> (Self::FREE_BITS + 8 * byte)) as u8;
            out.field(at + 4 * Self::WORDS + byte, [bits]);
        }
    }

    #[inline(always)]
    fn extra<S: Simd>(block: BlockReader<S>, group: usize) -> S::Words {
        let (s, at) = (block.simd, FACTOR_BYTES + group * Self::GROUP_BYTES);
        let mut extra = s.splat_word(0);
        if Self::FREE_BITS > 0 {
            let free = block.words(at + Self::POINTS);
            extra = s.xor(s.mask(free, 0b0101), moved(s, free, 16, 1, 0b1010));
        }
        for byte in 0..Self::EXTRA_BYTES {
            let (bits, to) =
                (block.signed_bytes(at + 4 * Self::WORDS + byte), Self::FREE_BITS + 8 * byte);
            extra = s.xor(extra, moved(s, bits, 0, to, 255 << to));
        }
        extra
    }

    /// The signs of all of a group's weights, as `sign_place` orders them.
    #[inline(always)]
    fn signs<S: Simd>(block: BlockReader<S>, group: usize) -> S::Words {
        let s = block.simd;
        if Self::SHARED_SIGNS > 0 {
            let (extra, mut signs) = (Self::extra(block, group), s.splat_word(0));
            for i in 0..4 {
                let (from, to) =
                    (Self::SHARED_SIGNS_AT + i % Self::SHARED_SIGNS.max(1), sign_place(8 * i));
                signs = s.xor(signs, moved(s, extra, from, to, 1 << to));
            }
            for distance in [1, 4, 8] {
                signs = s.xor(signs, s.shift_left(signs, distance));
            }
            return signs;
        }
        let signs = block.words(FACTOR_BYTES + group * Self::GROUP_BYTES + Self::POINTS);
        if Self::FREE_BITS == 0 {
            return signs;
        }
        let mut is_odd = signs;
        for distance in [8, 4, 1] {
            is_odd = s.xor(is_odd, s.shift_right(is_odd, distance));
        }
        s.xor(signs, s.mask(is_odd, FIRST_SIGNS))
    }

    /// The two pairs of points whose indices start in one `word` of a group.
    #[inline(always)]
    fn points<S: Simd>(block: BlockReader<S>, group: usize, word: usize) -> [S::Words; 2] {
        let (s, extra) = (block.simd, Self::extra(block, group));
        let mut indices = [block.words(FACTOR_BYTES + group * Self::GROUP_BYTES + 4 * word); 2];
        for (i, indices) in indices.iter_mut().enumerate() {
            *indices = moved(s, *indices, 8 * i, 0, 0x00ff_00ff);
            for half in 0..2 {
                let (from, to) = (Self::HIGH_BITS * Self::point(2 * word + i, half), 8 + 16 * half);
                let mask = ((1 << Self::HIGH_BITS) - 1) << to;
                *indices = s.xor(*indices, moved(s, extra, from, to, mask));
            }
        }
        s.look_up_halves(Self::LATTICE.grid(), Self::LATTICE.index_bits as u32, indices)
    }
}

impl<const FORMAT: usize> PanelLayout for PackedLattice<FORMAT> {
    const COLUMNS: usize = 32 * GROUPS;
    const BYTES: usize = FACTOR_BYTES + GROUPS * Self::GROUP_BYTES;
}

impl<const FORMAT: usize> BlockLayout for PackedLattice<FORMAT> {
    #[cfg(feature = "cuda")]
    fn field_sizes() -> Vec<usize> {
        let group = [vec![4; Self::WORDS], vec![1; Self::EXTRA_BYTES]].concat();
        [vec![FACTOR_BYTES], group.repeat(GROUPS)].concat()
    }

    #[inline(always)]
    fn pack<'a>(_: Format, blocks: impl Iterator<Item = (&'a [u8], LaneWriter<'a>)>) {
        for (source, mut out) in blocks {
            let block = LatticeBlock::read(const { Format::numbered(FORMAT) }, source);
            out.field(0, block.factor.to_le_bytes());
            (0..GROUPS).for_each(|group| Self::pack_group(&block, group, &mut out));
        }
    }
}

impl<const FORMAT: usize> QuantizedLayout for PackedLattice<FORMAT> {
    const HAS_TABLE: bool = true;
    const IS_BOUND_BY_UNPACKING: bool = true;
    const STEP_ORDER: [usize; 16] = [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15];
    const CODES: Codes = {
        let Levels::Table(levels) = Format::numbered(FORMAT).levels() else { unreachable!() };
        let largest = levels[if Self::POINTS == 4 { 2 } else { 7 }];
        let zero = (largest as u8).next_power_of_two();
        Codes::Small { largest: 2 * zero - 1, zero }
    };

    #[inline(always)]
    fn quads<S: Simd>(block: BlockReader<S>, group: usize) -> [S::Words; 8] {
        let (s, signs) = (block.simd, Self::signs(block, group));
        let (first, mut quads) = (Self::points(block, group, 0), [signs; 8]);
        // In each half of each of these, the four nibbles are four weights in a row.
        let (mut nibbles, sign_bit) =
            ([first[0], first[1], first[0], first[1]], 1 + Self::POINTS / 4);
        if Self::POINTS == 8 {
            [nibbles[2], nibbles[3]] = Self::points(block, group, 1);
        }
        for i in 0..4 {
            if Self::POINTS == 4 {
                nibbles[i] = moved(s, first[i / 2], i % 2 * 2, 0, 0x3333_3333);
            }
            let codes = s.xor(nibbles[i], moved(s, signs, i, sign_bit, 0x1111_1111 << sign_bit));
            quads[2 * i] = s.mask(codes, 15 * LOW_BITS);
            quads[2 * i + 1] = moved(s, codes, 4, 0, 15 * LOW_BITS);
        }
        quads
    }

    #[inline(always)]
    fn factors<S: Simd>(block: BlockReader<S>, group: usize) -> Factors<S::Floats> {
        let (s, extra) = (block.simd, Self::extra(block, group));
        let mut scales = [s.mul(block.halves(0), s.splat(Self::LATTICE.gain)); 2];
        for (i, scale) in scales.iter_mut().enumerate() {
            let from = Self::SCALES_AT + i * Self::SCALE_BITS;
            let twice = moved(s, extra, from, 1, (2 << Self::SCALE_BITS) - 2);
            *scale = s.mul_add(s.convert(twice), *scale, *scale);
        }
        let second_scale = (Self::LATTICE.scales == 2).then_some(scales[1]);
        Factors { second_scale, ..Factors::of(scales[0]) }
    }
}
