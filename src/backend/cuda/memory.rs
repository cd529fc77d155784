//! Device storage, and the ops that only move data.

use std::{ops::Range, sync::Arc};

use anyhow::Result;
use bytemuck::Zeroable;

use super::{
    Cuda,
    arguments::*,
    driver::{Allocation, Device},
    queue::{Kernel, Launch},
};
use crate::{
    backend::{Memory, host::Rows},
    token::{Shortlist, TokenId},
    weights::HostMatrix,
};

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

/// The host keeps a copy, to size grids by.
pub struct Index {
    pub memory: Allocation,
    pub values: Vec<u32>,
}

impl Memory for Cuda {
    /// Stays on the host, which knows the tokens anyway.
    type Table = HostMatrix;
    type Vector = Vector;
    type Buffer = Buffer;
    type Index = Index;

    fn load_table(&self, table: HostMatrix) -> HostMatrix {
        table
    }

    fn load_vector(&self, values: Vec<f32>) -> Vector {
        Vector { memory: Allocation::with(&self.device, &values), len: values.len() }
    }

    fn buffer(&self, rows: usize, width: usize) -> Buffer {
        let mut buffer = Buffer::empty(&self.device);
        buffer.reshape(rows, width);
        buffer
    }

    fn index(&self) -> Index {
        Index { memory: Allocation::empty(&self.device), values: Vec::new() }
    }

    fn write_index(&self, index: &mut Index, values: &[u32]) {
        // Room to grow, so that a longer page table seldom moves it.
        index.memory.reserve(size_of_val(values).next_power_of_two().max(4096));
        if index.values != values {
            values.clone_into(&mut index.values);
            index.memory.write(values);
        }
    }

    fn reshape(&self, buffer: &mut Buffer, rows: usize, width: usize) {
        buffer.reshape(rows, width);
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, rows: Range<usize>) -> Result<&'a [f32]> {
        buffer.download(rows, &mut self.staging)?;
        Ok(self.staging.values())
    }

    fn shortlists(&mut self, logits: &Buffer) -> Result<Vec<Option<Shortlist>>> {
        let out = self.shortlist_rows.reserve(logits.rows * size_of::<ShortlistRow>());
        let launch = Launch::new(
            Kernel::Shortlist,
            [logits.rows, 1, 1],
            SHORTLIST_THREADS,
            4 * (SHORTLIST_THREADS + 2),
        );
        let arguments =
            ShortlistArguments { logits: logits.address(), out, vocabulary: logits.width as u64 };
        // SAFETY: a block reads its row of `logits`, and writes its row of `out`.
        unsafe { self.device.queue().push(launch, &arguments) };
        let mut rows = vec![ShortlistRow::zeroed(); logits.rows];
        self.shortlist_rows.read(0, &mut rows)?;
        let shortlist = |row: &ShortlistRow| {
            let entries = row.entries.get(..row.count as usize)?.iter();
            Shortlist::new(
                entries.map(|entry| (TokenId(entry.token), entry.logit)).collect(),
                row.floor,
            )
        };
        Ok(rows.iter().map(shortlist).collect())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.device.wait()
    }

    fn embed(&mut self, table: &HostMatrix, tokens: &Index, copies: usize, out: &mut Buffer) {
        let (rows, width) = (tokens.values.len(), table.columns);
        self.staging.reshape(rows, width);
        for (row, &token) in tokens.values.iter().enumerate() {
            table.format.dequantize(table.row(token as usize), self.staging.row_mut(row));
        }
        self.embedded.upload(&self.staging);
        let to = out.reshape(rows, copies * width);
        let arguments = CopyRowsArguments {
            from: self.embedded.address(),
            to,
            moves: 0,
            width: width as u32,
            copies: copies as u32,
        };
        let mut queue = self.device.queue();
        queue.rows = rows;
        // SAFETY: both buffers were just given these rows.
        unsafe {
            queue.push(Launch::new(Kernel::CopyRows, [rows, copies, 1], ROW_THREADS, 0), &arguments)
        };
    }

    fn copy_rows(&self, from: &Buffer, moves: &Index, to: &mut Buffer) {
        let pairs = moves.values.as_chunks().0;
        assert!(pairs.iter().all(|&[source, target]| (source as usize) < from.rows
            && (target as usize) < to.rows
            && from.width == to.width));
        let arguments = CopyRowsArguments {
            from: from.address(),
            to: to.address(),
            moves: moves.memory.address(),
            width: to.width as u32,
            copies: 1,
        };
        // SAFETY: every move was checked.
        unsafe {
            self.device.queue().push(
                Launch::new(Kernel::CopyRows, [pairs.len(), 1, 1], ROW_THREADS, 0),
                &arguments,
            )
        };
    }
}
