//! SwiGLU feed-forward blocks, dense and MoE.
//!
//! For MoE, the rows' choices are sorted by expert, and each projection is one grouped GEMM. So all
//! rows that chose an expert share the reading of its weights, and all experts share one parallel
//! region.

use super::{
    gate::sum_parts, kernels::Packed, machine::Machine, matmul::Grouping, view::MatrixView,
};
use crate::backend::{
    host::Rows,
    operands::Glu,
    ops::{Backend, Moe},
    scalar::{ExpertChoice, add_scaled, route},
};

#[derive(Default)]
pub struct FeedForward {
    glu_buffers: GluBuffers,
    /// `[rows, parts, experts]`
    router_logits: Rows,
    /// `[rows, chosen]`
    pub choices: Vec<ExpertChoice>,
    /// `[rows, chosen]`: each choice's place in the order that is sorted by expert.
    places: Vec<usize>,
    /// For each place in that order, its row of the input.
    order: Vec<u32>,
    /// For each place, whether its row is bulk. Empty if none is.
    is_bulk: Vec<bool>,
    /// Expert `e` has the places `bounds[e]..bounds[e + 1]`.
    bounds: Vec<usize>,
    /// `[places, hidden]`
    expert_outputs: Rows,
}

/// Both are `[rows, width]`. `gate` is overwritten with `silu(gate) * up`.
#[derive(Default)]
struct GluBuffers {
    gate: Rows,
    up: Rows,
}

impl GluBuffers {
    fn run(
        &mut self,
        machine: &mut Machine,
        x: &Rows,
        grouping: Grouping,
        glu: &Glu<Packed>,
        out: &mut Rows,
    ) {
        let Self { gate, up } = self;
        machine.project_groups(x, grouping, [&glu.gate, &glu.up], [gate, up]);
        let kernels = &machine.kernels;
        let lap = machine.profiler.lap("swiglu");
        machine.pool.each_row([gate.into()], |row, [gate]| kernels.swiglu(gate, up.row(row)));
        drop(lap);
        machine.project_groups(gate, Grouping { order: None, ..grouping }, [&glu.down], [out]);
    }
}

impl FeedForward {
    pub(super) fn dense(
        &mut self,
        machine: &mut Machine,
        x: &Rows,
        is_bulk: &[bool],
        glu: &Glu<Packed>,
        out: &mut Rows,
    ) {
        let grouping = Grouping { bounds: &[0, x.rows()], order: None, is_bulk };
        self.glu_buffers.run(machine, x, grouping, glu, out);
    }

    pub(super) fn routed(
        &mut self,
        machine: &mut Machine,
        x: &Rows,
        is_bulk: &[bool],
        moe: &Moe<impl Backend<Matrix = Packed, Vector = Vec<f32>, Experts = Glu<Packed>>>,
        out: &mut Rows,
    ) {
        machine.project_gate(x, &moe.router, &mut self.router_logits);
        let (lap, bias, experts, routing) =
            (machine.profiler.lap("route"), &moe.bias, moe.router.outputs, moe.routing);
        self.choices.resize(x.rows() * routing.chosen, ExpertChoice::default());
        let (width, logits) =
            (self.router_logits.width(), MatrixView::from(&mut self.router_logits));
        machine.pool.each_row(
            [MatrixView::new(&mut self.choices, routing.chosen)],
            |row, [choices]| {
                // SAFETY: each task has its own row.
                let mut parts = unsafe { logits.part(row..row + 1, 0..width) };
                let chosen = route(sum_parts(parts.row_mut(0), experts), bias, routing);
                choices.iter_mut().zip(chosen).for_each(|(out, choice)| *out = choice);
            },
        );
        drop(lap);
        self.dense(machine, x, is_bulk, &moe.shared, out);
        self.add_chosen(machine, x, is_bulk, &moe.experts, out);
    }

    /// Runs the experts in `choices`, and adds their weighted outputs to the last `x.width()`
    /// columns of `out`.
    pub(super) fn add_chosen(
        &mut self,
        machine: &mut Machine,
        x: &Rows,
        is_bulk: &[bool],
        experts: &Glu<Packed>,
        out: &mut Rows,
    ) {
        let (chosen, start) = (self.choices.len() / x.rows(), out.width() - x.width());
        self.sort_by_expert(experts.gate.count, chosen, is_bulk);
        self.glu_buffers.run(
            machine,
            x,
            Grouping { bounds: &self.bounds, order: Some(&self.order), is_bulk: &self.is_bulk },
            experts,
            &mut self.expert_outputs,
        );
        let _lap = machine.profiler.lap("sum experts");
        machine.pool.each_strip(
            MatrixView::from(out).columns_from(start),
            1,
            |row, columns, mut out| {
                for i in row * chosen..(row + 1) * chosen {
                    let output = &self.expert_outputs.row(self.places[i])[columns.clone()];
                    add_scaled(out.row_mut(0), self.choices[i].weight, output);
                }
            },
        );
    }

    /// A counting sort of `choices`, which fills `places`, `order`, `bounds` and `is_bulk`. An expert's
    /// bulk rows come together, so that each kind reads its weights once.
    fn sort_by_expert(&mut self, experts: usize, chosen: usize, is_bulk: &[bool]) {
        let Self { choices, places, order, bounds, .. } = self;
        bounds.clear();
        bounds.resize(experts + 1, 0);
        choices.iter().for_each(|choice| bounds[choice.expert] += 1);
        (1..=experts).for_each(|expert| bounds[expert] += bounds[expert - 1]);
        places.resize(choices.len(), 0);
        order.resize(choices.len(), 0);
        let of_kind = |kind: bool| {
            choices
                .iter()
                .enumerate()
                .rev()
                .filter(move |(i, _)| (is_bulk.get(i / chosen) == Some(&true)) == kind)
        };
        for (i, choice) in of_kind(false).chain(of_kind(true)) {
            bounds[choice.expert] -= 1;
            places[i] = bounds[choice.expert];
            order[places[i]] = (i / chosen) as u32;
        }
        self.is_bulk.clear();
        self.is_bulk.extend(order.iter().filter_map(|&row| is_bulk.get(row as usize)));
    }
}
