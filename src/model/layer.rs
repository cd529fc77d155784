//! One layer: attention, then feed-forward, each entered from the residual.

use anyhow::Result;

use super::{
    blueprint::AttentionShape, feed_forward::FeedForward, gqa::Gqa, loader::Loader, mla::Mla,
};
use crate::backend::{Backend, Batch, Entry, HyperConnection, HyperRule, Memory, Residual, Rope};

/// What every block of a forward pass works with.
pub struct Pass<B: Backend> {
    pub backend: B,
    pub rope: Rope<B>,
    pub batch: Batch<B>,
    pub buffers: Buffers<B>,
}

/// Activations, all `[rows, ..]`.
pub struct Buffers<M: Memory> {
    pub residual: Residual<M>,
    /// A sub-block's input and output.
    pub normed: M::Buffer,
    pub update: M::Buffer,
    pub low_rank: M::Buffer,
    pub queries: M::Buffer,
    pub keys: M::Buffer,
    pub values: M::Buffer,
    pub attended: M::Buffer,
}

impl<M: Memory> Buffers<M> {
    pub fn new(memory: &M) -> Self {
        let empty = || memory.buffer(0, 1);
        Self {
            residual: Residual { streams: empty(), mixing: empty(), collapsed: empty() },
            normed: empty(),
            update: empty(),
            low_rank: empty(),
            queries: empty(),
            keys: empty(),
            values: empty(),
            attended: empty(),
        }
    }
}

impl<B: Backend> Pass<B> {
    /// Reads a residual that no sub-block has written to yet.
    pub fn begin(&mut self, entry: &Entry<B>) {
        self.backend.boundary(&mut self.buffers.residual, None, entry, &mut self.buffers.normed);
    }

    /// Writes the last sub-block's output back, and reads the next one's input.
    pub fn cross(&mut self, entry: &Entry<B>) {
        let Buffers { residual, update, normed, .. } = &mut self.buffers;
        self.backend.boundary(residual, Some(update), entry, normed);
    }

    /// Like `cross`, at the end of the pass.
    pub fn finish(&mut self, exit: &Entry<B>, hidden: &mut B::Buffer) {
        self.backend.boundary(&mut self.buffers.residual, Some(&self.buffers.update), exit, hidden);
    }
}

pub enum Attention<B: Backend> {
    Latent(Mla<B>),
    Grouped(Gqa<B>),
}

pub struct Layer<B: Backend> {
    pub entry: Entry<B>,
    pub attention: Attention<B>,
    feed_forward_entry: Entry<B>,
    feed_forward: FeedForward<B>,
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &Loader<B>, hyper: Option<HyperRule>) -> Result<Self> {
        Ok(Self {
            entry: load_entry(loader, "attn", hyper)?,
            attention: match loader.blueprint.attention {
                AttentionShape::Latent(shape) => Attention::Latent(Mla::load(loader, shape)?),
                AttentionShape::Grouped(heads) => Attention::Grouped(Gqa::load(loader, heads)?),
            },
            feed_forward_entry: load_entry(loader, "ffn", hyper)?,
            feed_forward: FeedForward::load(loader)?,
        })
    }

    /// Runs from just after `entry` to just before the next layer's.
    pub fn forward(&self, pass: &mut Pass<B>, cache: &mut B::Cache) {
        match &self.attention {
            Attention::Latent(mla) => mla.forward(pass, cache),
            Attention::Grouped(gqa) => gqa.forward(pass, cache),
        }
        pass.cross(&self.feed_forward_entry);
        self.feed_forward.forward(pass);
    }

    /// Does only as much as later rows need: fills the cache.
    pub fn store(&self, pass: &mut Pass<B>, cache: &mut B::Cache) {
        match &self.attention {
            Attention::Latent(mla) => mla.store(pass, cache),
            Attention::Grouped(gqa) => gqa.store(pass, cache),
        }
    }
}

pub fn load_entry<B: Backend>(
    loader: &Loader<B>,
    site: &str,
    hyper: Option<HyperRule>,
) -> Result<Entry<B>> {
    let connection = |rule: HyperRule| -> Result<HyperConnection<B>> {
        let (gates, inputs) =
            ((2 + rule.streams) * rule.streams, rule.streams * loader.blueprint.hidden);
        Ok(HyperConnection {
            projection: loader.gate(&format!("hc_{site}_fn"), [gates, inputs])?,
            base: loader.vector(&format!("hc_{site}_base"), gates)?,
            scale: loader.vector(&format!("hc_{site}_scale"), 3)?,
            rule,
        })
    };
    Ok(Entry {
        norm: loader.norm(&format!("{site}_norm"))?,
        hyper: hyper.map(connection).transpose()?,
    })
}
