//! Bounds a conversation, hands it to `text`, and names the field at fault if that fails.

use serde_json::{Map, Value};

use super::{
    output_limits::{OutputLimits, refusal},
    prompts::for_prompt,
    reasoning::ReasoningSettings,
    unchecked::UncheckedChat,
};
use crate::{
    api::{
        http::error::{ApiError, require},
        service::Service,
    },
    engine::Prompt,
    text::{ChatError, Encoding, ExpectedOutput, OutputRules, Turn},
};

const MAX_TURNS: usize = 1 << 15;

/// The prompt's text, and how to tokenise it.
pub fn render(
    service: &Service,
    UncheckedChat { field, input, .. }: &UncheckedChat,
    variables: Map<String, Value>,
) -> Result<(String, Encoding), ApiError> {
    require(!input.turns.is_empty(), field, "must not be empty")?;
    require(input.turns.len() <= MAX_TURNS, field, format!("at most {MAX_TURNS} are allowed"))?;
    service.check_prompt_size(field, input.turns.iter().map(Turn::text_bytes).sum())?;
    let quotes = service.defaults.quotes_control_tokens;
    let rendered = input.render(&service.template, &service.tokenizer, variables, quotes);
    rendered.map_err(|error| ApiError::invalid(field, error))
}

/// The prompt's tokens, and the rules for what follows them.
pub fn prepare(
    service: &Service,
    chat: &UncheckedChat,
    ReasoningSettings { variables, budget }: ReasoningSettings,
    limits: &OutputLimits,
) -> Result<(Prompt, OutputRules), ApiError> {
    let blame = |error| refusal(field_at_fault(&error, chat, limits), error);
    let (text, encoding) = render(service, chat, variables.clone())?;
    chat.input.check_tool_choice().map_err(blame)?;
    let prompt = tokenise(service, chat, variables, &text, encoding)?;

    let constraint = limits.constraint.as_ref().map(|(_, constraint)| constraint);
    let output =
        ExpectedOutput::new(&service.tokenizer, &service.template, &chat.input, &text, constraint)
            .map_err(blame)?;
    if output.is_constrained() {
        limits.check_grammar_can_end()?;
    }
    let room = limits.max_tokens.min(service.limits.context - prompt.tokens().len());
    let rules = output.rules(&service.template, &service.grammars, budget, room).map_err(blame)?;
    Ok((prompt, rules))
}

/// Makes a prompt of what `render` gave for these `variables`, and says where its messages lie.
fn tokenise(
    service: &Service,
    UncheckedChat { field, input, .. }: &UncheckedChat,
    variables: Map<String, Value>,
    text: &str,
    encoding: Encoding,
) -> Result<Prompt, ApiError> {
    let Service { template, tokenizer, .. } = service;
    service.check_prompt_size(field, text.len())?;
    let encoded = tokenizer.encode_with_offsets(text, for_prompt(service, encoding));
    let (tokens, offsets) = encoded.map_err(|error| ApiError::invalid(field, error))?;
    let prompt = service.prompt_from_tokens(field, tokens)?;
    let quotes = encoding.is_quoted;
    Ok(prompt.with_messages(input.message_ranges(template, tokenizer, variables, quotes, &offsets)))
}

fn field_at_fault(error: &ChatError, chat: &UncheckedChat, limits: &OutputLimits) -> &'static str {
    match (error, &limits.constraint) {
        (ChatError::Template(_) | ChatError::ContinuedUnderConstraint, _) => chat.field,
        (ChatError::UnknownTool(_) | ChatError::NoToolToCall, _) => "tool_choice",
        (ChatError::BadConstraint(_), Some((field, _))) => field,
        (ChatError::BadConstraint(_) | ChatError::BadTools(_), _) => "tools",
    }
}
