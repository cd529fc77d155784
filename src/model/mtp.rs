//! The draft block (multi-token prediction): one more layer, on a plain residual, that reads a
//! token and the hidden state before it, and guesses the token after it.
//!
//! Its cache row for (hidden state `p - 1`, token `p`) is stored at position `p`, and position 0
//! has none. So a page depends only on the tokens up to its end, and can be shared like the
//! trunk's. Each page also keeps the hidden state of its last computed position, which is all that
//! is needed to go on from there.
//!
//! Filling a row reads the block's input weights, so a few rows wait in a backlog for company. They
//! are written before anything reads the cache, or writes to the same place.

use std::mem;

use anyhow::{Result, ensure};

use super::{
    Blueprint, Decoder, Layout, PageId, decoder::token_matrices, layer::Layer, loader::Loader,
};
use crate::{
    backend::{Backend, Entry, Norm},
    weights::Checkpoint,
};

const FUSE: &str = "nextn.eh_proj";
const BACKLOG_ROWS: usize = 32;

impl Blueprint {
    pub fn has_draft_block(&self, checkpoint: &Checkpoint) -> bool {
        checkpoint.has(&format!("blk.{}.{FUSE}.weight", self.layers))
    }
}

pub struct DraftBlock<B: Backend> {
    /// These two are `None` where they equal the trunk's, as they do in the released model.
    embedding: Option<B::Table>,
    head: Option<B::Matrix>,
    /// Of whichever head is used. A draft needs only its best token, and never changes the output.
    sketch: Option<B::Sketch>,
    token_norm: Norm<B>,
    hidden_norm: Norm<B>,
    fuse: B::Matrix,
    layer: Layer<B>,
    exit: Entry<B>,
}

impl<B: Backend> DraftBlock<B> {
    pub fn load(source: &Loader<B>, trunk: &Loader<B>) -> Result<Self> {
        let Blueprint { vocabulary, hidden, layers, .. } = *source.blueprint;
        let block = source.in_layer(layers);
        ensure!(block.has(FUSE), "there is no draft block for a model of {layers} layers");
        let own = |role: &str, trunks| -> Result<_> {
            let matrix = block.has(role).then(|| block.host_matrix(role, [vocabulary, hidden]));
            Ok(matrix.transpose()?.filter(|matrix| !matrix.is_copy_of(trunks)))
        };
        let [trunk_embedding, trunk_head] = &token_matrices(trunk)?;
        let (head, exit) = ("nextn.shared_head_head", "nextn.shared_head_norm");
        let own_head = own(head, trunk_head)?;
        Ok(Self {
            embedding: own("nextn.embed_tokens", trunk_embedding)?
                .map(|m| block.backend.load_table(m)),
            sketch: block.backend.load_sketch(own_head.as_ref().unwrap_or(trunk_head))?,
            head: own_head.map(|matrix| block.upload(head, &[matrix])).transpose()?,
            token_norm: block.norm("nextn.enorm")?,
            hidden_norm: block.norm("nextn.hnorm")?,
            fuse: block.matrix(FUSE, [hidden, 2 * hidden])?,
            layer: Layer::load(&block, None)?,
            exit: Entry {
                hyper: None,
                norm: if block.has(exit) { block.norm(exit) } else { trunk.norm("output_norm") }?,
            },
        })
    }
}

/// The draft block with its share of the cache.
pub struct Drafter<B: Backend> {
    block: DraftBlock<B>,
    cache: B::Cache,
    /// `[pages, hidden]`
    last_hidden: B::Buffer,
    backlog: Layout,
    /// The hidden state before each of its rows. `[BACKLOG_ROWS, hidden]`
    backlog_hidden: B::Buffer,
    embedded: B::Buffer,
    previous: B::Buffer,
    joined: B::Buffer,
}

impl<B: Backend> Drafter<B> {
    pub fn new(
        backend: &B,
        block: DraftBlock<B>,
        cache: B::Cache,
        pages: usize,
        hidden: usize,
    ) -> Self {
        let [embedded, previous, joined] = [(); 3].map(|()| backend.buffer(0, 1));
        Self {
            block,
            cache,
            last_hidden: backend.buffer(pages, hidden),
            backlog: Layout::default(),
            backlog_hidden: backend.buffer(BACKLOG_ROWS, hidden),
            embedded,
            previous,
            joined,
        }
    }

    pub fn head_and_sketch(&mut self) -> (Option<&B::Matrix>, Option<&mut B::Sketch>) {
        (self.block.head.as_ref(), self.block.sketch.as_mut())
    }
}

/// Where to find the hidden state that precedes a row.
#[derive(Clone, Copy)]
pub enum Previous {
    /// Kept by this page.
    Page(PageId),
    /// This row of the latest pass.
    Row(usize),
}

impl<B: Backend> Decoder<B> {
    pub fn can_draft(&self) -> bool {
        self.drafter.is_some()
    }

    /// Runs the rows through the draft block. Its output becomes the latest pass, so that a deeper
    /// draft can follow from it.
    pub fn draft(&mut self, layout: &Layout, previous: &[Previous]) {
        self.write_backlog();
        self.gather(previous, None);
        self.enter_draft_block(layout);
        if let Some(Drafter { block, cache, .. }) = &mut self.drafter {
            block.layer.forward(&mut self.pass, cache);
            self.pass.finish(&block.exit, &mut self.hidden);
        }
    }

    /// Caches the rows in the draft block, and leaves the latest pass as it is.
    pub fn fill_draft_cache(&mut self, layout: &Layout, previous: &[Previous]) {
        let Some(Drafter { backlog, .. }) = &self.drafter else { return };
        if backlog.rows() + layout.rows() > BACKLOG_ROWS || backlog.overlaps(layout) {
            self.write_backlog();
        }
        if layout.rows() > BACKLOG_ROWS {
            self.gather(previous, None);
            self.store_in_draft_block(layout);
        } else if let Some(Drafter { backlog, .. }) = &mut self.drafter {
            let first_row = backlog.rows();
            backlog.append(layout);
            self.gather(previous, Some(first_row));
        }
    }

    /// Makes rows of the latest pass the last hidden states of their pages.
    pub fn keep_hidden(&mut self, rows: impl Iterator<Item = (usize, PageId)>) {
        if let Some(drafter) = &mut self.drafter {
            let moves = rows.map(|(row, page)| (row, page.index()));
            self.mover.copy(&self.pass.backend, &self.hidden, moves, &mut drafter.last_hidden);
        }
    }

    fn write_backlog(&mut self) {
        let Some(drafter) = self.drafter.as_mut().filter(|d| d.backlog.rows() > 0) else { return };
        let (backend, backlog) = (&self.pass.backend, mem::take(&mut drafter.backlog));
        backend.reshape(&mut drafter.previous, backlog.rows(), self.blueprint.hidden);
        let moves = (0..backlog.rows()).zip(0..);
        self.mover.copy(backend, &drafter.backlog_hidden, moves, &mut drafter.previous);
        self.store_in_draft_block(&backlog);
    }

    /// Fetches hidden states for the block to read now, or else into the backlog from some row on.
    fn gather(&mut self, sources: &[Previous], backlog_row: Option<usize>) {
        let Self { drafter: Some(drafter), pass, mover, .. } = self else { return };
        let target = if backlog_row.is_some() {
            &mut drafter.backlog_hidden
        } else {
            pass.backend.reshape(&mut drafter.previous, sources.len(), self.blueprint.hidden);
            &mut drafter.previous
        };
        let (mut from_pages, mut from_rows) = (Vec::new(), Vec::new());
        for (row, source) in (backlog_row.unwrap_or(0)..).zip(sources) {
            match *source {
                Previous::Page(page) => from_pages.push((page.index(), row)),
                Previous::Row(source) => from_rows.push((source, row)),
            }
        }
        mover.copy(&pass.backend, &drafter.last_hidden, from_pages.into_iter(), target);
        mover.copy(&pass.backend, &self.hidden, from_rows.into_iter(), target);
    }

    fn store_in_draft_block(&mut self, layout: &Layout) {
        self.enter_draft_block(layout);
        if let Some(Drafter { block, cache, .. }) = &mut self.drafter {
            block.layer.store(&mut self.pass, cache);
        }
    }

    fn enter_draft_block(&mut self, layout: &Layout) {
        let Self { drafter: Some(drafter), pass, .. } = self else { return };
        let Drafter { block, embedded, previous, joined, .. } = drafter;
        let backend = &mut pass.backend;
        layout.upload(backend, 1, &mut pass.batch);
        let table = block.embedding.as_ref().unwrap_or(&self.trunk.embedding);
        backend.embed(table, &pass.batch.tokens, 1, embedded);
        backend.norm(&[(embedded, &block.token_norm), (previous, &block.hidden_norm)], joined);
        backend.project(joined, [&block.fuse], [&mut pass.buffers.residual.streams]);
        pass.begin(&block.layer.entry);
    }
}
