//! Parses JSON from a client, such as a body or a past call's arguments, within bounds on depth and
//! memory that its size alone does not give.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;

/// Templates and schemas walk a value recursively, so depth costs stack.
const MAX_DEPTH: usize = 100;
/// A value that is two bytes of text, such as `0,`, takes about forty times that once parsed.
const MAX_VALUES: usize = 1 << 20;

pub fn parse_bounded_json<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let (mut depth, mut values, mut is_quoted) = (0_usize, 0, false);
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => _ = bytes.next(),
            _ if is_quoted => {}
            b'[' | b'{' => {
                (depth, values) = (depth + 1, values + 1);
                ensure!(depth <= MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
    }
    ensure!(values <= MAX_VALUES, "it has more than {MAX_VALUES} values");
    Ok(serde_json::from_slice(&without_lone_surrogates(text))?)
}

/// Puts U+FFFD in place of half a UTF-16 pair, escaped or raw. A client leaves one when it cuts a
/// string inside an emoji, and then sends it again with every later turn.
pub fn without_lone_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let escape_at = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (Cow::from(json), 0);
    while at < json.len() {
        let (length, replacement) = match json[at..] {
            [b'\\', ..] => match (escape_at(at), escape_at(at + 6)) {
                (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (12, None),
                (Some(0xd800..=0xdfff), _) => (6, Some(r"\ufffd")),
                _ => (2, None),
            },
            [0xed, 0xa0..=0xbf, 0x80..=0xbf, ..] => (3, Some("\u{fffd}")),
            _ => (1, None),
        };
        if let Some(replacement) = replacement {
            mended.to_mut()[at..at + length].copy_from_slice(replacement.as_bytes());
        }
        at += length;
    }
    mended
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn brackets_count_only_outside_strings() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse_bounded_json::<Value>(nested(MAX_DEPTH).as_bytes()).is_ok());
        let too_deep = nested(MAX_DEPTH + 1);
        let quoted = json!(["\\", format!("\"{too_deep}")]);
        assert_eq!(parse_bounded_json::<Value>(quoted.to_string().as_bytes()).unwrap(), quoted);
        let error =
            parse_bounded_json::<Value>(format!(r#"["\\",{too_deep}]"#).as_bytes()).unwrap_err();
        assert_eq!(error.to_string(), "it is nested more than 100 deep");
    }
}
