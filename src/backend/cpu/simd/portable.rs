//! Plain Rust for any processor. The compiler vectorises what it can.

use std::array::from_fn;

use half::{f16, slice::HalfFloatSliceExt};

use super::Simd;

const LANES: usize = 8;

#[derive(Clone, Copy)]
pub struct Portable;

#[inline(always)]
fn dot_bytes(sum: u32, codes: [i32; 4], x: u32) -> u32 {
    let products =
        codes.into_iter().zip(x.to_le_bytes()).map(|(code, x)| code * i32::from(x as i8));
    sum.wrapping_add_signed(products.sum())
}

impl Simd for Portable {
    const NAME: &'static str = "portable";
    const LANES: usize = LANES;
    const FLOAT_TILE_ROWS: usize = 4;
    type Floats = [f32; LANES];
    type Words = [u32; LANES];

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
    unsafe fn load_i8(self, from: *const i8) -> Self::Floats {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[i8; LANES]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u32) -> Self::Words {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self::Words>().read_unaligned() }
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
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] * b[i])
    }

    /// Not fused: without the instruction, that would be a library call.
    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|i| a[i] * b[i] + c[i])
    }

    #[inline(always)]
    fn sum_lanes(self, x: [Self::Floats; 4]) -> [f32; 4] {
        x.map(|lanes| lanes.iter().sum())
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
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words {
        from_fn(|i| a[i] | b[i])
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
    fn dot_signed(self, sums: Self::Words, codes: Self::Words, x: Self::Words) -> Self::Words {
        from_fn(|i| dot_bytes(sums[i], codes[i].to_le_bytes().map(|c| i32::from(c as i8)), x[i]))
    }

    #[inline(always)]
    fn dot_unsigned<const N: usize>(
        self,
        sums: Self::Words,
        codes: [Self::Words; N],
        x: [Self::Words; N],
    ) -> Self::Words {
        // Codes below 128 read the same as signed bytes.
        (0..N).fold(sums, |sums, i| self.dot_signed(sums, codes[i], x[i]))
    }
}
