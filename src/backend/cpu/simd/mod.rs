//! The small per-processor layer that all kernels are written over.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, which makes the
//! arithmetic safe. Kernels are `#[inline(always)]` all the way down and are entered through
//! [`Simd::vectorize`], so that each is compiled once per processor.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

pub use self::portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use self::{avx2::Avx2, avx512::Avx512};

pub const MAX_LANES: usize = 16;

pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Most rows in a float tile, which holds two vectors of sums for each in registers.
    const FLOAT_TILE_ROWS: usize;
    type Floats: Copy;
    type Words: Copy;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this processor.
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// # Safety
    /// For this and the next four: the pointer must be valid for `LANES` values, aligned or not.
    unsafe fn load(self, from: *const f32) -> Self::Floats;
    unsafe fn load_f16(self, from: *const u16) -> Self::Floats;
    unsafe fn load_i8(self, from: *const i8) -> Self::Floats;
    unsafe fn load_words(self, from: *const u32) -> Self::Words;
    unsafe fn store(self, to: *mut f32, x: Self::Floats);
    /// Only a hint: any address will do.
    fn prefetch(self, address: *const u8);

    fn splat(self, x: f32) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The sum of the lanes of each.
    fn sum_lanes(self, x: [Self::Floats; 4]) -> [f32; 4];

    fn splat_word(self, x: u32) -> Self::Words;
    fn mask(self, x: Self::Words, bits: u32) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, x: Self::Words, bits: u32) -> Self::Words;
    fn shift_right(self, x: Self::Words, bits: u32) -> Self::Words;
    fn reinterpret(self, x: Self::Words) -> Self::Floats;
    /// Signed integers to floats.
    fn convert(self, x: Self::Words) -> Self::Floats;
    /// Replaces each byte, which must be below 16, by its entry in `table`.
    fn look_up(self, table: &[i8; 16], x: Self::Words) -> Self::Words;

    /// Adds to each lane the dot product of its four signed bytes of `codes` and of `x`.
    /// No byte of `x` may be -128.
    fn dot_signed(self, sums: Self::Words, codes: Self::Words, x: Self::Words) -> Self::Words;
    /// The same for `N` pairs with unsigned codes, which must not exceed `128 / N`: the products are
    /// first summed in 16 bits.
    fn dot_unsigned<const N: usize>(
        self,
        sums: Self::Words,
        codes: [Self::Words; N],
        x: [Self::Words; N],
    ) -> Self::Words;
}
