//! What a call format must provide: how to read a call, how to write one, and its grammar.

use serde_json::Value as Json;

use super::writer::CallWriter;
use crate::text::segments::CALL_TAGS;

pub trait CallFormat: Sync {
    /// The tags around a body. `None` if the format has none, so that the body is the whole answer.
    /// The closing tag is empty if a body lasts until the next one, or to the end of the answer.
    fn tags(&self) -> Option<[&'static str; 2]> {
        Some(CALL_TAGS)
    }

    /// How a body starts, if models sometimes leave out the opening tag. At the start of a line, this
    /// text then opens a body by itself.
    fn bare_opening(&self) -> Option<&'static str> {
        None
    }

    /// The tags within a body, which some vocabularies have as special tokens.
    fn inner_tags(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// For a format that writes arguments as tagged keys and values. `None` if they are JSON.
    fn pair_tags(&self) -> Option<PairTags> {
        None
    }

    /// A reader for one body.
    fn body(&self) -> Box<dyn CallBody>;

    /// Writes the body of one call, for an example or for an earlier turn in the prompt.
    fn write(&self, name: &str, arguments: &Json) -> String;

    /// For a format that puts all of a turn's calls in one body: a Lark expression for that body,
    /// given the expression for one `call`. `None` if each call has its own tags.
    fn list(&self, _call: &str, _may_repeat: bool) -> Option<String> {
        None
    }

    /// A Lark expression for one call of the tool `name`, given the expression for its `arguments`.
    fn grammar(&self, name: &str, arguments: &str) -> String;

    /// Like `grammar`, but after the first argument's opening tag, any `text` may follow. `None` if
    /// the format's arguments must always be constrained.
    fn loose_grammar(&self, _name: &str, _text: &str) -> Option<String> {
        None
    }
}

/// The opening and closing tags around each key, and around each value.
#[derive(Clone, Copy)]
pub struct PairTags {
    pub key: [&'static str; 2],
    pub value: [&'static str; 2],
}

/// Parses the text between one pair of tags, and reports what it finds to a [`CallWriter`].
pub trait CallBody: Send {
    /// Returns false if `c` cannot be part of a call.
    fn push(&mut self, c: char, writer: &mut CallWriter) -> bool;

    /// Ends the open call if it is complete, and passes on whatever text is still held.
    fn close(&mut self, how: Closing, writer: &mut CallWriter);

    /// Whether the text so far ends inside a string, where a call's tags may be mere text.
    fn is_in_string(&self) -> bool;

    /// Called when the output ends. The parser may have guessed that some tags were text within a
    /// value. If that value never ended, the guess was wrong, and this returns the text from those
    /// tags on, to be parsed again.
    fn take_back(&mut self, _writer: &CallWriter) -> Option<String> {
        None
    }
}

/// Why a body ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Closing {
    /// The closing tag has come, or the opening tag of the next call.
    Tag,
    /// The model has ended its output without the closing tag.
    End,
    /// A limit has ended the output, or a character that cannot be part of a call has come.
    Cut,
}

/// One call, with its tags.
pub fn example(format: &dyn CallFormat, name: &str, arguments: &Json) -> String {
    let [open, close] = format.tags().unwrap_or_default();
    format!("{open}{}{close}", format.write(name, arguments))
}
