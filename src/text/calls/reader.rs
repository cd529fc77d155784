//! Finds the calls in an answer, and leaves the rest as content.
//!
//! An opening tag starts a body, whose text is held back until it names a tool. If it never does,
//! as in "write <tool_call> to call", the tag and the text become content after all.

use std::mem;

use super::{
    format::{CallBody, CallFormat, Closing},
    toolbox::Toolbox,
    writer::CallWriter,
};
use crate::text::segments::{Output, Segment, Tag, TokenText};

pub struct CallReader {
    format: &'static dyn CallFormat,
    /// The tags to match in the text, if the vocabulary has no tokens for them.
    spelled_tags: Option<[&'static str; 2]>,
    allows_parallel: bool,
    writer: CallWriter,
    open: Option<OpenBody>,
    /// What may be the start of a spelled tag.
    held: String,
    /// A closing tag inside a string, and the whitespace after it. If the output ends here, the tag
    /// ends the call; if anything else follows, it was part of the string.
    doubtful_end: String,
    /// Whitespace that is held back. Next to a call it is dropped, unless it is needed to keep the
    /// content before and after the call apart.
    space: String,
    /// Whether no content has come since the latest call.
    follows_call: bool,
    /// Whether any content has been passed on.
    has_said: bool,
}

struct OpenBody {
    body: Box<dyn CallBody>,
    calls_before: usize,
    /// The opening tag and the body's text until it names a tool. If it never does, this becomes
    /// content.
    text: String,
}

impl CallReader {
    pub fn new(Toolbox { tools, allows_parallel, format, tag_tokens }: Toolbox) -> Self {
        let mut reader = Self {
            format,
            spelled_tags: format.tags().filter(|_| tag_tokens.is_none()),
            allows_parallel,
            writer: CallWriter::new(tools),
            open: None,
            held: String::new(),
            doubtful_end: String::new(),
            space: String::new(),
            follows_call: false,
            has_said: false,
        };
        if format.tags().is_none() {
            reader.open_body("");
        }
        reader
    }

    /// Whether the only call that is allowed has ended.
    pub fn is_over(&self) -> bool {
        !self.allows_parallel && self.writer.calls > 0 && !self.writer.is_in_call
    }

    pub fn read_piece(&mut self, piece: &TokenText) -> Output {
        match piece.tag {
            Some(tag @ (Tag::OpenCall | Tag::CloseCall)) => {
                self.take_tag(&piece.text, tag == Tag::OpenCall);
            }
            Some(Tag::Control) if !self.is_in_string() => {}
            _ => self.take_text(&piece.text),
        }
        mem::take(&mut self.writer.out)
    }

    pub fn read(&mut self, text: &str) -> Output {
        self.read_piece(&TokenText { tag: None, text: text.to_owned() })
    }

    /// Ends the answer, and returns all that was held back. `was_cut` says that a limit ended it.
    pub fn finish(&mut self, was_cut: bool) -> Output {
        let how = loop {
            // After a call's arguments, the held text is an unfinished closing tag, and is dropped.
            let held = mem::take(&mut self.held);
            if !self.is_in_call_body() || self.is_in_string() {
                held.chars().for_each(|c| self.take(c));
            }
            if was_cut {
                self.take_doubtful_end_as_text();
                break Closing::Cut;
            }
            let Some(rest) = self.open.as_mut().and_then(|open| open.body.take_back(&self.writer))
            else {
                break if self.doubtful_end.is_empty() { Closing::End } else { Closing::Tag };
            };
            // `rest` is plain text, so tags that came as tokens must now be matched by their
            // spelling.
            self.spelled_tags = self.format.tags();
            let rest = rest + &mem::take(&mut self.doubtful_end);
            self.take_text(&rest);
        };
        if !self.close(how) {
            self.take_doubtful_end_as_text();
        }
        if !self.follows_call {
            self.writer.out.push(Segment::Content(mem::take(&mut self.space)));
        }
        mem::take(&mut self.writer.out)
    }

    fn is_in_string(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.body.is_in_string())
    }

    fn is_in_call_body(&self) -> bool {
        self.open.as_ref().is_some_and(|open| self.writer.calls > open.calls_before)
    }

    fn take_text(&mut self, text: &str) {
        let Some(tags) = self.spelled_tags else { return text.chars().for_each(|c| self.take(c)) };
        for c in text.chars() {
            self.held.push(c);
            while !tags.iter().any(|tag| tag.starts_with(&self.held)) {
                let first = self.held.remove(0);
                self.take(first);
            }
            if let Some(tag) = tags.into_iter().find(|&tag| tag == self.held && !tag.is_empty()) {
                self.held.clear();
                self.take_tag(tag, tag == tags[0]);
            }
        }
    }

    fn take_tag(&mut self, tag: &str, opens: bool) {
        self.take_doubtful_end_as_text();
        match (self.is_in_string(), opens) {
            (true, true) => tag.chars().for_each(|c| self.take(c)),
            (true, false) => self.doubtful_end += tag,
            (false, true) => {
                self.close(Closing::Tag);
                if !self.is_over() {
                    self.open_body(tag);
                }
            }
            (false, false) if self.close(Closing::Tag) => {}
            (false, false) => tag.chars().for_each(|c| self.take(c)),
        }
    }

    fn take_doubtful_end_as_text(&mut self) {
        mem::take(&mut self.doubtful_end).chars().for_each(|c| self.take(c));
    }

    fn take(&mut self, c: char) {
        if !self.doubtful_end.is_empty() && c.is_whitespace() {
            return self.doubtful_end.push(c);
        }
        self.take_doubtful_end_as_text();
        if self.is_over() {
            return;
        }
        if self.open.is_none() && self.may_open_bare_body(c) {
            self.open_body("");
        }
        let Some(open) = &mut self.open else { return self.say(c) };
        if !open.body.push(c, &mut self.writer) {
            let held_call = self.close(Closing::Cut);
            if held_call { self.take(c) } else { self.say(c) }
        } else if self.writer.calls == open.calls_before {
            open.text.push(c);
        }
    }

    /// If the rest of the opening does not follow, the body gives its text back as content.
    fn may_open_bare_body(&self, c: char) -> bool {
        let starts_line = !self.has_said || self.follows_call || self.space.ends_with('\n');
        starts_line && self.format.bare_opening().is_some_and(|opening| opening.starts_with(c))
    }

    fn open_body(&mut self, tag: &str) {
        self.writer.is_in_sentence =
            self.has_said && !self.follows_call && !self.space.contains('\n');
        self.writer.lacks_opening_tag = tag.is_empty();
        let (body, calls_before) = (self.format.body(), self.writer.calls);
        self.open = Some(OpenBody { body, calls_before, text: tag.to_owned() });
    }

    /// Returns whether there was an open body, and it held a call.
    fn close(&mut self, how: Closing) -> bool {
        let Some(mut open) = self.open.take() else { return false };
        open.body.close(how, &mut self.writer);
        let (held_call, strays) =
            (self.writer.calls > open.calls_before, mem::take(&mut self.writer.strays));
        self.follows_call |= held_call;
        if held_call { strays } else { open.text }.chars().for_each(|c| self.say(c));
        held_call
    }

    /// Passes a character on as content.
    fn say(&mut self, c: char) {
        if c.is_whitespace() {
            // Text on both sides of a call needs only one separator. So if whitespace came before
            // the call, none after it is kept; otherwise one character is.
            self.space.extend((!self.follows_call || self.space.is_empty()).then_some(c));
            return;
        }
        if mem::take(&mut self.follows_call) && !self.has_said {
            self.space.clear();
        }
        self.has_said = true;
        self.space.push(c);
        self.writer.out.push(Segment::Content(mem::take(&mut self.space)));
    }
}
