//! Server-sent events.

use std::convert::Infallible;

use axum::response::{
    IntoResponse, Response,
    sse::{Event, Sse},
};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde_json::Value;

pub fn json_event(data: impl Serialize) -> Event {
    Event::default().json_data(data).expect("wire types have string keys")
}

/// An event whose SSE name is the `type` in its data, as in Responses and Messages.
pub fn typed_event(data: Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

/// A stream of events. `x-accel-buffering` keeps nginx from holding them back.
pub fn response(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    ([("x-accel-buffering", "no")], Sse::new(events.map(Ok::<_, Infallible>))).into_response()
}
