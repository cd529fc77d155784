//! The format of Xing4.0 and GLM: the tool's name, and then each key and value in tags, as in
//! `ship<arg_key>kg</arg_key><arg_value>3</arg_value>`. A string is written bare, without quotes,
//! and any other value as JSON. Like Xing4.0's own parser, this one also accepts `name{…}` and JSON
//! envelopes.
//!
//! A bare string has no escapes, so it may contain the tags themselves. A value's closing tag
//! therefore counts only if the next key or the end of the call follows it.

use std::mem;

use serde_json::Value as Json;

use super::json::Envelopes;
use crate::text::{
    calls::{
        format::{CallBody, CallFormat, Closing, PairTags},
        json_arguments::JsonArguments,
        lark_terms::{SPACE, literal},
        writer::CallWriter,
    },
    jinja::dumps,
};

#[derive(Clone, Copy)]
pub struct Pairs {
    key: [&'static str; 2],
    value: [&'static str; 2],
}

pub const XING4_0: Pairs =
    Pairs { key: ["<param_key>", "</param_key>"], value: ["<param_value>", "</param_value>"] };

pub const GLM: Pairs =
    Pairs { key: ["<arg_key>", "</arg_key>"], value: ["<arg_value>", "</arg_value>"] };

impl CallFormat for Pairs {
    fn inner_tags(&self) -> Vec<&'static str> {
        [self.key, self.value].concat()
    }

    fn pair_tags(&self) -> Option<PairTags> {
        Some(PairTags { key: self.key, value: self.value })
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        let pair = |(key, value): (&String, &Json)| {
            self.key.join(key)
                + &self.value.join(&value.as_str().map_or_else(|| dumps(value), str::to_owned))
        };
        name.to_owned() + &String::from_iter(arguments.as_object().into_iter().flatten().map(pair))
    }

    fn body(&self) -> Box<dyn CallBody> {
        Box::new(PairsBody::new(PairTags { key: self.key, value: self.value }))
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        format!("{} {arguments}", literal(name))
    }

    fn loose_grammar(&self, name: &str, text: &str) -> Option<String> {
        Some(format!("{} ({SPACE}? {} {text})?", literal(name), literal(self.key[0])))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum PairTag {
    OpenKey,
    CloseKey,
    OpenValue,
    CloseValue,
}

pub struct PairsBody {
    tags: [(PairTag, &'static str); 4],
    /// What may be the start of a tag.
    pub held: String,
    pub state: PairState,
    /// The text of the current name, key or value that has not been passed on yet.
    pub text: String,
}

pub enum PairState {
    Name,
    Key,
    AfterKey,
    Value(ValueEnd),
    /// In the arguments of `name{…}`.
    Object(JsonArguments),
    /// In a body of JSON envelopes.
    Json(Envelopes),
}

/// Tracks where a bare value may end. Offsets are into the text that has not been passed on.
#[derive(Default)]
pub struct ValueEnd {
    /// The offset of a closing tag that only whitespace has followed so far.
    pub candidate: Option<usize>,
    /// A value may quote whole calls, for instance when the model writes a manual. This counts the
    /// `<arg_value>` tags of quoted calls that are still open. Their closing tags do not end the
    /// real value.
    open_quotes: usize,
    /// Whether a quoted key has just been closed, so that an opening tag starts a quoted value.
    follows_key: bool,
    /// The offset of the first tag that was taken for part of a quoted call. `take_back` returns to
    /// it.
    first_quoted: Option<usize>,
    ignores_quotes: bool,
}

impl ValueEnd {
    fn pass_text(&mut self) {
        (self.candidate, self.follows_key) = (None, false);
    }

    fn pass_tag(&mut self, tag: PairTag, at: usize) {
        let opens_quote = self.follows_key && !self.ignores_quotes;
        self.pass_text();
        match tag {
            PairTag::OpenKey if !self.ignores_quotes => _ = self.first_quoted.get_or_insert(at),
            PairTag::CloseKey => self.follows_key = true,
            PairTag::OpenValue if opens_quote => self.open_quotes += 1,
            PairTag::CloseValue if self.open_quotes == 0 => self.candidate = Some(at),
            PairTag::CloseValue => {
                self.open_quotes -= 1;
                self.first_quoted.get_or_insert(at);
            }
            _ => {}
        }
    }
}

impl PairsBody {
    pub fn new(PairTags { key, value }: PairTags) -> Self {
        let tags = [
            (PairTag::OpenKey, key[0]),
            (PairTag::CloseKey, key[1]),
            (PairTag::OpenValue, value[0]),
            (PairTag::CloseValue, value[1]),
        ];
        Self { tags, held: String::new(), state: PairState::Name, text: String::new() }
    }

    pub fn take_character(&mut self, c: char, writer: &mut CallWriter) -> bool {
        self.text.push(c);
        match &mut self.state {
            PairState::Name => return writer.may_be_name(&self.text),
            PairState::Value(end) if !c.is_whitespace() => end.pass_text(),
            _ => {}
        }
        true
    }

    /// Returns false if the tag shows that the body is no call. Missing and doubled tags are
    /// tolerated.
    pub fn take_tag(&mut self, tag: PairTag, spelling: &str, writer: &mut CallWriter) -> bool {
        if let PairState::Value(end) = &mut self.state {
            if let (PairTag::OpenKey, Some(at)) = (tag, end.candidate) {
                writer.value(&mem::take(&mut self.text)[..at]);
                self.state = PairState::Key;
                return true;
            }
            if tag != PairTag::CloseValue || writer.types.may_end(&self.text) {
                end.pass_tag(tag, self.text.len());
            }
            self.text += spelling;
            return true;
        }
        let text = mem::take(&mut self.text);
        match (&self.state, tag) {
            (PairState::Name, PairTag::OpenKey) if writer.begin(&text) => {
                self.state = PairState::Key
            }
            (PairState::Key, PairTag::OpenKey | PairTag::CloseValue) if text.trim().is_empty() => {}
            (PairState::Key, _) => {
                writer.key(text.trim());
                self.state = PairState::AfterKey;
                return self.take_tag(tag, spelling, writer);
            }
            (PairState::AfterKey, PairTag::CloseKey) => self.text = text,
            (PairState::AfterKey, PairTag::OpenValue) => {
                writer.stray(&text);
                // Under a grammar a value cannot quote calls: a closing tag before another tag
                // always ends it.
                let ignores_quotes = writer.types.is_bound;
                self.state = PairState::Value(ValueEnd { ignores_quotes, ..ValueEnd::default() });
            }
            (PairState::AfterKey, PairTag::CloseValue) => {
                (self.text, self.state) = (text, PairState::Value(ValueEnd::default()));
                return self.take_tag(tag, spelling, writer);
            }
            (PairState::AfterKey, PairTag::OpenKey) => {
                writer.value(text.trim());
                self.state = PairState::Key;
            }
            _ => return false,
        }
        true
    }

    pub fn stream_value(&mut self, writer: &mut CallWriter) {
        if matches!(
            self.state,
            PairState::Value(ValueEnd { candidate: None, first_quoted: None, .. })
        ) && writer.is_string(&self.text)
        {
            writer.text(&mem::take(&mut self.text));
        }
    }
}

impl CallBody for PairsBody {
    fn push(&mut self, c: char, writer: &mut CallWriter) -> bool {
        match &mut self.state {
            PairState::Json(envelopes) => return envelopes.push(c, writer),
            PairState::Object(arguments) => {
                if arguments.push(c, writer) {
                    self.state = PairState::Json(Envelopes::default());
                }
                return true;
            }
            PairState::Name if self.held.is_empty() && "{[".contains(c) => {
                if self.text.trim().is_empty() {
                    self.state = PairState::Json(Envelopes::default());
                    return self.push(c, writer);
                } else if c == '{' && writer.begin(&self.text) {
                    self.state = PairState::Object(JsonArguments::default());
                    return true;
                }
            }
            _ => {}
        }
        self.held.push(c);
        let mut fits = true;
        while !self.tags.iter().any(|(_, spelling)| spelling.starts_with(&self.held)) {
            let first = self.held.remove(0);
            fits &= self.take_character(first, writer);
        }
        if let Some((tag, spelling)) = self.tags.into_iter().find(|tag| tag.1 == self.held) {
            self.held.clear();
            fits &= self.take_tag(tag, spelling, writer);
        }
        self.stream_value(writer);
        fits
    }

    fn close(&mut self, how: Closing, writer: &mut CallWriter) {
        // If a limit has cut a tag in two, the first half is dropped.
        for c in mem::take(&mut self.held).chars().filter(|_| how != Closing::Cut) {
            self.take_character(c, writer);
        }
        let (text, has_tag) = (mem::take(&mut self.text), how == Closing::Tag);
        match &mut self.state {
            PairState::Name => {
                // The body is only a name. If no such tool is on offer and the tags stand in the
                // middle of a sentence, the model is showing an example and not calling.
                let is_meant = match writer.is_offered(&text) {
                    true => how != Closing::Cut,
                    false => has_tag && !writer.is_in_sentence,
                };
                if is_meant && writer.begin(&text) {
                    writer.end();
                }
                return;
            }
            PairState::Object(arguments) => return arguments.close(how, writer),
            PairState::Json(envelopes) => return envelopes.close(how, writer),
            PairState::Value(ValueEnd { candidate: Some(at), .. }) => writer.value(&text[..*at]),
            PairState::Key if !has_tag => return writer.unfinished_key(text.trim()),
            _ if !has_tag => return writer.unfinished_value(&text),
            PairState::Key if text.trim().is_empty() => {}
            PairState::Key => {
                writer.key(text.trim());
                writer.value("");
            }
            PairState::AfterKey | PairState::Value(_) => writer.value(&text),
        }
        if how != Closing::Cut {
            writer.end();
        }
    }

    fn is_in_string(&self) -> bool {
        match &self.state {
            PairState::Object(arguments) => arguments.is_in_string(),
            PairState::Json(envelopes) => envelopes.is_in_string(),
            PairState::Value(end) => end.candidate.is_none() || !self.held.is_empty(),
            _ => false,
        }
    }

    fn take_back(&mut self, writer: &CallWriter) -> Option<String> {
        let PairState::Value(end @ ValueEnd { candidate: None, .. }) = &mut self.state else {
            return None;
        };
        let rest = self.text.split_off(end.first_quoted?) + &mem::take(&mut self.held);
        *end = ValueEnd { ignores_quotes: true, ..ValueEnd::default() };
        // If another of the tool's arguments follows, the model has only left out a closing tag.
        let [open_key, close_key, _, close_value] = self.tags.map(|(_, spelling)| spelling);
        let key = rest.strip_prefix(open_key).and_then(|rest| rest.split_once(close_key));
        let is_next_key = key.is_some_and(|(key, _)| writer.has_other_argument(key));
        Some(if is_next_key { format!("{close_value}{rest}") } else { rest })
    }
}
