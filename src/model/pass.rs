//! A forward pass as a value, so that it can stop between two layers and go on later.

use super::host_batch::HostBatch;
use crate::{backend::ParkedRows, weights::HostMatrix};

/// Some rows on their way through the trunk.
///
/// Between layers, all that a row carries is its residual streams. They are kept here, in host
/// memory, so other passes can run in the meantime, and the next layer can be on another device.
pub struct Pass {
    pub(super) rows: HostBatch,
    /// The layers before this one have run, and have the rows in their KV caches.
    pub(super) next_layer: usize,
    /// `[rows, hidden]`
    pub(super) embeddings: HostMatrix,
    /// `[rows, streams, hidden]`, once a layer has run.
    pub(super) residual: Option<Box<dyn ParkedRows>>,
}

impl Pass {
    pub fn rows(&self) -> usize {
        self.rows.rows()
    }
}
