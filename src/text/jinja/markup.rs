//! In Jinja2, `text | safe + other` escapes `other` as HTML. Some templates do that, and their
//! models were trained on the escaped text.
//!
//! minijinja's `+` cannot be changed. So `safe` in such a sum is replaced by a filter that puts
//! [`FENCE`] around its text, and when the sum is printed, all that lies outside the fences is
//! escaped.

use anyhow::Result;
use minijinja::{Environment, Value};
use regex::Regex;

use super::python;

/// A Unicode noncharacter, which ordinary text does not contain.
const FENCE: char = '\u{fdd1}';

/// Returns the source to compile. A template without such a sum is left as it is.
pub fn mend_sums(source: &str, environment: &mut Environment) -> Result<String> {
    let mended = Regex::new(r"\|\s*safe\s*\+")?.replace_all(source, "| fenced +");
    if mended != source {
        environment.add_filter("fenced", |value: &Value| {
            format!("{FENCE}{}{FENCE}", python::string(value))
        });
        environment.set_formatter(|out, _, value| {
            Ok(out.write_str(&escape_unfenced(python::string(value)))?)
        });
    }
    Ok(mended.into_owned())
}

pub fn escape(text: &str) -> String {
    const ENTITIES: [(char, &str); 5] =
        [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    ENTITIES.iter().fold(text.to_owned(), |text, (c, entity)| text.replace(*c, entity))
}

fn escape_unfenced(text: String) -> String {
    if !text.contains(FENCE) {
        return text;
    }
    let term =
        |(index, term): (usize, &str)| if index % 2 == 0 { escape(term) } else { term.to_owned() };
    text.split(FENCE).enumerate().map(term).collect()
}
