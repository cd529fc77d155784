//! `POST /tokenize`, `/detokenize` and `/apply-template`, in llama-server's form and in vLLM's, and
//! vLLM's `GET /tokenizer_info`.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat::request::{ConversationFields, read_chat};
use crate::{
    api::{
        http::error::{ApiError, require},
        lifecycle::Ready,
        request::{body::Body, validate::render_chat},
    },
    text::{Encoding, unquote},
    token::TokenId,
};

const MAX_DETOKENIZED_BYTES: usize = 16 << 20;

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

/// Turn text into tokens
#[utoipa::path(post, path = "/tokenize", request_body = TokenizeRequest, responses((status = OK, body = Tokenized)))]
pub async fn tokenize(ready: Ready, body: Body) -> Result<Response, ApiError> {
    let tokenized = ready.prepare(move |service| {
        let request: TokenizeRequest = body.read()?;
        let (field, (text, how)) = match (request.content, request.prompt) {
            (Some(content), _) => ("content", (content, Encoding::VERBATIM)),
            (None, Some(prompt)) => ("prompt", (prompt, Encoding::VERBATIM)),
            _ if body.get("messages").is_some() => {
                ("messages", render_chat(service, &body, &read_chat(&body)?.0)?)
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
        let tokenized = Tokenized {
            tokens: tokens.iter().map(describe).collect(),
            count: tokens.len(),
            max_model_len: service.limits.context,
        };
        Ok(Json(tokenized).into_response())
    });
    tokenized.await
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

/// Turn tokens into text
#[utoipa::path(post, path = "/detokenize", request_body = DetokenizeRequest, responses((status = OK, body = Detokenized)))]
pub async fn detokenize(ready: Ready, body: Body) -> Result<Response, ApiError> {
    let detokenized = ready.prepare(move |service| {
        let tokens: Vec<TokenId> =
            body.read::<DetokenizeRequest>()?.tokens.into_iter().map(TokenId).collect();
        if let Some(&unknown) = tokens.iter().find(|t| t.index() >= service.limits.vocabulary) {
            return Err(service.unknown_token("tokens", unknown));
        }
        let bytes: usize = tokens.iter().map(|&token| service.tokenizer.bytes(token).len()).sum();
        let problem = format!("their text must not exceed {MAX_DETOKENIZED_BYTES} bytes");
        require(bytes <= MAX_DETOKENIZED_BYTES, "tokens", problem)?;
        let content = service.tokenizer.decode(&tokens);
        Ok(Json(Detokenized { prompt: content.clone(), content }).into_response())
    });
    detokenized.await
}

#[derive(Serialize, ToSchema)]
pub struct Rendered {
    prompt: String,
}

/// Show a conversation's prompt
#[utoipa::path(post, path = "/apply-template", request_body = ConversationFields, responses((status = OK, body = Rendered)))]
pub async fn apply_template(ready: Ready, body: Body) -> Result<Response, ApiError> {
    let rendered = ready.prepare(move |service| {
        let (text, how) = render_chat(service, &body, &read_chat(&body)?.0)?;
        Ok(Json(Rendered { prompt: if how.is_quoted { unquote(&text) } else { text } })
            .into_response())
    });
    rendered.await
}

/// A token that the model does not have is null.
#[derive(Serialize, ToSchema)]
pub struct TokenizerInfo {
    bos_token: Option<String>,
    eos_token: Option<String>,
    pad_token: Option<String>,
    unk_token: Option<String>,
    chat_template: String,
    model_max_length: usize,
}

/// Get the special tokens and the chat template
#[utoipa::path(get, path = "/tokenizer_info", responses((status = OK, body = TokenizerInfo)))]
pub async fn tokenizer_info(Ready(service): Ready) -> Json<TokenizerInfo> {
    let tokenizer = &service.tokenizer;
    let spelling =
        |name| tokenizer.special_tokens().get(name).filter(|text| !text.is_empty()).cloned();
    let first_end = || tokenizer.end_tokens().first().map(|&token| tokenizer.decode(&[token]));
    Json(TokenizerInfo {
        bos_token: spelling("bos_token"),
        eos_token: spelling("eos_token").or_else(first_end),
        pad_token: spelling("pad_token"),
        unk_token: spelling("unk_token"),
        chat_template: service.template.source.clone(),
        model_max_length: service.limits.context,
    })
}
