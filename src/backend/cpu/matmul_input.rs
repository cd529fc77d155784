//! The activations of a matrix product, and which of them each matrix of a stack multiplies.

use std::ops::Range;

use crate::backend::host::Rows;

pub struct Input<'a> {
    pub x: &'a Rows,
    /// If set, the activations are SwiGLU's `silu(x) * up`.
    pub up: Option<&'a Rows>,
    pub grouping: Grouping<'a>,
    /// For each row of the output, or else empty if no row is bulk.
    pub is_bulk: &'a [bool],
}

#[derive(Clone, Copy)]
pub enum Grouping<'a> {
    /// A single matrix multiplies all rows.
    Whole,
    /// Expert `i` gives the output's rows `bounds[i]..bounds[i + 1]`. Output row `r` comes from the
    /// input's row `order[r]`, or `r` if there is no order.
    Experts { bounds: &'a [usize], order: Option<&'a [u32]> },
    /// Matrix `h` multiplies the first columns of head `h` of the input, and gives head `h` of the
    /// output.
    Heads { input_width: usize },
}

impl<'a> Input<'a> {
    pub fn new(x: &'a Rows, grouping: Grouping<'a>, is_bulk: &'a [bool]) -> Self {
        Self { x, up: None, grouping, is_bulk }
    }

    /// The shape of the output, for a stack of `count` matrices with so many `outputs` each.
    ///
    /// # Panics
    /// Unless each matrix has a rectangle of the output to itself.
    pub fn output_shape(&self, count: usize, outputs: usize) -> [usize; 2] {
        match self.grouping {
            Grouping::Whole => {
                assert_eq!(count, 1);
                [self.x.rows(), outputs]
            }
            Grouping::Experts { bounds, .. } => {
                assert!(bounds.is_sorted() && bounds.len() == count + 1);
                [bounds[count], outputs]
            }
            Grouping::Heads { .. } => [self.x.rows(), count * outputs],
        }
    }

    pub fn output_rows(&self, matrix: usize) -> Range<usize> {
        match self.grouping {
            Grouping::Experts { bounds, .. } => bounds[matrix]..bounds[matrix + 1],
            _ => 0..self.x.rows(),
        }
    }

    pub fn first_output_column(&self, matrix: usize, outputs: usize) -> usize {
        match self.grouping {
            Grouping::Heads { .. } => matrix * outputs,
            _ => 0,
        }
    }

    /// A slice that starts with the part of `x` or `up` that `matrix` multiplies for one row of the
    /// output.
    pub fn part_of(&self, x: &'a Rows, matrix: usize, output_row: usize) -> &'a [f32] {
        match self.grouping {
            Grouping::Experts { order: Some(order), .. } => x.row(order[output_row] as usize),
            Grouping::Heads { input_width } => &x.row(output_row)[matrix * input_width..],
            _ => x.row(output_row),
        }
    }
}
