//! Plain Rust for any processor. The compiler vectorises what it can.

use std::array::from_fn;

use half::{f16, slice::HalfFloatSliceExt};

use super::traits::{ByteProduct, Simd};

const LANES: usize = 8;

#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    const NAME: &'static str = "portable";
    const LANES: usize = LANES;
    const REGISTERS: usize = 8;
    const PRODUCT: ByteProduct = ByteProduct::Signed;
    const SHUFFLES_BYTES: bool = false;
    type Floats = [f32; LANES];
    type Words = [u32; LANES];
    type Base = Self;

    fn base(self) -> Self {
        self
    }

    #[inline(never)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Floats {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self::Floats>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Self::Floats {
        let mut floats = [0.0; LANES];
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[f16; LANES]>().read_unaligned() }.convert_to_f32_slice(&mut floats);
        floats
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> Self::Words {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[i8; LANES]>().read() }.map(|byte| byte as u32)
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u32) -> Self::Words {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self::Words>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u16) -> Self::Words {
        // SAFETY: the caller's promise.
        let words = unsafe { from.cast::<[u32; LANES / 2]>().read_unaligned() };
        self.mask(bytemuck::cast([words, words.map(|word| word >> 4)]), 0x0f0f_0f0f)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, x: Self::Floats) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Self::Floats>().write_unaligned(x) }
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn splat(self, x: f32) -> Self::Floats {
        [x; LANES]
    }

    #[inline(always)]
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn sum_lanes(self, x: Self::Floats) -> f32 {
        x.iter().sum()
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] * b[i])
    }

    /// Not fused: on a processor without FMA, that would be a library call.
    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] * b[i] + c[i])
    }

    #[inline(always)]
    fn splat_word(self, x: u32) -> Self::Words {
        [x; LANES]
    }

    #[inline(always)]
    fn mask(self, x: Self::Words, bits: u32) -> Self::Words {
        x.map(|x| x & bits)
    }

    #[inline(always)]
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|i| a[i] ^ b[i])
    }

    #[inline(always)]
    fn shift_left(self, x: Self::Words, bits: u32) -> Self::Words {
        x.map(|x| x << bits)
    }

    #[inline(always)]
    fn shift_right(self, x: Self::Words, bits: u32) -> Self::Words {
        x.map(|x| x >> bits)
    }

    #[inline(always)]
    fn reinterpret(self, x: Self::Words) -> Self::Floats {
        x.map(f32::from_bits)
    }

    #[inline(always)]
    fn convert(self, x: Self::Words) -> Self::Floats {
        x.map(|x| x as i32 as f32)
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], x: Self::Words) -> Self::Words {
        x.map(|x| u32::from_le_bytes(x.to_le_bytes().map(|i| table[usize::from(i & 15)] as u8)))
    }

    #[inline(always)]
    fn interleave(self, a: Self::Words, b: Self::Words) -> [Self::Words; 2] {
        let sides: [[u8; 4 * LANES]; 2] = bytemuck::cast([a, b]);
        let half = |first: usize| -> [u8; 4 * LANES] {
            from_fn(|i| sides[i % 2][i / 16 * 16 + first + i % 16 / 2])
        };
        bytemuck::cast([half(0), half(8)])
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::Words, codes: Self::Words, x: u32) -> Self::Words {
        let product = |a: u32, b: u32| (i32::from(a as i16) * i32::from(b as i16)) as u32;
        from_fn(|i| {
            sums[i]
                .wrapping_add(product(codes[i], x))
                .wrapping_add(product(codes[i] >> 16, x >> 16))
        })
    }

    #[inline(always)]
    fn dot(self, mut sums: Self::Words, codes: &[Self::Words], x: &[u32]) -> Self::Words {
        let byte = |word: u32, i: usize| i32::from(word.to_le_bytes()[i] as i8);
        for (codes, &x) in codes.iter().zip(x) {
            for (sum, &codes) in sums.iter_mut().zip(codes) {
                *sum = sum.wrapping_add_signed((0..4).map(|i| byte(codes, i) * byte(x, i)).sum());
            }
        }
        sums
    }
}
