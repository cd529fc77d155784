//! The types of `Memory` on a GPU: activations, small parameters and lists of integers.

use std::{ops::Range, sync::Arc};

use anyhow::Result;

use super::{
    allocation::Allocation,
    arguments::{GROUP, INT8_RECORD_BYTES},
    device::Device,
};
use crate::backend::host::Rows;

/// f32 values, `[rows, width]`.
pub struct Buffer {
    memory: Allocation,
    pub rows: usize,
    pub width: usize,
    /// The same values as int8 records, if `has_records`. See `kernels/records.cuh`.
    records: Allocation,
    has_records: bool,
}

/// Some rows of a `Buffer`, until that is reshaped.
#[derive(Clone, Copy, PartialEq)]
pub struct View {
    pub address: u64,
    pub rows: usize,
    pub width: usize,
    /// The address of their int8 records, if the buffer has them.
    pub records: Option<u64>,
}

impl View {
    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        let skipped = rows.start * self.width;
        Self {
            address: self.address + (skipped * size_of::<f32>()) as u64,
            rows: rows.len(),
            width: self.width,
            records: self.records.map(|at| at + (skipped / GROUP * INT8_RECORD_BYTES) as u64),
        }
    }
}

impl Buffer {
    pub fn empty(device: &Arc<Device>) -> Self {
        let [memory, records] = [(); 2].map(|()| Allocation::empty(device));
        Self { memory, rows: 0, width: 0, records, has_records: false }
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    pub fn memory(&self) -> &Allocation {
        &self.memory
    }

    pub fn view(&self) -> View {
        let records = self.has_records.then(|| self.records.address());
        View { address: self.address(), rows: self.rows, width: self.width, records }
    }

    /// For an op that changes the values in place.
    pub fn edit(&mut self) -> &Self {
        self.has_records = false;
        self
    }

    /// Returns the address. The values survive only if the buffer was already large enough.
    pub fn reshape(&mut self, rows: usize, width: usize) -> u64 {
        (self.rows, self.width, self.has_records) = (rows, width, false);
        self.memory.reserve(rows * width * size_of::<f32>())
    }

    /// For an op that writes the int8 records along with the values. Returns their address.
    pub fn add_records(&mut self) -> u64 {
        self.has_records = true;
        self.records.reserve(self.rows * self.width / GROUP * INT8_RECORD_BYTES)
    }

    pub fn upload(&mut self, rows: &Rows) {
        self.reshape(rows.rows(), rows.width());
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
