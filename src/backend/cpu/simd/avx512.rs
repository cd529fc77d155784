//! AVX-512 F and BW: Skylake servers. With VNNI: Cascade Lake, Zen 4 and later.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "all alike: `self` proves that the instructions exist, and callers vouch for pointers"
)]

use std::arch::x86_64::*;

use super::traits::{ByteProduct, Simd};

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        (present && (!VNNI || is_x86_feature_detected!("avx512vnni"))).then_some(Self(()))
    }

    /// Adds each lane's two 16-bit halves of `pairs`.
    #[inline(always)]
    fn add_pairs(self, sums: __m512i, pairs: __m512i) -> __m512i {
        unsafe { _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))) }
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const NAME: &'static str = if VNNI { "AVX-512 VNNI" } else { "AVX-512" };
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const PRODUCT: ByteProduct =
        if VNNI { ByteProduct::Unsigned } else { ByteProduct::UnsignedIn16Bits };
    type Floats = __m512;
    type Words = __m512i;
    type Base = Avx512<false>;

    fn base(self) -> Avx512<false> {
        Avx512(())
    }

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn enter_with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        unsafe { if VNNI { enter_with_vnni(kernel) } else { enter(kernel) } }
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
    unsafe fn load_i8(self, from: *const i8) -> __m512i {
        unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u32) -> __m512i {
        unsafe { _mm512_loadu_si512(from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u16) -> __m512i {
        unsafe {
            let twice = _mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast()));
            self.mask(_mm512_srlv_epi32(twice, bytemuck::cast([[0; 8], [4; 8]])), 0x0f0f_0f0f)
        }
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
    fn add(self, a: __m512, b: __m512) -> __m512 {
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn sub(self, a: __m512, b: __m512) -> __m512 {
        unsafe { _mm512_sub_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn sum_lanes(self, x: __m512) -> f32 {
        unsafe { _mm512_reduce_add_ps(x) }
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
    fn splat_word(self, x: u32) -> __m512i {
        unsafe { _mm512_set1_epi32(x as i32) }
    }

    #[inline(always)]
    fn mask(self, x: __m512i, bits: u32) -> __m512i {
        unsafe { _mm512_and_si512(x, self.splat_word(bits)) }
    }

    #[inline(always)]
    fn xor(self, a: __m512i, b: __m512i) -> __m512i {
        unsafe { _mm512_xor_si512(a, b) }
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

    /// A permutation picks from 64 entries for 32 halves at once, which is faster than a gather even
    /// if it has to go through 2,048 entries.
    #[inline(always)]
    fn look_up_halves(self, table: &[u16], bits: u32, x: [__m512i; 2]) -> [__m512i; 2] {
        let mut found = x;
        for (part, entries) in table[..1 << bits].as_chunks::<256>().0.iter().enumerate() {
            let t: [__m512i; 8] = bytemuck::cast(*entries);
            for (found, x) in found.iter_mut().zip(x) {
                unsafe {
                    let has_64 = _mm512_test_epi16_mask(x, _mm512_set1_epi16(64));
                    let has_128 = _mm512_test_epi16_mask(x, _mm512_set1_epi16(128));
                    // A half that the first permutation skips keeps its index for the second.
                    let mut halves = [x; 2];
                    for (half, t) in halves.iter_mut().zip(t.as_chunks::<4>().0) {
                        *half = _mm512_mask2_permutex2var_epi16(t[0], *half, !has_64, t[1]);
                        *half = _mm512_mask2_permutex2var_epi16(t[2], *half, has_64, t[3]);
                    }
                    let own = _mm512_mask_blend_epi16(has_128, halves[0], halves[1]);
                    let is_own = _mm512_cmpge_epu16_mask(x, _mm512_set1_epi16(256 * part as i16));
                    *found = _mm512_mask_blend_epi16(is_own, *found, own);
                }
            }
        }
        found
    }

    #[inline(always)]
    fn interleave(self, a: __m512i, b: __m512i) -> [__m512i; 2] {
        unsafe { [_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)] }
    }

    #[inline(always)]
    fn zip(self, a: __m512i, b: __m512i) -> [__m512i; 2] {
        unsafe {
            let first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let second = _mm512_add_epi32(first, self.splat_word(8));
            [_mm512_permutex2var_epi32(a, first, b), _mm512_permutex2var_epi32(a, second, b)]
        }
    }

    #[inline(always)]
    fn dot_pairs(self, sums: __m512i, codes: __m512i, x: u32) -> __m512i {
        let x = self.splat_word(x);
        unsafe {
            if VNNI {
                _mm512_dpwssd_epi32(sums, codes, x)
            } else {
                _mm512_add_epi32(sums, _mm512_madd_epi16(codes, x))
            }
        }
    }

    #[inline(always)]
    fn dot(self, mut sums: __m512i, codes: &[__m512i], x: &[u32]) -> __m512i {
        unsafe {
            let mut pairs = _mm512_setzero_si512();
            for (&codes, &x) in codes.iter().zip(x) {
                let x = self.splat_word(x);
                if VNNI {
                    sums = _mm512_dpbusd_epi32(sums, codes, x);
                } else {
                    pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(codes, x));
                }
            }
            if VNNI { sums } else { self.add_pairs(sums, pairs) }
        }
    }

    #[inline(always)]
    fn dot_signed(self, mut sums: __m512i, codes: &[__m512i], x: &[u32]) -> __m512i {
        for (&codes, &x) in codes.iter().zip(x) {
            let x = self.splat_word(x);
            // The instruction wants one unsigned operand, so the codes' signs move over to `x`.
            let pairs = unsafe {
                _mm512_maddubs_epi16(
                    _mm512_abs_epi8(codes),
                    _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), x),
                )
            };
            sums = self.add_pairs(sums, pairs);
        }
        sums
    }
}
