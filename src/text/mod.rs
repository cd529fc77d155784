//! Between text and tokens: the tokenizer and chat template on the way in; detokenising, stop
//! strings and the reasoning split on the way out. Knows neither HTTP nor devices.

mod breakers;
mod detokenizer;
mod output;
mod pipeline;
mod python_json;
mod stops;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use self::{
    breakers::dry_breakers,
    detokenizer::Detokenizer,
    output::{OutputReader, Reasoning, Text},
    stops::StopStrings,
    template::{ChatTemplate, Conversation, Ending, built_in_template},
    tokenizer::{Encoding, Tokenizer},
};
