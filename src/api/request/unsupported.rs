//! Fields that OpenAI, Anthropic, llama-server or vLLM define, that would change the answer, and
//! that this server does not follow. Each is refused if it is in use, rather than ignored.

use serde_json::Value;

use super::body::Body;
use crate::api::http::error::{ApiError, require};

/// The paths of some fields, separated by spaces; the test of whether one is in use; and why it is
/// refused.
pub type Refusal = (&'static str, fn(&Value) -> bool, &'static str);

const NOT_SUPPORTED: &str = "is not supported";
const NOT_STORED: &str = "send the whole history and wait for the reply, or link turns with previous_response_id on /v1/responses";
const NO_HOSTED_TOOLS: &str =
    "the server runs no tools; offer them in tools, and run them yourself";
const NO_COMPACTION: &str = "the server does not shorten a conversation; do that in the client";

const ON_EVERY_ROUTE: [Refusal; 13] = [
    ("previous_response_id conversation background thread prompt.id", is_on, NOT_STORED),
    ("mcp_servers container", is_on, NO_HOSTED_TOOLS),
    ("web_search_options", is_given, NO_HOSTED_TOOLS),
    ("compaction truncate_prompt_tokens", is_on, NO_COMPACTION),
    ("context_management", drops_more_than_reasoning, NO_COMPACTION),
    ("audio image_data prompt_embeds", is_on, "this model reads and writes only text"),
    ("modalities", |kinds| lists(kinds, |kind| kind != "text"), "this model writes only text"),
    ("documents", is_on, "put them in a message, or in chat_template_kwargs"),
    ("chat_template", is_on, "start the server with --chat-template"),
    ("prompt_logprobs", is_given, "use echo and logprobs on /v1/completions"),
    ("separate_reasoning", |switch| *switch == false, "set reasoning_format to none"),
    ("reasoning.mode", |mode| is_on(mode) && mode != "standard", NOT_SUPPORTED),
    (
        "moderation prompt_cache_options.prewarm reasoning.experimental.persistent \
         output_config.task_budget lora lora_path grammar_lazy preserved_tokens \
         reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag \
         reasoning_budget_end_tags reasoning_control use_beam_search allowed_token_ids bad_words \
         logits_processors logprob_token_ids repetition_detection return_token_ids \
         return_tokens_as_token_ids return_hidden_states no_stop_trim stop_regex structural_tag \
         guided_whitespace_pattern structured_outputs.structural_tag \
         structured_outputs.whitespace_pattern structured_outputs.disable_any_whitespace \
         structured_outputs.disable_additional_properties",
        is_on,
        NOT_SUPPORTED,
    ),
];

pub const ONLY_NATIVE: Refusal =
    ("post_sampling_probs response_fields", is_on, "only /completion has it");

/// Fails if the body uses a field that every route refuses, or one of those `on_this_route`.
pub(super) fn refuse(body: &Body, on_this_route: &[Refusal]) -> Result<(), ApiError> {
    for (fields, is_in_use, why) in ON_EVERY_ROUTE.iter().chain(on_this_route) {
        for field in fields.split(' ') {
            require(!is_in_use(body.at(field)), field, why)?;
        }
    }
    Ok(())
}

fn is_given(value: &Value) -> bool {
    !value.is_null()
}

/// Some clients send every field that they know, with false, 0 or an empty value where it is off.
pub fn is_on(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
    }
}

/// Whether `list` is an array with an item that `is_wanted`.
pub fn lists(list: &Value, is_wanted: impl Fn(&Value) -> bool) -> bool {
    list.as_array().is_some_and(|items| items.iter().any(is_wanted))
}

/// Claude Code always asks for old reasoning to be kept or cleared. That is let through, and left
/// to the chat template.
fn drops_more_than_reasoning(management: &Value) -> bool {
    let clears_reasoning =
        |edit: &Value| edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking"));
    lists(management.get("edits").unwrap_or(management), |edit| !clears_reasoning(edit))
}
