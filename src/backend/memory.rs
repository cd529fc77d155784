//! The half of a back end that holds data: buffers, and the ops that only move them.

use std::{any::Any, ops::Range};

use anyhow::Result;

use super::rows::Rows;
use crate::{
    token::{Shortlist, TailRequest},
    weights::HostMatrix,
};

/// Activations that are in host memory, or on their way there.
pub trait ParkedRows: Any + Send {
    /// Waits for them.
    fn into_rows(self: Box<Self>) -> Result<Rows>;
}

impl ParkedRows for Rows {
    fn into_rows(self: Box<Self>) -> Result<Rows> {
        Ok(*self)
    }
}

/// A device's storage. Its types are opaque to the model.
pub trait Memory: Sized + Send + 'static {
    /// A small f32 parameter, such as a norm's weight.
    type Vector: Send;
    /// f32 activations, `[rows, width]`.
    type Buffer: Send;
    /// A list of u32, such as positions or page tables.
    type Index: Send;
    /// The token embedding, where `embed_chosen` can read it.
    type Embedding: Send;

    /// Whether `set_dry_run` has any effect.
    const HAS_DRY_RUN: bool = false;

    fn load_vector(&self, values: Vec<f32>) -> Self::Vector;
    /// A buffer with unspecified values. It can later be reshaped to this size or less without
    /// allocating.
    fn buffer(&self, rows: usize, width: usize) -> Self::Buffer;
    fn index(&self) -> Self::Index;
    fn write_index(&self, index: &mut Self::Index, values: &[u32]);
    /// Waits for the ops so far, and brings the list to the host.
    fn read_index<'a>(&mut self, index: &'a mut Self::Index) -> Result<&'a [u32]>;
    fn reshape(&self, buffer: &mut Self::Buffer, rows: usize, width: usize);
    /// Waits for the ops so far, and brings `rows` to the host.
    fn read<'a>(&'a mut self, buffer: &'a Self::Buffer, rows: Range<usize>) -> Result<&'a [f32]>;

    /// An approximate top-k of each row of logits: its best 100 to 150, or about 700 with a tail.
    /// `None` for a row where ties or NaN prevent that; the caller must then `read` the row.
    ///
    /// `tail_request` says for a row whether its sampler wants the shortlist's tail. A back end on the
    /// host ignores that, since reading the row costs it nothing.
    fn shortlists(
        &mut self,
        logits: &Self::Buffer,
        tail_request: impl Fn(usize) -> Option<TailRequest>,
    ) -> Result<Vec<Option<Shortlist>>>;

    /// Writes each row's argmax to `tokens`, from place `first` on. Unlike `shortlists`, it does not
    /// wait.
    fn choose_best(&mut self, logits: &Self::Buffer, tokens: &mut Self::Index, first: usize);
    fn load_embedding(&self, matrix: HostMatrix) -> Result<Self::Embedding>;
    /// `moves` is `[moves, 2]`: a place in `tokens`, and the row of `out` that gets that token's
    /// embedding.
    fn embed_chosen(
        &self,
        embedding: &Self::Embedding,
        tokens: &Self::Index,
        moves: &Self::Index,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// In a dry run, ops allocate their memory as usual, but may compute nothing.
    fn set_dry_run(&mut self, _is_dry_run: bool) {}

    /// Waits for all ops so far.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fills `out`, `[rows, copies, width]`, with copies of each of `rows`, such as tokens' embeddings.
    fn upload_rows(&mut self, rows: &HostMatrix, copies: usize, out: &mut Self::Buffer);
    /// Takes a buffer's values, and leaves it with unspecified ones. On the host, nothing is copied.
    fn move_to_host(&mut self, buffer: &mut Self::Buffer) -> Box<dyn ParkedRows>;
    /// The reverse of any back end's `move_to_host`. Like `upload_rows`, it starts a pass over these rows.
    fn move_from_host(&mut self, rows: Box<dyn ParkedRows>, out: &mut Self::Buffer) -> Result<()>;
    /// `moves` is `[moves, 2]`: a row of `from`, and the row of `to` that it overwrites.
    fn copy_rows(&self, from: &Self::Buffer, moves: &Self::Index, to: &mut Self::Buffer);
}
