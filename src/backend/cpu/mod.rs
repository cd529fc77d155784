//! The CPU back end: SIMD kernels on a pool of threads, over weights that are repacked at load.
//!
//! From the bottom up:
//! - `simd` wraps each instruction set, and `kernels` does one thread's share of an op with it.
//! - `machine` joins the kernels with the thread `pool`.
//! - `matmul`, `attention`, `latent`, `indexer`, `feed_forward`, `encoder` and `sketch` cut ops into tasks.
//!   `expanded` is MLA for bulk rows, and `gate` the products of routers and hyper-connections.
//! - This file implements [`Backend`] with those.
//!
//! Quantised weights are multiplied with int8 activations, and float weights with f32 ones. Bulk
//! rows keep fewer outliers exact, and use BF16 activations for BF16 weights, where that is faster.
//! Scratch memory grows to fit the largest step, and is then reused.

mod adapter;
mod attention;
mod bandwidth;
mod encoder;
mod expanded;
mod feed_forward;
mod gate;
mod hadamard;
mod indexer;
mod kernels;
mod kv_cache;
mod latent;
mod machine;
mod matmul;
mod matmul_input;
mod matmul_plan;
mod pool;
mod profiler;
mod rope;
mod scaling;
mod simd;
mod sketch;
mod slab;
#[cfg(test)]
mod tests;
mod view;

use std::{
    hint::black_box,
    io::Read,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::Result;

use self::{
    attention::{AttentionScratch, KvSharing},
    expanded::UpProjection,
    feed_forward::FeedForward,
    gate::sum_parts,
    hadamard::rotate_blocks,
    kernels::{FLOAT_BLOCK, Packing, attention::HeadShape},
    kv_cache::KvCache,
    latent::LatentAttention,
    machine::Machine,
    rope::RopeTable,
    sketch::Sketch,
    view::MatrixView,
};
pub use self::{
    kernels::{InstructionSet, Packed, packed_bytes},
    profiler::Profiler,
};
use super::{
    encoder_ops::{Biased, EncoderOps, LayerNorm},
    host::{OnHost, Rows},
    operands::{Batch, BiasAndNorm, Glu, GroupedHeads, LowRank, Norm, Residual, Rope},
    ops::{Backend, ExpertsPlace, LatentHeads, Moe, ResidualEntry},
    scalar::{HyperGates, mean_of_streams},
};
use crate::{quant::Format, token::Shortlist, weights::HostMatrix};

pub struct Cpu {
    machine: Machine,
    attention: AttentionScratch,
    latent_attention: LatentAttention,
    /// `[rows, positions]`
    indexer_scores: Rows,
    rope_table: RopeTable,
    feed_forward: FeedForward,
    /// `[rows, parts, pre | post | comb]`
    gate_logits: Rows,
    /// GQA's values on their way into a Q8_0 cache.
    rotated_values: Rows,
    /// For each row, or else empty if no row is bulk.
    is_bulk: Vec<bool>,
    /// Set by loading weights that have a faster path for bulk rows.
    uses_bulk_rows: AtomicBool,
}

impl OnHost for Cpu {
    fn shortlist(&mut self, logits: &[f32]) -> Option<Shortlist> {
        const TASK_RUNS: usize = 32;
        let (_lap, mut peaks) = (self.machine.profiler.lap("shortlist"), [0.0; Shortlist::RUNS]);
        self.machine.pool.each_row([MatrixView::new(&mut peaks, TASK_RUNS)], |task, [peaks]| {
            Shortlist::find_peaks(logits, task * TASK_RUNS, peaks);
        });
        Shortlist::of_peaks(logits, &peaks)
    }
}

impl Cpu {
    /// Without `instructions`, uses the fastest instruction set that the processor has.
    pub fn new(threads: usize, instructions: Option<InstructionSet>) -> Result<Self> {
        let instructions = instructions.or(InstructionSet::available().next());
        let kernels = instructions.unwrap_or(InstructionSet::Portable).kernels()?;
        Machine::new(threads, kernels).map(Self::on)
    }

    /// A back end for a second model. It shares this one's threads, since two pools would spin
    /// on the same cores.
    pub fn sibling(&self) -> Self {
        Self::on(self.machine.sibling())
    }

    fn on(machine: Machine) -> Self {
        Self {
            machine,
            attention: AttentionScratch::default(),
            indexer_scores: Rows::default(),
            rope_table: RopeTable::default(),
            feed_forward: FeedForward::default(),
            gate_logits: Rows::default(),
            latent_attention: LatentAttention::default(),
            rotated_values: Rows::default(),
            is_bulk: Vec::new(),
            uses_bulk_rows: AtomicBool::new(false),
        }
    }

    pub fn describe(&self) -> String {
        format!(
            "{} kernels on {} threads",
            self.machine.kernels.name(),
            self.machine.pool.threads()
        )
    }

    /// All that determines how it rounds, apart from the executable. That includes a checksum of
    /// some results of the system's maths library.
    pub fn arithmetic(&self) -> String {
        let kernels = &self.machine.kernels;
        let has_bf16 = kernels.bulk_gemm(Packing::SlimBf16).is_some();
        let arguments = (0..100_000).map(|i| black_box(i as f32 * 0.37));
        let results =
            arguments.flat_map(|x| [x.sin(), x.cos(), (x / -1e3).exp(), x.ln(), x.powf(0.3)]);
        let maths =
            results.fold(0, |sum: u64, result| sum.rotate_left(1) ^ u64::from(result.to_bits()));
        format!("{}, BF16 {has_bf16}, {maths:x}", kernels.name())
    }

    /// How fast the threads can read memory, in bytes per second.
    pub fn measure_bandwidth(&mut self) -> Result<f64> {
        self.machine.measure_bandwidth()
    }

    pub fn profiler(&self) -> Profiler {
        self.machine.profiler.clone()
    }

    /// Repacks weights in a way that a GPU can undo, by moving bytes.
    #[cfg(feature = "cuda")]
    pub(super) fn pack_plainly(&self, stack: &[HostMatrix]) -> Result<Packed> {
        Packed::plain(stack, self.machine.kernels.lanes())
    }

    /// Runs the routed experts that a GPU leaves in host memory. `choices` is `[rows, chosen]`. The
    /// weighted outputs are added to `out`.
    #[cfg(feature = "cuda")]
    pub(super) fn add_experts(
        &mut self,
        x: &Rows,
        experts: Glu<&Packed>,
        choices: impl Iterator<Item = super::scalar::ExpertChoice>,
        out: &mut Rows,
    ) {
        self.feed_forward.choices.clear();
        self.feed_forward.choices.extend(choices);
        self.feed_forward.add_chosen(&mut self.machine, x, experts, out);
    }

    fn rotate(&mut self, x: &mut Rows, head_width: usize, rope: &Rope<Self>, batch: &Batch<Self>) {
        if rope.width() == 0 {
            return;
        }
        let _lap = self.machine.profiler.lap("rope");
        let (pool, table) = (&mut self.machine.pool, &mut self.rope_table);
        table.update(pool, rope, batch, x.rows());
        pool.each_row([x.into()], |row, [heads]| rope.turn(heads, head_width, table.row(row)));
    }
}

impl Backend for Cpu {
    type Matrix = Packed;
    type Sketch = Sketch;
    type UpProjection = UpProjection;
    type Experts = Glu<Packed>;
    type Cache = KvCache;
    const CACHE_FORMAT: Format = Format::F16;
    const INPUTS_MULTIPLE: usize = FLOAT_BLOCK;

    fn load_matrix(&self, stack: &[HostMatrix]) -> Result<Packed> {
        let packed = self.machine.kernels.pack(stack)?;
        let has_bulk_kernel = self.machine.kernels.bulk_gemm(packed.packing).is_some();
        self.uses_bulk_rows.fetch_or(has_bulk_kernel || packed.is_quantized(), Relaxed);
        Ok(packed)
    }

    fn with_adapter(&self, mut matrix: Packed, adapter: LowRank<Packed>) -> Packed {
        matrix.adapter = Some(Box::new(adapter));
        matrix
    }

    fn load_gate(&self, matrix: HostMatrix) -> Result<Packed> {
        self.machine.pack_gate(matrix)
    }

    fn load_sketch(&self, matrix: &HostMatrix) -> Result<Option<Sketch>> {
        Ok(Packed::sketch(matrix, self.machine.kernels.lanes())?.map(Sketch::new))
    }

    fn load_up_projection(
        &self,
        absorb: &[HostMatrix],
        expand: &[HostMatrix],
    ) -> Result<Option<UpProjection>> {
        self.uses_bulk_rows.store(true, Relaxed);
        UpProjection::new(&*self.machine.kernels, absorb, expand).map(Some)
    }

    fn load_experts(&self, stacks: Glu<Vec<HostMatrix>>, _: ExpertsPlace) -> Result<Self::Experts> {
        stacks.try_map(|stack| self.load_matrix(&stack))
    }

    fn cache(&self, pages: usize, width: usize, format: Format) -> Result<KvCache> {
        KvCache::new(pages, width, format)
    }

    fn copy_pages(&mut self, cache: &mut KvCache, from: Range<usize>, to: usize) {
        cache.copy_pages(from, to);
    }

    fn read_pages(
        &mut self,
        cache: &mut KvCache,
        pages: Range<usize>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        out.extend_from_slice(cache.pages_mut(pages));
        Ok(())
    }

    fn write_pages(&mut self, cache: &mut KvCache, pages: Range<usize>, bytes: &mut &[u8]) {
        bytes.read_exact(cache.pages_mut(pages)).expect("the length has been checked");
    }

    fn mark_bulk_rows(&mut self, is_bulk: &[bool]) {
        is_bulk.clone_into(&mut self.is_bulk);
    }

    fn uses_bulk_rows(&self) -> bool {
        self.uses_bulk_rows.load(Relaxed)
    }

    fn norm(&mut self, parts: &[(&Rows, &Norm<Self>)], out: &mut Rows) {
        out.reshape(parts[0].0.rows(), parts.iter().map(|(x, _)| x.width()).sum());
        self.machine.pool.each_row([out.into()], |row, [out]| {
            let mut at = 0;
            for (x, norm) in parts {
                norm.apply(x.row(row), &mut out[at..at + x.width()]);
                at += x.width();
            }
        });
    }

    fn project<const N: usize>(&mut self, x: &Rows, matrices: [&Packed; N], outs: [&mut Rows; N]) {
        self.machine.project(x, &self.is_bulk, matrices, outs);
    }

    fn project_for_argmax(
        &mut self,
        x: &Rows,
        matrix: &Packed,
        sketch: &mut Sketch,
        out: &mut Rows,
    ) {
        self.machine.project_for_argmax(x, matrix, sketch, out);
    }

    fn boundary(
        &mut self,
        residual: &mut Residual<Self>,
        update: Option<&Rows>,
        entry: &ResidualEntry<Self>,
        out: &mut Rows,
    ) {
        residual.shape_for(entry, out);
        let Residual { streams, mixing, collapsed } = residual;
        if let Some(update) = update {
            let _lap = self.machine.profiler.lap("write back");
            let Machine { pool, kernels, .. } = &mut self.machine;
            let count = streams.width() / update.width();
            let streams = MatrixView::new(streams.values_mut(), update.width());
            pool.each_piece(streams, count, |row, columns, streams| {
                kernels.write_back(streams, mixing.row(row), &update.row(row)[columns]);
            });
        }
        if let Some(norm) = &entry.streams_norm {
            self.machine
                .pool
                .each_row([streams.into()], |_, [streams]| norm.apply_in_place(streams));
        }
        if let Some(hyper) = &entry.hyper {
            self.machine.project_gate(streams, &hyper.projection, &mut self.gate_logits);
        }
        let _lap = self.machine.profiler.lap("mix and norm");
        let Machine { pool, kernels, .. } = &mut self.machine;
        let Some(hyper) = &entry.hyper else {
            return pool.each_row([collapsed.into(), out.into()], |row, [collapsed, out]| {
                mean_of_streams(streams.row(row), collapsed);
                entry.norm.apply(collapsed, out);
            });
        };
        let gates = HyperGates::of(hyper, &entry.norm);
        let outs = [(&mut self.gate_logits).into(), mixing.into(), collapsed.into(), out.into()];
        pool.each_row(outs, |row, [parts, mixing, collapsed, out]| {
            let logits = sum_parts(parts, hyper.projection.outputs);
            let norm = (&entry.norm.weight[..], entry.norm.epsilon);
            kernels.read_streams(&gates, streams.row(row), logits, norm, [mixing, collapsed, out]);
        });
    }

    fn store_latent(
        &mut self,
        (latent, norm): (&mut Rows, &Norm<Self>),
        beside: Option<(&mut Rows, &Norm<Self>)>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut KvCache,
    ) {
        let _lap = self.machine.profiler.lap("store");
        self.rope_table.update(&mut self.machine.pool, rope, batch, latent.rows());
        self.machine.pool.each_row([latent.into()], |row, [latent]| {
            norm.apply_in_place(&mut latent[..norm.weight.len()]);
            rope.turn(latent, latent.len(), self.rope_table.row(row));
        });
        cache.store(&mut self.machine.pool, &[latent], batch);
        if let Some((x, norm)) = beside {
            self.machine.pool.each_row([x.into()], |_, [x]| norm.apply_in_place(x));
        }
    }

    fn convolve(
        &mut self,
        x: &mut Rows,
        taps: &Vec<f32>,
        batch: &Batch<Self>,
        inputs: &mut KvCache,
    ) {
        let _lap = self.machine.profiler.lap("convolve");
        inputs.convolve(&mut self.machine.pool, x, taps, batch);
    }

    fn select(
        &mut self,
        queries: &mut Rows,
        weights: &Rows,
        rope: &Rope<Self>,
        batch: &mut Batch<Self>,
        keys: &KvCache,
    ) {
        self.rotate(queries, keys.width, rope, batch);
        self.machine.select(queries, weights, batch, keys, &mut self.indexer_scores);
    }

    fn attend_latent(
        &mut self,
        queries: &mut Rows,
        heads: &LatentHeads<Self>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &KvCache,
        out: &mut Rows,
    ) {
        self.rotate(queries, heads.absorb.inputs + rope.width(), rope, batch);
        self.latent_attention.attend(
            &mut self.machine,
            queries,
            heads,
            (batch, &self.is_bulk),
            cache,
            out,
        );
    }

    fn bias_and_norm<const N: usize>(&mut self, parts: [(&mut Rows, &BiasAndNorm<Self>); N]) {
        let _lap = self.machine.profiler.lap("bias and norm");
        let steps = parts.each_ref().map(|&(_, step)| step);
        self.machine.pool.each_row(parts.map(|(x, _)| x.into()), |_, rows| {
            steps.iter().zip(rows).for_each(|(step, heads)| step.apply(heads));
        });
    }

    fn store_grouped(
        &mut self,
        keys: &mut Rows,
        values: &Rows,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut KvCache,
    ) {
        self.rotate(keys, rope.reach(), rope, batch);
        let Self { machine: Machine { pool, .. }, rotated_values, .. } = self;
        if !cache.is_q8_0() {
            return cache.store(pool, &[keys, values], batch);
        }
        rotated_values.reshape(values.rows(), values.width());
        rotated_values.values_mut().copy_from_slice(values.values());
        rotate_blocks(pool, keys);
        rotate_blocks(pool, rotated_values);
        cache.store(pool, &[keys, rotated_values], batch);
    }

    fn attend_grouped(
        &mut self,
        queries: &mut Rows,
        heads: GroupedHeads,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &KvCache,
        out: &mut Rows,
    ) {
        self.rotate(queries, heads.width, rope, batch);
        let GroupedHeads { kv_heads, scale, window, query_gain, .. } = heads;
        if let Some(gain) = query_gain {
            self.machine.pool.each_row([(&mut *queries).into()], |row, [query]| {
                let gain = gain.at(batch.relative_position(row));
                query.iter_mut().for_each(|x| *x *= gain);
            });
        }
        let shape = HeadShape { key_parts: [heads.width, 0], value: heads.width };
        let sharing = KvSharing {
            kv_heads,
            group: heads.group(),
            columns: |h| heads.columns(h),
            shape,
            scale,
            window,
        };
        let rows = Vec::from_iter(0..queries.rows());
        if cache.is_q8_0() {
            rotate_blocks(&mut self.machine.pool, queries);
        }
        let query = |row, head| [&queries.row(row)[head * heads.width..][..heads.width], &[]];
        self.attention.attend(&mut self.machine, query, sharing, (batch, &rows), cache, out);
        if cache.is_q8_0() {
            rotate_blocks(&mut self.machine.pool, out);
        }
    }

    fn glu(&mut self, x: &Rows, glu: &Glu<Packed>, out: &mut Rows) {
        self.feed_forward.dense(&mut self.machine, x, &self.is_bulk, glu, out);
    }

    fn moe(&mut self, x: &Rows, moe: &Moe<Self>, out: &mut Rows) {
        self.feed_forward.routed(&mut self.machine, x, &self.is_bulk, moe, out);
    }
}

impl EncoderOps for Cpu {
    fn add_and_norm(&mut self, x: &mut Rows, update: Option<Biased<Self>>, norm: &LayerNorm<Self>) {
        let Machine { pool, kernels, .. } = &mut self.machine;
        pool.each_row([x.into()], |row, [x]| {
            if let Some((update, bias)) = update {
                x.iter_mut().zip(update.row(row)).zip(bias).for_each(|((x, a), b)| *x += a + b);
            }
            kernels.layer_norm(x, &norm.weight, &norm.bias, norm.epsilon);
        });
    }

    fn gelu(&mut self, x: &mut Rows, bias: &Vec<f32>) {
        let Machine { pool, kernels, .. } = &mut self.machine;
        pool.each_row([x.into()], |_, [x]| kernels.gelu(x, bias));
    }

    fn attend_both_ways(
        &mut self,
        parts: [Biased<Self>; 3],
        heads: usize,
        spans: &[Range<usize>],
        out: &mut Rows,
    ) {
        self.machine.attend_both_ways(parts, heads, spans, out);
    }
}
