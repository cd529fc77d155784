//! Keeps a past tool call's arguments, or its result, as the client wrote them, where parsing would
//! round a long number such as a 21-digit id. `text` then carries the digits into the prompt.

use std::{collections::HashMap, sync::LazyLock};

use regex::bytes;
use serde_json::{Value, value::RawValue};

use crate::text::without_lone_surrogates;

/// Where the three protocols have a call's arguments or result as an object. `*` is each item of an array.
const ARGUMENTS: [&[&str]; 5] = [
    &["messages", "*", "content"],
    &["input", "*", "output"],
    &["messages", "*", "content", "*", "input"],
    &["messages", "*", "tool_calls", "*", "function", "arguments"],
    &["input", "*", "arguments"],
];

static MANY_DIGITS: LazyLock<bytes::Regex> =
    LazyLock::new(|| bytes::Regex::new(r"[:,\[]\s*-?[0-9.]{19}").expect("it is a regex"));

/// `body` was parsed from `text`, which rounds long numbers. If `text` has a long run of digits,
/// this replaces each object at the paths in `ARGUMENTS` with its original JSON text. The protocols
/// accept a string there too.
pub fn keep_arguments_as_text(body: &mut Value, text: &[u8]) {
    if MANY_DIGITS.is_match(text)
        && let Ok(raw) = serde_json::from_slice(&without_lone_surrogates(text))
    {
        ARGUMENTS.into_iter().for_each(|path| replace(body, raw, path));
    }
}

fn replace(value: &mut Value, raw: &RawValue, path: &[&str]) {
    match (path, value) {
        ([], value) if value.is_object() => *value = raw.get().into(),
        (["*", rest @ ..], Value::Array(items)) => {
            let raw_items: Vec<&RawValue> = serde_json::from_str(raw.get()).unwrap_or_default();
            items.iter_mut().zip(raw_items).for_each(|(item, raw)| replace(item, raw, rest));
        }
        ([key, rest @ ..], Value::Object(members)) => {
            let raw: HashMap<String, &RawValue> =
                serde_json::from_str(raw.get()).unwrap_or_default();
            if let Some((member, raw)) = members.get_mut(*key).zip(raw.get(*key)) {
                replace(member, raw, rest);
            }
        }
        _ => {}
    }
}
