//! One layer's paged KV cache on the GPU, and the ops that write to it. See `kernels/kv_cache.cu`.

use std::{ops::Range, sync::Arc};

use anyhow::Result;
use bytemuck::Zeroable;

use super::{
    allocation::Allocation,
    arguments::*,
    buffer::{Buffer, Vector},
    device::Device,
    kernel::Kernel,
    positions::{reach, rotation},
    queue::Launch,
    residual::{SUM_BLOCK_BYTES, norm_part},
    state::Cuda,
};
use crate::{
    backend::operands::{Batch, Norm, Rope, TAPS},
    quant::Format,
};

const _: () = assert!(PAGE_TOKENS == crate::backend::operands::PAGE_TOKENS);

/// `[pages, PAGE_TOKENS, width]`
pub struct KvCache {
    memory: Allocation,
    pages: usize,
    pub width: usize,
    format: Format,
}

impl KvCache {
    pub fn new(device: &Arc<Device>, pages: usize, width: usize, format: Format) -> Result<Self> {
        let mut memory = Allocation::empty(device);
        memory.reserve(pages * PAGE_TOKENS * format.bytes_for(width));
        device.wait().map(|()| Self { memory, pages, width, format })
    }

    fn bytes_of(&self, pages: Range<usize>) -> Range<usize> {
        let page_bytes = PAGE_TOKENS * self.format.bytes_for(self.width);
        pages.start * page_bytes..pages.end * page_bytes
    }

    pub fn read(&self, pages: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let (bytes, start) = (self.bytes_of(pages), out.len());
        out.resize(start + bytes.len(), 0);
        self.memory.read(bytes.start, &mut out[start..])
    }

    pub fn write(&mut self, pages: Range<usize>, bytes: &mut &[u8]) {
        let place = self.bytes_of(pages);
        self.memory.write_at(
            place.start,
            bytes.split_off(..place.len()).expect("the length has been checked"),
        );
    }
}

/// Describes `cache`, and the batch's place in it, to a kernel.
pub fn paging(batch: &Batch<Cuda>, rows: usize, cache: &KvCache) -> Paging {
    assert_eq!(batch.positions.values.len(), rows);
    #[cfg(test)]
    assert!(batch.pages.values.iter().all(|&page| (page as usize) < cache.pages));
    let selection = batch.selection.as_ref();
    Paging {
        positions: batch.positions.memory.address(),
        tables: batch.tables.memory.address(),
        pages: batch.pages.memory.address(),
        cache: cache.memory.address(),
        cache_width: cache.width as u32,
        row_bytes: cache.format.bytes_for(cache.width) as u32,
        is_q8_0: (cache.format == Format::Q8_0).into(),
        first_position: batch.first_position as u32,
        selection: selection.map_or(0, |selection| selection.cache_rows.memory.address()),
        sinks: selection.map_or(0, |selection| selection.sinks.len() as u32),
        most_selected: selection.map_or(0, |selection| selection.most as u32),
    }
}

/// What `Cuda::store` writes for each row of its `keys`.
pub enum Stored<'a> {
    /// MLA: the keys are `[latent | rope_dim]`, and the latent gets this norm. The second field is
    /// `beside` of `Backend::store_latent`.
    Latent(&'a Norm<Cuda>, Option<(&'a Buffer, &'a Norm<Cuda>)>),
    /// GQA: the keys, followed by these values.
    Grouped(&'a Buffer),
}

impl Cuda {
    pub(super) fn launch_copy_pages(&self, cache: &KvCache, from: Range<usize>, to: usize) {
        assert!(from.end.max(to + from.len()) <= cache.pages);
        let page_bytes = PAGE_TOKENS * cache.format.bytes_for(cache.width);
        let address = |page: usize| cache.memory.address() + (page * page_bytes) as u64;
        let width = (page_bytes / size_of::<f32>()) as u32;
        let a = CopyRowsArguments {
            from: address(from.start),
            to: address(to),
            moves: 0,
            width,
            copies: 1,
        };
        // SAFETY: both runs lie in the cache.
        unsafe {
            self.device
                .queue()
                .push(Launch::new(Kernel::CopyRows, [from.len(), 1, 1], ROW_THREADS, 0), &a)
        };
    }

    pub(super) fn launch_convolve(
        &self,
        x: &Buffer,
        taps: &Vector,
        batch: &Batch<Self>,
        inputs: &KvCache,
    ) {
        assert!(
            inputs.format == Format::F32
                && taps.len == TAPS * inputs.width
                && inputs.width <= x.width
        );
        let a = ConvolveArguments {
            paging: paging(batch, x.rows, inputs),
            x: x.address(),
            taps: taps.memory.address(),
            rows: x.rows as u32,
            x_row_step: x.width as u32,
        };
        let grid = [inputs.width.div_ceil(ROW_THREADS), 1, 1];
        // SAFETY: the shapes were checked, and the batch's tables name pages of the cache.
        unsafe {
            self.device.queue().push(Launch::new(Kernel::Convolve, grid, ROW_THREADS, 0), &a)
        };
    }

    pub(super) fn store(
        &self,
        keys: &Buffer,
        stored: Stored,
        rope: &Rope<Self>,
        batch: &Batch<Self>,
        cache: &KvCache,
    ) {
        let mut a =
            StoreArguments { paging: paging(batch, keys.rows, cache), ..Zeroable::zeroed() };
        match stored {
            Stored::Latent(norm, beside) => {
                assert_eq!(keys.width, cache.width);
                (a.rotation, a.keys) = (rotation(rope, keys.width), norm_part(keys, norm, keys, 0));
                a.beside = beside.map_or(a.beside, |(x, norm)| norm_part(x, norm, x, 0));
            }
            Stored::Grouped(values) => {
                assert_eq!((values.rows, keys.width + values.width), (keys.rows, cache.width));
                (a.rotation, a.values) = (rotation(rope, reach(rope)), values.address());
                (a.keys.x, a.keys.x_row_step) = (keys.address(), keys.width as u32);
            }
        }
        let grid = [keys.rows, 1 + usize::from(a.beside.width > 0), 1];
        // SAFETY: the shapes were checked, and the batch's tables name pages of the cache.
        unsafe {
            self.device
                .queue()
                .push(Launch::new(Kernel::StoreCache, grid, ROW_THREADS, SUM_BLOCK_BYTES), &a)
        };
    }
}
