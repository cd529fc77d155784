//! A step on a real model.
//!
//! Speculation changes only speed: at each drafted position the full sampler chain runs on the
//! trunk's own logits, and the span goes on for as long as it happens to draw the draft.

use anyhow::Result;

use super::{Outcome, Span, Worker};
use crate::{
    backend::{Backend, PAGE_TOKENS},
    model::{Decoder, Head, Layout, PageId, Previous},
    sampling::{Candidates, Logprobs, best_token},
    token::TokenId,
};

/// Rows of logits that exist at a time; each is as wide as the vocabulary.
const LOGIT_ROWS: usize = 64;

pub struct ModelWorker<B: Backend> {
    decoder: Decoder<B>,
    layout: Layout,
    candidates: Candidates,
}

/// A row whose logits are needed.
struct Wanted {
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

fn page_at(span: &Span, position: usize) -> PageId {
    span.pages[position / PAGE_TOKENS]
}

impl<B: Backend> Worker for ModelWorker<B> {
    fn run(&mut self, step: &mut [Span]) -> Result<Vec<Outcome>> {
        let given = |span: &Span| span.given_drafts.unwrap_or_default().to_vec();
        let mut outcomes = Vec::from_iter(
            step.iter().map(|span| Outcome { drafts: given(span), ..Outcome::default() }),
        );
        self.draft(step, &mut outcomes)?;
        let first_rows = self.lay_out(step, &outcomes);
        let wanted = self.forward(wanted_rows(step, &first_rows));
        self.sample(step, &wanted, &mut outcomes)?;
        if self.decoder.can_draft() {
            self.catch_up_draft_block(step, &first_rows, &outcomes);
        }
        self.decoder.synchronize().map(|()| outcomes)
    }
}

impl<B: Backend> ModelWorker<B> {
    pub fn new(decoder: Decoder<B>) -> Self {
        Self { decoder, layout: Layout::default(), candidates: Candidates::default() }
    }

    /// One pass of the draft block per depth, each fed by the one before.
    fn draft(&mut self, step: &[Span], outcomes: &mut [Outcome]) -> Result<()> {
        let mut drafting: Vec<(usize, Previous)> = (step.iter().enumerate())
            .filter(|(_, span)| span.asks_draft_block())
            .map(|(i, span)| (i, Previous::Page(page_at(span, span.start - 1))))
            .collect();
        while !drafting.is_empty() {
            self.layout.clear();
            for &(i, _) in &drafting {
                let (span, drafts) = (&step[i], &outcomes[i].drafts);
                let token = *drafts.last().unwrap_or(&span.tokens[0]);
                self.layout.push([token], span.start + drafts.len(), span.pages);
            }
            let previous: Vec<Previous> = drafting.iter().map(|&(_, previous)| previous).collect();
            self.decoder.draft(&self.layout, &previous);
            self.decoder.compute_logits(Head::Draft { is_rough: true }, 0..drafting.len());
            let shortlists = self.decoder.shortlists()?;
            for (row, (i, previous)) in drafting.iter_mut().enumerate() {
                outcomes[*i].drafts.push(match &shortlists[row] {
                    Some(shortlist) => shortlist.best(),
                    None => best_token(self.decoder.logits(row..row + 1)?),
                });
                *previous = Previous::Row(row);
            }
            drafting.retain(|&(i, _)| outcomes[i].drafts.len() < step[i].drafts);
        }
        Ok(())
    }

    /// Returns the row at which each span starts.
    fn lay_out(&mut self, step: &[Span], outcomes: &[Outcome]) -> Vec<usize> {
        self.layout.clear();
        let mut first_rows = Vec::with_capacity(step.len());
        for (span, outcome) in step.iter().zip(outcomes) {
            first_rows.push(self.layout.rows());
            self.layout.push(
                span.tokens.iter().chain(&outcome.drafts).copied(),
                span.start,
                span.pages,
            );
        }
        first_rows
    }

    /// Returns where the wanted rows have come out. A draft block needs all rows' hidden states,
    /// and picking out most of the rows would save nothing.
    fn forward(&mut self, wanted: Vec<Wanted>) -> Vec<Wanted> {
        if self.decoder.can_draft() || 2 * wanted.len() > self.layout.rows() {
            self.decoder.forward(&self.layout);
            return wanted;
        }
        self.decoder.forward_some(&self.layout, &Vec::from_iter(wanted.iter().map(|w| w.row)));
        wanted.into_iter().enumerate().map(|(row, wanted)| Wanted { row, ..wanted }).collect()
    }

    fn sample(
        &mut self,
        step: &mut [Span],
        wanted: &[Wanted],
        outcomes: &mut [Outcome],
    ) -> Result<()> {
        for chunk in wanted.chunks(LOGIT_ROWS) {
            self.decoder.compute_logits(Head::Trunk, chunk.iter().map(|wanted| wanted.row));
            let shortlists = self.decoder.shortlists()?;
            for (row, wanted) in chunk.iter().enumerate() {
                let Outcome { scores, drafts, sampled, is_broken } = &mut outcomes[wanted.span];
                match wanted.purpose {
                    Purpose::Score { target, alternatives } => {
                        self.candidates.reset(self.decoder.logits(row..row + 1)?);
                        scores.push(Logprobs::of(target, &mut self.candidates, alternatives));
                    }
                    Purpose::Sample { depth } => {
                        let on_track = sampled.iter().map(|s| &s.token).eq(&drafts[..depth]);
                        let sampler = step[wanted.span].sampler.as_mut();
                        if let Some(sampler) = sampler.filter(|s| on_track && !s.is_stuck()) {
                            let mut token = (shortlists[row].as_ref())
                                .and_then(|s| sampler.sample_shortlist(s, &mut self.candidates));
                            if token.is_none() {
                                let logits = self.decoder.logits(row..row + 1)?;
                                // One NaN in the hidden state reaches every logit.
                                *is_broken = logits[0].is_nan();
                                token = (!*is_broken)
                                    .then(|| sampler.sample(logits, &mut self.candidates));
                            }
                            sampled.extend(token);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives the draft block its cache rows for all that the trunk now holds, made from the trunk's
    /// true hidden states. This runs even when nothing is drafted, so that any page can be drafted
    /// from later.
    fn catch_up_draft_block(&mut self, step: &[Span], first_rows: &[usize], outcomes: &[Outcome]) {
        self.layout.clear();
        let (mut previous, mut page_ends) = (Vec::new(), Vec::new());
        for ((span, outcome), &first_row) in step.iter().zip(outcomes).zip(first_rows) {
            let accepted = &outcome.drafts[..outcome.accepted_drafts()];
            let end = span.start + span.tokens.len() + accepted.len();
            let row_of = |position: usize| first_row + position - span.start;
            // Drafting has cached the first row already.
            let first = if span.asks_draft_block() { span.start + 1 } else { span.start.max(1) };
            let tokens = span.tokens.iter().chain(accepted).copied();
            self.layout.push(tokens.skip(first - span.start), first, span.pages);
            previous.extend((first - 1..end - 1).map(|before| {
                if before < span.start {
                    Previous::Page(page_at(span, before))
                } else {
                    Previous::Row(row_of(before))
                }
            }));
            let ends_page = |position: &usize| {
                position + 1 == end || (position + 1).is_multiple_of(PAGE_TOKENS)
            };
            page_ends
                .extend((span.start..end).filter(ends_page).map(|p| (row_of(p), page_at(span, p))));
        }
        if !previous.is_empty() {
            self.decoder.fill_draft_cache(&self.layout, &previous);
        }
        self.decoder.keep_hidden(page_ends.into_iter());
    }
}

fn wanted_rows(step: &[Span], first_rows: &[usize]) -> Vec<Wanted> {
    let mut wanted = Vec::new();
    for (index, (span, first_row)) in step.iter().zip(first_rows).enumerate() {
        let mut want =
            |row, purpose| wanted.push(Wanted { row: first_row + row, span: index, purpose });
        if let Some(scoring) = &span.scoring {
            for (row, &target) in (scoring.first_row..).zip(scoring.targets) {
                want(row, Purpose::Score { target, alternatives: scoring.alternatives });
            }
        }
        if span.sampler.is_some() {
            (0..=span.drafts)
                .for_each(|depth| want(span.tokens.len() - 1 + depth, Purpose::Sample { depth }));
        }
    }
    wanted
}
