//! `Memory` for a GPU: uploads, downloads, embeddings and row copies.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Zeroable;

use super::{
    arguments::*,
    buffer::{Buffer, Index, Vector},
    device::Allocation,
    kernel::Kernel,
    queue::Launch,
    state::Cuda,
};
use crate::{
    backend::{memory::Memory, rows::Rows},
    token::{Shortlist, TokenId},
    weights::HostMatrix,
};

impl Memory for Cuda {
    type Vector = Vector;
    type Buffer = Buffer;
    type Index = Index;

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
        // Leave room, so that a growing page table seldom changes its address.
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

    fn upload_rows(&mut self, matrix: &HostMatrix, copies: usize, out: &mut Buffer) {
        let (rows, width) = (matrix.rows, matrix.columns);
        self.staging.reshape(rows, width);
        matrix.format.dequantize(&matrix.bytes, self.staging.values_mut());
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

    fn move_to_host(&mut self, buffer: &mut Buffer) -> Result<Rows> {
        let mut rows = Rows::default();
        buffer.download(0..buffer.rows, &mut rows)?;
        Ok(rows)
    }

    fn move_from_host(&mut self, rows: Rows, out: &mut Buffer) {
        out.upload(&rows);
        self.device.queue().rows = rows.rows();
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
