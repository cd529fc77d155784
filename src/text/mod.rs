//! Between text and tokens: the tokenizer, chat template and grammars on the way in; detokenising,
//! stop strings, reasoning and tool calls on the way out. Knows neither HTTP nor devices.

mod abilities;
mod adapt;
mod breakers;
mod calls;
mod chat;
mod detokenizer;
mod grammar;
mod infill;
mod jinja;
mod lines;
mod output;
#[cfg(test)]
mod output_tests;
mod pipeline;
mod pre_tokenizer;
mod quoting;
mod reasoning;
mod reasoning_reader;
mod schema;
mod segments;
mod stops;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod windows;

#[cfg(feature = "fuzzing")]
pub use self::calls::fuzzing::fuzz_calls;
pub use self::{
    breakers::dry_breakers,
    calls::Constraint,
    chat::{
        ChatError, ChatInput, ChatTool, ExpectedOutput, OutputRules, ReasoningBudget, Role,
        ToolChoice, Turn, parse_bounded_json, without_lone_surrogates,
    },
    detokenizer::Detokenizer,
    grammar::Grammars,
    infill::{Gap, Infill, InfillBudget},
    lines::LineLimits,
    output::OutputReader,
    quoting::unquote,
    segments::{Output, Segment},
    stops::{StopOptions, StopStrings},
    template::{CHATML, ChatTemplate, Ending, TurnEnd},
    tokenizer::{Encoding, Tokenizer},
};
