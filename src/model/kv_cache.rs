//! The KV cache's storage: what each layer keeps, and how large that is. Which sequence holds which
//! part of it is the engine's business.
//!
//! Keys and values that are needed for the whole context lie in *pages* of 16 tokens, which all
//! sequences draw from one pool. What is needed only for the last few positions (a sliding window's
//! keys, a convolution's inputs) lies in a *ring*: a circular buffer for one sequence, in which a new
//! position overwrites an old one. A ring is a little longer than it has to be, so that a sequence
//! can go back a few positions, as it does when drafts are rejected. A layer's attention sinks
//! follow its last page or ring.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{
    batches::{Addressing, BatchId, Batches},
    config::ModelConfig,
    host_batch::{KvPart, RingId},
    spec::{AttentionSpec, LayerSpec, Scope},
};
use crate::{
    backend::{Backend, PAGE_TOKENS, TAPS},
    quant::Format,
};

const CONVOLUTION_RING_PAGES: usize = 2;
/// How many positions a sequence can go back, and still find all that it needs in its ring.
pub const RING_REWIND: usize = CONVOLUTION_RING_PAGES * PAGE_TOKENS - (TAPS - 1);
/// The most drafts in a step for a model with rings. Even if all are rejected, the ring must still
/// rewind to the end of the last full page, where a later prefix hit resumes.
pub const MOST_RING_DRAFTS: usize = RING_REWIND - PAGE_TOKENS;

#[derive(Clone, Copy)]
pub struct KvCacheSize {
    pub pages: usize,
    pub rings: usize,
    /// The most rows in one pass. A window's ring must hold them besides the window.
    pub step_rows: usize,
    pub is_q8_0: bool,
}

/// What one page and one ring take, summed over layers.
#[derive(Clone, Copy, Default)]
pub struct KvCacheBytes {
    pub page: usize,
    pub ring: usize,
}

impl KvCacheSize {
    fn ring_pages(self, window: usize) -> usize {
        (window + self.step_rows.max(RING_REWIND)).div_ceil(PAGE_TOKENS)
    }

    /// `default` is the format that the back end uses unless Q8_0 is asked for.
    fn format(self, default: Format) -> Format {
        if self.is_q8_0 { Format::Q8_0 } else { default }
    }

    /// For some `layers`, among which the MTP heads follow the trunk's.
    pub fn bytes(
        self,
        config: &ModelConfig,
        layers: Range<usize>,
        default: Format,
    ) -> KvCacheBytes {
        let mtp_heads = layers.end.saturating_sub(config.layers.len());
        let page_of = |width| PAGE_TOKENS * self.format(default).bytes_for(width);
        // Each page also keeps one hidden state for each MTP head.
        let mut bytes =
            KvCacheBytes { page: Format::F32.bytes_for(mtp_heads * config.hidden), ring: 0 };
        for &LayerSpec { attention, .. } in config.all_layers().take(layers.end).skip(layers.start)
        {
            let kv_page = page_of(attention.kv_width());
            match attention.scope() {
                Scope::Full => bytes.page += kv_page,
                Scope::Indexed { indexer, .. } => bytes.page += kv_page + page_of(indexer.width),
                Scope::Window { positions, .. } => {
                    bytes.ring += self.ring_pages(positions) * kv_page
                }
            }
            let channels = attention.convolutions().into_iter().flatten().sum();
            bytes.ring += CONVOLUTION_RING_PAGES * PAGE_TOKENS * Format::F32.bytes_for(channels);
        }
        bytes
    }
}

pub fn needs_rings(config: &ModelConfig) -> bool {
    config.all_layers().any(|&LayerSpec { attention, .. }| {
        matches!(attention.scope(), Scope::Window { .. }) || attention.convolutions().is_some()
    })
}

/// What is to be done with a page or a ring, in one layer after another.
pub enum KvTransfer<'a> {
    CopyTo(RingId),
    AppendTo(&'a mut Vec<u8>),
    /// Each layer takes its bytes from the front.
    FillFrom(&'a [u8]),
}

/// One layer's share of the KV cache.
pub struct LayerCache<B: Backend> {
    /// A row of keys and values for each token, then the sinks.
    pub kv: B::Cache,
    /// Says where a pass's rows lie in `kv` and in `index_keys`.
    pub batch: BatchId,
    /// The rows of `kv` that hold the sinks.
    pub sinks: Range<usize>,
    /// The length of one ring, if `kv` is made of rings.
    ring_pages: Option<usize>,
    pub index_keys: Option<B::Cache>,
    pub convolutions: Option<ConvolutionInputs<B>>,
}

/// The last inputs of a layer's three convolutions.
pub struct ConvolutionInputs<B: Backend> {
    pub rings: [B::Cache; 3],
    pub batch: BatchId,
}

impl<B: Backend> LayerCache<B> {
    pub fn new(
        backend: &B,
        attention: AttentionSpec,
        size: KvCacheSize,
        batches: &mut Batches<B>,
    ) -> Result<Self> {
        let (format, [key_width, _]) = (size.format(B::CACHE_FORMAT), attention.head_widths());
        ensure!(
            key_width.is_multiple_of(format.block_len()),
            "heads of {key_width} cannot be cached as {format}"
        );
        let scope = attention.scope();
        let sinks_after = |pages| pages * PAGE_TOKENS..pages * PAGE_TOKENS + scope.sinks();
        let (mut sinks, mut ring_pages) = (sinks_after(size.pages), None);
        let addressing = match scope {
            Scope::Full => Addressing::Pages,
            Scope::Indexed { indexer, .. } => {
                Addressing::Indexed { sinks: sinks.clone(), top_k: indexer.top_k }
            }
            Scope::Window { positions, .. } => {
                let pages = size.ring_pages(positions);
                (sinks, ring_pages) = (sinks_after(size.rings * pages), Some(pages));
                Addressing::Window { sinks: sinks.clone(), positions, ring_pages: pages }
            }
        };
        Ok(Self {
            kv: backend.cache(sinks.end.div_ceil(PAGE_TOKENS), attention.kv_width(), format)?,
            batch: batches.register(backend, addressing),
            sinks,
            ring_pages,
            index_keys: attention
                .indexer()
                .map(|indexer| backend.cache(size.pages, indexer.width, format))
                .transpose()?,
            convolutions: attention
                .convolutions()
                .map(|channels| ConvolutionInputs::new(backend, channels, size, batches))
                .transpose()?,
        })
    }

    pub fn transfer(
        &mut self,
        backend: &mut B,
        part: KvPart,
        transfer: &mut KvTransfer,
    ) -> Result<()> {
        for (cache, pages) in self.shares_of(part) {
            match transfer {
                KvTransfer::CopyTo(to) => {
                    backend.copy_pages(cache, pages.clone(), to.index() * pages.len())
                }
                KvTransfer::AppendTo(bytes) => backend.read_pages(cache, pages, bytes)?,
                KvTransfer::FillFrom(bytes) => backend.write_pages(cache, pages, bytes),
            }
        }
        Ok(())
    }

    /// Each of the layer's caches that has a share of `part`, with the pages of that share.
    fn shares_of(&mut self, part: KvPart) -> Vec<(&mut B::Cache, Range<usize>)> {
        let (index, caches) = match part {
            KvPart::Page(page) => {
                let paged = self
                    .ring_pages
                    .is_none()
                    .then_some(&mut self.kv)
                    .into_iter()
                    .chain(&mut self.index_keys);
                (page.index(), Vec::from_iter(paged.map(|cache| (cache, 1))))
            }
            KvPart::Ring(ring) => {
                let inputs = self.convolutions.iter_mut().flat_map(|inputs| &mut inputs.rings);
                let window = self.ring_pages.map(|pages| (&mut self.kv, pages));
                (
                    ring.index(),
                    inputs.map(|rings| (rings, CONVOLUTION_RING_PAGES)).chain(window).collect(),
                )
            }
        };
        caches
            .into_iter()
            .map(|(cache, pages)| (cache, index * pages..(index + 1) * pages))
            .collect()
    }
}

impl<B: Backend> ConvolutionInputs<B> {
    fn new(
        backend: &B,
        channels: [usize; 3],
        size: KvCacheSize,
        batches: &mut Batches<B>,
    ) -> Result<Self> {
        let ring_pages = CONVOLUTION_RING_PAGES;
        let [query, latent, output] =
            channels.map(|width| backend.cache(size.rings * ring_pages, width, Format::F32));
        Ok(Self {
            rings: [query?, latent?, output?],
            batch: batches.register(backend, Addressing::Ring { ring_pages }),
        })
    }
}
