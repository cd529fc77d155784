//! Splits the reasoning from the answer.
//!
//! `<think>` is markup only at the start of the output. `</think>` is markup only there, or where
//! it closes open reasoning. Whitespace next to these tags is dropped with them.
//!
//! Reasoning that is never closed remains reasoning, with one exception: a model sometimes goes
//! from its reasoning straight to its tool calls. So text in open reasoning is held back while it
//! parses as calls. If the output ends there, the calls are real. If anything else follows, they
//! were only mentioned, and are released as reasoning.

use std::mem;

use super::{
    calls::{CallReader, Toolbox},
    reasoning::Reasoning,
    segments::{CLOSE_REASONING, OPEN_REASONING, Output, Segment, Tag, TokenText},
};

/// Whether whitespace at the start of the answer is dropped as markup, or kept as part of the
/// answer.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Lead {
    /// Dropped after a think tag, and otherwise kept.
    #[default]
    Either,
    /// Always dropped.
    Markup,
    /// Always kept, for a grammar whose text may start with whitespace.
    Answer,
}

pub enum OutputPart {
    /// Reasoning, which needs no more parsing.
    Reasoning(Segment),
    /// Still to be searched for calls and stop strings.
    Answer(TokenText),
}

pub struct ReasoningReader {
    state: Reasoning,
    /// If the vocabulary has no tokens for the think tags: the text that may be the start of one.
    spelled: Option<String>,
    is_inlined: bool,
    lead: Lead,
    tools: Option<Toolbox>,
    /// Whether the output has been only whitespace so far.
    is_at_start: bool,
    /// Whether only whitespace has come since a think tag, in which case it is dropped.
    follows_tag: bool,
    /// Whitespace that is held back, because it is dropped if a think tag comes next.
    space: String,
    trailing: Option<TrailingCalls>,
    /// True from the start of the reasoning until the first text of the answer.
    is_in_reasoning: bool,
    ready: Vec<OutputPart>,
}

/// The latest tokens of open reasoning, for as long as they parse as nothing but tool calls.
struct TrailingCalls {
    reader: CallReader,
    pieces: Vec<TokenText>,
    found: Output,
}

impl TrailingCalls {
    fn new(tools: &Toolbox) -> Self {
        // Parallel calls are allowed here, or the reader would stop at the first and miss any text
        // after it.
        let reader = CallReader::new(Toolbox { allows_parallel: true, ..tools.clone() });
        Self { reader, pieces: Vec::new(), found: Output::default() }
    }

    /// Returns whether the text still parses as calls. If not, `piece` is not kept.
    fn push(&mut self, piece: &TokenText) -> bool {
        let found = self.reader.read_piece(piece);
        let fits = found.content().is_empty();
        self.found.append(found);
        self.pieces.extend(fits.then(|| piece.clone()));
        fits
    }

    fn ends_with_whole_call(&mut self) -> bool {
        self.found.append(self.reader.finish(false));
        self.found.content().is_empty() && self.found.segments().last() == Some(&Segment::CallEnd)
    }
}

impl ReasoningReader {
    pub fn new(reasoning: Reasoning, is_inlined: bool, lead: Lead, tools: Option<Toolbox>) -> Self {
        let is_open = reasoning == Reasoning::Open;
        Self {
            state: reasoning,
            spelled: None,
            is_inlined,
            lead,
            tools,
            is_at_start: reasoning != Reasoning::Ignored,
            follows_tag: if is_open { !is_inlined } else { lead == Lead::Markup },
            space: String::new(),
            trailing: None,
            is_in_reasoning: is_open,
            ready: Vec::new(),
        }
    }

    /// Looks for the think tags in the text, for a vocabulary that has no tokens for them.
    pub fn with_spelled_tags(self, are_spelled: bool) -> Self {
        Self { spelled: are_spelled.then(String::new), ..self }
    }

    pub fn is_open(&self) -> bool {
        self.state == Reasoning::Open
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.is_in_reasoning && !self.is_inlined
    }

    pub fn read(&mut self, piece: TokenText) -> Vec<OutputPart> {
        match self.spelled.as_mut().filter(|_| piece.tag.is_none()).map(mem::take) {
            Some(held) => self.read_spelled(&(held + &piece.text)),
            None => {
                self.give_up_spelling();
                self.read_piece(piece);
            }
        }
        mem::take(&mut self.ready)
    }

    /// Cuts `text` into pieces, in which each think tag that may be markup is a piece of its own.
    fn read_spelled(&mut self, mut text: &str) {
        let tags = [(OPEN_REASONING, Tag::OpenReasoning), (CLOSE_REASONING, Tag::CloseReasoning)];
        while !text.is_empty() {
            let (length, tag) = match tags.iter().find(|(tag, _)| text.starts_with(tag)) {
                _ if !self.is_at_start && !self.is_open() => (text.len(), None),
                Some(&(spelling, tag)) => (spelling.len(), Some(tag)),
                None if tags.iter().any(|(tag, _)| tag.starts_with(text)) => {
                    self.spelled = Some(text.to_owned());
                    return;
                }
                None => {
                    let next_bracket = text.match_indices('<').find(|&(at, _)| at > 0);
                    (next_bracket.map_or(text.len(), |(at, _)| at), None)
                }
            };
            self.read_piece(TokenText { tag, text: text[..length].to_owned() });
            text = &text[length..];
        }
    }

    /// Reads the start of a tag that was never finished as ordinary text.
    fn give_up_spelling(&mut self) {
        if let Some(text) = self.spelled.as_mut().map(mem::take).filter(|text| !text.is_empty()) {
            self.read_piece(TokenText { tag: None, text });
        }
    }

    fn read_piece(&mut self, piece: TokenText) {
        let is_blank = piece.visible_text().trim().is_empty();
        match (piece.tag, self.state) {
            (Some(Tag::OpenReasoning), Reasoning::Possible | Reasoning::Open)
                if self.is_at_start =>
            {
                self.pass_tag(piece.text, Reasoning::Open);
            }
            (Some(Tag::CloseReasoning), _) if self.is_open() || self.is_at_start => {
                self.give_up_trailing();
                self.pass_tag(piece.text, Reasoning::Over);
            }
            (_, Reasoning::Open) => self.read_in_reasoning(piece),
            _ if self.is_at_start && is_blank => self.space += piece.visible_text(),
            _ => {
                self.answer_with_space();
                self.answer(piece);
            }
        }
        self.is_at_start &= is_blank;
    }

    pub fn finish(&mut self, was_cut: bool) -> Vec<OutputPart> {
        self.give_up_spelling();
        if let Some(trailing) =
            self.trailing.take_if(|trailing| !was_cut && trailing.ends_with_whole_call())
        {
            self.ready.extend(trailing.pieces.into_iter().map(OutputPart::Answer));
        } else if self.is_open() {
            self.give_up_trailing();
            self.send_reasoning(self.space.len());
        } else {
            self.answer_with_space();
        }
        mem::take(&mut self.ready)
    }

    fn pass_tag(&mut self, tag: String, state: Reasoning) {
        if self.is_inlined {
            self.space += &tag;
            self.send_reasoning(self.space.len());
        }
        self.space.clear();
        (self.state, self.is_in_reasoning) = (state, true);
        self.follows_tag = !self.is_inlined && (self.is_open() || self.lead != Lead::Answer);
    }

    fn read_in_reasoning(&mut self, piece: TokenText) {
        if self.trailing.as_mut().is_some_and(|trailing| trailing.push(&piece)) {
            return;
        }
        self.give_up_trailing();
        match self.tools.as_ref().filter(|_| piece.tag == Some(Tag::OpenCall)) {
            Some(tools) => _ = self.trailing.insert(TrailingCalls::new(tools)).push(&piece),
            None => self.push_reasoning(piece.visible_text()),
        }
    }

    /// Releases the held calls as reasoning.
    fn give_up_trailing(&mut self) {
        let pieces = self.trailing.take().map(|trailing| trailing.pieces).unwrap_or_default();
        pieces.iter().for_each(|piece| self.push_reasoning(piece.visible_text()));
    }

    fn push_reasoning(&mut self, text: &str) {
        let text = self.without_markup_space(text);
        self.space += text;
        self.send_reasoning(if self.is_inlined {
            self.space.len()
        } else {
            self.space.trim_end().len()
        });
    }

    fn send_reasoning(&mut self, bytes: usize) {
        let segment = if self.is_inlined { Segment::Content } else { Segment::Reasoning };
        self.ready.push(OutputPart::Reasoning(segment(self.space.drain(..bytes).collect())));
    }

    /// Passes the output's leading whitespace to the answer, once it is clear that no think tag
    /// follows.
    fn answer_with_space(&mut self) {
        if !self.space.is_empty() {
            let text = mem::take(&mut self.space);
            self.answer(TokenText { tag: None, text });
        }
    }

    fn answer(&mut self, piece: TokenText) {
        if self.follows_tag && piece.tag == Some(Tag::Control) {
            return;
        }
        let text = self.without_markup_space(&piece.text).to_owned();
        self.is_in_reasoning &= self.follows_tag;
        self.ready.push(OutputPart::Answer(TokenText { text, ..piece }));
    }

    fn without_markup_space<'a>(&mut self, text: &'a str) -> &'a str {
        let text = if self.follows_tag { text.trim_start() } else { text };
        self.follows_tag &= text.is_empty();
        text
    }
}
