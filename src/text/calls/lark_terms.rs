//! The terms of llguidance's Lark dialect in which a format spells out its calls. `grammar` puts
//! the formats' expressions together into a whole grammar.

use serde_json::Value as Json;

/// The name of a terminal for up to three spaces or newlines, which every grammar defines. It is
/// bounded so that a model cannot write whitespace forever.
pub const SPACE: &str = "SPACE";

/// An expression for exactly `text`.
pub fn literal(text: &str) -> String {
    Json::from(text).to_string().replace('\x7f', r"\u007f")
}
