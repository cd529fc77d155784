//! A Responses request, as a `ChatInput`.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{history::ItemHistory, tools};
use crate::{
    api::{
        http::error::ApiError,
        request::{
            body::Body,
            tools::{ToolList, ToolNames, read_tool_choice},
            unchecked::UncheckedChat,
            unsupported::{Refusal, is_on, lists},
        },
    },
    text::{ChatInput, Ending, Role, Turn},
};

const NO_LOGPROBS: &str = "log-probabilities are reported only by chat and completions";
pub const REFUSED: [Refusal; 2] = [
    ("top_logprobs", is_on, NO_LOGPROBS),
    ("include", |list| lists(list, |item| item == "message.output_text.logprobs"), NO_LOGPROBS),
];

#[derive(Deserialize, ToSchema)]
pub struct ResponsesFields {
    instructions: Option<String>,
    /// A string, or an array of items.
    input: Value,
    /// Of type `function`, `custom`, `namespace` or `tool_search`. Hosted tools are skipped.
    #[serde(default)]
    tools: Vec<Value>,
    #[serde(default)]
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    /// Whether the server keeps the response, for later requests to link to; by default true.
    #[expect(dead_code, reason = "`api/stored` follows it")]
    store: Option<bool>,
    /// Puts that response's input and output before `input`. Its instructions and tools do not carry over.
    #[expect(dead_code, reason = "`api/stored` follows it")]
    previous_response_id: Option<String>,
}

/// A `configuration_update` item may set the effort and the text format, which are written to
/// `body`.
pub fn read_chat(body: &mut Body) -> Result<(UncheckedChat, ToolNames), ApiError> {
    let fields: ResponsesFields = body.read()?;
    let instructions = fields.instructions.filter(|text| !text.is_empty());
    let turns = Vec::from_iter(instructions.map(|text| Turn::new(Role::System, text)));
    let mut history = ItemHistory { turns, tools: ToolList::default(), body };
    tools::offer_all(&fields.tools, "tools", &mut history.tools)?;
    match fields.input {
        Value::String(text) => history.turns.push(Turn::new(Role::User, text)),
        Value::Array(items) => history.add_all(&items)?,
        _ => return Err(ApiError::invalid("input", "expected a string or an array of items")),
    }
    let name_of = |reference: &Value| tools::name_in(reference).map(|name| name.for_model());
    let names = history.tools.names();
    let input = ChatInput {
        turns: history.turns,
        ending: Ending::Answer,
        tools: history.tools.into_offered(),
        tool_choice: read_tool_choice(&fields.tool_choice, name_of)?,
        allows_parallel_calls: fields.parallel_tool_calls.unwrap_or(true),
    };
    Ok((UncheckedChat { field: "input", input, is_reasoning_opt_in: false }, names))
}
