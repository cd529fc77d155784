//! Streams a call's arguments where the model writes them as a JSON object. It repairs common
//! mistakes: unescaped quotes and newlines, Python literals, a missing comma after a string, and a
//! missing final brace.

use std::mem;

use super::{format::Closing, loose, writer::CallWriter};

/// Tracks how deep in brackets a text stands, and whether it is inside a string.
#[derive(Default)]
pub struct Nesting {
    pub depth: usize,
    pub is_in_string: bool,
    is_single_quoted: bool,
    is_escaped: bool,
    /// After a letter or a digit, an apostrophe opens no string, as in `it's`.
    follows_word: bool,
}

impl Nesting {
    pub fn push(&mut self, c: char) {
        match c {
            _ if mem::take(&mut self.is_escaped) => {}
            _ if self.is_in_string => {
                self.is_escaped = c == '\\';
                self.is_in_string = c != if self.is_single_quoted { '\'' } else { '"' };
            }
            '\'' if self.follows_word => {}
            '"' | '\'' => (self.is_in_string, self.is_single_quoted) = (true, c == '\''),
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.follows_word = c.is_alphanumeric();
    }
}

/// Reads the object of arguments, from just after its opening brace.
#[derive(Default)]
pub struct JsonArguments {
    nesting: Nesting,
    state: ObjectState,
    text: String,
    mender: loose::StringMender,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum ObjectState {
    #[default]
    Key,
    Value,
    /// Inside a string value, which is streamed as it comes.
    String,
    /// After a quote within a streamed string. It ends the string, unless the model forgot to
    /// escape it.
    AfterQuote,
}

impl JsonArguments {
    /// Returns true at the closing brace.
    pub fn push(&mut self, c: char, writer: &mut CallWriter) -> bool {
        if self.state == ObjectState::AfterQuote && !c.is_whitespace() {
            self.settle_quote(c, writer);
        }
        let is_outside = self.nesting.depth == 0 && !self.nesting.is_in_string;
        self.nesting.push(c);
        match (c, self.state) {
            (':', ObjectState::Key) if is_outside => {
                let text = mem::take(&mut self.text);
                let key = loose::parse(&text).map(|(key, _)| key).unwrap_or_default();
                writer.key(key.as_str().unwrap_or(text.trim()));
                self.state = ObjectState::Value;
            }
            (',' | '}', _) if is_outside => {
                let text = mem::take(&mut self.text);
                match mem::take(&mut self.state) {
                    ObjectState::Value => writer.json(&writer.types.read_json(&text)),
                    _ => writer.stray(&text),
                }
                if c == '}' {
                    writer.end();
                    return true;
                }
            }
            ('"', ObjectState::Value) if self.text.is_empty() && writer.types.may_be_string() => {
                writer.json("\"");
                self.state = ObjectState::String;
            }
            (_, ObjectState::String) if self.nesting.is_in_string => {
                writer.json(&self.mender.push(c))
            }
            (_, ObjectState::String) => {
                writer.json(&self.mender.flush());
                self.state = ObjectState::AfterQuote;
            }
            (_, ObjectState::Key | ObjectState::Value)
                if self.text.is_empty() && c.is_whitespace() => {}
            _ => self.text.push(c),
        }
        false
    }

    /// Decides whether the last quote ended its string or was an unescaped part of it. `next` is
    /// the first character after the quote that is not whitespace.
    fn settle_quote(&mut self, next: char, writer: &mut CallWriter) {
        let space = mem::take(&mut self.text);
        let lacks_only_comma = next == '"' && !space.is_empty();
        if ",}".contains(next) || lacks_only_comma {
            writer.json("\"");
            self.state = ObjectState::Key;
        } else {
            writer.json("\\\"");
            space.chars().for_each(|c| writer.json(&self.mender.push(c)));
            (self.state, self.nesting.is_in_string) = (ObjectState::String, true);
        }
    }

    /// Ends arguments whose closing brace has not come. A closing tag makes up for it; otherwise
    /// they stay unfinished.
    pub fn close(&mut self, how: Closing, writer: &mut CallWriter) {
        match self.state {
            _ if how == Closing::Tag && self.nesting.depth == 0 && !self.is_in_string() => {
                self.push('}', writer);
            }
            ObjectState::Key => writer.unfinished_key(self.text.trim().trim_matches('"')),
            ObjectState::Value => writer.unfinished_value(&self.text),
            ObjectState::String => writer.json(&self.mender.flush()),
            ObjectState::AfterQuote => writer.json("\""),
        }
    }

    pub fn is_in_string(&self) -> bool {
        self.nesting.is_in_string
    }
}
