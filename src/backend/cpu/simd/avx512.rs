//! AVX-512 F and BW: Skylake servers, Zen 4 and later.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "all alike: `self` proves that the instructions exist, and callers vouch for pointers"
)]

use std::arch::x86_64::*;

use super::Simd;

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const NAME: &'static str = "AVX-512";
    const LANES: usize = 16;
    const FLOAT_TILE_ROWS: usize = 8;
    type Floats = __m512;
    type Words = __m512i;

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        unsafe { enter(kernel) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m512 {
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u32) -> __m512i {
        unsafe { _mm512_loadu_si512(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, x: __m512) {
        unsafe { _mm512_storeu_ps(to, x) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        unsafe { _mm512_set1_ps(x) }
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn sum_lanes(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        unsafe {
            // Transposing adds leave the four partial sums side by side in each 128 bits.
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let [w, x, y, z]: [__m128; 4] = bytemuck::cast(all);
            bytemuck::cast(_mm_add_ps(_mm_add_ps(w, x), _mm_add_ps(y, z)))
        }
    }

    #[inline(always)]
    fn splat_word(self, x: u32) -> __m512i {
        unsafe { _mm512_set1_epi32(x as i32) }
    }

    #[inline(always)]
    fn mask(self, x: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_and_si512(x, self.splat_word(bits)) }
    }

    #[inline(always)]
    fn or(self, a: __m512i, b: __m512i) -> __m512i {
        unsafe { _mm512_or_si512(a, b) }
    }

    #[inline(always)]
    fn shift_left(self, x: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_sllv_epi32(x, self.splat_word(bits)) }
    }

    #[inline(always)]
    fn shift_right(self, x: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_srlv_epi32(x, self.splat_word(bits)) }
    }

    #[inline(always)]
    fn reinterpret(self, x: __m512i) -> __m512 {
        unsafe { _mm512_castsi512_ps(x) }
    }

    #[inline(always)]
    fn convert(self, x: __m512i) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(x) }
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], x: __m512i) -> __m512i {
        unsafe { _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), x) }
    }

    #[inline(always)]
    fn dot_signed(self, sums: __m512i, codes: __m512i, x: __m512i) -> __m512i {
        unsafe {
            // The instruction wants one unsigned operand, so the codes' signs move over to `x`.
            let x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), x);
            self.dot_unsigned(sums, [_mm512_abs_epi8(codes)], [x])
        }
    }

    #[inline(always)]
    fn dot_unsigned<const N: usize>(
        self,
        sums: __m512i,
        codes: [__m512i; N],
        x: [__m512i; N],
    ) -> __m512i {
        unsafe {
            let mut pairs = _mm512_setzero_si512();
            for i in 0..N {
                pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(codes[i], x[i]));
            }
            _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
        }
    }
}
