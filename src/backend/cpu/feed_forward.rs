//! SwiGLU feed-forward blocks, dense and MoE.
//!
//! For MoE, the rows' choices are sorted by expert, and each projection is one grouped GEMM. So all
//! rows that chose an expert share the reading of its weights, and all experts share one parallel
//! region, the shared expert included.

use std::convert::identity;

use super::{
    gate::sum_parts,
    kernels::Packed,
    machine::Machine,
    matmul_input::{Grouping, Input},
    matmul_plan::Matmul,
    view::MatrixView,
};
use crate::backend::{
    host::Rows,
    operands::Glu,
    ops::{Backend, Moe},
    scalar::{ExpertChoice, add_scaled, route},
};

#[derive(Default)]
pub struct FeedForward {
    /// For a dense block, or the shared expert.
    dense: GluBuffers,
    routed: GluBuffers,
    /// `[rows, parts, experts]`
    router_logits: Rows,
    /// `[rows, chosen]`
    pub choices: Vec<ExpertChoice>,
    sorted: SortedChoices,
    /// `[places, hidden]`
    expert_outputs: Rows,
}

/// The rows' choices, sorted by expert.
#[derive(Default)]
struct SortedChoices {
    /// `[rows, chosen]`: each choice's place in the sorted order.
    places: Vec<usize>,
    /// For each place, its row of the input.
    order: Vec<u32>,
    /// For each place, whether its row is bulk. Empty if none is.
    is_bulk: Vec<bool>,
    /// Expert `e` has the places `bounds[e]..bounds[e + 1]`.
    bounds: Vec<usize>,
}

/// Both are `[rows, width]`.
#[derive(Default)]
struct GluBuffers {
    gate: Rows,
    up: Rows,
}

/// One SwiGLU block's operands.
struct GluCall<'a> {
    input: Input<'a>,
    glu: Glu<&'a Packed>,
    buffers: &'a mut GluBuffers,
    out: &'a mut Rows,
}

/// Runs several blocks side by side, so that their products share parallel regions.
fn run_glus<const N: usize>(machine: &mut Machine, mut calls: [GluCall; N]) {
    machine.multiply(calls.iter_mut().flat_map(|GluCall { input, glu, buffers, .. }| {
        let (input, GluBuffers { gate, up }) = (&*input, &mut **buffers);
        [(Matmul { input, stack: glu.gate }, gate), (Matmul { input, stack: glu.up }, up)]
    }));
    let mut calls = calls.map(|GluCall { input, glu, buffers: GluBuffers { gate, up }, out }| {
        let grouping = match input.grouping {
            Grouping::Experts { bounds, .. } => Grouping::Experts { bounds, order: None },
            other => other,
        };
        (Input { x: gate, up: Some(up), grouping, ..input }, glu.down, out)
    });
    machine.multiply(
        calls.iter_mut().map(|(input, stack, out)| (Matmul { input, stack }, &mut **out)),
    );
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
        let input = Input::new(x, Grouping::Whole, is_bulk);
        run_glus(
            machine,
            [GluCall { input, glu: glu.map_ref(identity), buffers: &mut self.dense, out }],
        );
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
        self.sorted.sort(&self.choices, experts, routing.chosen, is_bulk);
        drop(lap);
        let routed = GluCall {
            input: self.sorted.input(x),
            glu: moe.experts.map_ref(identity),
            buffers: &mut self.routed,
            out: &mut self.expert_outputs,
        };
        if let Some(shared) = &moe.shared {
            let (input, glu) = (Input::new(x, Grouping::Whole, is_bulk), shared.map_ref(identity));
            run_glus(machine, [routed, GluCall { input, glu, buffers: &mut self.dense, out }]);
        } else {
            run_glus(machine, [routed]);
            out.reshape(x.rows(), x.width());
            out.values_mut().fill(0.0);
        }
        self.add_expert_outputs(machine, out);
    }

    /// Runs the experts in `choices`, and adds their weighted outputs to `out`.
    #[cfg(feature = "cuda")]
    pub(super) fn add_chosen(
        &mut self,
        machine: &mut Machine,
        x: &Rows,
        experts: Glu<&Packed>,
        out: &mut Rows,
    ) {
        self.sorted.sort(&self.choices, experts.gate.count, self.choices.len() / x.rows(), &[]);
        let Self { sorted, routed: buffers, expert_outputs, .. } = self;
        run_glus(
            machine,
            [GluCall { input: sorted.input(x), glu: experts, buffers, out: expert_outputs }],
        );
        self.add_expert_outputs(machine, out);
    }

    fn add_expert_outputs(&self, machine: &mut Machine, out: &mut Rows) {
        let _lap = machine.profiler.lap("sum experts");
        let chosen = self.choices.len() / out.rows();
        machine.pool.each_piece(MatrixView::from(out), 1, |row, columns, mut out| {
            for i in row * chosen..(row + 1) * chosen {
                let output = &self.expert_outputs.row(self.sorted.places[i])[columns.clone()];
                add_scaled(out.row_mut(0), self.choices[i].weight, output);
            }
        });
    }
}

impl SortedChoices {
    fn input<'a>(&'a self, x: &'a Rows) -> Input<'a> {
        let grouping = Grouping::Experts { bounds: &self.bounds, order: Some(&self.order) };
        Input::new(x, grouping, &self.is_bulk)
    }

    /// A counting sort. An expert's bulk rows come together, so that each kind reads its weights once.
    fn sort(&mut self, choices: &[ExpertChoice], experts: usize, chosen: usize, is_bulk: &[bool]) {
        let Self { places, order, bounds, .. } = self;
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
