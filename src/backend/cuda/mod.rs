//! The CUDA back end. The kernels in `kernels/` are embedded in the binary, and the driver is
//! loaded at run time.
//!
//! From the bottom up:
//! - `libcuda`, `driver`, `queue` and `device` launch kernels, singly or as CUDA graphs.
//! - `allocation`, `buffer` and `matrix` hold data.
//! - `matmul`, `feed_forward`, `attention`, `expanded` and `tokens` launch the kernels that need
//!   scratch memory of their own.
//! - `host_experts`, `streamed_experts` and `copy_stream` serve experts that stay in host memory,
//!   and `handover` joins one GPU to the next. `event` orders their copies.
//! - `state` is the back end itself, to which `memory`, `kv_cache`, `residual`, `latent`, `indexer`
//!   and `adapter` add ops.
//! - This file implements [`Backend`] with those.
//!
//! An op only queues its launches. A row's result does not depend on its batch, because the kernels
//! for few rows and for many sum in the same order.

mod adapter;
mod allocation;
mod arguments;
mod attention;
mod buffer;
mod copy_stream;
mod device;
mod driver;
mod event;
mod expanded;
mod feed_forward;
mod handover;
mod host_experts;
mod indexer;
mod kernel;
mod kv_cache;
mod latent;
mod libcuda;
mod matmul;
mod matrix;
mod memory;
mod positions;
mod queue;
mod residual;
mod state;
mod streamed_experts;
#[cfg(test)]
mod tests;
mod tokens;
mod tuning;

use std::ops::Range;

use anyhow::{Result, ensure};

use self::{
    arguments::{GROUP, INDEX_MAX_QUERY, MMA_ROWS, ROUTE_MAX_EXPERTS, STREAMS, WINDOW_KEY},
    attention::{Heads, Job, PARTIALS_BYTES, runs},
    buffer::{Buffer, Vector},
    expanded::UpProjection,
    feed_forward::Experts,
    kv_cache::{KvCache, Stored, paging},
    matmul::SPLIT_K_BYTES,
    matrix::Matrix,
};
pub use self::{
    device::Device, driver::count_gpus, libcuda::is_installed, state::Cuda, tuning::Tuning,
};
use super::{
    operands::{Batch, BiasAndNorm, Glu, GroupedHeads, KernelNeeds, LowRank, Norm, Residual, Rope},
    ops::{Backend, ExpertsPlace, HyperConnection, LatentHeads, Moe, ResidualEntry},
};
use crate::{quant::Format, weights::HostMatrix};

/// An allowance for GPU memory other than weights, KV cache and activations. Besides the partial
/// results, that is a stretch of expanded keys and values, the logits, and CUDA graphs.
pub const OVERHEAD_BYTES: usize = PARTIALS_BYTES + SPLIT_K_BYTES + (320 << 20);

impl Backend for Cuda {
    type Matrix = Matrix;
    type Sketch = ();
    type UpProjection = UpProjection;
    type Experts = Experts;
    type Cache = KvCache;
    const CACHE_FORMAT: Format = Format::F16;
    const INPUTS_MULTIPLE: usize = GROUP;

    fn check_needs(needs: KernelNeeds) -> Result<()> {
        let KernelNeeds {
            streams,
            experts,
            key_width,
            value_width,
            head_columns,
            has_window,
            index_query_width,
        } = needs;
        ensure!(
            index_query_width <= INDEX_MAX_QUERY,
            "an indexer of {index_query_width} values is not supported on CUDA"
        );
        ensure!(
            matches!(streams, 1 | STREAMS),
            "{streams} residual streams are not supported on CUDA"
        );
        ensure!(experts <= ROUTE_MAX_EXPERTS, "{experts} experts are not supported on CUDA");
        let value_column = head_columns - key_width;
        let heads = Heads { key_width, value_width, value_column, ..Heads::default() };
        let fits = heads.variant().is_some();
        // MLA's heads are also the inputs of matrix products. GQA's only meet in tensor-core tiles.
        let multiple = if value_column == 0 { GROUP } else { MMA_ROWS };
        ensure!(
            fits && key_width.is_multiple_of(multiple) && value_width.is_multiple_of(multiple),
            "keys of {key_width} with values of {value_width} are not supported on CUDA"
        );
        ensure!(
            !has_window || key_width <= WINDOW_KEY,
            "a sliding window over heads of {key_width} is not supported on CUDA"
        );
        Ok(())
    }

    fn load_matrix(&self, stack: &[HostMatrix]) -> Result<Matrix> {
        Matrix::load(&self.device, stack)
    }

    fn with_adapter(&self, matrix: Matrix, adapter: LowRank<Matrix>) -> Matrix {
        matrix.with_adapter(adapter)
    }

    fn load_gate(&self, matrix: HostMatrix) -> Result<Matrix> {
        self.load_matrix(&[HostMatrix::from_f32(&matrix.to_f32(), matrix.columns)])
    }

    fn load_up_projection(
        &self,
        absorb: &[HostMatrix],
        expand: &[HostMatrix],
    ) -> Result<Option<UpProjection>> {
        UpProjection::load(&self.device, absorb, expand)
    }

    fn load_experts(&self, stacks: Glu<Vec<HostMatrix>>, place: ExpertsPlace) -> Result<Experts> {
        self.feed_forward.load_experts(stacks, place)
    }

    fn cache(&self, pages: usize, width: usize, format: Format) -> Result<KvCache> {
        KvCache::new(&self.device, pages, width, format)
    }

    fn copy_pages(&mut self, cache: &mut KvCache, from: Range<usize>, to: usize) {
        self.launch_copy_pages(cache, from, to);
    }

    fn read_pages(
        &mut self,
        cache: &mut KvCache,
        pages: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        cache.read(pages, out)
    }

    fn write_pages(&mut self, cache: &mut KvCache, pages: Range<usize>, bytes: &mut &[u8]) {
        cache.write(pages, bytes);
    }

    fn mark_bulk_rows(&mut self, is_bulk: &[bool]) {
        is_bulk.clone_into(&mut self.is_bulk);
        self.feed_forward.streamed.expect_bulk_rows(is_bulk.contains(&true));
    }

    /// Bulk rows skip split-KV, use MLA's expanded form, and have their experts run on the GPU.
    fn uses_bulk_rows(&self) -> bool {
        true
    }

    fn norm(&mut self, parts: &[(&Buffer, &Norm<Self>)], out: &mut Buffer) {
        self.launch_norms(parts, out);
    }

    fn project<const N: usize>(
        &mut self,
        x: &Buffer,
        matrices: [&Matrix; N],
        outs: [&mut Buffer; N],
    ) {
        self.launch_products(x, matrices, outs);
    }

    fn boundary(
        &mut self,
        residual: &mut Residual<Self>,
        update: Option<&Buffer>,
        entry: &ResidualEntry<Self>,
        out: &mut Buffer,
    ) {
        let ResidualEntry { streams_norm, hyper, norm } = entry;
        // The fused kernels cannot apply `streams_norm`, which comes after the residual update and
        // before the gates. So they run twice: for the update, and after the norm for the rest.
        if let Some(streams_norm) = streams_norm {
            self.launch_boundary(residual, update, None::<&HyperConnection<Self>>, norm, out);
            self.launch_norm_in_place(&residual.streams, streams_norm);
        }
        self.launch_boundary(
            residual,
            update.filter(|_| streams_norm.is_none()),
            hyper.as_ref(),
            norm,
            out,
        );
    }

    fn store_latent(
        &mut self,
        (latent, norm): (&mut Buffer, &Norm<Self>),
        beside: Option<(&mut Buffer, &Norm<Self>)>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut KvCache,
    ) {
        self.store(
            latent,
            Stored::Latent(norm, beside.map(|(x, norm)| (x.edit(), norm))),
            rope,
            batch,
            cache,
        );
    }

    fn convolve(
        &mut self,
        x: &mut Buffer,
        taps: &Vector,
        batch: &Batch<Self>,
        inputs: &mut KvCache,
    ) {
        self.launch_convolve(x.edit(), taps, batch, inputs);
    }

    fn select(
        &mut self,
        queries: &mut Buffer,
        weights: &Buffer,
        rope: &Rope<Self>,
        batch: &mut Batch<Self>,
        keys: &KvCache,
    ) {
        self.launch_select(queries, weights, rope, batch, keys);
    }

    fn attend_latent(
        &mut self,
        queries: &mut Buffer,
        heads: &LatentHeads<Self>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &KvCache,
        out: &mut Buffer,
    ) {
        self.launch_latent(queries, heads, rope, batch, cache, out);
    }

    fn bias_and_norm<const N: usize>(&mut self, parts: [(&mut Buffer, &BiasAndNorm<Self>); N]) {
        self.launch_bias_and_norm(&parts.map(|(x, step)| (&*x, step)));
    }

    fn store_grouped(
        &mut self,
        keys: &mut Buffer,
        values: &Buffer,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut KvCache,
    ) {
        self.store(keys, Stored::Grouped(values), rope, batch, cache);
    }

    fn attend_grouped(
        &mut self,
        queries: &mut Buffer,
        heads: GroupedHeads,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &KvCache,
        out: &mut Buffer,
    ) {
        let paging = paging(batch, queries.rows, cache);
        let heads = Heads {
            count: heads.query_heads,
            kv_heads: heads.kv_heads,
            key_width: heads.width,
            value_width: heads.width,
            value_column: heads.columns(0).1.start,
            is_q8_0: paging.is_q8_0 == 1,
            scale: heads.scale,
            window: heads.window,
            query_gain: heads.query_gain,
        };
        out.reshape(queries.rows, queries.width);
        for run in runs(batch, &self.is_bulk) {
            let out = out.view().slice(run.rows.clone());
            self.attention.run(&Job {
                run,
                heads,
                queries,
                absorbed: None,
                rope,
                batch,
                paging,
                out,
            });
        }
    }

    fn glu(&mut self, x: &Buffer, glu: &Glu<Matrix>, out: &mut Buffer) {
        if [&glu.gate, &glu.up, &glu.down].iter().any(|matrix| matrix.adapter.is_some()) {
            return self.launch_adapted_glu(x, glu, out);
        }
        out.reshape(x.rows, x.width);
        self.feed_forward.dense(&mut self.matmul, x, glu, out);
    }

    fn moe(&mut self, x: &Buffer, moe: &Moe<Self>, out: &mut Buffer) {
        self.feed_forward.moe(&mut self.matmul, x, &self.is_bulk, moe, out);
    }
}
