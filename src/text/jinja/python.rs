//! Values as Python prints them.

use std::fmt::Write;

use minijinja::{Value, value::ValueKind};

use crate::text::quoting::MARK;

pub const MOST_INDENT: usize = 64;

/// `str(value)`
pub fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::String => value.to_string(),
        _ => repr(value),
    }
}

/// `repr(value)`
pub fn repr(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => {
            float(f64::try_from(value.clone()).unwrap_or_default())
        }
        ValueKind::Seq | ValueKind::Iterable => {
            let items = Vec::from_iter(items().map(|item| repr(&item)));
            match (value.is_tuple(), &items[..]) {
                (true, [only]) => format!("({only},)"),
                (true, _) => format!("({})", items.join(", ")),
                (false, _) => format!("[{}]", items.join(", ")),
            }
        }
        ValueKind::Map => {
            let entry = |key| {
                format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", Vec::from_iter(items().map(entry)).join(", "))
        }
        _ => value.to_string(),
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        _ = match (c, u32::from(c)) {
            ('\\' | '\t' | '\n' | '\r', _) => write!(out, "{}", c.escape_default()),
            _ if c == quote => write!(out, "\\{c}"),
            _ if c == MARK || is_printable(c) => write!(out, "{c}"),
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}"),
            (_, code @ ..0x1_0000) => write!(out, "\\u{code:04x}"),
            (_, code) => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
    out
}

/// Python's `isprintable`. Rust's `escape_debug` escapes the same Unicode categories, but also a
/// combining mark at the start of a string. So a space is put before `c`.
pub fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~') || format!(" {c}").escape_debug().count() == 2
}

/// `repr(x)`. Rust's debug form switches to an exponent where Python does, but writes `1e16` and
/// `1e-7` for Python's `1e+16` and `1e-07`.
pub fn float(x: f64) -> String {
    let text = format!("{x:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => {
            format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
        None => text,
    }
}

/// An indentation that is given as its text, or as a number of spaces.
pub fn margin(by: &Value) -> String {
    by.as_usize().map_or_else(|| by.to_string(), |spaces| " ".repeat(spaces.min(MOST_INDENT)))
}
