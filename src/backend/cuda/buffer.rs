//! The types of `Memory` on a GPU: activations, small parameters and lists of integers.

use std::{ops::Range, sync::Arc};

use anyhow::Result;

use super::device::{Allocation, Device};
use crate::backend::host::Rows;

/// f32 values, `[rows, width]`.
pub struct Buffer {
    memory: Allocation,
    pub rows: usize,
    pub width: usize,
}

impl Buffer {
    pub fn empty(device: &Arc<Device>) -> Self {
        Self { memory: Allocation::empty(device), rows: 0, width: 0 }
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// Returns the address. The values survive only if the buffer was already large enough.
    pub fn reshape(&mut self, rows: usize, width: usize) -> u64 {
        (self.rows, self.width) = (rows, width);
        self.memory.reserve(rows * width * size_of::<f32>())
    }

    pub fn upload(&mut self, rows: &Rows) {
        (self.rows, self.width) = (rows.rows(), rows.width());
        self.memory.write(rows.values());
    }

    pub fn download(&self, rows: Range<usize>, out: &mut Rows) -> Result<()> {
        out.reshape(rows.len(), self.width);
        self.memory.read(rows.start * self.width, out.values_mut())
    }
}

pub struct Vector {
    pub memory: Allocation,
    pub len: usize,
}

/// A list of u32. The host keeps a copy in `values`, to size grids and to skip needless uploads.
pub struct Index {
    pub memory: Allocation,
    pub values: Vec<u32>,
}
