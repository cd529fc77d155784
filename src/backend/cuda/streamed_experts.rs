//! Lends the GPU one layer's experts at a time from host memory, for bulk rows.
//!
//! The host has only the CPU back end's copy of the experts. A layer's arrive on a second stream, in
//! that layout, while the layer before runs. A kernel then regroups them into the GPU's layout,
//! which frees their landing place for the next layer's. So the GPU needs room for two layers.

use std::{cell::RefCell, sync::Arc};

use super::{
    allocation::Allocation,
    arguments::*,
    copy_stream::{CopyStream, Pinned},
    device::Device,
    kernel::Kernel,
    matrix::{Matrix, load_grid},
    queue::Launch,
};
use crate::{
    backend::{cpu::Packed, operands::Glu},
    quant::{FP8_BITS_TO_VALUE, Format},
};

/// A stack of experts in host memory, with the small tables that the GPU needs for it.
pub struct HostStack {
    pub weights: Arc<Pinned>,
    format: Format,
    grid: Arc<Allocation>,
    /// `RegroupArguments::fields`
    fields: Allocation,
    block_bytes: usize,
}

impl HostStack {
    /// `weights` must be packed plainly from `format`.
    pub fn new(device: &Arc<Device>, weights: Packed, format: Format) -> Self {
        let mut fields = Vec::new();
        for bytes in weights.field_sizes() {
            let field = FieldPlace { start: fields.len() as u32, bytes: bytes as u32 };
            fields.resize(fields.len() + bytes, field);
        }
        Self {
            weights: Arc::new(Pinned::new(device, weights)),
            format,
            grid: load_grid(device, format),
            fields: Allocation::with(device, &fields),
            block_bytes: fields.len(),
        }
    }

    /// Fills `out` from the copy of this stack that lies at the address `from`.
    fn regroup(&self, device: &Device, from: u64, out: &mut Matrix) {
        let Packed { count, outputs, inputs, lanes, panel_bytes, .. } = **self.weights;
        out.reshape(self.format, [count, outputs, inputs], Arc::clone(&self.grid));
        let arguments = RegroupArguments {
            from,
            to: out.memory.address(),
            fields: self.fields.address(),
            from_bytes: self.weights.bytes_for(outputs) as u32,
            to_bytes: out.bytes as u32,
            lanes: lanes as u32,
            block_bytes: self.block_bytes as u32,
            blocks: (panel_bytes / lanes / self.block_bytes) as u32,
            is_quantized: self.format.is_quantized().into(),
            first_word_factor: if self.format == Format::Fp8 {
                1.0 / FP8_BITS_TO_VALUE
            } else {
                1.0
            },
            unused: 0,
        };
        let grid = [out.bytes.div_ceil(REGROUP_BLOCK_BYTES), count, 1];
        // SAFETY: `from` holds the whole stack, and `out` was just given its shape.
        unsafe {
            device.queue().push(Launch::new(Kernel::Regroup, grid, ROW_THREADS, 0), &arguments)
        };
    }
}

pub struct StreamedExperts {
    device: Arc<Device>,
    /// In the order in which a pass needs them. Loading has only a shared reference to the back end.
    layers: RefCell<Vec<Arc<Glu<HostStack>>>>,
    /// Made on first use.
    copies: Option<CopyStream>,
    /// The one of `layers` that is arriving, or has arrived.
    fetched: Option<usize>,
    regrouped: Glu<Matrix>,
}

impl StreamedExperts {
    pub fn new(device: &Arc<Device>) -> Self {
        let [gate, up, down] = [(); 3].map(|()| Matrix::empty(device));
        Self {
            device: Arc::clone(device),
            layers: RefCell::default(),
            copies: None,
            fetched: None,
            regrouped: Glu { gate, up, down },
        }
    }

    /// Adds the next layer's experts, and returns their number.
    pub fn add(&self, experts: &Arc<Glu<HostStack>>) -> usize {
        let is_locked =
            |layer: &Arc<Glu<HostStack>>| layer.all().iter().all(|s| s.weights.is_locked);
        let mut layers = self.layers.borrow_mut();
        if !is_locked(experts) && layers.iter().all(is_locked) {
            tracing::warn!("cannot pin all experts in host memory, so long prompts will be slower");
        }
        layers.push(Arc::clone(experts));
        layers.len() - 1
    }

    /// Starts to copy the first layer's experts when a pass begins that has bulk rows. It must also be
    /// told when there are none any more, as at the end of a pass.
    pub fn expect_bulk_rows(&mut self, has_any: bool) {
        match (has_any, self.fetched) {
            (true, None) => self.fetch(0),
            (true, Some(_)) => {}
            (false, _) => self.fetched = None,
        }
    }

    /// The experts of layer `number`, for the kernels that are queued before the next call.
    pub fn take(&mut self, number: usize) -> &Glu<Matrix> {
        if self.fetched != Some(number) {
            self.fetch(number);
        }
        let addresses = self.copies.iter_mut().flat_map(CopyStream::join);
        let (stacks, Glu { gate, up, down }) = (self.layers.get_mut(), &mut self.regrouped);
        for ((stack, from), out) in
            stacks[number].all().into_iter().zip(addresses).zip([gate, up, down])
        {
            stack.regroup(&self.device, from, out);
        }
        self.fetch(number + 1);
        &self.regrouped
    }

    fn fetch(&mut self, number: usize) {
        let layer = self.layers.get_mut().get(number);
        if let Some(layer) = layer {
            let copies = self.copies.get_or_insert_with(|| CopyStream::new(&self.device));
            copies.start(layer.all().map(|stack| Arc::clone(&stack.weights)).into());
        }
        // A dry run copies nothing.
        self.fetched = (layer.is_some() && !self.device.queue().is_dry_run).then_some(number);
    }
}
