//! SwiGLU feed-forward blocks, dense and MoE.
//!
//! In decode, a MoE block is three launches: routing; the gate and up projections; the down
//! projection. The shared expert's products are part of the last two, if its weights have the same
//! type. SwiGLU is applied as the down projection's input is converted. The experts' weighted outputs
//! are left apart, as `[rows, shared | chosen, hidden]`, and the next `boundary` sums them.
//!
//! For experts in host memory, the input and the routing are read back, the CPU back end runs the
//! experts, and their sum is uploaded.

use std::sync::Arc;

use anyhow::Result;

use super::{
    allocation::Allocation,
    arguments::*,
    buffer::{Buffer, Vector},
    device::Device,
    kernel::Kernel,
    matmul::{Matmul, Method, Product, Routed},
    matrix::Matrix,
    queue::Launch,
};
use crate::{
    backend::{
        cpu::{Cpu, Packed},
        host::Rows,
        operands::Glu,
        ops::{Backend, Moe},
        scalar::ExpertChoice,
    },
    quant::Format,
};

/// A layer's routed experts, on the GPU or in host memory.
pub enum Experts {
    Device(Glu<Matrix>),
    Host(Glu<Packed>),
}

/// Both are `[rows, chosen experts or 1, width]`.
struct GluBuffers {
    gate: Buffer,
    up: Buffer,
}

impl GluBuffers {
    /// Shapes the buffers, and returns the gate and up products, and the down product.
    fn products<'a>(
        &mut self,
        glu: &'a Glu<Matrix>,
        routed: Option<Routed>,
        x: &Buffer,
        out: &Buffer,
    ) -> ([Product<'a>; 2], Product<'a>) {
        let Self { gate, up } = self;
        for buffer in [&mut *gate, up] {
            buffer.reshape(x.rows, routed.map_or(1, |routed| routed.chosen) * glu.gate.outputs);
        }
        let [gate, up, x, out] = [&*gate, up, x, out].map(Buffer::view);
        let gate_up =
            |matrix, out| Product { x_part_step: 0, routed, ..Product::new(matrix, x, out) };
        let down = Product {
            up: Some(up),
            x_part_step: glu.down.inputs,
            routed,
            ..Product::new(&glu.down, gate, out)
        };
        ([gate_up(&glu.gate, gate), gate_up(&glu.up, up)], down)
    }
}

pub struct FeedForward {
    device: Arc<Device>,
    dense: GluBuffers,
    routed: GluBuffers,
    routes: Routes,
    /// The input and the output of experts that run on the host.
    on_host: [Rows; 2],
}

/// The buffers of the `route` kernel. `RouteArguments` in `kernels/arguments.cuh` has their shapes.
struct Routes {
    logits: Allocation,
    experts: Allocation,
    factors: Allocation,
    order: Allocation,
    tiles: Allocation,
    counters: Allocation,
}

impl FeedForward {
    pub fn new(device: &Arc<Device>) -> Self {
        let buffers = || GluBuffers { gate: Buffer::empty(device), up: Buffer::empty(device) };
        let [logits, experts, factors, order, tiles, counters] =
            [(); 6].map(|()| Allocation::empty(device));
        let routes = Routes { logits, experts, factors, order, tiles, counters };
        Self {
            device: Arc::clone(device),
            dense: buffers(),
            routed: buffers(),
            routes,
            on_host: Default::default(),
        }
    }

    /// Writes the first `hidden` columns of `out`, which must already have its shape.
    pub fn dense(&mut self, matmul: &mut Matmul, x: &Buffer, glu: &Glu<Matrix>, out: &Buffer) {
        let (gate_up, down) = self.dense.products(glu, None, x, out);
        matmul.run(&gate_up);
        matmul.run(&[down]);
    }

    pub fn moe(
        &mut self,
        matmul: &mut Matmul,
        cpu: &mut Cpu,
        x: &Buffer,
        moe: &Moe<impl Backend<Matrix = Matrix, Vector = Vector, Experts = Experts>>,
        out: &mut Buffer,
    ) {
        // The kernel is chosen by the rows that a routed expert gets on average. The shared expert gets
        // all rows, but is too small a part of the work to decide the choice.
        let rows_each = (x.rows * moe.routing.chosen).div_ceil(moe.router.outputs);
        let method = Method::for_rows(rows_each, &self.device.tuning);
        let routed = self.route(x, moe, method);
        match &moe.experts {
            Experts::Device(experts) => {
                out.reshape(x.rows, (1 + routed.chosen) * x.width);
                let ([gate, up], down) = self.routed.products(experts, Some(routed), x, out);
                let ([shared_gate, shared_up], shared_down) =
                    self.dense.products(&moe.shared, None, x, out);
                let down =
                    Product { out_column: x.width, factors: self.routes.factors.address(), ..down };
                matmul.run_as(method, &[gate, up, shared_gate, shared_up]);
                matmul.run_as(method, &[down, shared_down]);
            }
            Experts::Host(experts) => {
                out.reshape(x.rows, 2 * x.width);
                if !self.device.queue().is_dry_run {
                    // The device keeps any error, and the step's next wait reports it.
                    let _ = self.run_on_host(cpu, x, experts, routed.chosen, out);
                }
                self.dense(matmul, x, &moe.shared, out);
            }
        }
    }

    fn route(
        &mut self,
        x: &Buffer,
        moe: &Moe<impl Backend<Matrix = Matrix, Vector = Vector>>,
        method: Method,
    ) -> Routed {
        let (router, routing, routes) = (&moe.router, moe.routing, &mut self.routes);
        assert_eq!(
            (router.format, router.inputs, router.outputs),
            (Format::F32, x.width, moe.bias.len)
        );
        let (items, tile_items) = (x.rows * routing.chosen, method.tile_items(x.rows));
        // The worst case, in which each expert has one tile that is not full.
        let tile_count =
            items.min(router.outputs + items.saturating_sub(router.outputs) / tile_items);
        // With many rows, a block takes several experts, and rereads its rows from the GPU's
        // caches.
        let runs = x.rows.div_ceil(ROUTE_ROWS);
        let grid = [router.outputs.div_ceil(runs.div_ceil(8).min(8)), runs, 1];
        let a = RouteArguments {
            x: x.address(),
            router: router.memory.address(),
            bias: moe.bias.memory.address(),
            logits: routes.logits.reserve(4 * x.rows * router.outputs),
            experts: routes.experts.reserve(4 * items),
            factors: routes.factors.reserve(4 * items),
            order: routes.order.reserve(4 * items),
            tiles: routes.tiles.reserve(items * size_of::<ExpertTile>()),
            counters: routes.counters.reserve_zeroed(4 * (1 + grid[1]).next_multiple_of(1024)),
            rows: x.rows as u32,
            hidden: x.width as u32,
            expert_count: router.outputs as u32,
            chosen: routing.chosen as u32,
            is_softmax: routing.is_softmax.into(),
            groups: routing.groups.map_or(0, |groups| groups.count as u32),
            kept_groups: routing.groups.map_or(0, |groups| groups.kept as u32),
            counts_two: routing.groups.is_some_and(|groups| groups.counts_two).into(),
            normalize: routing.normalize.into(),
            scale: routing.scale,
            tile_items: tile_items as u32,
            tile_count: tile_count as u32,
        };
        let launch =
            Launch::new(Kernel::Route, grid, ROW_THREADS, ROW_THREADS / 32 * 8 * router.outputs);
        // SAFETY: the router's shape was checked, and each result was given its room.
        unsafe {
            self.device.queue().push(launch.reading([router.outputs, x.width], router.bytes), &a)
        };
        Routed { chosen: routing.chosen, tiles: a.tiles, tile_count, order: a.order }
    }

    /// Runs the routed experts on the CPU. `out` is `[rows, 2, hidden]`: their sum becomes the
    /// second part, and the first is zeroed.
    fn run_on_host(
        &mut self,
        cpu: &mut Cpu,
        x: &Buffer,
        experts: &Glu<Packed>,
        chosen: usize,
        out: &mut Buffer,
    ) -> Result<()> {
        let [input, sums] = &mut self.on_host;
        let (mut numbers, mut factors) = (vec![0u32; x.rows * chosen], vec![0.0; x.rows * chosen]);
        x.download(0..x.rows, input)?;
        self.routes.experts.read(0, &mut numbers)?;
        self.routes.factors.read(0, &mut factors)?;
        let choices = numbers
            .into_iter()
            .zip(factors)
            .map(|(expert, weight)| ExpertChoice { expert: expert as usize, weight });
        sums.reshape(x.rows, out.width);
        sums.values_mut().fill(0.0);
        cpu.add_experts(input, experts, choices, sums);
        out.upload(sums);
        Ok(())
    }
}
