//! Tool calls: the formats in which models write them, and the streaming readers that parse them.
//!
//! A call is a *body* between two tags, such as `<tool_call>` and `</tool_call>`. Three parts read
//! it:
//!
//! - [`CallReader`] finds the tags in the answer, and passes the text outside them on as content;
//! - the format's `CallBody` parses the text between them;
//! - `CallWriter` turns what the body finds into a name and a growing JSON object of arguments.
//!
//! All of them take one character at a time, so it cannot matter how the text was cut into tokens
//! or steps. To add a format, write a file in `formats` and list it in `FORMATS` there.
//!
//! No text is dropped. What does not become a call stays in the content as it was written. A call
//! is streamed to the client as soon as it names its tool, and cannot be taken back. So a later
//! mistake in it is repaired, and any text that has no place in the arguments follows the call as
//! content.

mod argument_types;
mod format;
mod formats;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod json_arguments;
pub mod lark_terms;
mod loose;
mod reader;
#[cfg(test)]
mod tests;
mod tool;
mod toolbox;
mod writer;

#[cfg(test)]
pub use self::formats::FORMATS;
pub use self::{
    argument_types::ArgumentTypes,
    format::{CallFormat, PairTags, example},
    formats::{JsonCalls, all_tags, format_of, inner_tags},
    reader::CallReader,
    tool::{Constraint, Tool},
    toolbox::Toolbox,
};
