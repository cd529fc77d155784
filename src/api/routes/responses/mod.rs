//! `POST /v1/responses`. A request comes here with its whole history: `api/stored` has followed any links.

mod events;
mod history;
mod items;
mod request;
mod tools;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use serde_json::Value;

use self::{
    events::{ResponseObject, ResponseWriter},
    request::{REFUSED, ResponsesFields},
};
use super::body_schemas::ChatInputRequest;
use crate::api::{
    generation::{self, Caller},
    http::{blocking::off_thread, error::ApiError},
    lifecycle::Ready,
    request::{
        body::Body,
        tools::ToolNames,
        unchecked::{RequestInput, UncheckedRequest},
        validate::{count_chat_tokens, validate},
    },
    stream::{
        translator::{Translator, stream_reply},
        usage::InputTokens,
    },
};

/// Validation refuses this field, since no other route follows it.
const PREVIOUS: &str = "previous_response_id";

/// Create a response
#[utoipa::path(
    post,
    path = "/v1/responses",
    request_body = inline(ChatInputRequest<ResponsesFields>),
    responses(
        (status = OK, content((ResponseObject = "application/json"), (Object = "text/event-stream"))),
    )
)]
pub async fn respond(ready: Ready, caller: Caller, mut body: Body) -> Result<Response, ApiError> {
    let prepared = ready.prepare(move |service| {
        let previous = body.set(PREVIOUS, Value::Null);
        let validated = validate(service, &mut body, &REFUSED, translate);
        body.set(PREVIOUS, previous);
        let (deltas, names) = match validated {
            Ok((request, names)) => (Ok(generation::start(service, &request, &caller)?), names),
            // Codex recognises a context overflow only as an event of the stream.
            Err(error) if error.overflow_counts().is_some() => (Err(error), ToolNames::new()),
            Err(error) => return Err(error),
        };
        Ok((deltas, body.at("stream") == true, ResponseWriter::new(service, &body, names)))
    });
    let keep_alive = ready.0.defaults.keep_alive;
    match prepared.await? {
        (Ok(deltas), true, writer) => Ok(stream_reply(keep_alive, deltas.into_stream(), writer)),
        (Err(overflow), true, writer) => {
            Ok(stream_reply(keep_alive, stream::iter([Err(overflow)]), writer))
        }
        (deltas, false, mut writer) => {
            deltas?.fold().await?.into_iter().for_each(|whole| _ = writer.delta(whole));
            off_thread(move || Json(writer.object()).into_response()).await
        }
    }
}

fn translate(body: &mut Body) -> Result<(UncheckedRequest, ToolNames), ApiError> {
    let (chat, names) = request::read_chat(body)?;
    Ok((
        UncheckedRequest { has_choices: false, ..UncheckedRequest::new(RequestInput::Chat(chat)) },
        names,
    ))
}

/// Count the tokens of a response's input
#[utoipa::path(post, path = "/v1/responses/input_tokens", request_body = ResponsesFields, responses((status = OK, body = InputTokens)))]
pub async fn input_tokens(ready: Ready, mut body: Body) -> Result<Json<InputTokens>, ApiError> {
    body.set(PREVIOUS, Value::Null);
    let read_chat = |body: &mut Body| Ok(request::read_chat(body)?.0);
    let count =
        ready.prepare(move |service| count_chat_tokens(service, &mut body, &REFUSED, read_chat));
    Ok(Json(InputTokens::new(count.await?)))
}
