//! Multi-token prediction (MTP) heads, which draft tokens for speculative decoding.
//!
//! A head is one more layer. It reads a token and the hidden state before that token, and predicts
//! the token after it. A model has either one head, which drafts further by reading its own output,
//! or a chain, in which each head reads the output of the one before.
//!
//! A head has a KV cache of its own, in the same pages as the trunk's. Its row for (hidden state
//! `p - 1`, token `p`) is stored at position `p`, so a page depends only on the tokens up to its end,
//! and can be shared between prompts. Head `h` therefore has no rows before position `h + 1`. Each page
//! also keeps the hidden state of its last computed position, which is what the next row reads.

use anyhow::{Context, Result};

use super::{
    batches::Batches,
    config::{MTP_PROJECTION, ModelConfig},
    host_batch::{HostBatch, PageId},
    kv_cache::{KvCacheSize, LayerCache},
    layers::layer::Layer,
    loader::Loader,
    trunk::token_matrices,
    workspace::{Logits, Workspace, empty_residual},
};
use crate::{
    backend::{Backend, Norm, Residual, ResidualEntry},
    quant::Format,
    weights::{Embedding, HostMatrix},
};

/// A head's own token embedding.
struct HeadEmbedding<B: Backend> {
    /// For tokens that the host knows.
    known: Embedding,
    /// For drafts, which stay on the device until the last has been made.
    drafted: B::Embedding,
}

impl<B: Backend> HeadEmbedding<B> {
    fn load(backend: &B, matrix: HostMatrix) -> Result<Self> {
        Ok(Self {
            known: Embedding::new(matrix.clone())?,
            drafted: backend.load_embedding(matrix)?,
        })
    }
}

/// The rows of a pass whose tokens are drafts that only the device knows.
pub struct DraftedRows<'a, B: Backend> {
    pub tokens: &'a B::Index,
    /// Each is a place in `tokens`, and a row.
    pub places: &'a [(usize, usize)],
}

pub struct MtpWeights<B: Backend> {
    first_position: usize,
    /// These two are `None` where they equal the trunk's, as they do in the released models.
    embedding: Option<HeadEmbedding<B>>,
    lm_head: Option<B::Matrix>,
    /// A sketch of whichever LM head is used. A wrong draft costs only time, so a draft may be inexact.
    sketch: Option<B::Sketch>,
    token_norm: Norm<B>,
    hidden_norm: Norm<B>,
    /// From the token's embedding and the hidden state, side by side, to the layer's input.
    projection: B::Matrix,
    layer: Layer<B>,
    exit: ResidualEntry<B>,
}

impl<B: Backend> MtpWeights<B> {
    /// Loads the head from `source`. If that has no embedding, LM head or final norm, the `trunk`'s is
    /// used.
    pub fn load(source: &Loader<B>, trunk: &Loader<B>, head: usize) -> Result<Self> {
        let ModelConfig { vocabulary, hidden, ref layers, ref mtp_heads, .. } = *source.config;
        let block = source.in_layer(layers.len() + head);
        let own = |role: &str, in_trunk| -> Result<_> {
            let matrix = block.has(role).then(|| block.host_matrix(role, [vocabulary, hidden]));
            Ok(matrix.transpose()?.filter(|matrix| !matrix.is_copy_of(in_trunk)))
        };
        let [trunk_embedding, trunk_lm_head] = &token_matrices(trunk)?;
        let (output, exit) = ("nextn.shared_head_head", "nextn.shared_head_norm");
        let lm_head = own(output, trunk_lm_head)?;
        Ok(Self {
            first_position: head + 1,
            embedding: own("nextn.embed_tokens", trunk_embedding)?
                .map(|matrix| HeadEmbedding::load(block.backend, matrix))
                .transpose()?,
            sketch: block.backend.load_sketch(lm_head.as_ref().unwrap_or(trunk_lm_head))?,
            lm_head: lm_head.map(|matrix| block.upload(output, &[matrix])).transpose()?,
            token_norm: block.norm("nextn.enorm")?,
            hidden_norm: block.norm("nextn.hnorm")?,
            projection: block.matrix(MTP_PROJECTION, [hidden, 2 * hidden])?,
            layer: Layer::load(&block, &mtp_heads[head], None)?,
            exit: ResidualEntry::plain(if block.has(exit) {
                block.norm(exit)
            } else {
                trunk.norm("output_norm")
            }?),
        })
    }

    pub fn has_own_embedding(&self) -> bool {
        self.embedding.is_some()
    }
}

/// A head with its share of the KV cache.
pub struct MtpHead<B: Backend> {
    weights: MtpWeights<B>,
    pub cache: LayerCache<B>,
    batches: Batches<B>,
    /// For each page, the head's input at its last computed position. `[pages, hidden]`
    page_states: B::Buffer,
}

impl<B: Backend> MtpHead<B> {
    pub fn new(
        weights: MtpWeights<B>,
        workspace: &mut Workspace<B>,
        size: KvCacheSize,
    ) -> Result<Self> {
        let mut batches = Batches::new();
        let cache = weights.layer.new_cache(workspace, &mut batches, size)?;
        let page_states = workspace.backend.buffer(size.pages, workspace.hidden);
        Ok(Self { weights, cache, batches, page_states })
    }
}

/// Where to find the hidden state that precedes a row.
#[derive(Clone, Copy)]
pub enum Previous {
    /// This page has kept it.
    Page(PageId),
    /// It is in this row of a buffer.
    Row(usize),
}

/// What a head makes of its rows, `[rows, hidden]`.
pub struct MtpOutput<B: Backend> {
    residual: Residual<B>,
    /// After the head's last norm. The logits come from this, and a lone head reads it to draft further.
    pub normed: B::Buffer,
}

impl<B: Backend> MtpOutput<B> {
    /// Before the last norm. The next head of a chain reads this.
    pub fn unnormed(&self) -> &B::Buffer {
        &self.residual.streams
    }
}

/// One head, with what it borrows from the trunk in order to run.
pub struct Mtp<'a, B: Backend> {
    pub(super) head: &'a mut MtpHead<B>,
    pub(super) workspace: &'a mut Workspace<B>,
    pub(super) trunk_embedding: &'a Embedding,
    /// The same for drafts. It is there if any head lacks an embedding of its own.
    pub(super) draft_embedding: Option<&'a B::Embedding>,
    pub(super) trunk_lm_head: &'a B::Matrix,
}

impl<'a, B: Backend> Mtp<'a, B> {
    pub fn new_output(&self) -> MtpOutput<B> {
        let backend = &self.workspace.backend;
        MtpOutput { residual: empty_residual(backend), normed: backend.buffer(0, 1) }
    }

    /// An empty list for `start_drafts`.
    pub fn new_drafts(&self) -> B::Index {
        self.workspace.backend.index()
    }

    /// Gives `drafts` so many places, for `Logits::choose_best` to fill.
    pub fn start_drafts(&self, drafts: &mut B::Index, count: usize) {
        self.workspace.backend.write_index(drafts, &vec![0; count]);
    }

    /// Waits for the device.
    pub fn read_drafts<'b>(&mut self, drafts: &'b mut B::Index) -> Result<&'b [u32]> {
        self.workspace.backend.read_index(drafts)
    }

    /// Fills `inputs` with the `previous` hidden states. Those that no page keeps are rows of `states`.
    pub fn gather(&mut self, previous: &[Previous], states: &B::Buffer, inputs: &mut B::Buffer) {
        self.workspace.backend.reshape(inputs, previous.len(), self.workspace.hidden);
        self.gather_at(0, previous, states, inputs);
    }

    /// Like `gather`, but replaces only the rows of `inputs` from `first_row` on.
    pub fn gather_at(
        &mut self,
        first_row: usize,
        previous: &[Previous],
        states: &B::Buffer,
        inputs: &mut B::Buffer,
    ) {
        let (mut from_pages, mut from_rows) = (Vec::new(), Vec::new());
        for (row, source) in (first_row..).zip(previous) {
            match *source {
                Previous::Page(page) => from_pages.push((page.index(), row)),
                Previous::Row(source) => from_rows.push((source, row)),
            }
        }
        let Workspace { backend, mover, .. } = self.workspace;
        mover.copy(backend, &self.head.page_states, from_pages, inputs);
        mover.copy(backend, states, from_rows, inputs);
    }

    /// For each `(row, page)`, saves that row of `states` as the page's last hidden state.
    pub fn keep_in_pages(&mut self, states: &B::Buffer, rows: &[(usize, PageId)]) {
        let Workspace { backend, mover, .. } = self.workspace;
        let moves = rows.iter().map(|&(row, page)| (row, page.index()));
        mover.copy(backend, states, moves, &mut self.head.page_states);
    }

    /// Appends the hidden state that `page` keeps.
    pub(super) fn read_page_state(&mut self, page: PageId, out: &mut Vec<u8>) -> Result<()> {
        let state =
            self.workspace.backend.read(&self.head.page_states, page.index()..page.index() + 1)?;
        out.extend_from_slice(bytemuck::cast_slice(state));
        Ok(())
    }

    pub(super) fn write_page_state(&mut self, page: PageId, bytes: &[u8]) {
        let Workspace { backend, buffers, mover, hidden } = self.workspace;
        let state = HostMatrix {
            format: Format::F32,
            rows: 1,
            columns: *hidden,
            bytes: bytes.to_vec().into(),
        };
        backend.upload_rows(&state, 1, &mut buffers.embedded);
        mover.copy(backend, &buffers.embedded, [(0, page.index())], &mut self.head.page_states);
    }

    /// `inputs` has the hidden state before each row. The tokens that `rows` has for `drafted` rows are
    /// ignored.
    pub fn forward(
        &mut self,
        rows: &HostBatch,
        drafted: Option<DraftedRows<B>>,
        inputs: &B::Buffer,
        out: &mut MtpOutput<B>,
    ) -> Result<()> {
        self.embed(rows, drafted)?;
        self.enter(rows, inputs, &mut out.residual);
        let MtpHead { weights, cache, batches, .. } = self.head;
        weights.layer.forward(self.workspace, &mut out.residual, batches, cache);
        self.workspace.exit(&mut out.residual, &weights.exit, &mut out.normed);
        Ok(())
    }

    /// Only fills the head's KV cache. `out.normed` is left as it is.
    pub fn store(
        &mut self,
        rows: &HostBatch,
        inputs: &B::Buffer,
        out: &mut MtpOutput<B>,
    ) -> Result<()> {
        self.embed(rows, None)?;
        self.enter(rows, inputs, &mut out.residual);
        let MtpHead { weights, cache, batches, .. } = self.head;
        weights.layer.store(self.workspace, batches, cache);
        Ok(())
    }

    fn embed(&mut self, rows: &HostBatch, drafted: Option<DraftedRows<B>>) -> Result<()> {
        let Workspace { backend, buffers: b, mover, hidden } = self.workspace;
        let own = self.head.weights.embedding.as_ref();
        let drafted = drafted.filter(|drafted| !drafted.places.is_empty());
        if drafted.as_ref().is_some_and(|drafted| drafted.places.len() == rows.rows()) {
            backend.reshape(&mut b.embedded, rows.rows(), *hidden);
        } else {
            let embedding = own.map_or(self.trunk_embedding, |own| &own.known);
            backend.upload_rows(&embedding.rows(rows.tokens())?, 1, &mut b.embedded);
        }
        let Some(DraftedRows { tokens, places }) = drafted else { return Ok(()) };
        let embedding = own.map(|own| &own.drafted).or(self.draft_embedding);
        let moves = mover.upload(backend, places.iter().copied());
        backend.embed_chosen(
            embedding.context("the head has no embedding")?,
            tokens,
            moves,
            &mut b.embedded,
        )
    }

    fn enter(&mut self, rows: &HostBatch, inputs: &B::Buffer, residual: &mut Residual<B>) {
        let MtpHead { weights, batches, .. } = self.head;
        let Workspace { backend, buffers: b, .. } = self.workspace;
        batches.upload(backend, rows, weights.first_position);
        backend.norm(
            &[(&b.embedded, &weights.token_norm), (inputs, &weights.hidden_norm)],
            &mut b.joined,
        );
        backend.project(&b.joined, [&weights.projection], [&mut residual.streams]);
        self.workspace.enter(residual, &weights.layer.entry);
    }

    /// The logits of some `rows` of the head's output. Unless `is_exact`, all but the best few of a
    /// row may be minus infinity.
    pub fn logits(
        self,
        out: &MtpOutput<B>,
        rows: impl ExactSizeIterator<Item = usize>,
        is_exact: bool,
    ) -> Logits<'a, B> {
        let MtpWeights { lm_head, sketch, .. } = &mut self.head.weights;
        let lm_head = lm_head.as_ref().unwrap_or(self.trunk_lm_head);
        self.workspace.logits(&out.normed, rows, lm_head, sketch.as_mut().filter(|_| !is_exact))
    }
}
