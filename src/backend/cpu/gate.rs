//! Products with the small matrices of MoE routers and hyper-connections.
//!
//! Such a matrix has many inputs and few outputs, so for one row it would be a single task. It is
//! therefore cut by columns (split-K), and the parts of each output are summed in order afterwards.

use anyhow::Result;

use super::{kernels::Packed, machine::Machine};
use crate::{backend::host::Rows, weights::HostMatrix};

/// A multiple of every format's block.
const PART_COLUMNS: usize = 512;

impl Machine {
    /// Gives a stack with a matrix for each part.
    pub fn pack_gate(&self, matrix: HostMatrix) -> Result<Packed> {
        if !matrix.columns.is_multiple_of(PART_COLUMNS) {
            return self.kernels.pack(&[matrix]);
        }
        let len = matrix.format.bytes_for(PART_COLUMNS);
        let part = |part: usize| {
            let rows =
                Vec::from_iter((0..matrix.rows).map(|row| &matrix.row(row)[part * len..][..len]));
            HostMatrix { columns: PART_COLUMNS, bytes: rows.concat().into(), ..matrix }
        };
        let parts = Vec::from_iter((0..matrix.columns / PART_COLUMNS).map(part));
        matrix.bytes.release();
        self.kernels.pack(&parts)
    }

    /// `parts` becomes `[rows, parts, outputs]`, for `sum_parts`.
    pub fn project_gate(&mut self, x: &Rows, gate: &Packed, parts: &mut Rows) {
        self.project_heads(x, gate, parts);
    }
}

/// Sums one row's parts in place, and returns its `outputs`.
pub fn sum_parts(parts: &mut [f32], outputs: usize) -> &mut [f32] {
    let (sums, rest) = parts.split_at_mut(outputs);
    for part in rest.chunks_exact(outputs) {
        sums.iter_mut().zip(part).for_each(|(sum, x)| *sum += x);
    }
    sums
}
