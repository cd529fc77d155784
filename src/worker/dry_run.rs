//! Makes a worker allocate all the memory that its largest steps will need.
//!
//! Buffers grow as ops ask for them. On a GPU, a failure to grow would end the engine, long after
//! the KV cache has taken the spare memory. So the largest steps are gone through once at start,
//! with the kernels left out.

use anyhow::Result;

use super::{
    draft_model::{CATCH_UP_ROWS, DraftModel, SMALL_GAP},
    model_worker::{LOGIT_ROWS, ModelWorker},
    mtp_drafter::BACKLOG_ROWS,
    step::{Drafts, KvTable, Outcome, Span},
};
use crate::{
    backend::{Backend, PAGE_TOKENS},
    model::{HostBatch, PageId, Pass, RingId},
    token::TokenId,
};

#[derive(Clone, Copy)]
pub struct StepLimits {
    pub rows: usize,
    pub sequences: usize,
    /// The most tokens in one sequence.
    pub context: usize,
}

impl<B: Backend> ModelWorker<B> {
    pub fn allocate_for(&mut self, limits: StepLimits) -> Result<()> {
        let rows = limits.rows.max(LOGIT_ROWS);
        let (tokens, sequences) = (vec![TokenId(0); rows], limits.sequences.min(rows));
        // One dummy page table, as long as those of a full batch together.
        let table_pages = limits.context.max(rows).div_ceil(PAGE_TOKENS) + 1;
        let pages = vec![PageId(0); sequences.max(BACKLOG_ROWS) * table_pages];

        self.decoder.set_dry_run(true);
        let half = Vec::from_iter(0..rows / 2);
        let fewer = self.may_skip_rows().then_some((false, Some(&*half)));
        for (is_bulk, wanted) in fewer.into_iter().chain([(false, None), (true, None)]) {
            let mut batch = HostBatch::default();
            batch.push(tokens.iter().copied(), 0, &pages, RingId(0));
            batch.mark_bulk_rows(0, &vec![is_bulk; table_pages]);
            self.decoder.finish(self.decoder.begin(batch)?, wanted, &mut self.hidden)?;
        }
        self.decoder.logits(&self.hidden, 0..LOGIT_ROWS).shortlists(|_| None)?;

        if let Some(drafter) = &mut self.mtp_drafter {
            let mut passes = Vec::from_iter((0..sequences).map(|_| None));
            let prompt = [span(&tokens, &pages, 0, &mut passes[0])];
            drafter.observe(
                &mut self.decoder,
                &prompt,
                &[Outcome::default()],
                &self.hidden,
                &[0],
            )?;
            let streams = Vec::from_iter(
                passes.iter_mut().map(|pass| span(&tokens[..1], &pages[..2], 1, pass)),
            );
            let mut outcomes = vec![Outcome::default(); streams.len()];
            drafter.propose(&mut self.decoder, &streams, &mut outcomes)?;
        }
        self.decoder.set_dry_run(false);
        if let Some(model) = &mut self.draft_model {
            model.allocate_for(sequences, &pages)?;
        }
        self.decoder.synchronize()
    }
}

impl<B: Backend> DraftModel<B> {
    fn allocate_for(&mut self, sequences: usize, pages: &[PageId]) -> Result<()> {
        let mut batch = HostBatch::default();
        let rows = CATCH_UP_ROWS.max(sequences * (SMALL_GAP + 1));
        batch.push(vec![TokenId(0); rows], 0, pages, RingId(0));
        self.decoder.set_dry_run(true);
        self.forward(batch, &[0])?;
        self.decoder.logits(&self.hidden, 0..sequences).best_tokens()?;
        self.decoder.set_dry_run(false);
        self.decoder.synchronize()
    }
}

fn span<'a>(
    tokens: &'a [TokenId],
    pages: &'a [PageId],
    drafts: usize,
    pass: &'a mut Option<Pass>,
) -> Span<'a> {
    Span {
        tokens,
        // Later heads of a chain have no rows at a sequence's first positions.
        start: PAGE_TOKENS,
        earlier: &[TokenId(0); PAGE_TOKENS],
        tokens_left: 1 + drafts,
        kv: KvTable { pages, ring: RingId(0) },
        bulk_pages: &[],
        drafts: Drafts::ByModel(drafts),
        sampler: None,
        scoring: None,
        embedded_rows: 0..0,
        layers: 0..1,
        is_last: true,
        pass,
    }
}
