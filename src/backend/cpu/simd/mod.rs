//! A thin layer over each instruction set, so that kernels are written once.
//!
//! A value of a [`Simd`] type can be made only if the processor has its instructions, which makes
//! the arithmetic safe. Kernels are `#[inline(always)]` all the way down and are entered through
//! [`Simd::vectorize`]. So each is compiled once for each instruction set, with its target
//! features.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod traits;

#[cfg(target_arch = "aarch64")]
pub use self::neon::Neon;
#[cfg(target_arch = "x86_64")]
pub use self::{avx2::Avx2, avx512::Avx512};
pub use self::{
    portable::Portable,
    traits::{ByteProduct, MAX_LANES, Simd},
};
