//! The call formats, and the detection of the one that a chat template writes.

mod bare_json;
mod deepseek;
mod json;
mod json_list;
mod mistral;
mod pairs;
mod qwen_coder;

use serde_json::Value as Json;

pub use self::json::JsonCalls;
#[cfg(test)]
pub use self::{bare_json::BareJson, pairs::XING4_0, qwen_coder::QwenCoder};
use super::{format::CallFormat, reader::CallReader, toolbox::Toolbox};
use crate::text::segments::Segment;

/// Every format, in the order in which [`format_of`] tries them.
pub const FORMATS: [&dyn CallFormat; 10] = [
    &JsonCalls,
    &pairs::XING4_0,
    &pairs::GLM,
    &json_list::JsonList,
    &deepseek::V3_1,
    &deepseek::V3,
    &qwen_coder::QwenCoder,
    &mistral::MistralList,
    &mistral::Mistral,
    &bare_json::BareJson,
];

/// Detects a template's format. `rendering` is its output for a conversation with one known call,
/// and the first format that reads this call back from it wins.
pub fn format_of(rendering: &str, name: &str, arguments: &Json) -> Option<&'static dyn CallFormat> {
    // The template's own example of a call may come first, so the index can be any.
    let is_the_call = |found: &[Segment]| match found {
        [Segment::Call { name: called, .. }, Segment::Arguments { json, .. }, Segment::CallEnd] => {
            (&**called, json) == (name, &arguments.to_string())
        }
        _ => false,
    };
    FORMATS.into_iter().find(|&format| {
        if format.tags().is_none() {
            return rendering.contains(&format!("\n\n{}", format.write(name, arguments)));
        }
        let tools = Toolbox { tools: [].into(), allows_parallel: true, format, tag_tokens: None };
        CallReader::new(tools).read(rendering).segments().windows(3).any(is_the_call)
    })
}

pub fn inner_tags() -> impl Iterator<Item = &'static str> {
    FORMATS.into_iter().flat_map(CallFormat::inner_tags)
}

pub fn all_tags() -> impl Iterator<Item = &'static str> {
    FORMATS.into_iter().filter_map(CallFormat::tags).flatten().filter(|tag| !tag.is_empty())
}
