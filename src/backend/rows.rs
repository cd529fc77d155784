//! Activations in host memory.

use super::scratch::Scratch;

/// f32 values, `[rows, width]`. Reshaping keeps the values, unless it needs more memory.
#[derive(Default)]
pub struct Rows {
    values: Scratch<f32>,
    rows: usize,
    width: usize,
}

impl Rows {
    pub fn new(values: Vec<f32>, width: usize) -> Self {
        let mut rows = Self::default();
        rows.reshape(values.len() / width, width);
        rows.values_mut().copy_from_slice(&values);
        rows
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn reshape(&mut self, rows: usize, width: usize) {
        self.values.reserve(rows * width);
        (self.rows, self.width) = (rows, width);
    }

    #[inline]
    pub fn values(&self) -> &[f32] {
        &self.values[..self.rows * self.width]
    }

    #[inline]
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values[..self.rows * self.width]
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let width = self.width;
        &mut self.values_mut()[row * width..][..width]
    }
}
