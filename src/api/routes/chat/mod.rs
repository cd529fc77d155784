//! `POST /v1/chat/completions`

mod reply;
pub mod request;

use std::{collections::HashMap, sync::Arc};

use axum::{Json, response::Response};
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use self::{
    reply::{ChatChoice, ChatChunkChoice, ChatFormat},
    request::ConversationFields,
};
use super::{
    body_schemas::ChatRequest,
    envelope::{self, Reply},
};
use crate::api::{
    generation::{self, Caller},
    http::error::ApiError,
    lifecycle::Ready,
    request::{
        body::Body,
        unchecked::{RequestInput, UncheckedLogprobs, UncheckedRequest},
        unsupported::{ONLY_NATIVE, Refusal, is_on},
        validate::{Description, count_chat_tokens, validate},
    },
    service::{ReasoningFormat, Service},
    stream::usage::InputTokens,
};

const MAX_TOP_LOGPROBS: usize = 20;
const REFUSED: [Refusal; 2] =
    [ONLY_NATIVE, ("echo add_special_tokens", is_on, "only /v1/completions has it")];

#[derive(Deserialize, ToSchema)]
pub struct ChatFields {
    #[serde(default)]
    logprobs: bool,
    top_logprobs: Option<usize>,
    /// llama-server's form of `logprobs` and `top_logprobs` in one; 0 asks for none.
    #[serde(default)]
    n_probs: usize,
    /// `false` leaves the reasoning out of the reply.
    include_reasoning: Option<bool>,
    reasoning_format: Option<ReasoningFormat>,
    /// Adds `__verbose` to the reply.
    #[expect(dead_code, reason = "it is only described, and read by its path")]
    verbose: Option<bool>,
}

/// Answer a conversation
#[utoipa::path(
    post,
    path = "/v1/chat/completions",
    request_body = inline(ChatRequest<ChatFields, ConversationFields>),
    responses(
        (status = OK, content((Reply<ChatChoice> = "application/json"), (Reply<ChatChunkChoice> = "text/event-stream"))),
    )
)]
pub async fn chat(ready: Ready, caller: Caller, mut body: Body) -> Result<Response, ApiError> {
    let prepared = ready.prepare(move |service| {
        let (request, format) =
            validate(service, &mut body, &REFUSED, |body| translate(service, body))?;
        let verbose = (body.at("verbose") == true).then(|| request.describe(&service.tokenizer, true));
        let verbose = verbose.transpose()?.map(|Description { settings, prompts }| json!({"prompt": prompts.first(), "generation_settings": settings}));
        Ok((generation::start(service, &request, &caller)?, request.reply_options(), format, verbose))
    });
    let (deltas, options, format, verbose) = prepared.await?;
    envelope::respond(&ready.0, options, deltas, format, verbose).await
}

fn translate(service: &Service, body: &Body) -> Result<(UncheckedRequest, ChatFormat), ApiError> {
    let fields: ChatFields = body.read()?;
    let (chat, names) = request::read_chat(body)?;
    let format = ChatFormat {
        tokenizer: Arc::clone(&service.tokenizer),
        has_logprobs: fields.logprobs || fields.n_probs > 0,
        reasoning_format: fields.reasoning_format.unwrap_or(service.defaults.reasoning_format),
        includes_reasoning: fields
            .include_reasoning
            .unwrap_or(body.at("reasoning.exclude") != true),
        uses_functions: request::uses_functions(body),
        names,
        open_inputs: HashMap::new(),
    };
    let request = UncheckedRequest {
        logprobs: UncheckedLogprobs {
            is_on: format.has_logprobs,
            alternatives: fields.top_logprobs.unwrap_or(fields.n_probs),
            max_alternatives: MAX_TOP_LOGPROBS,
            field: "top_logprobs",
            after_chain: false,
        },
        inlines_reasoning: format.includes_reasoning
            && format.reasoning_format == ReasoningFormat::None,
        ..UncheckedRequest::new(RequestInput::Chat(chat))
    };
    Ok((request, format))
}

/// Count a conversation's tokens
#[utoipa::path(post, path = "/v1/chat/completions/input_tokens", request_body = ConversationFields, responses((status = OK, body = InputTokens)))]
pub async fn chat_input_tokens(
    ready: Ready,
    mut body: Body,
) -> Result<Json<InputTokens>, ApiError> {
    let read_chat = |body: &mut Body| Ok(request::read_chat(body)?.0);
    let count =
        ready.prepare(move |service| count_chat_tokens(service, &mut body, &REFUSED, read_chat));
    Ok(Json(InputTokens::new(count.await?)))
}
