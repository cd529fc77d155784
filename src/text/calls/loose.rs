//! Lenient parsing of values as models write them: JSON, or else a Python literal.

use std::mem;

use serde_json::Value as Json;

/// Returns the value, and its text as JSON. Valid JSON is kept as written, so that no digit is
/// rounded.
pub fn parse(text: &str) -> Option<(Json, String)> {
    let read = |json: String| Some((serde_json::from_str(&json).ok()?, json));
    read(text.trim().to_owned()).or_else(|| read(from_python(text.trim())))
}

/// Turns the inside of a quoted string into valid JSON, a character at a time. Models leave
/// newlines unescaped, and write `\d` for `\\d`.
#[derive(Default)]
pub struct StringMender {
    /// An escape that may yet turn out valid.
    held: String,
}

impl StringMender {
    pub fn push(&mut self, c: char) -> String {
        const LONGEST: &str = r"\uXXXX\uXXXX";
        if self.held.is_empty() && c != '\\' {
            let quoted = Json::from(String::from(c)).to_string();
            return if c < ' ' { quoted.trim_matches('"').to_owned() } else { c.into() };
        }
        self.held.push(c);
        let fits = |(c, model): (char, char)| {
            if model == 'X' { c.is_ascii_hexdigit() } else { c == model }
        };
        if serde_json::from_str::<String>(&format!("\"{}\"", self.held)).is_ok() {
            mem::take(&mut self.held)
        } else if self.held.len() < LONGEST.len()
            && self.held.chars().zip(LONGEST.chars()).all(fits)
        {
            String::new()
        } else {
            let held = mem::take(&mut self.held);
            let backslash = if held == r"\'" { "" } else { r"\\" };
            backslash.to_owned() + &held.chars().skip(1).map(|c| self.push(c)).collect::<String>()
        }
    }

    /// Ends the string. An unfinished escape becomes literal text.
    pub fn flush(&mut self) -> String {
        let mut rest = if self.held.is_empty() { String::new() } else { self.push(' ') };
        rest.pop();
        rest
    }

    pub fn is_after_backslash(&self) -> bool {
        self.held.ends_with('\\')
    }
}

fn from_python(literal: &str) -> String {
    let (mut json, mut quote, mut mender) = (String::new(), None, StringMender::default());
    for c in literal.chars() {
        match (quote, c) {
            (None, '\'' | '"') => {
                quote = Some(c);
                json.push('"');
            }
            (None, '(') => json.push('['),
            (None, ')' | ']' | '}') => {
                json.truncate(json.trim_end().trim_end_matches(',').len());
                json.push(if c == '}' { c } else { ']' });
            }
            (None, _) => {
                json.push(c);
                for (python, word) in [("True", "true"), ("False", "false"), ("None", "null")] {
                    if json.ends_with(python) {
                        json.replace_range(json.len() - python.len().., word);
                    }
                }
            }
            (Some(_), _) if mender.is_after_backslash() => json += &mender.push(c),
            (Some(open), _) if c == open => {
                quote = None;
                json += &mender.push('"');
            }
            (Some(_), '"') => json.extend(['\\', '"'].map(|c| mender.push(c))),
            (Some(_), _) => json += &mender.push(c),
        }
    }
    json
}
