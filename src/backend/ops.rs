//! The half of a back end that computes, and the operands that hold its matrices.
//!
//! Each op gives its output the right shape. An op may only queue its work, so a device's failure
//! shows in the calls that wait: `read`, `shortlists` and `synchronize`.

use std::ops::Range;

use anyhow::Result;

use super::{
    memory::Memory,
    operands::{
        Batch, BiasAndNorm, Glu, GroupedHeads, HyperRule, KernelNeeds, LowRank, Norm, Residual,
        Rope, Routing,
    },
};
use crate::{quant::Format, weights::HostMatrix};

pub trait Backend: Memory {
    /// A stack of matrices, `[count, outputs, inputs]`, in the back end's own layout: one matrix,
    /// or one for each head or expert.
    type Matrix: Send;
    /// A low-bit copy of a matrix, with which `project_for_argmax` finds the likely top outputs.
    type Sketch: Send;
    /// A further copy of MLA's up-projections, for its expanded form.
    type UpProjection: Send;
    /// The routed experts of one MoE layer.
    type Experts: Send;
    /// One layer's paged KV cache, `[pages, PAGE_TOKENS, width]`. The indexer's keys and a
    /// convolution's earlier inputs are stored in the same way.
    type Cache: Send;
    /// The format of the KV cache, unless the user asks for Q8_0.
    const CACHE_FORMAT: Format;
    /// The inputs of an F16 matrix must be a multiple of this.
    const INPUTS_MULTIPLE: usize = 1;

    /// Refuses a model that the kernels cannot run.
    fn check_needs(_needs: KernelNeeds) -> Result<()> {
        Ok(())
    }

    fn load_matrix(&self, stack: &[HostMatrix]) -> Result<Self::Matrix>;

    /// `project` and `glu` will add the adapter's change to this matrix's products.
    fn with_adapter(&self, matrix: Self::Matrix, adapter: LowRank<Self::Matrix>) -> Self::Matrix;

    /// Loads a MoE router or a hyper-connection's projection. These are small and sensitive, so a
    /// back end may keep them in f32.
    fn load_gate(&self, matrix: HostMatrix) -> Result<Self::Matrix> {
        self.load_matrix(&[matrix])
    }

    /// `None` if this back end, or a matrix of this shape, has no use for a sketch.
    fn load_sketch(&self, _matrix: &HostMatrix) -> Result<Option<Self::Sketch>> {
        Ok(None)
    }

    /// `None` if this back end has no expanded form. The shapes are those of `LatentHeads`.
    fn load_up_projection(
        &self,
        _absorb: &[HostMatrix],
        _expand: &[HostMatrix],
    ) -> Result<Option<Self::UpProjection>> {
        Ok(None)
    }

    /// Layers must be loaded in the order in which they run.
    fn load_experts(
        &self,
        stacks: Glu<Vec<HostMatrix>>,
        place: ExpertsPlace,
    ) -> Result<Self::Experts>;
    /// `format` is `CACHE_FORMAT` or Q8_0 for attention, and F32 for `convolve`.
    fn cache(&self, pages: usize, width: usize, format: Format) -> Result<Self::Cache>;
    /// Copies the pages `from` to the pages that start at `to`. The two runs must not overlap.
    fn copy_pages(&mut self, cache: &mut Self::Cache, from: Range<usize>, to: usize);

    /// Waits for the ops so far, and appends the bytes of `pages` to `out`.
    fn read_pages(
        &mut self,
        cache: &mut Self::Cache,
        pages: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()>;
    /// Undoes `read_pages`, perhaps into other pages. It takes their bytes from the front of `bytes`.
    fn write_pages(&mut self, cache: &mut Self::Cache, pages: Range<usize>, bytes: &mut &[u8]);

    /// Says for each row of the following ops whether it is a *bulk row*; an empty list means that
    /// none is. Those rows may get arithmetic that pays only for many rows, and rounds differently.
    fn mark_bulk_rows(&mut self, _is_bulk: &[bool]) {}

    /// Whether marking rows changes anything, for a model with these weights loaded.
    fn uses_bulk_rows(&self) -> bool {
        false
    }

    /// Applies each input's RMSNorm, and concatenates the results in each row of `out`. An input
    /// may be the output of `moe`, whose parts are summed first.
    fn norm(&mut self, parts: &[(&Self::Buffer, &Norm<Self>)], out: &mut Self::Buffer);

    /// Multiplies one input by several matrices: `outs[i] = x · matrices[i]ᵀ`.
    fn project<const N: usize>(
        &mut self,
        x: &Self::Buffer,
        matrices: [&Self::Matrix; N],
        outs: [&mut Self::Buffer; N],
    );

    /// A projection for a caller that wants only each row's argmax, such as a greedy draft. Outputs
    /// that `sketch` ranks low may be left as minus infinity; rarely, the true maximum is among
    /// them.
    fn project_for_argmax(
        &mut self,
        x: &Self::Buffer,
        matrix: &Self::Matrix,
        _sketch: &mut Self::Sketch,
        out: &mut Self::Buffer,
    ) {
        self.project(x, [matrix], [out]);
    }

    /// Everything between two sub-blocks (attention or feed-forward). Adds the last one's output,
    /// `update`, to the residual; then reads the next one's input from the residual as `entry`
    /// says, and norms it into `out`, `[rows, hidden]`. `update` is `[rows, hidden]`, or the output
    /// of `moe`.
    fn boundary(
        &mut self,
        residual: &mut Residual<Self>,
        update: Option<&Self::Buffer>,
        entry: &ResidualEntry<Self>,
        out: &mut Self::Buffer,
    );

    /// Writes MLA's KV cache. Each row of the input is `[latent | rope_dim]`: the latent is normed,
    /// and the rest gets RoPE. The input may be overwritten.
    ///
    /// `beside` is an unrelated buffer to norm in place, such as the low-rank query. Doing that
    /// here saves a GPU a launch.
    fn store_latent(
        &mut self,
        latent: (&mut Self::Buffer, &Norm<Self>),
        beside: Option<(&mut Self::Buffer, &Norm<Self>)>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut Self::Cache,
    );

    /// A causal depthwise convolution over positions, added in place to the first `channels`
    /// columns: `x[p] += taps[0] * x[p - 2] + taps[1] * x[p - 1] + taps[2] * x[p]`, where `taps` is
    /// `[TAPS, channels]`. A sequence's first two positions stay as they are.
    ///
    /// `inputs` keeps the values from before the convolution, for later steps. Its pages may form a
    /// ring that is shorter than the batch.
    fn convolve(
        &mut self,
        x: &mut Self::Buffer,
        taps: &Self::Vector,
        batch: &Batch<Self>,
        inputs: &mut Self::Cache,
    );

    /// The indexer of sparse attention: fills `batch.selection` with each row's top-k positions, in
    /// order of position. Ties go to the earlier position.
    ///
    /// A position's score is `Σ weights[h] * max(0, queries[h] · key)`, after RoPE on the end of
    /// each query head. `queries` is `[rows, heads, key width]`, and `weights` is `[rows, heads]`.
    fn select(
        &mut self,
        queries: &mut Self::Buffer,
        weights: &Self::Buffer,
        rope: &Rope<Self>,
        batch: &mut Batch<Self>,
        keys: &Self::Cache,
    );

    /// Multi-head latent attention (MLA). `queries` is
    /// `[rows, heads, nope_dim | rope_dim]` before RoPE, and may be overwritten. `out` is
    /// `[rows, heads, value]`.
    fn attend_latent(
        &mut self,
        queries: &mut Self::Buffer,
        heads: &LatentHeads<Self>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &Self::Cache,
        out: &mut Self::Buffer,
    );

    /// Changes up to three buffers of `[rows, heads, width]` in place.
    fn bias_and_norm<const N: usize>(
        &mut self,
        parts: [(&mut Self::Buffer, &BiasAndNorm<Self>); N],
    );

    /// Writes GQA's KV cache, a cache row being `[keys | values]`. Both are
    /// `[rows, kv_heads, width]`. The keys get RoPE, and may be overwritten.
    fn store_grouped(
        &mut self,
        keys: &mut Self::Buffer,
        values: &Self::Buffer,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut Self::Cache,
    );

    /// Grouped-query attention (GQA). `queries` is `[rows, heads, width]` before RoPE, and may be
    /// overwritten. `out` has the same shape.
    fn attend_grouped(
        &mut self,
        queries: &mut Self::Buffer,
        heads: GroupedHeads,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &Self::Cache,
        out: &mut Self::Buffer,
    );

    /// A dense SwiGLU feed-forward block.
    fn glu(&mut self, x: &Self::Buffer, glu: &Glu<Self::Matrix>, out: &mut Self::Buffer);

    /// A MoE block: any shared expert, plus the weighted outputs of each row's top-k routed
    /// experts. A back end may leave the terms apart, as `[rows, parts, hidden]`, for its own
    /// `boundary` or `norm` to sum.
    fn moe(&mut self, x: &Self::Buffer, moe: &Moe<Self>, out: &mut Self::Buffer);
}

/// How a sub-block reads its input from the residual streams: through a hyper-connection, or else
/// as their mean, and then through `norm`.
pub struct ResidualEntry<B: Backend> {
    /// A norm over all streams together. It comes first, and changes the residual itself.
    pub streams_norm: Option<Norm<B>>,
    pub hyper: Option<HyperConnection<B>>,
    pub norm: Norm<B>,
}

impl<B: Backend> ResidualEntry<B> {
    pub fn plain(norm: Norm<B>) -> Self {
        Self { streams_norm: None, hyper: None, norm }
    }
}

/// Computes three sets of gates from a row's residual streams. `pre`, `[streams]`, weighs the
/// streams into the sub-block's input. `post`, `[streams]`, spreads its output over them. `comb`,
/// `[streams, streams]`, mixes them with each other.
pub struct HyperConnection<B: Backend> {
    /// `[pre | post | comb, streams * hidden]`: gives the gates' logits.
    pub projection: B::Matrix,
    /// A bias for each logit.
    pub base: B::Vector,
    /// `[3]`: scales the logits of `pre`, `post` and `comb`, before the bias.
    pub scale: B::Vector,
    pub rule: HyperRule,
}

/// MLA's matrices for each head, and its softmax scale.
pub struct LatentHeads<B: Backend> {
    /// `[heads, latent, nope_dim]`: the key's up-projection, transposed to take a query into the
    /// latent space.
    pub absorb: B::Matrix,
    /// `[heads, value, latent]`: the value's up-projection, applied after attention.
    pub expand: B::Matrix,
    /// Only for a layer that attends to its whole context.
    pub up_projection: Option<B::UpProjection>,
    pub scale: f32,
}

/// Where a GPU keeps a layer's routed experts. Other back ends have only one place.
#[derive(Clone, Copy)]
pub enum ExpertsPlace {
    Device,
    /// In host memory, where the CPU runs them.
    Host,
    /// Like `Host`, but for bulk rows they are copied to the GPU and run there.
    Streamed,
}

pub struct Moe<B: Backend> {
    /// `[experts, hidden]`
    pub router: B::Matrix,
    /// `[experts]`: added to the scores for choosing experts, but not for weighting them.
    pub bias: B::Vector,
    pub routing: Routing,
    pub experts: B::Experts,
    pub shared: Option<Glu<B::Matrix>>,
}
