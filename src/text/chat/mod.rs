//! The step from a conversation to what generation needs: a prompt, a grammar and a way to read the
//! output. It is the same for every protocol.
//!
//! 1. [`ChatInput::render`] gives the prompt's text.
//! 2. [`ExpectedOutput::new`] sees from that text where the output will start.
//! 3. [`ExpectedOutput::rules`] compiles the grammar, and gives the [`OutputRules`].
//!
//! Between these steps the caller tokenises the text and applies its own limits.
//! [`ChatInput::message_ranges`] then says which of those tokens the model did not generate.

mod bounded_json;
mod error;
mod input;
mod long_numbers;
mod message_ranges;
mod output_rules;
mod tool_results;
mod tools;
mod turns;

pub use self::{
    bounded_json::{parse_bounded_json, without_lone_surrogates},
    error::ChatError,
    input::ChatInput,
    output_rules::{ExpectedOutput, OutputRules, ReasoningBudget},
    tools::{ChatTool, ToolChoice},
    turns::{Role, Turn},
};
