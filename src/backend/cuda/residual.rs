//! Launches RMSNorm, and the fused kernels between two sub-blocks. See `kernels/rows.cu` and
//! `kernels/boundary.cu`.

use bytemuck::Zeroable;

use super::{
    arguments::*,
    buffer::{Buffer, Vector},
    kernel::Kernel,
    matrix::Matrix,
    queue::Launch,
    state::Cuda,
};
use crate::{
    backend::{
        operands::{BiasAndNorm, Norm, Residual},
        ops::{Backend, HyperConnection},
    },
    quant::Format,
};

/// The shared memory that `sum_block` in `kernels/block.cuh` needs.
pub const SUM_BLOCK_BYTES: usize = 4 * ROW_THREADS / 32;

/// Describes a norm to a kernel: from the first columns of `x`, into `out` from `out_column` on.
pub fn norm_part(x: &Buffer, norm: &Norm<Cuda>, out: &Buffer, out_column: usize) -> NormPart {
    let width = norm.weight.len;
    assert!(x.rows == out.rows && width <= x.width && out_column + width <= out.width);
    NormPart {
        x: x.address(),
        weight: norm.weight.memory.address(),
        out: out.address() + (out_column * size_of::<f32>()) as u64,
        width: width as u32,
        x_row_step: x.width as u32,
        out_row_step: out.width as u32,
        parts: 1,
        part_step: width as u32,
        epsilon: norm.epsilon,
    }
}

impl Cuda {
    pub(super) fn launch_norms(&self, parts: &[(&Buffer, &Norm<Self>)], out: &mut Buffer) {
        out.reshape(parts[0].0.rows, parts.iter().map(|(_, norm)| norm.weight.len).sum());
        let (mut arguments, mut column) = (NormArguments::zeroed(), 0);
        for (i, (x, norm)) in parts.iter().enumerate() {
            let parts = (x.width / norm.weight.len) as u32;
            arguments.parts[i] = NormPart { parts, ..norm_part(x, norm, out, column) };
            column += norm.weight.len;
        }
        self.push_norms(&arguments, [out.rows, parts.len(), 1]);
    }

    pub(super) fn launch_norm_in_place(&self, x: &Buffer, norm: &Norm<Self>) {
        self.push_norms(&NormArguments { parts: [norm_part(x, norm, x, 0); 2] }, [x.rows, 1, 1]);
    }

    fn push_norms(&self, arguments: &NormArguments, grid: [usize; 3]) {
        let launch = Launch::new(Kernel::NormRows, grid, ROW_THREADS, SUM_BLOCK_BYTES);
        // SAFETY: `norm_part` checked the shapes.
        unsafe { self.device.queue().push(launch, arguments) };
    }

    pub(super) fn launch_bias_and_norm(&self, parts: &[(&Buffer, &BiasAndNorm<Self>)]) {
        let (mut arguments, rows) = (BiasAndNormArguments::zeroed(), parts[0].0.rows);
        for (i, (x, BiasAndNorm { bias, norm })) in parts.iter().enumerate() {
            // Without a norm, the heads' bounds do not matter, and any width that divides the row will do.
            let any_width = GROUP.min(1 << x.width.trailing_zeros());
            let head_width = norm.as_ref().map_or(any_width, |norm| norm.weight.len);
            assert!(x.rows == rows && x.width.is_multiple_of(head_width));
            assert!(bias.as_ref().is_none_or(|bias| bias.len == x.width));
            arguments.parts[i] = HeadsPart {
                x: x.address(),
                bias: bias.as_ref().map_or(0, |bias| bias.memory.address()),
                weight: norm.as_ref().map_or(0, |norm| norm.weight.memory.address()),
                heads: (x.width / head_width) as u32,
                head_width: head_width as u32,
                epsilon: norm.as_ref().map_or(0.0, |norm| norm.epsilon),
                unused: 0,
            };
        }
        let heads = arguments.parts.iter().map(|part| part.heads as usize).fold(0, usize::max);
        let grid = [rows, heads.div_ceil(ROW_THREADS / 32), parts.len()];
        let launch = Launch::new(Kernel::BiasAndNorm, grid, ROW_THREADS, 0);
        // SAFETY: the shapes were checked.
        unsafe { self.device.queue().push(launch, &arguments) };
    }

    /// `x += factor * other`, or without a factor, `x = silu(x) * other`.
    pub(super) fn launch_combine(&self, x: &Buffer, other: &Buffer, factor: Option<f32>) {
        assert_eq!([x.rows, x.width], [other.rows, other.width]);
        let arguments = CombineArguments {
            x: x.address(),
            other: other.address(),
            width: x.width as u32,
            is_swiglu: factor.is_none().into(),
            factor: factor.unwrap_or_default(),
            unused: 0,
        };
        let grid = [x.rows, x.width.div_ceil(ROW_THREADS), 1];
        // SAFETY: the shapes were checked.
        unsafe {
            self.device.queue().push(Launch::new(Kernel::Combine, grid, ROW_THREADS, 0), &arguments)
        };
    }

    pub(super) fn launch_boundary(
        &mut self,
        residual: &mut Residual<Self>,
        update: Option<&Buffer>,
        hyper: Option<&HyperConnection<impl Backend<Matrix = Matrix, Vector = Vector>>>,
        norm: &Norm<Self>,
        out: &mut Buffer,
    ) {
        self.device.pace();
        let Residual { streams, mixing, collapsed } = residual;
        let (rows, hidden) = (streams.rows, norm.weight.len);
        let stream_count = streams.width / hidden;
        assert!(
            hidden.is_multiple_of(GROUP)
                && matches!(stream_count, 1 | STREAMS)
                && update.is_none_or(|update| update.rows == rows)
        );
        // A block loads its slice of the gates' projection once for all its rows, so more rows save
        // loads. But a small batch needs few rows in each block, to have enough blocks to fill the
        // GPU.
        let block_rows = (rows / 32)
            .clamp(1, self.device.tuning.boundary_rows)
            .max(rows.div_ceil(u16::MAX.into()));
        let grid = [hidden.div_ceil(ROW_THREADS), rows.div_ceil(block_rows), 1];
        streams.edit();
        let mut a = BoundaryArguments {
            streams: streams.address(),
            mixing: mixing.reshape(rows, GATES - STREAMS),
            update: update.map_or(0, Buffer::address),
            partials: self.gate_partials.reserve(rows * grid[0] * (GATES + 1) * size_of::<f32>()),
            collapsed: collapsed.reshape(rows, hidden),
            weight: norm.weight.memory.address(),
            out: out.reshape(rows, hidden),
            records: out.add_records(),
            hidden: hidden as u32,
            epsilon: norm.epsilon,
            rows: rows as u32,
            block_rows: block_rows as u32,
            stream_count: stream_count as u32,
            update_parts: update.map_or(0, |update| update.width / hidden) as u32,
            ..Zeroable::zeroed()
        };
        let mut mix = Launch::new(Kernel::MixStreams, grid, ROW_THREADS, MIX_SHARED_BYTES);
        if let Some(hyper) = hyper {
            let projection = &hyper.projection;
            assert_eq!(
                (projection.format, projection.outputs, projection.inputs),
                (Format::F32, GATES, streams.width)
            );
            [a.projection, a.base, a.scale] =
                [&projection.memory, &hyper.base.memory, &hyper.scale.memory].map(|m| m.address());
            (a.sinkhorn_rounds, a.sinkhorn_epsilon) =
                (hyper.rule.sinkhorn_rounds as u32, hyper.rule.sinkhorn_epsilon);
            (a.clamp_low, a.clamp_high) = hyper.rule.clamp;
            (a.floor, a.is_transposed) = (hyper.rule.floor, hyper.rule.is_transposed.into());
            mix = mix.reading([GATES, projection.inputs], projection.bytes);
        }
        let threads = (hidden / 8).next_multiple_of(32).min(COLLAPSE_MAX_THREADS);
        let gate_blocks = hyper.map_or(0, |_| rows.div_ceil(threads / 32));
        let shared_bytes = COLLAPSE_SUMS_BYTES + hidden * size_of::<f32>();
        let collapse =
            Launch::new(Kernel::CollapseStreams, [gate_blocks + rows, 1, 1], threads, shared_bytes);
        let mixes = stream_count == STREAMS && (update.is_some() || hyper.is_some());
        for launch in mixes.then_some(mix).into_iter().chain([collapse]) {
            // SAFETY: the shapes were checked or set above.
            unsafe { self.device.queue().push(launch, &a) };
        }
    }
}
