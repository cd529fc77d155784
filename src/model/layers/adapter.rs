//! Loads the change that LoRA adapters make to a matrix.
//!
//! That change is far smaller than a step of a quantised weight, so rounding it into the matrix would
//! lose it. Its two low-rank factors are multiplied beside the matrix instead. Several adapters become
//! one, whose rank is the sum of theirs.

use anyhow::{Result, ensure};
use half::f16;

use crate::{
    backend::{Backend, LowRank, Pairing},
    model::loader::Loader,
    weights::{HostMatrix, LowRankChange},
};

impl<B: Backend> Loader<'_, B> {
    pub fn adapted_matrix(&self, role: &str, shape: [usize; 2]) -> Result<B::Matrix> {
        self.adapt(self.matrix(role, shape)?, &self.changes(role, shape)?)
    }

    pub fn adapt(&self, matrix: B::Matrix, changes: &[LowRankChange]) -> Result<B::Matrix> {
        let Some(first) = changes.first() else { return Ok(matrix) };
        let rank = changes.iter().map(|change| change.down.rows).sum::<usize>();
        let (rank, inputs) = (rank.next_multiple_of(B::INPUTS_MULTIPLE), first.down.columns);
        let (mut down, mut up) = (Vec::new(), vec![0.0; first.up.rows * rank]);
        for change in changes {
            let (start, own) = (down.len() / inputs, change.up.to_f32());
            for (row, own) in up.chunks_mut(rank).zip(own.chunks(change.up.columns)) {
                row[start..].iter_mut().zip(own).for_each(|(out, x)| *out = change.scale * x);
            }
            down.extend(change.down.to_f32());
        }
        down.resize(rank * inputs, 0.0);
        let factor = up.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
        up.iter_mut().for_each(|x| *x /= factor);
        let load = |values, columns| self.backend.load_matrix(&[to_f16(values, columns)?]);
        let low_rank = LowRank { down: load(&down, inputs)?, up: load(&up, rank)?, factor };
        Ok(self.backend.with_adapter(matrix, low_rank))
    }
}

/// Puts the rows of a change to GQA's queries or keys in the model's order. llama.cpp's converter
/// reorders each head's rows, and an adapter may be in one format while its model is in the other.
pub fn reorder_heads(change: &mut LowRankChange, width: usize, pairing: Pairing) {
    let half = width / 2;
    let source = |i: usize| match (change.pairs_adjacent, pairing) {
        (false, Pairing::Adjacent) => i / 2 + i % 2 * half,
        (true, Pairing::Halves) => i % half * 2 + i / half,
        _ => i,
    };
    let rows = (0..change.up.rows).map(|row| row - row % width + source(row % width));
    change.up = change.up.picked_rows(rows);
}

/// `matrix` with its changes added, in F16. This is for MLA's up-projections, which attention uses
/// in ways that leave no place for a product beside them.
pub fn merged(matrix: &HostMatrix, changes: &[LowRankChange]) -> Result<HostMatrix> {
    let mut sum = matrix.to_f32();
    for LowRankChange { down, up, scale, .. } in changes {
        let (rank, down) = (down.rows, down.to_f32());
        for (row, weights) in sum.chunks_mut(matrix.columns).zip(up.to_f32().chunks(rank)) {
            for (weight, down) in weights.iter().zip(down.chunks(matrix.columns)) {
                row.iter_mut().zip(down).for_each(|(sum, x)| *sum += scale * weight * x);
            }
        }
    }
    to_f16(&sum, matrix.columns)
}

fn to_f16(values: &[f32], columns: usize) -> Result<HostMatrix> {
    let fits = values.iter().all(|x| x.abs() <= f16::MAX.to_f32());
    ensure!(fits, "a LoRA adapter holds NaN, or with its scale gives weights that are too large");
    Ok(HostMatrix::f16_from(values, columns))
}
