//! NEON with the dot product extension: Apple silicon, Graviton 2 and later.
//!
//! A vector here is two registers, so that a panel has eight rows as with AVX2, and each activation
//! that is loaded serves both registers.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "all alike: `self` proves that the instructions exist, and callers vouch for pointers"
)]

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::traits::{ByteProduct, Simd};

#[derive(Clone, Copy)]
pub struct Neon(());

type Floats = [float32x4_t; 2];
type Words = [uint32x4_t; 2];

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// `sdot` by element, in assembly because Rust's intrinsic for it is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot_with_quad<const QUAD: usize>(
    mut sums: uint32x4_t,
    codes: uint32x4_t,
    x: uint32x2_t,
) -> uint32x4_t {
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {codes:v}.16b, {x:v}.4b[{QUAD}]",
            sums = inout(vreg) sums,
            codes = in(vreg) codes,
            x = in(vreg) x,
            QUAD = const QUAD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Neon {
    const NAME: &'static str = "NEON";
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const PRODUCT: ByteProduct = ByteProduct::Signed;
    type Floats = Floats;
    type Words = Words;
    type Base = Self;

    fn base(self) -> Self {
        self
    }

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        unsafe { enter(kernel) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Floats {
        unsafe { from.cast::<Floats>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Floats {
        unsafe {
            let [low, high] = from.cast::<[float16x4_t; 2]>().read_unaligned();
            [vcvt_f32_f16(low), vcvt_f32_f16(high)]
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> Words {
        unsafe {
            let wide = vmovl_s8(vld1_s8(from));
            cast([vmovl_s16(vget_low_s16(wide)), vmovl_high_s16(wide)])
        }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u32) -> Words {
        unsafe { from.cast::<Words>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u16) -> Words {
        unsafe {
            let bytes = vld1q_u8(from.cast());
            cast([vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)])
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, x: Floats) {
        unsafe { to.cast::<Floats>().write_unaligned(x) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Floats {
        unsafe { [vdupq_n_f32(x); 2] }
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        unsafe { [vaddq_f32(a[0], b[0]), vaddq_f32(a[1], b[1])] }
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        unsafe { [vsubq_f32(a[0], b[0]), vsubq_f32(a[1], b[1])] }
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        unsafe { [vmaxq_f32(a[0], b[0]), vmaxq_f32(a[1], b[1])] }
    }

    #[inline(always)]
    fn sum_lanes(self, x: Floats) -> f32 {
        unsafe { vaddvq_f32(vaddq_f32(x[0], x[1])) }
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        unsafe { [vmulq_f32(a[0], b[0]), vmulq_f32(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        unsafe { [vfmaq_f32(c[0], a[0], b[0]), vfmaq_f32(c[1], a[1], b[1])] }
    }

    #[inline(always)]
    fn splat_word(self, x: u32) -> Words {
        unsafe { [vdupq_n_u32(x); 2] }
    }

    #[inline(always)]
    fn mask(self, x: Words, bits: u32) -> Words {
        unsafe { [vandq_u32(x[0], vdupq_n_u32(bits)), vandq_u32(x[1], vdupq_n_u32(bits))] }
    }

    #[inline(always)]
    fn xor(self, a: Words, b: Words) -> Words {
        unsafe { [veorq_u32(a[0], b[0]), veorq_u32(a[1], b[1])] }
    }

    #[inline(always)]
    fn shift_left(self, x: Words, bits: u32) -> Words {
        unsafe {
            let bits = vdupq_n_s32(bits as i32);
            [vshlq_u32(x[0], bits), vshlq_u32(x[1], bits)]
        }
    }

    /// NEON shifts right by shifting left with a negative count.
    #[inline(always)]
    fn shift_right(self, x: Words, bits: u32) -> Words {
        self.shift_left(x, bits.wrapping_neg())
    }

    #[inline(always)]
    fn reinterpret(self, x: Words) -> Floats {
        cast(x)
    }

    #[inline(always)]
    fn convert(self, x: Words) -> Floats {
        unsafe { [vcvtq_f32_s32(cast(x[0])), vcvtq_f32_s32(cast(x[1]))] }
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], x: Words) -> Words {
        let (table, [low, high]) = (cast(*table), cast::<_, [uint8x16_t; 2]>(x));
        unsafe { cast([vqtbl1q_u8(table, low), vqtbl1q_u8(table, high)]) }
    }

    #[inline(always)]
    fn interleave(self, a: Words, b: Words) -> [Words; 2] {
        let [[a0, a1], [b0, b1]]: [[uint8x16_t; 2]; 2] = cast([a, b]);
        unsafe {
            cast([vzip1q_u8(a0, b0), vzip1q_u8(a1, b1), vzip2q_u8(a0, b0), vzip2q_u8(a1, b1)])
        }
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Words, codes: Words, x: u32) -> Words {
        let ([low, high], [first, second]) =
            (cast::<_, [int32x4_t; 2]>(sums), cast::<_, [int16x8_t; 2]>(codes));
        unsafe {
            // A tile uses the same `codes` for many `x`, so the compiler unzips them only once.
            let (even, odd) = (vuzp1q_s16(first, second), vuzp2q_s16(first, second));
            let x = vreinterpret_s16_u32(vdup_n_u32(x));
            let low = vmlal_lane_s16::<0>(low, vget_low_s16(even), x);
            let high = vmlal_high_lane_s16::<0>(high, even, x);
            cast([
                vmlal_lane_s16::<1>(low, vget_low_s16(odd), x),
                vmlal_high_lane_s16::<1>(high, odd, x),
            ])
        }
    }

    /// Takes `codes` in pairs, since one 64-bit load gives two words of `x`.
    #[inline(always)]
    fn dot(self, mut sums: Words, codes: &[Words], x: &[u32]) -> Words {
        assert!(codes.len().is_multiple_of(2));
        for ([first, second], &x) in codes.as_chunks().0.iter().zip(x.as_chunks::<2>().0) {
            for (half, sums) in sums.iter_mut().enumerate() {
                unsafe {
                    *sums = dot_with_quad::<0>(*sums, first[half], cast(x));
                    *sums = dot_with_quad::<1>(*sums, second[half], cast(x));
                }
            }
        }
        sums
    }
}
