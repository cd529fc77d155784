//! The fuzz target for calls.

use serde_json::{Value, json};

use super::{formats::FORMATS, reader::CallReader, tool::Tool, toolbox::Toolbox};
use crate::{
    text::segments::{Output, Segment, Tag, TokenText},
    token::TokenId,
};

/// These two characters of the input stand for the tokens of the opening and the closing tag.
const OPEN: char = '\u{1}';
const CLOSE: char = '\u{2}';

/// The first byte picks the format and the options; the rest is the model's output. The output must
/// parse the same however it is cut into pieces, and a complete call's arguments must be a JSON
/// object.
pub fn fuzz_calls(bytes: &[u8]) {
    let Some((&choice, text)) = bytes.split_first() else { return };
    let [allows_parallel, was_cut, has_tag_tokens] = [4, 5, 6].map(|bit| choice >> bit & 1 == 1);
    let parameters = json!({"properties": {
        "s": {"type": "string"}, "i": {"type": "integer"}, "a": {"type": "array"},
        "o": {"type": "object"}, "n": {"type": ["string", "null"]}, "e": {"enum": ["1", 2, null]},
    }});
    let toolbox = Toolbox {
        tools: [Tool { name: "f".to_owned(), parameters, ..Tool::default() }].into(),
        allows_parallel,
        format: FORMATS[usize::from(choice & 15) % FORMATS.len()],
        tag_tokens: has_tag_tokens.then_some([TokenId(0), TokenId(1)]),
    };
    let [open, close] = toolbox.format.tags().unwrap_or_default();
    let text = String::from_utf8_lossy(text);
    let read = |ends_piece: fn(char) -> bool| {
        let (mut reader, mut output) = (CallReader::new(toolbox.clone()), Output::default());
        for piece in text.split_inclusive(ends_piece) {
            let before_tag = piece.strip_suffix([OPEN, CLOSE]).filter(|_| has_tag_tokens);
            output.append(reader.read(before_tag.unwrap_or(piece)));
            if before_tag.is_some() {
                let (tag, text) = match piece.ends_with(OPEN) {
                    true => (Tag::OpenCall, open),
                    false => (Tag::CloseCall, close),
                };
                output.append(
                    reader.read_piece(&TokenText { tag: Some(tag), text: text.to_owned() }),
                );
            }
        }
        output.append(reader.finish(was_cut));
        output
    };
    let whole = read(|c| c == OPEN || c == CLOSE);
    assert_eq!(read(|_| true), whole);
    for neighbours in whole.segments().windows(2) {
        if let [Segment::Arguments { json, .. }, Segment::CallEnd] = neighbours {
            // serde has limits on depth and range, where JSON has none.
            let is_beyond_serde = |error: serde_json::Error| {
                ["recursion limit", "number out of range"]
                    .iter()
                    .any(|s| error.to_string().contains(s))
            };
            let parsed = serde_json::from_str::<Value>(json);
            assert!(parsed.map_or_else(is_beyond_serde, |value| value.is_object()), "{json}");
        }
    }
}
