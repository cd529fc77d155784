//! Keeps a control token that someone has merely spelled out from being read as that token.
//!
//! Before the template runs, a mark goes into each such spelling. The tokenizer looks for control
//! tokens first and takes the marks out after that, so the text gets its ordinary tokens.

use std::cell::Cell;

use aho_corasick::AhoCorasick;
use serde_json::Value as Json;

use super::{Conversation, Tokenizer, output::MARKUP};

/// A noncharacter. It stands for nothing, and the character after it for itself.
pub const MARK: char = '\u{fdd0}';

/// Says of each character in turn whether it belongs to the text.
pub fn without_marks() -> impl Fn(char) -> bool {
    let follows_mark = Cell::new(false);
    move |c| {
        follows_mark.set(c == MARK && !follows_mark.get());
        !follows_mark.get()
    }
}

pub fn unquote(text: &str) -> String {
    let keeps = without_marks();
    text.chars().filter(|&c| keeps(c)).collect()
}

impl Conversation {
    /// Templates look for think tags in an assistant's text, and system prompts teach the tags, so
    /// in those two the markup is left as it is.
    pub fn quote(&mut self, tokenizer: &Tokenizer) {
        let controls = tokenizer.control_spellings();
        for message in self.messages.iter_mut().filter_map(Json::as_object_mut) {
            let writes_markup = message["role"] == "assistant" || message["role"] == "system";
            for (key, value) in message {
                let spared = if writes_markup && key == "content" { &MARKUP[..] } else { &[] };
                quote_all(value, controls, spared);
            }
        }
        // Documents come as lists; a plain string may well be meant as a token, like `eos_token`.
        let documents = self.variables.values_mut().filter(|value| !value.is_string());
        for value in self.tools.iter_mut().flatten().chain(documents) {
            quote_all(value, controls, &[]);
        }
    }
}

fn quote_all(value: &mut Json, controls: &AhoCorasick, spared: &[&str]) {
    match value {
        Json::String(text) => *text = quote(text, controls, spared),
        Json::Array(items) => items.iter_mut().for_each(|item| quote_all(item, controls, spared)),
        Json::Object(members) => {
            for (key, mut value) in std::mem::take(members) {
                quote_all(&mut value, controls, spared);
                members.insert(quote(&key, controls, spared), value);
            }
        }
        _ => {}
    }
}

fn quote(text: &str, controls: &AhoCorasick, spared: &[&str]) -> String {
    let found =
        controls.find_overlapping_iter(text).filter(|m| !spared.contains(&&text[m.range()]));
    let inside_spellings = found.map(|found| text.ceil_char_boundary(found.start() + 1));
    let mut places: Vec<usize> =
        inside_spellings.chain(text.match_indices(MARK).map(|(at, _)| at)).collect();
    places.sort_unstable();
    places.dedup();
    let (mut quoted, mut copied) = (String::with_capacity(text.len()), 0);
    for place in places {
        quoted += &text[copied..place];
        quoted.push(MARK);
        copied = place;
    }
    quoted + &text[copied..]
}
