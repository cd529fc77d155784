//! The CPU's kernels. Each is written once over [`Simd`], and does one task on one thread. The
//! instruction set is chosen at run time.
//!
//! For matrix products, start with `panel`, which explains how weights are repacked, and then
//! `gemm`.

mod activations;
pub mod attention;
#[cfg(target_arch = "x86_64")]
mod bf16_gemm;
mod elementwise;
pub mod encoder;
mod float_gemm;
mod float_layouts;
mod gemm;
mod index_scores;
mod kv_head;
mod lanes;
mod lattice_layouts;
mod layout_of;
mod packed;
mod panel;
mod q8_tile;
mod quantized_gemm;
mod quantized_layouts;
mod read_order;
mod residual;
mod sketch;
mod slim_bf16;
#[cfg(test)]
mod tests;
mod values;

use anyhow::{Result, anyhow};

use self::{
    attention::AttentionKernels,
    float_gemm::FloatGemm,
    layout_of::{LayoutVisitor, with_layout},
    panel::CACHE_LINE,
    quantized_gemm::QuantizedGemm,
    quantized_layouts::BlockLayout,
    read_order::ReadOrder,
};
pub use self::{
    float_layouts::FLOAT_BLOCK,
    gemm::{Gemm, MAX_TILE_ROWS, even_runs},
    kv_head::KvHead,
    layout_of::packed_bytes,
    packed::{Packed, Packing},
};
use super::{
    simd::{self, Simd},
    view::MatrixView,
};
use crate::{backend::scalar::HyperGates, quant::Format, weights::HostMatrix};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512Vnni,
    Avx512,
    AvxVnni,
    Avx2,
    Neon,
    Portable,
}

impl InstructionSet {
    /// The instruction sets that this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::Avx512Vnni, Self::Avx512, Self::AvxVnni, Self::Avx2, Self::Neon, Self::Portable]
            .into_iter()
            .filter(|set| set.kernels().is_ok())
    }

    pub(super) fn kernels(self) -> Result<Box<dyn Kernels>> {
        fn boxed(simd: Option<impl Simd>) -> Option<Box<dyn Kernels>> {
            Some(Box::new(simd?))
        }
        let kernels = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => boxed(simd::Avx512::<true>::detect()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => boxed(simd::Avx512::<false>::detect()),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => boxed(simd::Avx2::<true>::detect()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => boxed(simd::Avx2::<false>::detect()),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => boxed(simd::Neon::detect()),
            Self::Portable => boxed(Some(simd::Portable)),
            _ => None,
        };
        kernels.ok_or_else(|| anyhow!("this processor cannot run the {self:?} kernels"))
    }
}

/// The kernels for one instruction set.
pub trait Kernels: AttentionKernels + Send + Sync {
    fn name(&self) -> &'static str;
    /// The f32 lanes of a vector, and so the matrix rows in a panel.
    fn lanes(&self) -> usize;
    /// Repacks weights for these kernels.
    fn pack(&self, stack: &[HostMatrix]) -> Result<Packed>;
    fn gemm(&self, packing: Packing) -> Box<dyn Gemm>;
    /// A kernel for bulk rows that is faster than `gemm` and rounds more, if there is one.
    fn bulk_gemm(&self, packing: Packing) -> Option<Box<dyn Gemm>>;
    /// Mixes some columns of a sub-block's output into those of one row's `streams`. `mixing` is that
    /// row of `Residual::mixing`.
    fn write_back(&self, streams: MatrixView, mixing: &[f32], update: &[f32]);
    /// Reads one row's `streams` through a hyper-connection, whose projection gave the `logits`, and
    /// through the `norm` after it. `outs` are the row's `mixing`, `collapsed` and normed input.
    fn read_streams(
        &self,
        gates: &HyperGates,
        streams: &[f32],
        logits: &[f32],
        norm: (&[f32], f32),
        outs: [&mut [f32]; 3],
    );
    /// The indexer's score for each position of `head`: `Σ weights[i] * max(0, queries[i] · key)`.
    fn index_scores(&self, head: &KvHead, queries: &[f32], weights: &[f32], out: &mut [f32]);
    /// `gate = silu(gate) * up`
    fn swiglu(&self, gate: &mut [f32], up: &[f32]);
    /// `row = gelu(row + bias)`
    fn gelu(&self, row: &mut [f32], bias: &[f32]);
    fn layer_norm(&self, row: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32);
    /// Attention with no mask. `out` is `[tokens, width]`.
    fn attend_both_ways(&self, head: &encoder::Head, out: MatrixView);
    /// Reads one byte of each cache line, in the order that a GEMV would, to measure bandwidth.
    fn read_lines(&self, bytes: &[u8]) -> u8;
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn lanes(&self) -> usize {
        S::LANES
    }

    fn pack(&self, stack: &[HostMatrix]) -> Result<Packed> {
        if S::SHUFFLES_BYTES {
            Packed::smallest(stack, S::LANES)
        } else {
            Packed::plain(stack, S::LANES)
        }
    }

    fn gemm(&self, packing: Packing) -> Box<dyn Gemm> {
        gemm(*self, packing)
    }

    fn bulk_gemm(&self, _packing: Packing) -> Option<Box<dyn Gemm>> {
        #[cfg(target_arch = "x86_64")]
        if S::NAME == simd::Avx512::<true>::NAME && bf16_gemm::Bf16Gemm::takes(_packing) {
            return Some(Box::new(bf16_gemm::Bf16Gemm::detect()?));
        }
        None
    }

    fn write_back(&self, streams: MatrixView, mixing: &[f32], update: &[f32]) {
        residual::write_back(self.base(), streams, mixing, update);
    }

    fn read_streams(
        &self,
        gates: &HyperGates,
        streams: &[f32],
        logits: &[f32],
        norm: (&[f32], f32),
        [mixing, collapsed, out]: [&mut [f32]; 3],
    ) {
        self.base().vectorize(
            #[inline(always)]
            || {
                let pre = gates.compute(streams, logits, mixing);
                residual::collapse(self.base(), (streams, pre), norm, [collapsed, out]);
            },
        );
    }

    fn index_scores(&self, head: &KvHead, queries: &[f32], weights: &[f32], out: &mut [f32]) {
        index_scores::index_scores(self.base(), head, queries, weights, out);
    }

    fn swiglu(&self, gate: &mut [f32], up: &[f32]) {
        self.vectorize(
            #[inline(always)]
            || elementwise::swiglu(gate, up),
        );
    }

    fn gelu(&self, row: &mut [f32], bias: &[f32]) {
        self.base().vectorize(
            #[inline(always)]
            || encoder::gelu(row, bias),
        );
    }

    fn layer_norm(&self, row: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32) {
        self.base().vectorize(
            #[inline(always)]
            || encoder::layer_norm(row, weight, bias, epsilon),
        );
    }

    fn attend_both_ways(&self, head: &encoder::Head, out: MatrixView) {
        self.base().vectorize(
            #[inline(always)]
            || encoder::attend(self.base(), head, out),
        );
    }

    fn read_lines(&self, bytes: &[u8]) -> u8 {
        let read_order = ReadOrder::best();
        let streams = if read_order == ReadOrder::MultiStream { 8 } else { 1 };
        let ahead = read_order.prefetch_bytes(streams, 1);
        let (stream_bytes, mut sum) = (bytes.len() / streams, 0);
        for at in (0..stream_bytes).step_by(CACHE_LINE) {
            for byte in (0..streams).map(|stream| &bytes[stream * stream_bytes + at]) {
                self.prefetch(std::ptr::from_ref(byte).wrapping_add(ahead));
                sum |= byte;
            }
        }
        sum
    }
}

/// The kernel for weights of this `packing`. Kernels are zero-sized, so the box allocates nothing.
fn gemm<S: Simd>(simd: S, packing: Packing) -> Box<dyn Gemm> {
    match packing {
        Packing::Plain(Format::F32) => Box::new(FloatGemm(simd.base(), float_layouts::F32)),
        Packing::Plain(Format::F16) => Box::new(FloatGemm(simd.base(), float_layouts::F16)),
        Packing::Plain(Format::Bf16) => Box::new(FloatGemm(simd.base(), float_layouts::Bf16)),
        Packing::SlimBf16 => Box::new(FloatGemm(simd.base(), slim_bf16::SlimBf16)),
        Packing::Plain(Format::Fp8) => Box::new(FloatGemm(simd.base(), float_layouts::Fp8)),
        Packing::Plain(format) => with_layout(format, GemmOn(simd)),
        Packing::Sketch => Box::new(QuantizedGemm(simd, sketch::SketchLayout)),
    }
}

struct GemmOn<S>(S);

impl<S: Simd> LayoutVisitor for GemmOn<S> {
    type Output = Box<dyn Gemm>;

    fn with<L: BlockLayout>(self, layout: L) -> Self::Output {
        Box::new(QuantizedGemm(self.0, layout))
    }
}
