//! The small per-processor layer that all kernels are written over.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, which makes the
//! arithmetic safe. Kernels are `#[inline(always)]` all the way down and are entered through
//! [`Simd::vectorize`], so that each is compiled once per processor.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub use self::neon::Neon;
pub use self::portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use self::{avx2::Avx2, avx512::Avx512};

pub const MAX_LANES: usize = 16;

/// How a processor multiplies a weight's code by an activation, which is always a signed byte.
#[derive(Clone, Copy, PartialEq)]
pub enum ByteProduct {
    Signed,
    Unsigned,
    /// Products are first summed in 16 bits, which must not overflow.
    UnsignedIn16Bits,
}

pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Vectors that registers hold.
    const REGISTERS: usize;
    const PRODUCT: ByteProduct;
    /// Whether `look_up` and `interleave` are single instructions.
    const SHUFFLES_BYTES: bool = true;
    type Floats: Copy;
    type Words: Copy;
    /// The same without its byte products, so that variants share their float kernels.
    type Base: Simd;

    fn base(self) -> Self::Base;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this processor.
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// # Safety
    /// For this and the next five: the pointer must be valid for `LANES` values, aligned or not.
    unsafe fn load(self, from: *const f32) -> Self::Floats;
    unsafe fn load_f16(self, from: *const u16) -> Self::Floats;
    unsafe fn load_i8(self, from: *const i8) -> Self::Words;
    unsafe fn load_words(self, from: *const u32) -> Self::Words;
    /// A byte for each nibble: all the low ones, then all the high ones.
    unsafe fn load_nibbles(self, from: *const u16) -> Self::Words;
    unsafe fn store(self, to: *mut f32, x: Self::Floats);
    /// Only a hint: any address will do.
    fn prefetch(self, address: *const u8);

    fn splat(self, x: f32) -> Self::Floats;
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
    /// Alternates the bytes of `a` and `b`: the first eight of each 16, and the last eight.
    fn interleave(self, a: Self::Words, b: Self::Words) -> [Self::Words; 2];

    /// Adds to each lane the products of its four bytes of each of `codes` with the four of the
    /// same entry of `x`, as `PRODUCT` says. With 16-bit sums, there is one for a lane's first two
    /// bytes and one for its last two, over the whole call.
    fn dot(self, sums: Self::Words, codes: &[Self::Words], x: &[u32]) -> Self::Words;

    /// The same for signed codes of any size, unless `PRODUCT` is `Unsigned`. No byte of `x` may
    /// be -128.
    #[inline(always)]
    fn dot_signed(self, sums: Self::Words, codes: &[Self::Words], x: &[u32]) -> Self::Words {
        self.dot(sums, codes, x)
    }
}
