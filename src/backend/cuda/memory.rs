//! `Memory` for a GPU: uploads, downloads, embeddings and row copies.

use std::{any::Any, ops::Range};

use anyhow::Result;

use super::{
    allocation::Allocation,
    arguments::*,
    attention::PARTIALS_BYTES,
    buffer::{Buffer, Index, Vector},
    handover::PostedRows,
    kernel::Kernel,
    matmul::SPLIT_K_BYTES,
    matrix::Matrix,
    queue::Launch,
    state::Cuda,
};
use crate::{
    backend::memory::{Memory, ParkedRows},
    token::{Shortlist, TailRequest},
    weights::HostMatrix,
};

impl Memory for Cuda {
    type Vector = Vector;
    type Buffer = Buffer;
    type Index = Index;
    type Embedding = Matrix;
    const HAS_DRY_RUN: bool = true;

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

    fn read_index<'a>(&mut self, index: &'a mut Index) -> Result<&'a [u32]> {
        index.memory.read(0, &mut index.values).map(|()| &*index.values)
    }

    fn shortlists(
        &mut self,
        logits: &Buffer,
        tail_request: impl Fn(usize) -> Option<TailRequest>,
    ) -> Result<Vec<Option<Shortlist>>> {
        self.tokens.shortlists(logits, &Vec::from_iter((0..logits.rows).map(tail_request)))
    }

    fn choose_best(&mut self, logits: &Buffer, tokens: &mut Index, first: usize) {
        self.tokens.choose_best(logits, tokens, first);
    }

    fn load_embedding(&self, matrix: HostMatrix) -> Result<Matrix> {
        Matrix::load(&self.device, &[matrix])
    }

    fn embed_chosen(
        &self,
        embedding: &Matrix,
        tokens: &Index,
        moves: &Index,
        out: &mut Buffer,
    ) -> Result<()> {
        self.tokens.embed(embedding, tokens, moves, out.edit());
        Ok(())
    }

    fn set_dry_run(&mut self, is_dry_run: bool) {
        // These peak at long contexts or small batches, which a dry run does not cover.
        self.attention.partials.reserve(PARTIALS_BYTES);
        self.matmul.reserve_split_k(SPLIT_K_BYTES);
        self.device.queue().is_dry_run = is_dry_run;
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

    fn move_to_host(&mut self, buffer: &mut Buffer) -> Box<dyn ParkedRows> {
        Box::new(self.mailboxes.post(&self.device, buffer))
    }

    fn move_from_host(&mut self, rows: Box<dyn ParkedRows>, out: &mut Buffer) -> Result<()> {
        match (&*rows as &dyn Any).downcast_ref::<PostedRows>() {
            Some(posted) => posted.deliver(&self.device, out),
            None => out.upload(&rows.into_rows()?),
        }
        self.device.queue().rows = out.rows;
        Ok(())
    }

    fn copy_rows(&self, from: &Buffer, moves: &Index, to: &mut Buffer) {
        let pairs = moves.values.as_chunks().0;
        assert!(pairs.iter().all(|&[source, target]| (source as usize) < from.rows
            && (target as usize) < to.rows
            && from.width == to.width));
        let arguments = CopyRowsArguments {
            from: from.address(),
            to: to.edit().address(),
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
