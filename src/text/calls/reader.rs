//! Finds the calls in an answer, and leaves the rest as content.

use std::mem;

use super::{Body, Format, Toolbox, Writer};
use crate::text::{Output, Segment};

pub struct CallReader {
    format: &'static dyn Format,
    spells_tags: bool,
    allows_parallel: bool,
    writer: Writer,
    open: Option<OpenCall>,
    /// What may be the start of a spelled tag.
    held: String,
    /// A closing tag's token in a string, and the whitespace after it. It ends the call only if
    /// nothing else follows.
    doubtful_end: String,
    /// Whitespace beside a call belongs to the markup. `space` may yet turn out to be such.
    space: String,
    follows_call: bool,
}

struct OpenCall {
    body: Box<dyn Body>,
    calls_before: usize,
    /// All of it until it names a tool, since until then it may turn out to be content.
    text: String,
}

impl CallReader {
    pub fn new(Toolbox { tools, allows_parallel, format, tag_tokens }: Toolbox) -> Self {
        Self {
            format,
            spells_tags: tag_tokens.is_none(),
            allows_parallel,
            writer: Writer::new(tools),
            open: None,
            held: String::new(),
            doubtful_end: String::new(),
            space: String::new(),
            follows_call: false,
        }
    }

    fn count(&self) -> usize {
        self.writer.calls
    }

    /// Whether there are calls, and none was broken off.
    pub fn has_whole_calls(&self) -> bool {
        self.count() > 0 && self.count() == self.writer.ended_calls
    }

    /// Whether a tag here is only text.
    pub fn is_in_string(&self) -> bool {
        self.open.as_ref().is_some_and(|call| call.body.is_in_string())
    }

    pub fn is_over(&self) -> bool {
        !self.allows_parallel && self.writer.calls > 0 && !self.writer.is_in_call
    }

    pub fn read(&mut self, text: &str) -> Output {
        let [open, close] = self.format.tags();
        for c in text.chars() {
            if !self.doubtful_end.is_empty() && c.is_whitespace() {
                self.doubtful_end.push(c);
                continue;
            }
            self.take_doubtful_end_as_text();
            self.held.push(c);
            while !self.held.is_empty() && !self.may_be_tag() {
                let first = self.held.remove(0);
                self.take(first);
            }
            if self.held == open || self.held == close {
                let opens = mem::take(&mut self.held) == open;
                self.take_tag(opens);
            }
        }
        mem::take(&mut self.writer.out)
    }

    /// For a tag that is a token.
    pub fn read_tag(&mut self, opens: bool) -> Output {
        let [open, close] = self.format.tags();
        self.take_doubtful_end_as_text();
        match (self.is_in_string(), opens) {
            (true, true) => return self.read(open),
            (true, false) => self.doubtful_end += close,
            (false, _) => self.take_tag(opens),
        }
        mem::take(&mut self.writer.out)
    }

    fn take_doubtful_end_as_text(&mut self) {
        mem::take(&mut self.doubtful_end).chars().for_each(|c| self.take(c));
    }

    pub fn finish(&mut self, was_cut: bool) -> Output {
        // In a call, what is held is the start of the closing tag.
        if self.open.is_none() {
            mem::take(&mut self.held).chars().for_each(|c| self.take(c));
        }
        if !was_cut {
            self.close(!self.doubtful_end.is_empty());
        }
        if self.open.is_none() {
            self.writer.out.push(Segment::Content(mem::take(&mut self.space)));
        }
        mem::take(&mut self.writer.out)
    }

    fn may_be_tag(&self) -> bool {
        let [open, close] = self.format.tags().map(|tag| tag.starts_with(&self.held));
        self.spells_tags
            && !self.is_in_string()
            && (open || close && (self.open.is_some() || self.count() > 0))
    }

    fn take(&mut self, c: char) {
        if self.is_over() {
            return;
        }
        let Some(call) = &mut self.open else { return self.say(c) };
        let fits = call.body.push(c, &mut self.writer);
        if self.writer.calls > call.calls_before {
            call.text.clear();
            self.space.clear();
            self.follows_call = true;
        } else if fits {
            call.text.push(c);
        }
        if !fits {
            self.abandon();
            self.say(c);
        }
    }

    fn take_tag(&mut self, opens: bool) {
        let was_no_call = self.close(true);
        if opens && !self.is_over() {
            let text = if self.spells_tags { self.format.tags()[0] } else { "" }.to_owned();
            self.open =
                Some(OpenCall { body: self.format.body(), calls_before: self.count(), text });
        } else if !opens && was_no_call && self.spells_tags {
            self.format.tags()[1].chars().for_each(|c| self.say(c));
        }
    }

    /// Returns whether an open body has turned out to be content.
    fn close(&mut self, has_tag: bool) -> bool {
        let Some(call) = &mut self.open else { return false };
        call.body.close(has_tag, &mut self.writer);
        let is_call = self.writer.calls > call.calls_before;
        if is_call {
            self.space.clear();
            (self.open, self.follows_call) = (None, true);
        }
        self.abandon();
        !is_call
    }

    fn abandon(&mut self) {
        let text = self.open.take().map(|call| call.text).unwrap_or_default();
        text.chars().for_each(|c| self.say(c));
    }

    fn say(&mut self, c: char) {
        if !c.is_whitespace() {
            self.follows_call = false;
            self.space.push(c);
            self.writer.out.push(Segment::Content(mem::take(&mut self.space)));
        } else if !self.follows_call {
            self.space.push(c);
        }
    }
}
