//! SwiGLU feed-forward blocks, dense and MoE.
//!
//! In decode, a MoE block is three launches: routing; the gate and up projections; the down
//! projection. The shared expert's products are part of the last two, if its weights have the same
//! type. SwiGLU is applied as the down projection's input is converted. The experts' weighted outputs
//! are left apart, as `[rows, shared | chosen, hidden]`, and the next `boundary` sums them.
//!
//! If the experts are in host memory, bulk rows' run on the GPU (`streamed_experts`), and all other
//! rows' on the CPU (`host_experts`). The two round differently, so nothing but a row's own kind may
//! choose between them.

use std::{ops::Range, sync::Arc};

use anyhow::Result;

use super::{
    allocation::Allocation,
    arguments::*,
    buffer::{Buffer, Vector},
    device::Device,
    host_experts::{HostExperts, SharedCpu},
    kernel::Kernel,
    matmul::{Matmul, Method, Product, Routed},
    matrix::{Matrix, check_width},
    queue::Launch,
    streamed_experts::{HostStack, StreamedExperts},
};
use crate::{
    backend::{
        cpu::Packed,
        operands::Glu,
        ops::{Backend, ExpertsPlace, Moe},
    },
    quant::Format,
    weights::HostMatrix,
};

/// A layer's routed experts. See `ExpertsPlace`.
pub enum Experts {
    Device(Glu<Matrix>),
    Host(Glu<Packed>),
    /// With their number in `StreamedExperts`.
    Streamed(Arc<Glu<HostStack>>, usize),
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
    on_host: HostExperts,
    pub streamed: StreamedExperts,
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
    pub fn new(device: &Arc<Device>, cpu: SharedCpu) -> Self {
        let buffers = || GluBuffers { gate: Buffer::empty(device), up: Buffer::empty(device) };
        let [logits, experts, factors, order, tiles, counters] =
            [(); 6].map(|()| Allocation::empty(device));
        let routes = Routes { logits, experts, factors, order, tiles, counters };
        Self {
            device: Arc::clone(device),
            dense: buffers(),
            routed: buffers(),
            routes,
            on_host: HostExperts::new(device, cpu),
            streamed: StreamedExperts::new(device),
        }
    }

    pub fn load_experts(
        &self,
        stacks: Glu<Vec<HostMatrix>>,
        place: ExpertsPlace,
    ) -> Result<Experts> {
        match place {
            ExpertsPlace::Device => {
                stacks.try_map(|stack| Matrix::load(&self.device, &stack)).map(Experts::Device)
            }
            ExpertsPlace::Host => {
                stacks.try_map(|stack| self.on_host.pack(&stack)).map(Experts::Host)
            }
            ExpertsPlace::Streamed => {
                let experts = Arc::new(stacks.try_map(|stack| {
                    check_width(&stack)?;
                    Ok(HostStack::new(&self.device, self.on_host.pack(&stack)?, stack[0].format))
                })?);
                let number = self.streamed.add(&experts);
                Ok(Experts::Streamed(experts, number))
            }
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
        x: &Buffer,
        is_bulk: &[bool],
        moe: &Moe<impl Backend<Matrix = Matrix, Vector = Vector, Experts = Experts>>,
        out: &mut Buffer,
    ) {
        // The kernel is chosen by the rows that a routed expert gets on average. The shared expert gets
        // all rows, but is too small a part of the work to decide the choice.
        let rows_each = (x.rows * moe.routing.chosen).div_ceil(moe.router.outputs);
        let method = Method::for_rows(rows_each, &self.device.tuning);
        let routed = self.route(x, moe, method);
        let (on_host, is_bulk) = match &moe.experts {
            Experts::Device(_) => (None, &[][..]),
            Experts::Host(experts) => (Some(experts.map_ref(|stack| stack)), &[][..]),
            Experts::Streamed(experts, _) => {
                (Some(experts.map_ref(|stack| &**stack.weights)), is_bulk)
            }
        };
        let on_host = on_host.filter(|_| is_bulk.is_empty() || is_bulk.contains(&false));
        if on_host.is_some() {
            let choices = [&self.routes.experts, &self.routes.factors];
            // The device keeps any error, and the step's next wait reports it.
            let _ = self.on_host.fetch(other_rows(is_bulk, x.rows), x, choices, routed.chosen);
        }
        // Beside bulk rows, the GPU computes the other rows too, and the CPU's results replace those.
        let on_device = match &moe.experts {
            Experts::Device(experts) => Some(experts),
            &Experts::Streamed(_, number) if is_bulk.contains(&true) => {
                Some(self.streamed.take(number))
            }
            _ => None,
        };
        let shared_width = if moe.shared.is_some() { x.width } else { 0 };
        if let Some(experts) = on_device {
            out.reshape(x.rows, shared_width + routed.chosen * x.width);
            let (gate_up, down) = self.routed.products(experts, Some(routed), x, out);
            let factors = self.routes.factors.address();
            let (mut gate_up, mut down) =
                (Vec::from(gate_up), vec![Product { out_column: shared_width, factors, ..down }]);
            if let Some(shared) = &moe.shared {
                let (shared_gate_up, shared_down) = self.dense.products(shared, None, x, out);
                gate_up.extend(shared_gate_up);
                down.push(shared_down);
            }
            matmul.run_as(method, &gate_up);
            matmul.run_as(method, &down);
        } else {
            out.reshape(x.rows, shared_width + x.width);
            if let Some(shared) = &moe.shared {
                self.dense(matmul, x, shared, out);
            }
        }
        if let Some(experts) = on_host {
            self.on_host.compute(experts, out, shared_width);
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
}

/// The runs of rows that are not bulk. `is_bulk` has an entry for each row, or none.
fn other_rows(is_bulk: &[bool], rows: usize) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for row in (0..rows).filter(|&row| is_bulk.get(row) != Some(&true)) {
        match runs.last_mut() {
            Some(run) if run.end == row => run.end += 1,
            _ => runs.push(row..row + 1),
        }
    }
    runs
}
