//! Drafts tokens with a model's MTP heads, and keeps their KV cache filled as far as the trunk's.
//!
//! Before the trunk's pass, `propose` runs the heads once for each draft. After sampling, `observe`
//! gives them KV rows for all the positions that the trunk has accepted, made from the trunk's true
//! hidden states. It does so even when nothing is drafted, so that drafting can start from any page.

use std::{mem, ops::Range};

use anyhow::Result;

use super::step::{Drafts, Outcome, Span};
use crate::{
    backend::{Backend, PAGE_TOKENS},
    model::{Decoder, DraftedRows, HostBatch, MtpOutput, PageId, Previous},
    token::TokenId,
};

pub const BACKLOG_ROWS: usize = 32;

pub struct MtpDrafter<B: Backend> {
    is_chained: bool,
    /// One for each head.
    outputs: Vec<MtpOutput<B>>,
    /// The hidden states that a head is about to read.
    inputs: B::Buffer,
    /// The step's drafts, in the order in which they are made.
    drafts: B::Index,
    /// Rows that are not yet in the MTP head's KV cache. Only a *lone* head (one that is not part of a
    /// chain) has a backlog. Storing one row reads as many weights as storing many, so rows are
    /// collected here. They are stored before the head next attends, and before another row goes to the
    /// same place in the KV cache.
    backlog: HostBatch,
    /// The hidden state before each row of the backlog. `[BACKLOG_ROWS, hidden]`
    backlog_inputs: B::Buffer,
}

impl<B: Backend> MtpDrafter<B> {
    /// `None` if no MTP head is loaded.
    pub fn new(decoder: &mut Decoder<B>) -> Option<Self> {
        (decoder.mtp_heads() > 0).then(|| Self {
            is_chained: decoder.config.is_mtp_chained,
            outputs: (0..decoder.mtp_heads()).map(|head| decoder.mtp(head).new_output()).collect(),
            inputs: decoder.hidden_states(0),
            drafts: decoder.mtp(0).new_drafts(),
            backlog: HostBatch::default(),
            backlog_inputs: decoder.hidden_states(BACKLOG_ROWS),
        })
    }

    /// Adds to each outcome the MTP drafts that its span asks for. A lone head runs one row for each
    /// draft, fed with its own previous output. In a chain, head `h` makes draft `h`. Its KV cache
    /// lacks the earlier drafts, so it runs a row for each of those too.
    ///
    /// Each draft is chosen and embedded on the device, so the host waits only once, for all of them.
    pub fn propose(
        &mut self,
        decoder: &mut Decoder<B>,
        step: &[Span],
        outcomes: &mut [Outcome],
    ) -> Result<()> {
        let asking = (0..step.len()).filter(|&i| asks_mtp(&step[i]));
        let mut drafting = Vec::from_iter(asking.map(|i| (i, SpanRows::default())));
        if drafting.is_empty() {
            return Ok(());
        }
        self.store_backlog(decoder)?;
        let count = drafting.iter().map(|&(i, _)| step[i].drafts.count()).sum();
        decoder.mtp(0).start_drafts(&mut self.drafts, count);
        // For each span, the places of its drafts in `self.drafts`.
        let (mut places, mut made) = (vec![Vec::new(); step.len()], 0);
        for depth in 0.. {
            drafting.retain(|&(i, _)| depth < step[i].drafts.count());
            if drafting.is_empty() {
                break;
            }
            let head = if self.is_chained { depth } else { 0 };
            let (mut rows, mut drafted) = (HeadRows::default(), Vec::new());
            for (i, span_rows) in &mut drafting {
                let (span, last) = (&step[*i], step[*i].start + depth);
                let first = if self.is_chained { span.start.max(head + 1) } else { last };
                let stand_ins = vec![TokenId(0); depth];
                rows.push(span, &stand_ins, first..last + 1, span_rows);
                let own = places[*i].iter().zip(span.start + 1..).filter(|&(_, p)| p >= first);
                drafted.extend(own.map(|(&place, position)| (place, span_rows.row_of(position))));
            }
            let mut mtp = decoder.mtp(head);
            let states = states_for(head, &self.outputs[0].normed, &self.outputs);
            mtp.gather(&rows.previous, states, &mut self.inputs);
            let drafted = DraftedRows { tokens: &self.drafts, places: &drafted };
            mtp.forward(&rows.batch, Some(drafted), &self.inputs, &mut self.outputs[head])?;

            let last_rows = drafting.iter().map(|(_, rows)| rows.row_of(rows.positions.end - 1));
            mtp.logits(&self.outputs[head], last_rows, false).choose_best(&mut self.drafts, made);
            for &(i, _) in &drafting {
                places[i].push(made);
                made += 1;
            }
        }
        let tokens = decoder.mtp(0).read_drafts(&mut self.drafts)?;
        for (outcome, places) in outcomes.iter_mut().zip(places) {
            outcome.drafts.extend(places.into_iter().map(|place| TokenId(tokens[place])));
        }
        Ok(())
    }

    /// Fills the heads' KV caches for the accepted positions. `hidden` is the trunk's output, in which
    /// span `i` starts at row `first_rows[i]`.
    pub fn observe(
        &mut self,
        decoder: &mut Decoder<B>,
        step: &[Span],
        outcomes: &[Outcome],
        hidden: &B::Buffer,
        first_rows: &[usize],
    ) -> Result<()> {
        let in_trunk = |((span, outcome), &first_row): ((&Span, &Outcome), _)| SpanRows {
            first_row,
            positions: span.start..span.start + span.tokens.len() + outcome.accepted_drafts(),
        };
        let mut accepted = Vec::from_iter(step.iter().zip(outcomes).zip(first_rows).map(in_trunk));
        for head in 0..self.outputs.len() {
            let (mut rows, mut page_ends) = (HeadRows::default(), Vec::new());
            for ((span, outcome), span_rows) in step.iter().zip(outcomes).zip(&mut accepted) {
                page_ends.extend(span_rows.page_ends(span));
                // `propose` has stored the span's first row, so a lone head skips it. A chain runs it
                // again, because the next head reads that row's output.
                let first = span.start + usize::from(asks_mtp(span) && !self.is_chained);
                let end = span_rows.positions.end;
                rows.push(span, &outcome.drafts, first.max(head + 1).min(end)..end, span_rows);
            }
            // A span's first row reads the hidden state that its page has kept, so `keep_in_pages` must
            // overwrite that state only after the gather.
            if !rows.previous.is_empty() && self.is_chained {
                let mut mtp = decoder.mtp(head);
                mtp.gather(
                    &rows.previous,
                    states_for(head, hidden, &self.outputs),
                    &mut self.inputs,
                );
                mtp.forward(&rows.batch, None, &self.inputs, &mut self.outputs[head])?;
            } else if !rows.previous.is_empty() {
                self.store_in_lone_head(decoder, &rows, hidden)?;
            }
            decoder.mtp(head).keep_in_pages(states_for(head, hidden, &self.outputs), &page_ends);
        }
        Ok(())
    }

    fn store_in_lone_head(
        &mut self,
        decoder: &mut Decoder<B>,
        rows: &HeadRows,
        hidden: &B::Buffer,
    ) -> Result<()> {
        if self.backlog.rows() + rows.batch.rows() > BACKLOG_ROWS
            || self.backlog.overlaps(&rows.batch)
        {
            self.store_backlog(decoder)?;
        }
        let mut mtp = decoder.mtp(0);
        if rows.batch.rows() > BACKLOG_ROWS {
            mtp.gather(&rows.previous, hidden, &mut self.inputs);
            mtp.store(&rows.batch, &self.inputs, &mut self.outputs[0])?;
        } else {
            mtp.gather_at(self.backlog.rows(), &rows.previous, hidden, &mut self.backlog_inputs);
            self.backlog.append(&rows.batch);
        }
        Ok(())
    }

    pub fn store_backlog(&mut self, decoder: &mut Decoder<B>) -> Result<()> {
        let backlog = mem::take(&mut self.backlog);
        if backlog.rows() > 0 {
            let (mut mtp, previous) =
                (decoder.mtp(0), Vec::from_iter((0..backlog.rows()).map(Previous::Row)));
            mtp.gather(&previous, &self.backlog_inputs, &mut self.inputs);
            mtp.store(&backlog, &self.inputs, &mut self.outputs[0])?;
        }
        Ok(())
    }
}

/// The hidden states that `head` reads: `first` for the first head, and else the head before's output.
fn states_for<'a, B: Backend>(
    head: usize,
    first: &'a B::Buffer,
    outputs: &'a [MtpOutput<B>],
) -> &'a B::Buffer {
    head.checked_sub(1).map_or(first, |before| outputs[before].unnormed())
}

/// Where consecutive positions of one span lie in a buffer of hidden states.
#[derive(Default)]
struct SpanRows {
    first_row: usize,
    positions: Range<usize>,
}

impl SpanRows {
    fn row_of(&self, position: usize) -> usize {
        self.first_row + position - self.positions.start
    }

    /// For each page that `positions` touches, the buffer row of the last position in that page.
    fn page_ends(&self, span: &Span) -> impl Iterator<Item = (usize, PageId)> {
        let is_last =
            |p: &usize| p + 1 == self.positions.end || (p + 1).is_multiple_of(PAGE_TOKENS);
        self.positions.clone().filter(is_last).map(|p| (self.row_of(p), page_at(span, p)))
    }
}

/// The rows of one pass through a head.
#[derive(Default)]
struct HeadRows {
    batch: HostBatch,
    previous: Vec<Previous>,
}

impl HeadRows {
    /// Adds `positions` of a span. `span_rows` says where the span lies in the head's input, and is
    /// changed to say where it will lie in the head's output.
    fn push(
        &mut self,
        span: &Span,
        drafts: &[TokenId],
        positions: Range<usize>,
        span_rows: &mut SpanRows,
    ) {
        self.previous.extend(positions.clone().map(|position| {
            if position == span.start {
                Previous::Page(page_at(span, position - 1))
            } else {
                Previous::Row(span_rows.row_of(position - 1))
            }
        }));
        let tokens = span.tokens.iter().chain(drafts).copied();
        let tokens = tokens.skip(positions.start - span.start).take(positions.len());
        *span_rows = SpanRows { first_row: self.batch.rows(), positions: positions.clone() };
        self.batch.push(tokens, positions.start, span.kv.pages, span.kv.ring);
    }
}

fn page_at(span: &Span, position: usize) -> PageId {
    span.kv.pages[position / PAGE_TOKENS]
}

fn asks_mtp(span: &Span) -> bool {
    matches!(span.drafts, Drafts::ByModel(1..))
}
