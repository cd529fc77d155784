//! Tells kernels where their rows lie, and how RoPE rotates them.

use super::{
    arguments::{Paging, Rotation},
    buffer::Vector,
};
use crate::backend::{
    memory::Memory,
    operands::{Pairing, Rope},
};

/// `paging` for a kernel whose row 0 is the batch's `row`.
pub fn paging_from(paging: Paging, row: usize) -> Paging {
    let skipped = (row * size_of::<u32>()) as u64;
    Paging {
        positions: paging.positions + skipped,
        tables: paging.tables + skipped,
        selection: paging.selection + skipped * u64::from(paging.sinks + paging.most_selected),
        ..paging
    }
}

/// The width of a head that starts with its rotated values.
pub fn reach(rope: &Rope<impl Memory<Vector = Vector>>) -> usize {
    2 * rope.frequencies.len + rope.unrotated_tail
}

/// Describes RoPE on each head to a kernel.
pub fn rotation(rope: &Rope<impl Memory<Vector = Vector>>, head_width: usize) -> Rotation {
    Rotation {
        frequencies: rope.frequencies.memory.address(),
        width: 2 * rope.frequencies.len as u32,
        pairs_adjacent: (rope.pairing == Pairing::Adjacent).into(),
        magnitude: rope.magnitude,
        head_width: head_width as u32,
        start: (head_width - reach(rope)) as u32,
        unused: 0,
    }
}
