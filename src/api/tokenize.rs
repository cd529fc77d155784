//! `POST /tokenize`, `/detokenize` and `/apply-template`, in llama-server's form and in vLLM's.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    body::Body,
    conversation::{self, ConversationFields},
    error::ApiError,
    lifecycle::Ready,
};
use crate::{
    text::{Encoding, unquote},
    token::TokenId,
};

/// The text is `content`, `prompt`, or the rendering of a chat request's `messages`.
#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    content: Option<String>,
    prompt: Option<String>,
    /// Whether to add BOS where the model wants it. By default only to a `prompt`.
    add_special: Option<bool>,
    add_special_tokens: Option<bool>,
    /// By default true.
    parse_special: Option<bool>,
    #[serde(default)]
    with_pieces: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Tokenized {
    tokens: Vec<Token>,
    count: usize,
    max_model_len: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Token {
    Id(u32),
    Text {
        id: u32,
        piece: String,
    },
    /// For a piece that is not valid UTF-8.
    Bytes {
        id: u32,
        piece: Vec<u8>,
    },
}

#[utoipa::path(post, path = "/tokenize", request_body = TokenizeRequest, responses((status = OK, body = Tokenized)))]
pub async fn tokenize(ready: Ready, body: Body) -> Result<Json<Tokenized>, ApiError> {
    let tokenized = ready.prepare(move |service| {
        let request: TokenizeRequest = body.read()?;
        let (field, (text, how)) = match (request.content, request.prompt) {
            (Some(content), _) => ("content", (content, Encoding::VERBATIM)),
            (None, Some(prompt)) => ("prompt", (prompt, Encoding::VERBATIM)),
            _ if body.get("messages").is_some() => {
                ("messages", conversation::read(service, &body)?.render(service)?)
            }
            _ => {
                return Err(ApiError::invalid(
                    "content",
                    "this field is required, or else prompt or messages",
                ));
            }
        };
        let add_special =
            request.add_special.or(request.add_special_tokens).unwrap_or(field == "prompt");
        let tokens = service.encode(
            field,
            &text,
            Encoding { add_special, parse_special: request.parse_special.unwrap_or(true), ..how },
        )?;
        let describe = |&token: &TokenId| match request
            .with_pieces
            .then(|| String::from_utf8(service.tokenizer.bytes(token).to_vec()))
        {
            None => Token::Id(token.0),
            Some(Ok(piece)) => Token::Text { id: token.0, piece },
            Some(Err(error)) => Token::Bytes { id: token.0, piece: error.into_bytes() },
        };
        Ok(Tokenized {
            tokens: tokens.iter().map(describe).collect(),
            count: tokens.len(),
            max_model_len: service.limits.context,
        })
    });
    tokenized.await.map(Json)
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeRequest {
    tokens: Vec<u32>,
}

/// The same text under both names.
#[derive(Serialize, ToSchema)]
pub struct Detokenized {
    content: String,
    prompt: String,
}

#[utoipa::path(post, path = "/detokenize", request_body = DetokenizeRequest, responses((status = OK, body = Detokenized)))]
pub async fn detokenize(ready: Ready, body: Body) -> Result<Json<Detokenized>, ApiError> {
    let content = ready.prepare(move |service| {
        let tokens: Vec<TokenId> =
            body.read::<DetokenizeRequest>()?.tokens.into_iter().map(TokenId).collect();
        match tokens.iter().find(|token| token.index() >= service.limits.vocabulary) {
            Some(&unknown) => Err(service.unknown_token("tokens", unknown)),
            None => Ok(service.tokenizer.decode(&tokens)),
        }
    });
    content.await.map(|content| Json(Detokenized { prompt: content.clone(), content }))
}

#[derive(Serialize, ToSchema)]
pub struct Rendered {
    prompt: String,
}

#[utoipa::path(post, path = "/apply-template", request_body = ConversationFields, responses((status = OK, body = Rendered)))]
pub async fn apply_template(ready: Ready, body: Body) -> Result<Json<Rendered>, ApiError> {
    let rendered = ready.prepare(move |service| {
        let (text, how) = conversation::read(service, &body)?.render(service)?;
        Ok(Rendered { prompt: if how.is_quoted { unquote(&text) } else { text } })
    });
    rendered.await.map(Json)
}
