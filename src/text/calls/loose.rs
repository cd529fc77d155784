//! Values as models write them: JSON, or else a Python literal.

use serde_json::Value as Json;

/// The value, and its text as JSON. Text that is JSON already is kept, so that no digit is lost.
pub fn parse(text: &str) -> Option<(Json, String)> {
    let read = |json: String| Some((serde_json::from_str(&json).ok()?, json));
    read(text.trim().to_owned()).or_else(|| read(from_python(text.trim())))
}

/// A character of a string, made fit for JSON. Models leave line ends unescaped.
pub fn escape_control(c: char) -> String {
    match c {
        '\n' => r"\n".to_owned(),
        ..' ' => format!(r"\u{:04x}", u32::from(c)),
        _ => c.into(),
    }
}

fn from_python(literal: &str) -> String {
    let (mut json, mut quote) = (String::new(), None);
    let mut chars = literal.chars();
    while let Some(c) = chars.next() {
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
            (Some(_), '\\') => match chars.next() {
                Some('\'') => json.push('\''),
                escaped => json.extend([c].into_iter().chain(escaped)),
            },
            (Some(open), _) if c == open => {
                quote = None;
                json.push('"');
            }
            (Some(_), '"') => json += "\\\"",
            (Some(_), _) => json += &escape_control(c),
        }
    }
    json
}
