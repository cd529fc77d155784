//! The vector operations that an instruction set must provide.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

pub const MAX_LANES: usize = 16;

/// How an instruction set multiplies a weight's byte by an activation, which is always a signed
/// byte.
#[derive(Clone, Copy, PartialEq)]
pub enum ByteProduct {
    /// The weight is signed too, as in NEON's `sdot`.
    Signed,
    /// The weight is unsigned, and products are summed in 32 bits, as in VNNI's `vpdpbusd`.
    Unsigned,
    /// The weight is unsigned, and products are first summed in 16 bits, which must not overflow.
    /// This is `vpmaddubsw`, on x86 without VNNI.
    UnsignedIn16Bits,
}

pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// How many vectors fit in registers.
    const REGISTERS: usize;
    const PRODUCT: ByteProduct;
    /// Whether `look_up` and `interleave` are single instructions.
    const SHUFFLES_BYTES: bool = true;
    /// `LANES` f32 values.
    type Floats: Pod;
    /// `LANES` 32-bit integers, each of which some operations treat as four bytes.
    type Words: Pod;
    /// This instruction set without VNNI. Float kernels are compiled for it alone, so that the
    /// variants with and without VNNI share them.
    type Base: Simd;

    fn base(self) -> Self::Base;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// # Safety
    /// For this and the next five: the pointer must be valid for `LANES` values, aligned or not.
    unsafe fn load(self, from: *const f32) -> Self::Floats;
    unsafe fn load_f16(self, from: *const u16) -> Self::Floats;
    unsafe fn load_i8(self, from: *const i8) -> Self::Words;
    unsafe fn load_words(self, from: *const u32) -> Self::Words;
    /// Loads `2 * LANES` bytes and widens each nibble to a byte: all the low nibbles, then all the
    /// high ones.
    unsafe fn load_nibbles(self, from: *const u16) -> Self::Words;
    unsafe fn store(self, to: *mut f32, x: Self::Floats);
    /// Only a hint: any address will do.
    fn prefetch(self, address: *const u8);

    fn splat(self, x: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Where `b` is NaN, so is the result.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum_lanes(self, x: Self::Floats) -> f32;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn splat_word(self, x: u32) -> Self::Words;
    fn mask(self, x: Self::Words, bits: u32) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, x: Self::Words, bits: u32) -> Self::Words;
    fn shift_right(self, x: Self::Words, bits: u32) -> Self::Words;
    fn reinterpret(self, x: Self::Words) -> Self::Floats;
    /// Signed integers to floats.
    fn convert(self, x: Self::Words) -> Self::Floats;
    /// Replaces each byte, which must be below 16, by its entry in `table`.
    fn look_up(self, table: &[i8; 16], x: Self::Words) -> Self::Words;
    /// Replaces each 16-bit half of each lane by its entry in `table`. An index has so many `bits`, at
    /// least 8, and the table has one entry to spare.
    #[inline(always)]
    fn look_up_halves(self, table: &[u16], bits: u32, mut x: [Self::Words; 2]) -> [Self::Words; 2] {
        for half in cast_slice_mut::<_, u16>(&mut x) {
            *half = table[usize::from(*half) % (1 << bits)];
        }
        x
    }
    /// Alternates the bytes of `a` and `b` within each 16 bytes, as x86's `punpcklbw` and
    /// `punpckhbw` do. The first result has the first eight bytes of each, and the second the last
    /// eight.
    fn interleave(self, a: Self::Words, b: Self::Words) -> [Self::Words; 2];

    /// Alternates the lanes of `a` and `b`. The first result has the first half of each.
    #[inline(always)]
    fn zip(self, a: Self::Words, b: Self::Words) -> [Self::Words; 2] {
        let (both, mut zipped) = ([a, b], [a, b]);
        for (i, lane) in cast_slice_mut::<_, u32>(&mut zipped).iter_mut().enumerate() {
            *lane = cast_slice(&both)[i % 2 * Self::LANES + i / 2];
        }
        zipped
    }

    /// Adds to each lane the dot product of its two i16s in `codes` with the two i16s in `x`.
    fn dot_pairs(self, sums: Self::Words, codes: Self::Words, x: u32) -> Self::Words;

    /// For each `i`, adds to each lane the dot product of its four bytes of `codes[i]` with the
    /// four bytes of `x[i]`. With `UnsignedIn16Bits`, a lane has two 16-bit sums that run over the
    /// whole call: one for its first two bytes, and one for its last two.
    fn dot(self, sums: Self::Words, codes: &[Self::Words], x: &[u32]) -> Self::Words;

    /// Like `dot`, for codes that are any signed bytes, with no risk of overflow. Not for use if
    /// `PRODUCT` is `Unsigned`. No byte of `x` may be -128.
    #[inline(always)]
    fn dot_signed(self, sums: Self::Words, codes: &[Self::Words], x: &[u32]) -> Self::Words {
        self.dot(sums, codes, x)
    }
}
