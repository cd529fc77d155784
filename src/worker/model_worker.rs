//! Runs a step on a real model.
//!
//! Speculation changes only speed. At each drafted position, the whole sampler chain runs on the
//! trunk's own logits, just as it would without drafts. If it draws the drafted token, the next
//! position's logits are valid too, and the sequence goes on.

use anyhow::Result;

use super::{
    draft_model::DraftModel,
    mtp_drafter::MtpDrafter,
    step::{Drafts, Fault, Outcome, Span, Step, Worker, contain},
};
use crate::{
    backend::Backend,
    model::{Decoder, HostBatch, KvPart, Logits, Pass},
    sampling::{Candidates, Logprobs, Sampled, Sampler},
    token::{Shortlist, TokenId},
};

/// A row of logits is as wide as the vocabulary, so the trunk's are made this many at a time.
pub const LOGIT_ROWS: usize = 64;

pub struct ModelWorker<B: Backend> {
    pub(super) decoder: Decoder<B>,
    pub(super) mtp_drafter: Option<MtpDrafter<B>>,
    pub(super) draft_model: Option<DraftModel<B>>,
    /// The trunk's output in the last pass.
    pub(super) hidden: B::Buffer,
    candidates: Candidates,
}

/// A row whose logits are needed.
struct LogitRow {
    row: usize,
    span: usize,
    purpose: Purpose,
}

enum Purpose {
    Score {
        target: TokenId,
        alternatives: usize,
    },
    /// `depth` drafts lie between the span's known tokens and the token to be drawn.
    Sample {
        depth: usize,
    },
}

impl<B: Backend> Worker for ModelWorker<B> {
    fn run(&mut self, Step { kv_copies, spans: step }: &mut Step) -> Result<Vec<Outcome>> {
        let given = |span: &Span| match span.drafts {
            Drafts::ByModel(_) => Vec::new(),
            Drafts::Given(tokens) => tokens.to_vec(),
        };
        let mut outcomes = Vec::from_iter(
            step.iter().map(|span| Outcome { drafts: given(span), ..Outcome::default() }),
        );
        kv_copies.before.iter().try_for_each(|&(from, to)| self.decoder.copy_ring(from, to))?;
        let mut first = 0;
        for spans in step.chunk_by_mut(|span, next| span.is_whole() && next.is_whole()) {
            self.run_pass(spans, &mut outcomes[first..][..spans.len()])?;
            first += spans.len();
        }
        kv_copies.after.iter().try_for_each(|&(from, to)| self.decoder.copy_ring(from, to))?;
        // Sampling has waited for the trunk already, and the next step will wait for what came after it.
        if outcomes.iter().all(|outcome| outcome.sampled.is_empty()) {
            self.decoder.synchronize()?;
        }
        Ok(outcomes)
    }

    fn catch_up(&mut self, spans: &[Span], rows_per_token: f64) -> Result<usize> {
        self.draft_model.as_mut().map_or(Ok(0), |model| model.catch_up(spans, rows_per_token))
    }

    fn uses_bulk_rows(&self) -> bool {
        self.decoder.uses_bulk_rows()
    }

    fn read_kv(&mut self, part: KvPart) -> Result<Vec<u8>> {
        self.complete_kv_cache()?;
        self.decoder.read_kv(part)
    }

    fn write_kv(&mut self, part: KvPart, bytes: &[u8]) -> Result<()> {
        self.complete_kv_cache()?;
        if let (Some(model), KvPart::Page(page)) = (&mut self.draft_model, part) {
            model.forget(page);
        }
        self.decoder.write_kv(part, bytes)
    }
}

impl<B: Backend> ModelWorker<B> {
    /// Stores the MTP head's backlog. A page that is read would otherwise lack those rows, and one
    /// that is written could later be overwritten by them.
    fn complete_kv_cache(&mut self) -> Result<()> {
        self.mtp_drafter.as_mut().map_or(Ok(()), |drafter| drafter.store_backlog(&mut self.decoder))
    }

    pub fn new(mut decoder: Decoder<B>) -> Self {
        let (mtp_drafter, hidden) = (MtpDrafter::new(&mut decoder), decoder.hidden_states(0));
        Self { decoder, mtp_drafter, draft_model: None, hidden, candidates: Candidates::default() }
    }

    /// For a decoder that has no MTP heads loaded.
    pub fn with_draft_model(self, draft_model: Option<DraftModel<B>>) -> Self {
        assert!(self.mtp_drafter.is_none() || draft_model.is_none());
        Self { draft_model, ..self }
    }

    /// `spans` are all whole, or else there is only one.
    fn run_pass(&mut self, spans: &mut [Span], outcomes: &mut [Outcome]) -> Result<()> {
        if let Some(drafter) = &mut self.mtp_drafter {
            drafter.propose(&mut self.decoder, spans, outcomes)?;
        }
        if let Some(model) = &mut self.draft_model {
            model.propose(spans, outcomes)?;
        }
        let (rows, first_rows) = lay_out(spans, outcomes);
        let mut pass = spans[0].pass.take().map_or_else(|| self.decoder.begin(rows), Ok)?;
        if !spans[0].is_last {
            self.decoder.advance(&mut pass, spans[0].layers.end)?;
            *spans[0].pass = Some(pass);
            return Ok(());
        }
        let reads_states = spans.iter().any(|span| !span.embedded_rows.is_empty());
        let wanted = self.finish(pass, wanted_rows(spans, outcomes, &first_rows), reads_states)?;
        for ((span, outcome), first) in spans.iter().zip(&mut *outcomes).zip(&first_rows) {
            if !span.embedded_rows.is_empty() {
                let rows = first + span.embedded_rows.start..first + span.embedded_rows.end;
                outcome.states = self.decoder.read_states(&self.hidden, rows)?.to_vec();
            }
        }
        self.sample(spans, &wanted, outcomes)?;
        if let Some(drafter) = &mut self.mtp_drafter {
            drafter.observe(&mut self.decoder, spans, outcomes, &self.hidden, &first_rows)?;
        }
        if let Some(model) = &mut self.draft_model {
            model.observe(spans, outcomes);
        }
        Ok(())
    }

    /// MTP heads read every row's hidden state.
    pub(super) fn may_skip_rows(&self) -> bool {
        self.mtp_drafter.is_none() && self.decoder.can_skip_rows()
    }

    /// Runs the rest of the trunk. Returns `wanted`, renumbered to index `self.hidden` if the pass has
    /// dropped the other rows.
    fn finish(
        &mut self,
        pass: Pass,
        wanted: Vec<LogitRow>,
        keeps_all: bool,
    ) -> Result<Vec<LogitRow>> {
        // Skipping only a few rows would save nothing.
        if keeps_all || !self.may_skip_rows() || 2 * wanted.len() > pass.rows() {
            return self.decoder.finish(pass, None, &mut self.hidden).map(|()| wanted);
        }
        let kept = Vec::from_iter(wanted.iter().map(|wanted| wanted.row));
        self.decoder.finish(pass, Some(&kept), &mut self.hidden)?;
        Ok(wanted.into_iter().enumerate().map(|(row, wanted)| LogitRow { row, ..wanted }).collect())
    }

    fn sample(
        &mut self,
        step: &mut [Span],
        wanted: &[LogitRow],
        outcomes: &mut [Outcome],
    ) -> Result<()> {
        for chunk in wanted.chunks(LOGIT_ROWS) {
            let mut logits =
                self.decoder.logits(&self.hidden, chunk.iter().map(|wanted| wanted.row));
            let shortlists = logits.shortlists(|row| {
                let LogitRow { span, purpose: Purpose::Sample { depth }, .. } = chunk[row] else {
                    return None;
                };
                // An earlier chunk may have accepted some of the drafts.
                let Outcome { drafts, sampled, .. } = &outcomes[span];
                step[span].sampler.as_ref()?.tail_request(drafts.get(sampled.len()..depth)?)
            })?;
            for (row, wanted) in chunk.iter().enumerate() {
                let Outcome { scores, drafts, sampled, fault, .. } = &mut outcomes[wanted.span];
                match wanted.purpose {
                    Purpose::Score { target, alternatives } => {
                        let logits = logits.read(row..row + 1)?;
                        *fault = fault.or(check_numbers(logits).err());
                        self.candidates.reset(logits);
                        scores.push(Logprobs::of(target, &mut self.candidates, alternatives));
                    }
                    Purpose::Sample { depth } => {
                        let on_track = sampled.iter().map(|s| &s.token).eq(&drafts[..depth]);
                        let sampler = step[wanted.span].sampler.as_mut();
                        let Some(sampler) = sampler.filter(|_| on_track) else { continue };
                        match draw(
                            sampler,
                            &mut logits,
                            row,
                            shortlists[row].as_ref(),
                            &mut self.candidates,
                        )? {
                            Ok(token) => sampled.extend(token),
                            Err(cause) => *fault = Some(cause),
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

/// The outer error is the device's, and ends the engine. The inner one ends only this sequence.
/// There is no token if the grammar allows none.
fn draw<B: Backend>(
    sampler: &mut Sampler,
    logits: &mut Logits<B>,
    row: usize,
    shortlist: Option<&Shortlist>,
    candidates: &mut Candidates,
) -> Result<Result<Option<Sampled>, Fault>> {
    match contain(|| sampler.is_stuck()) {
        Ok(false) => {}
        stuck_or_panic => return Ok(stuck_or_panic.map(|_| None)),
    }
    match contain(|| sampler.sample_shortlist(shortlist?, candidates)) {
        Ok(None) => {}
        drawn => return Ok(drawn),
    }
    let logits = logits.read(row..row + 1)?;
    Ok(check_numbers(logits).and_then(|()| contain(|| Some(sampler.sample(logits, candidates)))))
}

/// One NaN in the hidden state reaches every logit.
fn check_numbers(logits: &[f32]) -> Result<(), Fault> {
    if logits[0].is_nan() { Err(Fault::NotNumbers) } else { Ok(()) }
}

/// The step's rows, each span's drafts after its tokens, and the row at which each span starts.
fn lay_out(step: &[Span], outcomes: &[Outcome]) -> (HostBatch, Vec<usize>) {
    let (mut rows, mut first_rows) = (HostBatch::default(), Vec::with_capacity(step.len()));
    for (span, outcome) in step.iter().zip(outcomes) {
        let first_row = rows.rows();
        rows.push(
            span.tokens.iter().chain(&outcome.drafts).copied(),
            span.start,
            span.kv.pages,
            span.kv.ring,
        );
        rows.mark_bulk_rows(first_row, span.bulk_pages);
        first_rows.push(first_row);
    }
    (rows, first_rows)
}

fn wanted_rows(step: &[Span], outcomes: &[Outcome], first_rows: &[usize]) -> Vec<LogitRow> {
    let mut wanted = Vec::new();
    for (index, (span, first_row)) in step.iter().zip(first_rows).enumerate() {
        let mut want =
            |row, purpose| wanted.push(LogitRow { row: first_row + row, span: index, purpose });
        if let Some(scoring) = &span.scoring {
            for (row, &target) in (scoring.first_row..).zip(scoring.targets) {
                want(row, Purpose::Score { target, alternatives: scoring.alternatives });
            }
        }
        if span.sampler.is_some() {
            (0..=outcomes[index].drafts.len())
                .for_each(|depth| want(span.tokens.len() - 1 + depth, Purpose::Sample { depth }));
        }
    }
    wanted
}
