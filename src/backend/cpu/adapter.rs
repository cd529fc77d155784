//! A LoRA adapter's two small products: the *reduction* of the input to the adapter's rank, and the
//! *change* that is then added to the output. They have little arithmetic, so their cost depends on
//! where they run.

use std::{cell::RefCell, ops::Range};

use super::{
    kernels::{Gemm, Kernels, MAX_TILE_ROWS, Packed, even_runs},
    machine::Machine,
    matmul_plan::{Matmul, first_alike},
    view::MatrixView,
};
use crate::backend::{host::Rows, operands::LowRank};

/// A task of `add_changes` has a multiple of so many outputs, and so whole panels.
const TASK_OUTPUTS: usize = 256;

thread_local! {
    static PREPARED: RefCell<Vec<u32>> = RefCell::default();
}

/// Both give the same bits.
#[derive(Clone, Copy, PartialEq)]
pub enum Schedule {
    /// For many rows. A tile is reduced while it is being prepared, and the change is added to a piece
    /// of the output as soon as that has been written. Both are then still in the cache.
    Fused,
    /// For one tile, whose preparation keeps all threads but one waiting. The reductions run beside the
    /// main product, and the changes are added after it.
    Overlapped,
}

impl Schedule {
    pub fn of(matmuls: &[Matmul]) -> Self {
        let mut adapted = matmuls.iter().filter(|matmul| matmul.stack.adapter.is_some());
        match adapted.all(|matmul| matmul.input.x.rows() <= MAX_TILE_ROWS) {
            true => Self::Overlapped,
            false => Self::Fused,
        }
    }
}

/// `reduced = factor * input · downᵀ`
pub struct Reduction<'a> {
    /// The matmul whose tiles hold the input.
    pub input_of: usize,
    adapter: &'a LowRank<Packed>,
    reduced: MatrixView<'a>,
}

impl<'a> Reduction<'a> {
    /// One for each matmul that has an adapter. It writes to that matmul's place in `reduced`.
    pub fn all(matmuls: &[Matmul<'a>], reduced: &'a mut Vec<Rows>) -> Vec<Self> {
        reduced.resize_with(reduced.len().max(matmuls.len()), Rows::default);
        let each = reduced.iter_mut().zip(matmuls).enumerate();
        Vec::from_iter(each.filter_map(|(number, (reduced, matmul))| {
            let adapter = matmul.stack.adapter.as_deref()?;
            reduced.reshape(matmul.input.x.rows(), adapter.down.outputs);
            Some(Self { input_of: first_alike(matmuls, number), adapter, reduced: reduced.into() })
        }))
    }

    /// `rows` are the input's rows with those `numbers`.
    ///
    /// # Safety
    /// No other thread may work on the same rows.
    pub unsafe fn run(&self, kernels: &dyn Kernels, rows: &[&[f32]], numbers: Range<usize>) {
        let LowRank { down, factor, .. } = self.adapter;
        // SAFETY: the caller's promise.
        let mut reduced = unsafe { self.reduced.part(numbers, 0..down.outputs) };
        let (gemm, weights) = (kernels.gemm(down.packing), down.panels(0, 0..down.outputs));
        let out = reduced.rows_mut(0..rows.len());
        with_prepared(&*gemm, rows, |prepared| gemm.multiply(weights, prepared, out));
        for row in 0..rows.len() {
            reduced.row_mut(row).iter_mut().for_each(|x| *x *= factor);
        }
    }
}

impl Machine {
    /// The last step of `Schedule::Overlapped`.
    pub(super) fn add_changes(&mut self, matmuls: &[Matmul], outs: &[MatrixView]) {
        let Self { pool, kernels, profiler, plan, .. } = self;
        // A task starts with nothing prefetched, so there are as few as will keep the threads busy.
        let outputs: usize = matmuls.iter().map(|matmul| matmul.stack.outputs).sum();
        let (len, mut tasks) =
            (outputs.div_ceil(pool.threads()).next_multiple_of(TASK_OUTPUTS), Vec::new());
        for (number, Matmul { stack, .. }) in matmuls.iter().enumerate() {
            let Some(adapter) = &stack.adapter else { continue };
            for first in (0..stack.outputs).step_by(len) {
                tasks.push((number, adapter, first..stack.outputs.min(first + len)));
            }
        }
        if tasks.is_empty() {
            return;
        }
        let _lap = profiler.lap("add adapters");
        pool.run(tasks.len(), |task| {
            let (matmul, adapter, outputs) = tasks[task].clone();
            let (corner, out) = ([0, outputs.start], &outs[matmul]);
            // SAFETY: the tasks of one matmul have different outputs.
            let out = unsafe { out.part(0..out.rows(), outputs) };
            adapter.add_change(&**kernels, &plan.reduced[matmul], corner, out);
        });
    }
}

impl LowRank<Packed> {
    /// Adds the change to a rectangle of the output, whose corner is at `first_row` and `first_output`.
    pub(super) fn add_change(
        &self,
        kernels: &dyn Kernels,
        reduced: &Rows,
        [first_row, first_output]: [usize; 2],
        out: MatrixView,
    ) {
        let rows = Vec::from_iter((first_row..first_row + out.rows()).map(|row| reduced.row(row)));
        let weights = self.up.panels(0, first_output..first_output + out.width());
        let gemm = kernels.gemm(self.up.packing);
        with_prepared(&*gemm, &rows, |prepared| gemm.multiply_add(weights, prepared, out));
    }
}

fn with_prepared(gemm: &dyn Gemm, rows: &[&[f32]], multiply: impl FnOnce(&[u32])) {
    let row_words = gemm.row_words(rows[0].len());
    PREPARED.with_borrow_mut(|words| {
        words.resize(words.len().max(rows.len() * row_words), 0);
        for tile in even_runs(0..rows.len(), gemm.tile_rows(rows.len())) {
            let place = tile.start * row_words..tile.end * row_words;
            gemm.prepare(&rows[tile], &[], &mut words[place]);
        }
        multiply(&words[..rows.len() * row_words]);
    });
}
