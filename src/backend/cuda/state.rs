//! The CUDA back end's state: its GPU, and the scratch memory that ops reuse.

use std::sync::Arc;

use super::{
    allocation::Allocation, attention::Attention, buffer::Buffer, device::Device,
    expanded::Expanded, feed_forward::FeedForward, handover::Mailboxes, host_experts::SharedCpu,
    matmul::Matmul, tokens::Tokens,
};
use crate::backend::host::Rows;

pub struct Cuda {
    pub(super) device: Arc<Device>,
    pub(super) matmul: Matmul,
    pub(super) attention: Attention,
    pub(super) expanded: Expanded,
    pub(super) tokens: Tokens,
    /// From `Backend::mark_bulk_rows`.
    pub(super) is_bulk: Vec<bool>,
    pub(super) feed_forward: FeedForward,
    pub(super) mailboxes: Mailboxes,
    /// Host memory for values on their way to or from the GPU.
    pub(super) staging: Rows,
    /// `[rows, hidden]`: the embeddings, before they are copied into each residual stream.
    pub(super) embedded: Buffer,
    /// `[rows, heads, latent]`: MLA's queries in the latent space.
    pub(super) absorbed: Buffer,
    /// `[rows, heads, latent]`: MLA's output, before the value's up-projection.
    pub(super) attended: Buffer,
    /// For a LoRA adapter: the input in its low rank, and its change to the output.
    pub(super) adapter_products: [Buffer; 2],
    /// The gate and up products of a SwiGLU block that has an adapter.
    pub(super) adapted_halves: [Buffer; 2],
    /// `BoundaryArguments::partials`
    pub(super) gate_partials: Allocation,
}

impl Cuda {
    /// `cpu` runs the routed experts that stay in host memory.
    pub fn new(device: &Arc<Device>, cpu: SharedCpu) -> Self {
        Self {
            device: Arc::clone(device),
            matmul: Matmul::new(device),
            attention: Attention::new(device),
            expanded: Expanded::new(device),
            tokens: Tokens::new(device),
            is_bulk: Vec::new(),
            feed_forward: FeedForward::new(device, cpu),
            mailboxes: Mailboxes::default(),
            staging: Rows::default(),
            embedded: Buffer::empty(device),
            absorbed: Buffer::empty(device),
            attended: Buffer::empty(device),
            adapter_products: [(); 2].map(|()| Buffer::empty(device)),
            adapted_halves: [(); 2].map(|()| Buffer::empty(device)),
            gate_partials: Allocation::empty(device),
        }
    }

    /// For a GPU that will hand residuals of so many `bytes` to another. Pins the memory for that now,
    /// before experts on the host use up what the system allows.
    pub fn handing_over(mut self, bytes: usize) -> Self {
        self.mailboxes.add(&self.device, bytes);
        self
    }
}
