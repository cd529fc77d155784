//! Reads a model's output: detokenises it, ends it at a stop string, and splits off the reasoning
//! and the tool calls.
//!
//! Tags are recognised by id, so a model that merely spells one out stays where it is. A thought
//! that is never closed remains reasoning.

use std::{collections::VecDeque, mem, sync::Arc};

use super::{
    Detokenizer, Output, Reasoning, Segment, StopStrings, Tokenizer, Toolbox,
    calls::{CALL_TAGS, CallReader},
    thought::{CLOSE_THOUGHT, OPEN_THOUGHT},
};
use crate::{token::TokenId, weights::vocabulary::PieceKind};

/// Special tokens that are part of what a model says. The others are left out of its text.
pub const MARKUP: [&str; 6] = [
    OPEN_THOUGHT,
    CLOSE_THOUGHT,
    CALL_TAGS[0],
    CALL_TAGS[1],
    "<tool_response>",
    "</tool_response>",
];

/// What to look for in an output. By default it is all content.
#[derive(Clone, Default)]
pub struct Reading {
    pub reasoning: Reasoning,
    pub tools: Option<Toolbox>,
    pub lead: Lead,
}

/// What whitespace at the start of an answer belongs to.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Lead {
    /// To the markup after a think tag, and otherwise to the answer.
    #[default]
    Either,
    Markup,
    Answer,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Reasoning,
    Content,
    ThinkTag,
    OpenCall,
    CloseCall,
}

pub struct OutputReader {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    stops: StopStrings,
    reasoning: Reasoning,
    calls: Option<CallReader>,
    tags: Vec<(TokenId, Part)>,
    /// What the text that `stops` holds back is made of, in bytes.
    held_parts: VecDeque<(Part, usize)>,
    /// Whitespace beside a tag belongs to the markup. `space` may yet turn out to be such.
    follows_tag: bool,
    lead: Lead,
    space: String,
    pub reasoning_tokens: usize,
    /// Characters decoded so far.
    pub chars: usize,
}

impl OutputReader {
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        prompt: &[TokenId],
        stops: StopStrings,
        Reading { reasoning, tools, lead }: Reading,
    ) -> Self {
        let think_tags = tokenizer.think_tags().filter(|_| reasoning != Reasoning::Ignored);
        let call_tags = tools.as_ref().and_then(|tools| tools.tag_tokens);
        let tags = (think_tags.into_iter().flatten().zip([Part::ThinkTag; 2]))
            .chain(call_tags.into_iter().flatten().zip([Part::OpenCall, Part::CloseCall]));
        Self {
            detokenizer: if lead == Lead::Answer {
                Detokenizer::verbatim()
            } else {
                Detokenizer::after(&tokenizer, prompt)
            },
            tokenizer,
            stops,
            reasoning,
            calls: tools.map(CallReader::new),
            tags: tags.collect(),
            held_parts: VecDeque::new(),
            lead,
            follows_tag: lead == Lead::Markup || reasoning == Reasoning::Open,
            space: String::new(),
            reasoning_tokens: 0,
            chars: 0,
        }
    }

    /// The stop string that ended the text.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stops.matched()
    }

    /// Whether the rest of the output is not wanted: after a stop string, or the one call allowed.
    pub fn is_over(&self) -> bool {
        self.stopped_by().is_some() || self.calls.as_ref().is_some_and(CallReader::is_over)
    }

    pub fn has_whole_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(CallReader::has_whole_calls)
    }

    /// Adds to `out` whatever this token settles.
    pub fn push(&mut self, token: TokenId, out: &mut Output) {
        let tokenizer = Arc::clone(&self.tokenizer);
        let is = |tag: &&str| tokenizer.bytes(token) == tag.as_bytes();
        let tag = self.tags.iter().find(|(tag, _)| *tag == token).map(|&(_, part)| part);
        let is_hidden = tokenizer.kind(token) == PieceKind::Special && !MARKUP.iter().any(is);
        self.reasoning_tokens += usize::from(self.reasoning == Reasoning::Open);
        if tag.is_some() || is_hidden {
            let broken = self.detokenizer.flush();
            self.feed(self.part(), &broken, out);
        }
        let text = self.detokenizer.push(&tokenizer, token);
        if let Some(tag) = tag {
            // A model that makes a call has stopped thinking, even if it forgot to say so.
            self.reasoning = match self.reasoning {
                Reasoning::Possible | Reasoning::Open if is(&OPEN_THOUGHT) => Reasoning::Open,
                unchanged if tag == Part::CloseCall => unchanged,
                _ => Reasoning::Over,
            };
            self.feed(tag, &text, out);
        } else if !is_hidden {
            if self.reasoning == Reasoning::Possible && !text.trim().is_empty() {
                self.reasoning = Reasoning::Over;
            }
            self.feed(self.part(), &text, out);
        }
    }

    /// Adds to `out` all that was held back. A call that `was_cut` by a limit is left unfinished.
    pub fn finish(&mut self, was_cut: bool, out: &mut Output) {
        let broken = self.detokenizer.flush();
        self.feed(self.part(), &broken, out);
        let rest = self.stops.flush();
        self.deliver(&rest, out);
        out.push(Segment::Reasoning(mem::take(&mut self.space)));
        if let Some(calls) = &mut self.calls {
            out.append(calls.finish(was_cut));
        }
    }

    fn part(&self) -> Part {
        if self.reasoning == Reasoning::Open { Part::Reasoning } else { Part::Content }
    }

    fn feed(&mut self, part: Part, text: &str, out: &mut Output) {
        self.chars += text.chars().count();
        self.held_parts.push_back((part, text.len()));
        let cleared = self.stops.push(text);
        self.deliver(&cleared, out);
    }

    fn deliver(&mut self, mut cleared: &str, out: &mut Output) {
        while !cleared.is_empty()
            && let Some((part, len)) = self.held_parts.pop_front()
        {
            let (mut text, rest) = cleared.split_at(len.min(cleared.len()));
            let is_whole = text.len() == len;
            if !is_whole {
                self.held_parts.push_front((part, len - text.len()));
            }
            cleared = rest;
            if self.follows_tag {
                text = text.trim_start();
                self.follows_tag = text.is_empty();
            }
            match (part, &mut self.calls) {
                (Part::Reasoning, _) => {
                    self.space += text;
                    let settled = self.space.drain(..self.space.trim_end().len());
                    out.push(Segment::Reasoning(settled.collect()));
                }
                (Part::ThinkTag, Some(calls)) if calls.is_in_string() => {
                    out.append(calls.read(text))
                }
                (Part::ThinkTag, _) => {
                    self.space.clear();
                    self.follows_tag = self.lead != Lead::Answer || text == OPEN_THOUGHT;
                }
                (Part::Content, Some(calls)) => out.append(calls.read(text)),
                (Part::Content, None) => out.push(Segment::Content(text.to_owned())),
                (Part::OpenCall | Part::CloseCall, Some(calls)) if is_whole => {
                    self.space.clear();
                    out.append(calls.read_tag(part == Part::OpenCall));
                }
                (Part::OpenCall | Part::CloseCall, _) => {}
            }
        }
    }
}
