//! Turns generated tokens into reasoning, content and tool calls, as they come. The tokens are
//! detokenised and then pass three stages: the reasoning is split off, tool calls are found in the
//! rest, and the remaining content ends at a stop string.
//!
//! Nothing that the model says is lost. A tag is markup only where the model's format puts one, and
//! is text anywhere else. If the vocabulary has a token for a tag, only that token can be markup,
//! and the same characters in other tokens are text.

use std::sync::Arc;

use super::{
    calls::{CallReader, Toolbox},
    detokenizer::Detokenizer,
    lines::LineLimits,
    reasoning::Reasoning,
    reasoning_reader::{Lead, OutputPart, ReasoningReader},
    segments::{MARKUP, Output, Segment, Tag, TokenText},
    stops::StopStrings,
    tokenizer::Tokenizer,
};
use crate::{token::TokenId, weights::vocabulary::PieceKind};

/// What to look for in an output. By default it is all content.
#[derive(Clone, Default)]
pub struct Reading {
    pub reasoning: Reasoning,
    /// Leaves the reasoning in the content, with its tags.
    pub inlines_reasoning: bool,
    pub tools: Option<Toolbox>,
    pub lead: Lead,
}

pub struct OutputReader {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    /// The tokens of the think tags and call tags, as far as the vocabulary has them.
    tags: Vec<(TokenId, Tag)>,
    shows_control_tokens: bool,
    reasoning: ReasoningReader,
    calls: Option<CallReader>,
    lines: LineLimits,
    stops: StopStrings,
    /// The stop token that ended the output, and its text.
    stop_token: Option<(TokenId, String)>,
    begun_calls: usize,
    ended_calls: usize,
    pub reasoning_tokens: usize,
    /// Characters decoded so far.
    pub chars: usize,
}

impl OutputReader {
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        prompt: &[TokenId],
        stops: StopStrings,
        reading: Reading,
    ) -> Self {
        let think_tags = tokenizer.think_tags().into_iter().flatten();
        let call_tags = reading.tools.iter().filter_map(|tools| tools.tag_tokens).flatten();
        let tags = (think_tags.zip([Tag::OpenReasoning, Tag::CloseReasoning]))
            .chain(call_tags.zip([Tag::OpenCall, Tag::CloseCall]));
        let spells_think_tags = tokenizer.think_tags().is_none();
        Self {
            detokenizer: if reading.lead == Lead::Answer {
                Detokenizer::verbatim()
            } else {
                Detokenizer::after(&tokenizer, prompt)
            },
            tokenizer,
            tags: tags.collect(),
            shows_control_tokens: false,
            reasoning: ReasoningReader::new(
                reading.reasoning,
                reading.inlines_reasoning,
                reading.lead,
                reading.tools.clone(),
            )
            .with_spelled_tags(spells_think_tags),
            calls: reading.tools.map(CallReader::new),
            lines: LineLimits::default(),
            stops,
            stop_token: None,
            begun_calls: 0,
            ended_calls: 0,
            reasoning_tokens: 0,
            chars: 0,
        }
    }

    /// Makes control tokens, such as role markers, appear as text. By default they are hidden,
    /// except within a string of a call's arguments.
    pub fn showing_control_tokens(self, shows_control_tokens: bool) -> Self {
        Self { shows_control_tokens, ..self }
    }

    pub fn with_line_limits(self, lines: LineLimits) -> Self {
        Self { lines, ..self }
    }

    pub fn has_met_line_limit(&self) -> bool {
        self.lines.has_stopped()
    }

    /// The request's stop string that ended the text.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stops.matched()
    }

    /// Whether generation should stop: after a stop string, at a limit on lines, or after a call if only one is allowed.
    pub fn is_over(&self) -> bool {
        self.stops.has_stopped()
            || self.lines.has_stopped()
            || self.calls.as_ref().is_some_and(CallReader::is_over)
    }

    /// Whether there is at least one call, and none was cut off.
    pub fn has_whole_calls(&self) -> bool {
        self.begun_calls > 0 && self.begun_calls == self.ended_calls
    }

    /// Whether the latest token belongs to the reasoning, or to the tags and whitespace around it.
    pub fn is_in_reasoning(&self) -> bool {
        let starts_answer = !self.reasoning.is_open() && self.detokenizer.is_inside_character();
        self.reasoning.is_in_reasoning() && !starts_answer
    }

    /// Reads one token, and adds to `out` the text that no later token can reinterpret.
    pub fn push(&mut self, token: TokenId, out: &mut Output) {
        let tokenizer = Arc::clone(&self.tokenizer);
        let is_control = !self.shows_control_tokens
            && tokenizer.kind(token) == PieceKind::Special
            && !MARKUP.iter().any(|tag| tokenizer.bytes(token) == tag.as_bytes());
        let tag = self.tags.iter().find(|(tag, _)| *tag == token).map(|&(_, tag)| tag);
        let tag = tag.or(is_control.then_some(Tag::Control));
        self.reasoning_tokens += usize::from(self.reasoning.is_open());
        self.stops.count_token();
        if tag.is_some() {
            self.flush_broken_character(out);
        }
        let text = self.detokenizer.push(&tokenizer, token);
        let is_in_text = !self.reasoning.is_open() && self.begun_calls == self.ended_calls;
        if tag == Some(Tag::Control) && is_in_text {
            out.push(Segment::Content(self.stops.push_hidden(&text)));
        }
        self.read(TokenText { tag, text }, out);
    }

    /// Takes the token at which the engine has stopped. `finish` must follow.
    pub fn push_stop_token(&mut self, token: TokenId) {
        let text = String::from_utf8_lossy(self.tokenizer.bytes(token));
        self.stop_token = Some((token, text.into_owned()));
    }

    /// Ends the output, and adds to `out` all that was held back. `was_cut` says that a limit ended
    /// it, in which case an open call is left unfinished.
    pub fn finish(&mut self, was_cut: bool, out: &mut Output) {
        self.flush_broken_character(out);
        self.reasoning.finish(was_cut).into_iter().for_each(|part| self.route(part, out));
        if let Some(rest) = self.calls.as_mut().map(|calls| calls.finish(was_cut)) {
            rest.into_iter().for_each(|segment| self.deliver(segment, out));
        }
        out.push(Segment::Content(self.stops.flush()));
        let shown = self.stop_token.take().and_then(|(token, text)| self.stops.end_at(token, text));
        let is_reasoning = self.reasoning.is_open() && self.reasoning.is_in_reasoning();
        let segment = if is_reasoning { Segment::Reasoning } else { Segment::Content };
        out.push(segment(shown.unwrap_or_default()));
    }

    fn flush_broken_character(&mut self, out: &mut Output) {
        let text = self.detokenizer.flush();
        if !text.is_empty() {
            self.read(TokenText { tag: None, text }, out);
        }
    }

    fn read(&mut self, piece: TokenText, out: &mut Output) {
        self.chars += piece.visible_text().chars().count();
        self.reasoning.read(piece).into_iter().for_each(|part| self.route(part, out));
    }

    fn route(&mut self, part: OutputPart, out: &mut Output) {
        match (part, &mut self.calls) {
            (OutputPart::Reasoning(segment), _) => out.push(segment),
            (OutputPart::Answer(piece), Some(calls)) => {
                calls.read_piece(&piece).into_iter().for_each(|found| self.deliver(found, out));
            }
            (OutputPart::Answer(piece), None) => {
                self.deliver(Segment::Content(piece.visible_text().to_owned()), out);
            }
        }
    }

    /// Stop strings apply to the answer's text, and neither to the reasoning nor to a call.
    fn deliver(&mut self, segment: Segment, out: &mut Output) {
        match segment {
            _ if self.stops.has_stopped() => {}
            Segment::Content(text) => {
                out.push(Segment::Content(self.stops.push(self.lines.push(&text))))
            }
            of_call => {
                self.begun_calls += usize::from(matches!(of_call, Segment::Call { .. }));
                self.ended_calls += usize::from(of_call == Segment::CallEnd);
                out.push(Segment::Content(self.stops.flush()));
                out.push(of_call);
            }
        }
    }
}
