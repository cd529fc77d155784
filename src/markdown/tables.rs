//! Keeps a `|` within backticks from ending a table's cell.
//!
//! GitHub wants it escaped even there, and drops the cells that are then one too many. Models seldom
//! escape it. So the parser gets a stand-in of the same length.

use std::sync::LazyLock;

use pulldown_cmark::{Event, Options, Parser, Tag};
use regex::Regex;

/// A control character that Markdown gives no meaning.
pub const STAND_IN: &str = "\u{1}";

static CODE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("``[^\n]+?``|`[^`\n]+`").expect("it is a regex"));

pub fn mask_bars(text: &str, options: Options) -> String {
    let mut masked = text.to_owned();
    for (event, row) in Parser::new_ext(text, options).into_offset_iter() {
        let spans = matches!(event, Event::Start(Tag::TableRow))
            .then(|| CODE.find_iter(&text[row.clone()]));
        for span in spans.into_iter().flatten() {
            let bars =
                span.as_str().match_indices('|').map(|(at, _)| row.start + span.start() + at);
            for at in bars.filter(|&at| !text[..at].ends_with('\\')) {
                masked.replace_range(at..=at, STAND_IN);
            }
        }
    }
    masked
}
