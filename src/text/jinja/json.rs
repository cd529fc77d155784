//! The `tojson` filter as Transformers defines it, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::{Error, Value};
use serde_json::Value as Json;

use super::{
    arguments::{bind, invalid},
    python,
};
use crate::text::quoting::MARK;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

/// `json.dumps` with Transformers' defaults: spaces after separators, and non-ASCII text unescaped.
pub fn dumps(json: &Json) -> String {
    let (item_separator, key_separator) = (", ".to_owned(), ": ".to_owned());
    let mut out = String::new();
    Style { ensure_ascii: false, indent: None, item_separator, key_separator }
        .write(json, 0, &mut out);
    out
}

pub fn tojson(value: &Value, given: &[Value]) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(given, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if sort_keys.is_true() {
        json.sort_all_objects();
    }
    let indent = indent.0.as_ref().map(python::margin);
    let separator = |index| Some(separators.0.as_ref()?.get_item_by_index(index).ok()?.to_string());
    let item_separator =
        separator(0).unwrap_or(if indent.is_some() { "," } else { ", " }.to_owned());
    let key_separator = separator(1).unwrap_or(": ".to_owned());
    let mut out = String::new();
    Style { ensure_ascii: ensure_ascii.is_true(), indent, item_separator, key_separator }
        .write(&json, 0, &mut out);
    Ok(out)
}

impl Style {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        match value {
            Json::Array(items) => {
                self.write_all(['[', ']'], items.iter().map(|item| (None, item)), depth, out)
            }
            Json::Object(map) => {
                self.write_all(['{', '}'], map.iter().map(|(k, v)| (Some(&**k), v)), depth, out)
            }
            Json::String(text) => self.write_string(text, out),
            Json::Number(number) if number.is_f64() => {
                *out += &python::float(number.as_f64().unwrap_or_default())
            }
            other => *out += &other.to_string(),
        }
    }

    fn write_all<'a>(
        &self,
        [open, close]: [char; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Json)>,
        depth: usize,
        out: &mut String,
    ) {
        let indent = self.indent.as_ref().filter(|_| entries.len() > 0);
        let new_line =
            |depth| indent.map_or_else(String::new, |indent| format!("\n{}", indent.repeat(depth)));
        out.push(open);
        for (index, (key, value)) in entries.enumerate() {
            if index > 0 {
                *out += &self.item_separator;
            }
            *out += &new_line(depth + 1);
            if let Some(key) = key {
                self.write_string(key, out);
                *out += &self.key_separator;
            }
            self.write(value, depth + 1, out);
        }
        *out += &new_line(depth);
        out.push(close);
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for c in Json::from(text).to_string().chars() {
            // The quoting mark has to reach the tokenizer unescaped.
            if self.ensure_ascii && c > '~' && c != MARK {
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            } else {
                out.push(c);
            }
        }
    }
}
