//! A matrix, with the change that LoRA adapters make to it.
//!
//! That change is far smaller than a step of a quantised weight, so rounding it into the matrix would
//! lose it. Its two low-rank factors are multiplied beside the matrix instead. Several adapters become
//! one, whose rank is the sum of theirs.

use anyhow::{Result, ensure};
use half::f16;

use crate::{
    backend::{Backend, Pairing},
    model::loader::Loader,
    weights::{HostMatrix, LowRankChange},
};

pub struct Linear<B: Backend> {
    pub matrix: B::Matrix,
    low_rank: Option<LowRank<B>>,
}

struct LowRank<B: Backend> {
    /// `[rank, inputs]`
    down: B::Matrix,
    /// `[outputs, rank]`. It is divided by `factor`, since adapters' weights are often too small for F16.
    up: B::Matrix,
    factor: f32,
}

impl<B: Backend> Linear<B> {
    pub fn load(loader: &Loader<B>, role: &str, shape: [usize; 2]) -> Result<Self> {
        Self::new(loader, loader.matrix(role, shape)?, &loader.changes(role, shape)?)
    }

    pub fn new(loader: &Loader<B>, matrix: B::Matrix, changes: &[LowRankChange]) -> Result<Self> {
        let Some(first) = changes.first() else { return Ok(Self { matrix, low_rank: None }) };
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
        let load = |values, columns| loader.backend.load_matrix(&[to_f16(values, columns)?]);
        let low_rank = LowRank { down: load(&down, inputs)?, up: load(&up, rank)?, factor };
        Ok(Self { matrix, low_rank: Some(low_rank) })
    }

    pub fn is_adapted(&self) -> bool {
        self.low_rank.is_some()
    }
}

/// `Backend::project`, with the adapters. `reduced` is scratch.
pub fn project<B: Backend, const N: usize>(
    backend: &mut B,
    x: &B::Buffer,
    linears: [&Linear<B>; N],
    mut outs: [&mut B::Buffer; N],
    reduced: &mut [B::Buffer; 3],
) {
    backend.project(x, linears.map(|linear| &linear.matrix), outs.each_mut().map(|out| &mut **out));
    let adapted = linears.iter().zip(outs);
    let adapted =
        Vec::from_iter(adapted.filter_map(|(linear, out)| Some((linear.low_rank.as_ref()?, out))));
    // The input is prepared once for all the products of a call.
    match (&adapted[..], &mut *reduced) {
        ([], _) => {}
        ([(a, _)], [p, ..]) => backend.project(x, [&a.down], [p]),
        ([(a, _), (b, _)], [p, q, _]) => backend.project(x, [&a.down, &b.down], [p, q]),
        ([(a, _), (b, _), (c, _), ..], [p, q, r]) => {
            backend.project(x, [&a.down, &b.down, &c.down], [p, q, r])
        }
    }
    const { assert!(N <= 3) };
    for ((low_rank, out), reduced) in adapted.into_iter().zip(reduced) {
        backend.add_product(reduced, &low_rank.up, low_rank.factor, out);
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
