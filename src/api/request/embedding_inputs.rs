//! The inputs of an embedding request, in OpenAI's forms and llama-server's, and the limits on them.

use serde::Deserialize;
use utoipa::ToSchema;

use super::prompts::for_prompt;
use crate::{
    api::{
        http::error::{ApiError, require},
        service::{EmbeddingRules, Service},
    },
    text::Encoding,
    token::{TokenId, TypedTokens},
};

/// OpenAI's limit.
pub const MAX_INPUTS: usize = 2048;
/// For all of a request's inputs together.
const MAX_TOKENS: usize = 1 << 21;

/// An array with no token id of its own is a list of inputs, so that form is tried first.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of either")]
pub enum EmbeddingInputs {
    Many(Vec<EmbeddingInput>),
    One(EmbeddingInput),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum EmbeddingInput {
    Text(String),
    /// These are joined. Special tokens are added only around the first, if it is text.
    Pieces(Vec<InputPiece>),
    Prompt {
        prompt_string: String,
    },
    /// The texts are joined.
    Parts {
        content: Vec<TextPart>,
    },
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum InputPiece {
    Token(u32),
    Text(String),
}

#[derive(Deserialize, ToSchema)]
pub struct TextPart {
    pub text: String,
}

/// Tokenises a request's inputs, and holds them to the limits.
pub struct InputReader<'a> {
    service: &'a Service,
    rules: EmbeddingRules,
    tokens: usize,
}

impl<'a> InputReader<'a> {
    pub fn new(service: &'a Service, rules: EmbeddingRules) -> Self {
        Self { service, rules, tokens: 0 }
    }

    pub fn read_all(
        mut self,
        field: &str,
        inputs: EmbeddingInputs,
    ) -> Result<Vec<TypedTokens>, ApiError> {
        match inputs {
            EmbeddingInputs::One(input) => Ok(vec![self.read(field, input)?]),
            EmbeddingInputs::Many(inputs) => {
                check_count(field, inputs.len())?;
                inputs
                    .into_iter()
                    .enumerate()
                    .map(|(i, input)| self.read(&format!("{field}[{i}]"), input))
                    .collect()
            }
        }
    }

    fn read(&mut self, field: &str, input: EmbeddingInput) -> Result<TypedTokens, ApiError> {
        let pieces = match input {
            EmbeddingInput::Text(text) | EmbeddingInput::Prompt { prompt_string: text } => {
                vec![InputPiece::Text(text)]
            }
            EmbeddingInput::Parts { content } => {
                vec![InputPiece::Text(content.into_iter().map(|part| part.text).collect())]
            }
            EmbeddingInput::Pieces(pieces) => pieces,
        };
        let (mut tokens, mut how) = (Vec::new(), Encoding::RAW_PROMPT);
        for piece in pieces {
            match piece {
                InputPiece::Token(id) => tokens.push(TokenId(id)),
                InputPiece::Text(_) if tokens.len() > self.rules.context => break,
                InputPiece::Text(text) => tokens.extend(self.encode(field, &text, how)?),
            }
            how.add_special = false;
        }
        self.check(field, tokens.into())
    }

    pub fn encode(&self, field: &str, text: &str, how: Encoding) -> Result<Vec<TokenId>, ApiError> {
        let lower = self.rules.lowercases.then(|| text.to_lowercase());
        self.service.encode(field, lower.as_deref().unwrap_or(text), for_prompt(self.service, how))
    }

    pub fn check(&mut self, field: &str, input: TypedTokens) -> Result<TypedTokens, ApiError> {
        let (tokens, most) = (input.tokens.len(), self.rules.context);
        require(tokens > 0, field, "must not be empty")?;
        if tokens > most {
            let mut error = ApiError::overflow(field, tokens, most);
            error.error.message = format!(
                "{field} is too large: it has at least {tokens} tokens, and this model's maximum \
                 context length is {most} tokens; split the text"
            );
            return Err(error);
        }
        if let Some(&token) =
            input.tokens.iter().find(|token| token.index() >= self.service.limits.vocabulary)
        {
            return Err(self.service.unknown_token(field, token));
        }
        self.tokens += tokens;
        require(
            self.tokens <= MAX_TOKENS,
            field,
            format!("a request may have {MAX_TOKENS} tokens in all; split it"),
        )?;
        Ok(input)
    }
}

pub fn check_count(field: &str, inputs: usize) -> Result<(), ApiError> {
    require(inputs > 0, field, "must not be empty")?;
    require(
        inputs <= MAX_INPUTS,
        field,
        format!("at most {MAX_INPUTS} are allowed; split the request"),
    )
}
