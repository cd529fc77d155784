//! Keeps text that merely spells a control token from being tokenized as that token. Otherwise a
//! user who typed `<|im_end|>` could end their own turn and forge the next one.
//!
//! The rendered prompt is one string, in which the template's real control tokens and the messages'
//! text can no longer be told apart. So before the template runs, [`MARK`] is inserted into each
//! such spelling in the messages, after its first character. The tokenizer matches control tokens
//! first, which now misses the marked ones, and removes the marks only then. The text thus gets
//! ordinary tokens.

use std::cell::Cell;

use aho_corasick::AhoCorasick;
use serde_json::Value as Json;

/// A Unicode noncharacter that works like a backslash: it is dropped, and the next character is
/// kept. A mark in the original text is therefore doubled.
pub const MARK: char = '\u{fdd0}';

/// A stateful filter that drops the marks from a text. It must see each character once, in order.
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

/// Quotes every string and key within `value`.
pub fn quote_all(value: &mut Json, controls: &AhoCorasick) {
    match value {
        Json::String(text) => *text = quote(text, controls, &[]),
        Json::Array(items) => items.iter_mut().for_each(|item| quote_all(item, controls)),
        Json::Object(members) => {
            for (key, mut value) in std::mem::take(members) {
                quote_all(&mut value, controls);
                members.insert(quote(&key, controls, &[]), value);
            }
        }
        _ => {}
    }
}

/// Marks each spelling of one of the `controls` in `text`, except for those that are `spared`.
pub fn quote(text: &str, controls: &AhoCorasick, spared: &[&str]) -> String {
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
