//! A loaded model with its KV cache: a pipeline of stages, with the LM head and the MTP heads on the
//! last.

use std::ops::Range;

use anyhow::Result;

use super::{
    config::ModelConfig,
    host_batch::{HostBatch, KvPart, RingId},
    kv_cache::KvTransfer,
    mtp::{Mtp, MtpHead},
    pass::Pass,
    stage::{AnyStage, Stage},
    trunk::LmHead,
    workspace::Logits,
};
use crate::{backend::Backend, weights::Embedding};

pub struct Decoder<B: Backend> {
    pub config: ModelConfig,
    pub(super) embedding: Embedding,
    pub(super) earlier_stages: Vec<Box<dyn AnyStage>>,
    pub(super) last_stage: Stage<B>,
    pub(super) lm_head: LmHead<B>,
    pub(super) mtp_heads: Vec<MtpHead<B>>,
    /// `embedding` for the MTP heads' drafts, which only the last stage's device knows.
    pub(super) draft_embedding: Option<B::Embedding>,
}

impl<B: Backend> Decoder<B> {
    /// A pass that has yet to run its first layer.
    pub fn begin(&self, rows: HostBatch) -> Result<Pass> {
        let embeddings = self.embedding.rows(rows.tokens())?;
        Ok(Pass { rows, next_layer: 0, embeddings, residual: None })
    }

    /// Runs the pass's next layers, and stops before layer `end`, which must exist. The result is the
    /// same to the bit wherever a pass stops.
    pub fn advance(&mut self, pass: &mut Pass, end: usize) -> Result<()> {
        assert!(end < self.config.layers.len(), "only `finish` runs the last layer");
        for stage in self.stages() {
            let end = end.min(stage.layers().end);
            if pass.next_layer < end {
                stage.advance(pass, end)?;
            }
        }
        Ok(())
    }

    /// Runs the pass's remaining layers, and gives `hidden` its final hidden states.
    ///
    /// If `wanted` lists some rows, in ascending order, only those come out, and the last layer skips
    /// most of its work for the others. That is allowed only if [`Self::can_skip_rows`].
    pub fn finish(
        &mut self,
        mut pass: Pass,
        wanted: Option<&[usize]>,
        hidden: &mut B::Buffer,
    ) -> Result<()> {
        self.advance(&mut pass, self.last_stage.layers().start)?;
        self.last_stage.finish(pass, wanted, &self.lm_head.exit, hidden)
    }

    /// Whether `finish` may drop unwanted rows before the last layer. It may not with rings or
    /// indexers, which `Layer::store` does not fill. Nor with a norm over the streams: `finish` repeats
    /// the last layer's entry for the kept rows, which would apply that norm twice.
    pub fn can_skip_rows(&self) -> bool {
        self.config.layers.iter().all(|layer| layer.attention.is_plain() && !layer.has_streams_norm)
    }

    pub fn uses_bulk_rows(&self) -> bool {
        self.last_stage.uses_bulk_rows()
            || self.earlier_stages.iter().any(|stage| stage.uses_bulk_rows())
    }

    /// The logits of some `rows` of `hidden`.
    pub fn logits(
        &mut self,
        hidden: &B::Buffer,
        rows: impl ExactSizeIterator<Item = usize>,
    ) -> Logits<'_, B> {
        self.last_stage.workspace.logits(hidden, rows, &self.lm_head.matrix, None)
    }

    /// Waits for some `rows` of `hidden`.
    pub fn read_states<'a>(
        &'a mut self,
        hidden: &'a B::Buffer,
        rows: Range<usize>,
    ) -> Result<&'a [f32]> {
        self.last_stage.workspace.backend.read(hidden, rows)
    }

    /// Room for hidden states on the last stage's device.
    pub fn hidden_states(&self, rows: usize) -> B::Buffer {
        self.last_stage.workspace.backend.buffer(rows, self.config.hidden)
    }

    /// How many MTP heads are loaded.
    pub fn mtp_heads(&self) -> usize {
        self.mtp_heads.len()
    }

    pub fn mtp(&mut self, head: usize) -> Mtp<'_, B> {
        Mtp {
            head: &mut self.mtp_heads[head],
            workspace: &mut self.last_stage.workspace,
            trunk_embedding: &self.embedding,
            draft_embedding: self.draft_embedding.as_ref(),
            trunk_lm_head: &self.lm_head.matrix,
        }
    }

    pub fn copy_ring(&mut self, from: RingId, to: RingId) -> Result<()> {
        self.transfer_kv(KvPart::Ring(from), &mut KvTransfer::CopyTo(to))
    }

    /// All that the KV cache holds of `part`. Only the same model, loaded in the same way, can use it.
    pub fn read_kv(&mut self, part: KvPart) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.transfer_kv(part, &mut KvTransfer::AppendTo(&mut bytes))?;
        if let KvPart::Page(page) = part {
            (0..self.mtp_heads())
                .try_for_each(|head| self.mtp(head).read_page_state(page, &mut bytes))?;
        }
        Ok(bytes)
    }

    /// `bytes` must be as long as what `read_kv` gives for this kind of part.
    pub fn write_kv(&mut self, part: KvPart, bytes: &[u8]) -> Result<()> {
        let mut transfer = KvTransfer::FillFrom(bytes);
        self.transfer_kv(part, &mut transfer)?;
        if let (KvPart::Page(page), KvTransfer::FillFrom(bytes)) = (part, transfer) {
            for (head, state) in
                bytes.chunks_exact(size_of::<f32>() * self.config.hidden).enumerate()
            {
                self.mtp(head).write_page_state(page, state);
            }
        }
        Ok(())
    }

    /// Goes through the trunk's layers in order, whatever the stages, and then through the MTP heads.
    fn transfer_kv(&mut self, part: KvPart, transfer: &mut KvTransfer) -> Result<()> {
        self.stages().try_for_each(|stage| stage.transfer_kv(part, transfer))?;
        let backend = &mut self.last_stage.workspace.backend;
        self.mtp_heads.iter_mut().try_for_each(|head| head.cache.transfer(backend, part, transfer))
    }

    /// See `Memory::set_dry_run`.
    pub fn set_dry_run(&mut self, is_dry_run: bool) {
        self.stages().for_each(|stage| stage.set_dry_run(is_dry_run));
    }

    /// Waits for the devices, and reports a failure of one.
    pub fn synchronize(&mut self) -> Result<()> {
        self.stages().try_for_each(AnyStage::synchronize)
    }

    fn stages(&mut self) -> impl Iterator<Item = &mut (dyn AnyStage + 'static)> {
        let last: &mut dyn AnyStage = &mut self.last_stage;
        self.earlier_stages.iter_mut().map(Box::as_mut).chain([last])
    }
}
