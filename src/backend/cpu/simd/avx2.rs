//! AVX2 with FMA and F16C: x86 processors since 2013. With AVX-VNNI: Alder Lake and later.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "all alike: `self` proves that the instructions exist, and callers vouch for pointers"
)]

use std::arch::x86_64::*;

use super::traits::{ByteProduct, Simd};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        (present && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }

    /// Adds each lane's two 16-bit halves of `pairs`.
    #[inline(always)]
    fn add_pairs(self, sums: __m256i, pairs: __m256i) -> __m256i {
        unsafe { _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))) }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const NAME: &'static str = if VNNI { "AVX-VNNI" } else { "AVX2" };
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const PRODUCT: ByteProduct =
        if VNNI { ByteProduct::Unsigned } else { ByteProduct::UnsignedIn16Bits };
    type Floats = __m256;
    type Words = __m256i;
    type Base = Avx2<false>;

    fn base(self) -> Avx2<false> {
        Avx2(())
    }

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn enter_with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        unsafe { if VNNI { enter_with_vnni(kernel) } else { enter(kernel) } }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m256 {
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m256 {
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> __m256i {
        unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u32) -> __m256i {
        unsafe { _mm256_loadu_si256(from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u16) -> __m256i {
        unsafe {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
            self.mask(_mm256_srlv_epi32(twice, bytemuck::cast([[0; 4], [4; 4]])), 0x0f0f_0f0f)
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, x: __m256) {
        unsafe { _mm256_storeu_ps(to, x) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m256 {
        unsafe { _mm256_set1_ps(x) }
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        unsafe { _mm256_add_ps(a, b) }
    }

    #[inline(always)]
    fn sub(self, a: __m256, b: __m256) -> __m256 {
        unsafe { _mm256_sub_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m256, b: __m256) -> __m256 {
        unsafe { _mm256_max_ps(a, b) }
    }

    #[inline(always)]
    fn sum_lanes(self, x: __m256) -> f32 {
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn mul(self, a: __m256, b: __m256) -> __m256 {
        unsafe { _mm256_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn splat_word(self, x: u32) -> __m256i {
        unsafe { _mm256_set1_epi32(x as i32) }
    }

    #[inline(always)]
    fn mask(self, x: __m256i, bits: u32) -> __m256i {
        unsafe { _mm256_and_si256(x, self.splat_word(bits)) }
    }

    #[inline(always)]
    fn xor(self, a: __m256i, b: __m256i) -> __m256i {
        unsafe { _mm256_xor_si256(a, b) }
    }

    #[inline(always)]
    fn shift_left(self, x: __m256i, bits: u32) -> __m256i {
        unsafe { _mm256_sllv_epi32(x, self.splat_word(bits)) }
    }

    #[inline(always)]
    fn shift_right(self, x: __m256i, bits: u32) -> __m256i {
        unsafe { _mm256_srlv_epi32(x, self.splat_word(bits)) }
    }

    #[inline(always)]
    fn reinterpret(self, x: __m256i) -> __m256 {
        unsafe { _mm256_castsi256_ps(x) }
    }

    #[inline(always)]
    fn convert(self, x: __m256i) -> __m256 {
        unsafe { _mm256_cvtepi32_ps(x) }
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], x: __m256i) -> __m256i {
        unsafe { _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(*table)), x) }
    }

    #[inline(always)]
    fn look_up_halves(self, table: &[u16], bits: u32, mut x: [__m256i; 2]) -> [__m256i; 2] {
        let (start, last) = (table[..=1 << bits].as_ptr().cast(), (1 << bits) - 1);
        for x in &mut x {
            // The masks keep the gathers within the table, whose length was just checked.
            unsafe {
                let low = _mm256_i32gather_epi32::<2>(start, self.mask(*x, last));
                let high =
                    _mm256_i32gather_epi32::<2>(start, self.mask(self.shift_right(*x, 16), last));
                *x = _mm256_blend_epi16::<0b1010_1010>(low, self.shift_left(high, 16));
            }
        }
        x
    }

    #[inline(always)]
    fn interleave(self, a: __m256i, b: __m256i) -> [__m256i; 2] {
        unsafe { [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)] }
    }

    #[inline(always)]
    fn zip(self, a: __m256i, b: __m256i) -> [__m256i; 2] {
        unsafe {
            let (low, high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            [
                _mm256_permute2x128_si256::<0x20>(low, high),
                _mm256_permute2x128_si256::<0x31>(low, high),
            ]
        }
    }

    #[inline(always)]
    fn dot_pairs(self, sums: __m256i, codes: __m256i, x: u32) -> __m256i {
        let x = self.splat_word(x);
        unsafe {
            if VNNI {
                _mm256_dpwssd_avx_epi32(sums, codes, x)
            } else {
                _mm256_add_epi32(sums, _mm256_madd_epi16(codes, x))
            }
        }
    }

    #[inline(always)]
    fn dot(self, mut sums: __m256i, codes: &[__m256i], x: &[u32]) -> __m256i {
        unsafe {
            let mut pairs = _mm256_setzero_si256();
            for (&codes, &x) in codes.iter().zip(x) {
                let x = self.splat_word(x);
                if VNNI {
                    sums = _mm256_dpbusd_avx_epi32(sums, codes, x);
                } else {
                    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, x));
                }
            }
            if VNNI { sums } else { self.add_pairs(sums, pairs) }
        }
    }

    #[inline(always)]
    fn dot_signed(self, mut sums: __m256i, codes: &[__m256i], x: &[u32]) -> __m256i {
        for (&codes, &x) in codes.iter().zip(x) {
            let x = self.splat_word(x);
            // The instruction wants one unsigned operand, so the codes' signs move over to `x`.
            let pairs =
                unsafe { _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)) };
            sums = self.add_pairs(sums, pairs);
        }
        sums
    }
}
