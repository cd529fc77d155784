//! The ops that a forward pass is made of, and the devices that run them.
//!
//! Ops are as large as a fused kernel. They know buffers and weight layouts, but no model family
//! and no request. Each op shapes its own output.
//!
//! On the host, a row's result never depends on the other rows of its batch or on the number of
//! threads: every value is summed in one fixed order.

pub mod cpu;
mod host;
mod operands;
pub mod reference;
mod rowwise;

use anyhow::Result;

pub use self::operands::*;
use crate::weights::HostMatrix;

/// Positions in one page of the cache.
pub const PAGE_TOKENS: usize = 16;

/// Storage on a device, and the ops that only move data.
pub trait Memory: Sized + Send + 'static {
    /// An embedding table, read by row.
    type Table: Send;
    /// A small f32 parameter.
    type Vector: Send;
    /// f32 activations, `[rows, width]`.
    type Buffer: Send;
    /// A list of u32.
    type Index: Send;

    fn load_table(&self, table: HostMatrix) -> Self::Table;
    fn load_vector(&self, values: Vec<f32>) -> Self::Vector;
    /// Zeroes. The shape also sets how many values the buffer can hold without allocating.
    fn buffer(&self, rows: usize, width: usize) -> Self::Buffer;
    fn index(&self) -> Self::Index;
    fn write_index(&self, index: &mut Self::Index, values: &[u32]);
    fn reshape(&self, buffer: &mut Self::Buffer, rows: usize, width: usize);
    fn read<'a>(&'a self, buffer: &'a Self::Buffer) -> &'a [f32];

    /// Each token's row of `table`, `copies` times side by side.
    fn embed(
        &self,
        table: &Self::Table,
        tokens: &Self::Index,
        copies: usize,
        out: &mut Self::Buffer,
    );
    /// `moves` holds pairs: a row of `from`, and the row of `to` that it replaces.
    fn copy_rows(&self, from: &Self::Buffer, moves: &Self::Index, to: &mut Self::Buffer);
}

pub trait Backend: Memory {
    /// A stack of one or more matrices `[outputs, inputs]`, in the back end's own layout.
    type Matrix: Send;
    /// One layer's share of the page pool, `[pages, PAGE_TOKENS, width]`.
    type Cache: Send;
    const CACHE_VALUE_BYTES: usize;

    fn load_matrix(&self, stack: &[HostMatrix]) -> Result<Self::Matrix>;
    fn cache(&self, pages: usize, width: usize) -> Result<Self::Cache>;

    /// Each input under its own norm, side by side.
    fn norm(&mut self, parts: &[(&Self::Buffer, &Norm<Self>)], out: &mut Self::Buffer);

    /// Several projections of one input.
    fn project<const N: usize>(
        &mut self,
        x: &Self::Buffer,
        matrices: [&Self::Matrix; N],
        outs: [&mut Self::Buffer; N],
    );

    /// The step from one sub-block to the next: writes the last one's `update` into the residual,
    /// then reads the next one's input from it.
    fn boundary(
        &mut self,
        residual: &mut Residual<Self>,
        update: Option<&Self::Buffer>,
        entry: &Entry<Self>,
        out: &mut Self::Buffer,
    );

    /// Norms and rotates `[latent | position key]` in place, and caches it.
    fn store_latent(
        &mut self,
        latent: &mut Self::Buffer,
        norm: &Norm<Self>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut Self::Cache,
    );

    /// Absorbed attention. `queries` is `[rows, heads, content | position]`, and is rotated in
    /// place; `out` is `[rows, heads, value]`.
    fn attend_latent(
        &mut self,
        queries: &mut Self::Buffer,
        heads: &LatentHeads<Self>,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &Self::Cache,
        out: &mut Self::Buffer,
    );

    /// Rotates `keys` in place, and caches `[keys | values]`.
    fn store_grouped(
        &mut self,
        keys: &mut Self::Buffer,
        values: &Self::Buffer,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &mut Self::Cache,
    );

    /// Grouped-query attention. `queries` is `[rows, heads, width]`, and is rotated in place.
    fn attend_grouped(
        &mut self,
        queries: &mut Self::Buffer,
        heads: GroupedHeads,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &Self::Cache,
        out: &mut Self::Buffer,
    );

    fn glu(&mut self, x: &Self::Buffer, glu: &Glu<Self>, out: &mut Self::Buffer);

    /// Routes each row, and sums its chosen experts and the shared one.
    fn mixture(&mut self, x: &Self::Buffer, mixture: &Mixture<Self>, out: &mut Self::Buffer);
}
