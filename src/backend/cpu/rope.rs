//! RoPE, with the sines and cosines of a step's rows kept from one op to the next. Most models' layers
//! all rotate by the same angles, which take longer to work out than to apply.

use super::{pool::Pool, view::MatrixView};
use crate::backend::{
    host::Rows,
    memory::Memory,
    operands::{Batch, Rope},
};

#[derive(Default)]
pub struct RopeTable {
    frequencies: Vec<f32>,
    magnitude: f32,
    positions: Vec<usize>,
    /// `[rows, frequencies, sine | cosine]`
    turns: Rows,
}

impl RopeTable {
    /// Makes it the table of the first `rows` of `batch`.
    pub fn update<M: Memory<Vector = Vec<f32>, Index = Vec<u32>>>(
        &mut self,
        pool: &mut Pool,
        rope: &Rope<M>,
        batch: &Batch<M>,
        rows: usize,
    ) {
        let positions = (0..rows).map(|row| batch.relative_position(row));
        if (&self.frequencies, self.magnitude) == (&rope.frequencies, rope.magnitude)
            && self.positions.iter().copied().eq(positions.clone())
        {
            return;
        }
        (self.frequencies, self.magnitude) = (rope.frequencies.clone(), rope.magnitude);
        self.positions = positions.collect();
        self.turns.reshape(rows, rope.width());
        pool.each_row([MatrixView::from(&mut self.turns)], |row, [out]| {
            let turns = rope.turns(self.positions[row]);
            out.as_chunks_mut().0.iter_mut().zip(turns).for_each(|(out, turn)| *out = turn);
        });
    }

    /// For `Rope::turn`.
    pub fn row(&self, row: usize) -> &[[f32; 2]] {
        self.turns.row(row).as_chunks().0
    }
}
