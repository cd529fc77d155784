//! The `prompt` field of the routes that take no chat messages.

use serde::Deserialize;
use utoipa::ToSchema;

use super::output_limits::{OutputLimits, refusal};
use crate::{
    api::{
        http::error::{ApiError, require},
        service::Service,
    },
    engine::Prompt,
    text::{Encoding, OutputRules},
    token::TokenId,
};

/// The most sequences in one request, which has `n` for each prompt.
const MAX_SEQUENCES: usize = 1024;
/// For all of a request's sequences together, each of which keeps a copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 1 << 24;
/// An agent's prompt may be many times as long as a small context. Counting so many tokens is cheap.
const ALWAYS_COUNTED_TOKENS: usize = 100_000;

#[derive(Deserialize, ToSchema)]
pub struct PromptField {
    prompt: Prompts,
    /// `false` adds no BOS to a prompt that is text.
    add_special_tokens: Option<bool>,
}

/// An array with no token id of its own is a list of prompts, so that form is tried first.
#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string, an array of token ids and strings, or an array of either"
)]
enum Prompts {
    Many(Vec<RawPrompt>),
    One(RawPrompt),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum RawPrompt {
    Text(String),
    /// These are joined. BOS is added only if the first is text.
    Parts(Vec<PromptPart>),
    Object(PromptObject),
}

/// llama-server's form for a text with media. Only one without media can be read.
#[derive(Deserialize, ToSchema)]
struct PromptObject {
    prompt_string: String,
    #[serde(default)]
    multimodal_data: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum PromptPart {
    Token(u32),
    Text(String),
}

impl PromptField {
    /// The tokenised prompts for `n` choices each, with the text of those that came as text.
    pub(super) fn encode(
        self,
        service: &Service,
        n: usize,
    ) -> Result<Vec<(Prompt, Option<String>)>, ApiError> {
        let prompts = match self.prompt {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        require(!prompts.is_empty(), "prompt", "must not be empty")?;
        let problem = format!("prompts times n must not exceed {MAX_SEQUENCES}");
        require(prompts.len() * n <= MAX_SEQUENCES, "prompt", problem)?;
        let add_special = self.add_special_tokens.unwrap_or(true);
        let how = for_prompt(service, Encoding { add_special, ..Encoding::RAW_PROMPT });
        let mut total = 0;
        let encode = |prompt| {
            let (prompt, text) = match prompt {
                RawPrompt::Object(PromptObject { multimodal_data, .. })
                    if !multimodal_data.is_empty() =>
                {
                    return Err(ApiError::invalid(
                        "prompt.multimodal_data",
                        "this model reads only text",
                    ));
                }
                RawPrompt::Object(PromptObject { prompt_string: text, .. })
                | RawPrompt::Text(text) => {
                    (service.prompt_from_text("prompt", &text, how)?, Some(text))
                }
                RawPrompt::Parts(parts) => (join(service, parts, how)?, None),
            };
            total += prompt.tokens().len();
            check_total(total, n)?;
            Ok((prompt, text))
        };
        prompts.into_iter().map(encode).collect()
    }
}

fn join(service: &Service, parts: Vec<PromptPart>, mut how: Encoding) -> Result<Prompt, ApiError> {
    let mut tokens = Vec::new();
    for part in parts {
        match part {
            PromptPart::Token(id) => tokens.push(TokenId(id)),
            PromptPart::Text(_) if tokens.len() > how.most_tokens => break,
            PromptPart::Text(text) => {
                service.check_prompt_size("prompt", text.len())?;
                tokens.extend(service.encode("prompt", &text, how)?);
            }
        }
        how.add_special = false;
    }
    service.prompt_from_tokens("prompt", tokens)
}

/// Makes tokenising stop at twice the context, or at `ALWAYS_COUNTED_TOKENS`. Below that, the error for a prompt that is too long
/// has its exact length, from which agents work out how much of their history to drop.
pub(super) fn for_prompt(service: &Service, how: Encoding) -> Encoding {
    Encoding { most_tokens: ALWAYS_COUNTED_TOKENS.max(2 * service.limits.context), ..how }
}

/// `tokens` is the length of all of a request's prompts, each of which has `n` choices.
pub(super) fn check_total(tokens: usize, n: usize) -> Result<(), ApiError> {
    let problem = format!(
        "the prompts' tokens times n must not exceed {MAX_PROMPT_TOKENS}; split the request"
    );
    require(tokens * n <= MAX_PROMPT_TOKENS, if n > 1 { "n" } else { "prompt" }, problem)
}

pub(super) fn output_rules(
    service: &Service,
    limits: &OutputLimits,
) -> Result<OutputRules, ApiError> {
    let Some((field, constraint)) = &limits.constraint else { return Ok(OutputRules::default()) };
    limits.check_grammar_can_end()?;
    OutputRules::for_raw_prompt(&service.tokenizer, &service.grammars, constraint)
        .map_err(|error| refusal(field, error))
}
