//! Qwen3-Coder's format, in which names and keys stand inside the tags, and each value on its own
//! lines:
//!
//! ```text
//! <function=ship>
//! <parameter=kg>
//! 3
//! </parameter>
//! </function>
//! ```
//!
//! Only the spelling differs from `pairs`. So this reader finds the tags, and leaves their meaning to
//! that one.

use std::mem;

use serde_json::Value as Json;

use super::{
    json::Envelopes,
    pairs::{PairState, PairTag, PairsBody, ValueEnd},
};
use crate::text::{
    calls::{
        format::{CallBody, CallFormat, Closing, PairTags},
        lark_terms::{SPACE, literal},
        writer::{CallWriter, MAX_NAME_BYTES},
    },
    jinja::dumps,
};

const OPEN_FUNCTION: &str = "<function=";
const CLOSE_FUNCTION: &str = "\n</function>";
const OPEN_KEY: &str = "<parameter=";
const CLOSE_VALUE: &str = "\n</parameter>";
const TAGS: PairTags = PairTags { key: [OPEN_KEY, ">"], value: ["\n", CLOSE_VALUE] };
/// Models sometimes leave out the newline before a closing tag.
const SPELLINGS: [&str; 6] =
    [OPEN_FUNCTION, OPEN_KEY, CLOSE_VALUE, "</parameter>", CLOSE_FUNCTION, "</function>"];

pub struct QwenCoder;

impl CallFormat for QwenCoder {
    fn pair_tags(&self) -> Option<PairTags> {
        Some(TAGS)
    }

    fn bare_opening(&self) -> Option<&'static str> {
        Some(OPEN_FUNCTION)
    }

    fn body(&self) -> Box<dyn CallBody> {
        let pairs = PairsBody::new(TAGS);
        Box::new(Body { pairs, key: KeyPlace::Outside, quotes_a_function: false })
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        let pair = |(key, value): (&String, &Json)| {
            let value = value.as_str().map_or_else(|| dumps(value), str::to_owned);
            format!("\n{OPEN_KEY}{key}>\n{value}{CLOSE_VALUE}")
        };
        let pairs = String::from_iter(arguments.as_object().into_iter().flatten().map(pair));
        format!("\n{OPEN_FUNCTION}{name}>{pairs}{CLOSE_FUNCTION}\n")
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        format!("{} {arguments} {SPACE}? \"</function>\"", head(name))
    }

    fn loose_grammar(&self, name: &str, text: &str) -> Option<String> {
        Some(format!("{} {SPACE}? (\"</function>\" | {} {text})", head(name), literal(OPEN_KEY)))
    }
}

fn head(name: &str) -> String {
    literal(&format!("{OPEN_FUNCTION}{name}>"))
}

struct Body {
    pairs: PairsBody,
    key: KeyPlace,
    /// Whether a value has held `<function=`, so that a `</function>` in it may be mere text.
    quotes_a_function: bool,
}

/// `>` and a newline are tags only at the end of a key, be it a real one or one quoted in a value.
#[derive(Clone, Copy, PartialEq)]
enum KeyPlace {
    Outside,
    Inside,
    JustAfter,
}

impl Body {
    /// Reads up to the end of `<function=NAME>`.
    fn push_to_head(&mut self, c: char, writer: &mut CallWriter) -> bool {
        let pairs = &mut self.pairs;
        if c == '{' && pairs.text.trim().is_empty() {
            pairs.state = PairState::Json(Envelopes::default());
            return pairs.push(c, writer);
        }
        pairs.text.push(c);
        let head = pairs.text.trim_start();
        let Some(name) = head.strip_prefix(OPEN_FUNCTION) else {
            return OPEN_FUNCTION.starts_with(head) && pairs.text.len() < MAX_NAME_BYTES;
        };
        let Some(name) = name.strip_suffix('>') else { return writer.may_be_name(name) };
        let is_meant = !writer.lacks_opening_tag || writer.is_offered(name);
        let has_begun = is_meant && writer.begin(name);
        if has_begun {
            (pairs.state, pairs.text) = (PairState::Key, String::new());
        }
        has_begun
    }

    fn take_character(&mut self, c: char, writer: &mut CallWriter) {
        if c == '>' && self.key == KeyPlace::Inside {
            self.key = KeyPlace::JustAfter;
            self.pairs.take_tag(PairTag::CloseKey, ">", writer);
            return;
        }
        if c == '\n' && matches!(self.pairs.state, PairState::Value(_)) {
            self.key = KeyPlace::Outside;
        }
        self.pairs.take_character(c, writer);
    }

    fn take_tag(&mut self, tag: &str, writer: &mut CallWriter) {
        let (pairs, is_bound) = (&mut self.pairs, writer.types.is_bound);
        let ends_function = tag.ends_with("</function>");
        self.key = if tag == OPEN_KEY { KeyPlace::Inside } else { KeyPlace::Outside };
        self.quotes_a_function |= tag == OPEN_FUNCTION;
        // A grammar has seen to it that each value ends properly, so any other spelling is text.
        let ends_value = tag == CLOSE_VALUE
            || !is_bound
                && (tag == "</parameter>" || tag == CLOSE_FUNCTION && !self.quotes_a_function);
        match pairs.state {
            _ if tag == OPEN_KEY => _ = pairs.take_tag(PairTag::OpenKey, tag, writer),
            // The value's end stands, unless more text follows.
            PairState::Value(ValueEnd { candidate: Some(_), .. }) if ends_function => {
                pairs.text += tag
            }
            PairState::Key if ends_function && pairs.text.trim().is_empty() => {
                writer.end();
                pairs.state = PairState::Json(Envelopes::default());
            }
            _ if ends_value => _ = pairs.take_tag(PairTag::CloseValue, tag, writer),
            _ => tag.chars().for_each(|c| _ = pairs.take_character(c, writer)),
        }
    }
}

impl CallBody for Body {
    fn push(&mut self, c: char, writer: &mut CallWriter) -> bool {
        match self.pairs.state {
            PairState::Name => return self.push_to_head(c, writer),
            PairState::Json(_) => return self.pairs.push(c, writer),
            _ => {}
        }
        if self.key == KeyPlace::JustAfter {
            self.key = KeyPlace::Outside;
            self.pairs.take_tag(PairTag::OpenValue, if c == '\n' { "\n" } else { "" }, writer);
            if c == '\n' {
                return true;
            }
        }
        self.pairs.held.push(c);
        while !SPELLINGS.iter().any(|tag| tag.starts_with(&self.pairs.held)) {
            let first = self.pairs.held.remove(0);
            self.take_character(first, writer);
        }
        if SPELLINGS.contains(&self.pairs.held.as_str()) {
            let tag = mem::take(&mut self.pairs.held);
            self.take_tag(&tag, writer);
        }
        self.pairs.stream_value(writer);
        true
    }

    fn close(&mut self, how: Closing, writer: &mut CallWriter) {
        if !matches!(self.pairs.state, PairState::Name) {
            self.pairs.close(how, writer);
        }
    }

    fn is_in_string(&self) -> bool {
        match &self.pairs.state {
            PairState::Value(end) => end.candidate.is_none() || !self.pairs.held.trim().is_empty(),
            _ => self.pairs.is_in_string(),
        }
    }

    fn take_back(&mut self, writer: &CallWriter) -> Option<String> {
        self.key = KeyPlace::Outside;
        self.pairs.take_back(writer)
    }
}
