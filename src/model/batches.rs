//! A pass's positions and page tables on the device. There is one copy for each way in which
//! layers address the KV cache.
//!
//! In most models every layer reads the same page tables, and there is one [`Batch`]. A layer with
//! a sliding window or convolutions needs tables that lead into its sequence's ring instead.

use std::ops::{Index, IndexMut, Range};

use super::host_batch::HostBatch;
use crate::backend::{Batch, Memory, Selection};

/// How a layer finds its rows in the KV cache. `sinks` is the range of KV rows that holds its attention
/// sinks.
#[derive(Clone, PartialEq)]
pub enum Addressing {
    /// Each row attends to its whole history, in the shared pages.
    Pages,
    /// The history is in the shared pages, and the layer's indexer lists the `top_k` rows to attend to.
    Indexed { sinks: Range<usize>, top_k: usize },
    /// Each row attends to its last `positions`, which lie in a ring.
    Window { sinks: Range<usize>, positions: usize, ring_pages: usize },
    /// For the inputs of convolutions, which lie in a ring.
    Ring { ring_pages: usize },
}

#[derive(Clone, Copy)]
pub struct BatchId(usize);

pub struct Batches<M: Memory>(Vec<(Addressing, Batch<M>)>);

impl<M: Memory> Batches<M> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Layers that ask for the same addressing share one batch.
    pub fn register(&mut self, memory: &M, addressing: Addressing) -> BatchId {
        if let Some(index) = self.0.iter().position(|(known, _)| *known == addressing) {
            return BatchId(index);
        }
        let selection = match addressing.clone() {
            Addressing::Pages | Addressing::Ring { .. } => None,
            Addressing::Indexed { sinks, top_k: most }
            | Addressing::Window { sinks, positions: most, .. } => {
                Some(Selection { cache_rows: memory.index(), sinks, most })
            }
        };
        self.0.push((addressing, Batch::new(memory, selection)));
        BatchId(self.0.len() - 1)
    }

    /// No row attends to a position before `first_position`, which is 0 except in an MTP head.
    pub fn upload(&mut self, memory: &M, rows: &HostBatch, first_position: usize) {
        for (addressing, batch) in &mut self.0 {
            match *addressing {
                Addressing::Pages | Addressing::Indexed { .. } => {
                    rows.upload(memory, first_position, batch)
                }
                Addressing::Window { ring_pages, .. } => {
                    rows.in_rings(ring_pages).upload_with_windows(memory, first_position, batch);
                }
                Addressing::Ring { ring_pages } => {
                    rows.in_rings(ring_pages).upload(memory, first_position, batch)
                }
            }
        }
    }
}

impl<M: Memory> Index<BatchId> for Batches<M> {
    type Output = Batch<M>;

    fn index(&self, id: BatchId) -> &Batch<M> {
        &self.0[id.0].1
    }
}

impl<M: Memory> IndexMut<BatchId> for Batches<M> {
    fn index_mut(&mut self, id: BatchId) -> &mut Batch<M> {
        &mut self.0[id.0].1
    }
}
