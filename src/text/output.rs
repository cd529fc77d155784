//! Reads a model's output: detokenises it, ends it at a stop string, and splits off the reasoning.
//!
//! Think tags are recognised by id, so a model that merely spells one out stays where it is. A
//! thought that is never closed remains reasoning.

use std::{collections::VecDeque, mem, sync::Arc};

use super::{Detokenizer, Ending, StopStrings, Tokenizer};
use crate::{token::TokenId, weights::vocabulary::PieceKind};

const OPEN_THOUGHT: &str = "<think>";
const CLOSE_THOUGHT: &str = "</think>";
/// Special tokens that are part of what a model says. The others are left out of its text.
const MARKUP: [&str; 6] = [
    OPEN_THOUGHT,
    CLOSE_THOUGHT,
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Text {
    pub reasoning: String,
    pub content: String,
}

impl Text {
    pub fn append(&mut self, later: &Self) {
        self.reasoning += &later.reasoning;
        self.content += &later.content;
    }
}

/// Where the output stands with regard to reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reasoning {
    /// Tags are text like any other.
    Ignored,
    /// The model may yet open a thought.
    Possible,
    Open,
    Over,
}

impl Reasoning {
    pub fn after_chat_prompt(prompt: &str, ending: Ending) -> Self {
        // Unless a message is being continued, a tag further back is only a user's text.
        let is_open = |(_, rest): (&str, &str)| {
            rest.trim().is_empty() || (ending == Ending::Continue && !rest.contains(CLOSE_THOUGHT))
        };
        if prompt.rsplit_once(OPEN_THOUGHT).is_some_and(is_open) {
            Self::Open
        } else {
            Self::Possible
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Reasoning,
    Content,
    Tag,
}

pub struct OutputReader {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    stops: StopStrings,
    reasoning: Reasoning,
    /// What the text that `stops` holds back is made of, in bytes.
    held_parts: VecDeque<(Part, usize)>,
    /// Whitespace beside a tag belongs to the markup. `space` may yet turn out to be such.
    follows_tag: bool,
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
        reasoning: Reasoning,
    ) -> Self {
        let has_tags =
            [OPEN_THOUGHT, CLOSE_THOUGHT].iter().all(|tag| tokenizer.find(tag).is_some());
        let reasoning = if has_tags { reasoning } else { Reasoning::Ignored };
        Self {
            detokenizer: Detokenizer::after(&tokenizer, prompt),
            tokenizer,
            stops,
            reasoning,
            held_parts: VecDeque::new(),
            follows_tag: reasoning == Reasoning::Open,
            space: String::new(),
            reasoning_tokens: 0,
            chars: 0,
        }
    }

    /// The stop string that ended the text.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stops.matched()
    }

    /// Adds to `out` whatever this token settles.
    pub fn push(&mut self, token: TokenId, out: &mut Text) {
        let tokenizer = Arc::clone(&self.tokenizer);
        let is = |tag: &&str| tokenizer.bytes(token) == tag.as_bytes();
        let is_tag =
            self.reasoning != Reasoning::Ignored && [OPEN_THOUGHT, CLOSE_THOUGHT].iter().any(is);
        let is_hidden = tokenizer.kind(token) == PieceKind::Special && !MARKUP.iter().any(is);
        self.reasoning_tokens += usize::from(self.reasoning == Reasoning::Open);
        if is_tag || is_hidden {
            let broken = self.detokenizer.flush();
            self.feed(self.part(), &broken, out);
        }
        let text = self.detokenizer.push(&tokenizer, token);
        if is_tag {
            self.reasoning = match self.reasoning {
                Reasoning::Possible | Reasoning::Open if is(&OPEN_THOUGHT) => Reasoning::Open,
                _ => Reasoning::Over,
            };
            self.feed(Part::Tag, &text, out);
        } else if !is_hidden {
            if self.reasoning == Reasoning::Possible && !text.trim().is_empty() {
                self.reasoning = Reasoning::Over;
            }
            self.feed(self.part(), &text, out);
        }
    }

    /// Adds to `out` all that was held back.
    pub fn finish(&mut self, out: &mut Text) {
        let broken = self.detokenizer.flush();
        self.feed(self.part(), &broken, out);
        let rest = self.stops.flush();
        self.deliver(&rest, out);
        out.reasoning += &mem::take(&mut self.space);
    }

    fn part(&self) -> Part {
        if self.reasoning == Reasoning::Open { Part::Reasoning } else { Part::Content }
    }

    fn feed(&mut self, part: Part, text: &str, out: &mut Text) {
        self.chars += text.chars().count();
        self.held_parts.push_back((part, text.len()));
        let cleared = self.stops.push(text);
        self.deliver(&cleared, out);
    }

    fn deliver(&mut self, mut cleared: &str, out: &mut Text) {
        while !cleared.is_empty()
            && let Some((part, len)) = self.held_parts.pop_front()
        {
            let (mut text, rest) = cleared.split_at(len.min(cleared.len()));
            if text.len() < len {
                self.held_parts.push_front((part, len - text.len()));
            }
            cleared = rest;
            if self.follows_tag {
                text = text.trim_start();
                self.follows_tag = text.is_empty();
            }
            match part {
                Part::Content => out.content += text,
                Part::Reasoning => {
                    self.space += text;
                    out.reasoning.extend(self.space.drain(..self.space.trim_end().len()));
                }
                Part::Tag => {
                    self.space.clear();
                    self.follows_tag = true;
                }
            }
        }
    }
}
