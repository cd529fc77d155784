//! The vector kernels, written once over [`Simd`] and chosen at run time.

mod attention;
mod elementwise;
mod fields;
mod float;
mod layouts;
mod packed;
mod quantized;
#[cfg(test)]
mod tests;
mod tiling;

use anyhow::{Result, anyhow};

pub use self::{
    attention::{CachedHead, MAX_HEADS},
    elementwise::Q8Block,
    packed::{Packed, Panels, huge_pages},
    tiling::Input,
};
use super::{
    simd::{self, Simd},
    window::Window,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512,
    Avx2,
    Portable,
}

impl InstructionSet {
    /// Those that this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::Avx512, Self::Avx2, Self::Portable].into_iter().filter(|set| set.kernels().is_ok())
    }

    pub(super) fn kernels(self) -> Result<Box<dyn Kernels>> {
        let kernels: Option<Box<dyn Kernels>> = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => simd::Avx512::detect().map(|simd| Box::new(simd) as _),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => simd::Avx2::detect().map(|simd| Box::new(simd) as _),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx512 | Self::Avx2 => None,
            Self::Portable => Some(Box::new(simd::Portable)),
        };
        kernels.ok_or_else(|| anyhow!("this processor cannot run the {self:?} kernels"))
    }
}

/// The kernels for one processor. Each call is a task's worth of work on one thread.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    /// Outputs in one panel of a packed matrix.
    fn lanes(&self) -> usize;
    /// `out[i][j] = weights[j] · input[i]`
    fn multiply(&self, weights: Panels, input: Input, out: Window);
    /// Attention of up to `MAX_HEADS` queries, side by side, that share one cached head.
    fn attend(&self, head: &CachedHead, queries: &[f32], scale: f32, out: &mut [f32]);
    fn quantize(&self, x: &[f32], out: &mut [Q8Block]);
    /// `gate = silu(gate) * up`
    fn swiglu(&self, gate: &mut [f32], up: &[f32]);
    /// Reads a byte of each cache line as a product with one row would, and does nothing else.
    fn touch(&self, bytes: &[u8]) -> u8;
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn lanes(&self) -> usize {
        S::LANES
    }

    fn multiply(&self, weights: Panels, input: Input, out: Window) {
        tiling::multiply(*self, weights, input, out);
    }

    fn attend(&self, head: &CachedHead, queries: &[f32], scale: f32, out: &mut [f32]) {
        self.vectorize(
            #[inline(always)]
            || attention::attend(*self, head, queries, scale, out),
        );
    }

    fn quantize(&self, x: &[f32], out: &mut [Q8Block]) {
        self.vectorize(
            #[inline(always)]
            || elementwise::quantize(x, out),
        );
    }

    fn swiglu(&self, gate: &mut [f32], up: &[f32]) {
        self.vectorize(
            #[inline(always)]
            || elementwise::swiglu(gate, up),
        );
    }

    fn touch(&self, bytes: &[u8]) -> u8 {
        const STREAMS: usize = 4;
        let (stream_bytes, mut sum) = (bytes.len() / STREAMS, 0);
        for at in (0..stream_bytes).step_by(64) {
            for byte in (0..STREAMS).map(|stream| &bytes[stream * stream_bytes + at]) {
                self.prefetch(std::ptr::from_ref(byte).wrapping_add(1024));
                sum |= byte;
            }
        }
        sum
    }
}
