//! A LoRA adapter's two small products, done within the tasks of its matrix's own product.
//!
//! They have little arithmetic, so passes of their own over the input and the output would cost far
//! more than they do. Instead, a tile of rows is reduced while it is being prepared, and the change is
//! added to a piece of the output as soon as that has been written. Both are then still in the cache.

use std::cell::RefCell;

use super::{
    kernels::{Gemm, Kernels, Packed, even_runs},
    view::MatrixView,
};
use crate::backend::{host::Rows, operands::LowRank};

thread_local! {
    static PREPARED: RefCell<Vec<u32>> = RefCell::default();
}

impl LowRank<Packed> {
    /// `reduced = factor * rows · downᵀ`
    pub(super) fn reduce(&self, kernels: &dyn Kernels, rows: &[&[f32]], mut reduced: MatrixView) {
        let (gemm, weights) =
            (kernels.gemm(self.down.packing), self.down.panels(0, 0..self.rank()));
        let out = reduced.rows_mut(0..rows.len());
        with_prepared(&*gemm, rows, |prepared| gemm.multiply(weights, prepared, out));
        for row in 0..rows.len() {
            reduced.row_mut(row).iter_mut().for_each(|x| *x *= self.factor);
        }
    }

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

    pub(super) fn rank(&self) -> usize {
        self.down.outputs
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
