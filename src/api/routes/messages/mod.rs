//! `POST /v1/messages`, Anthropic's protocol.

pub mod error;
mod events;
mod request;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

use self::{
    events::{MessageObject, MessageWriter},
    request::MessagesFields,
};
use super::body_schemas::ChatInputRequest;
use crate::api::{
    generation::{self, Caller},
    http::{blocking::off_thread, error::ApiError},
    lifecycle::Ready,
    request::{
        body::Body,
        unchecked::{RequestInput, UncheckedRequest},
        validate::{count_chat_tokens, validate},
    },
    stream::translator::{Translator, stream_reply},
};

/// Answer a conversation, in Anthropic's form
#[utoipa::path(
    post,
    path = "/v1/messages",
    request_body = inline(ChatInputRequest<MessagesFields>),
    responses(
        (status = OK, content((MessageObject = "application/json"), (Object = "text/event-stream"))),
    )
)]
pub async fn create_message(
    ready: Ready,
    caller: Caller,
    mut body: Body,
) -> Result<Response, ApiError> {
    let prepared = ready.prepare(move |service| {
        let (request, ()) = validate(service, &mut body, &[], translate)?;
        Ok((generation::start(service, &request, &caller)?, request.reply_options().is_streamed))
    });
    let ((deltas, is_streamed), mut writer) = (prepared.await?, MessageWriter::new(&ready.0));
    if is_streamed {
        return Ok(stream_reply(ready.0.defaults.keep_alive, deltas.into_stream(), writer));
    }
    let choices = deltas.fold().await?;
    off_thread(move || {
        choices.into_iter().for_each(|whole| _ = writer.delta(whole));
        Json(writer.object()).into_response()
    })
    .await
}

fn translate(body: &mut Body) -> Result<(UncheckedRequest, ()), ApiError> {
    let request = UncheckedRequest {
        has_choices: false,
        // `message_start` says how much of the prompt was cached, which is known after the first step.
        reports_progress: true,
        ..UncheckedRequest::new(RequestInput::Chat(request::read_chat(body)?))
    };
    Ok((request, ()))
}

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

/// Count a conversation's tokens, in Anthropic's form
#[utoipa::path(post, path = "/v1/messages/count_tokens", request_body = MessagesFields, responses((status = OK, body = TokenCount)))]
pub async fn count_tokens(ready: Ready, mut body: Body) -> Result<Json<TokenCount>, ApiError> {
    let count = ready
        .prepare(move |service| count_chat_tokens(service, &mut body, &[], request::read_chat));
    Ok(Json(TokenCount { input_tokens: count.await? }))
}
