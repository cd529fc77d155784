//! Server-sent events.

use std::{convert::Infallible, panic::AssertUnwindSafe, time::Duration};

use axum::response::{
    IntoResponse, Response,
    sse::{Event, Sse},
};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::{deltas::Delta, error::ApiError, service::Service};

/// For a protocol's own pings, when comments have been turned off.
const PING_INTERVAL: Duration = Duration::from_secs(30);

pub fn json_event(data: impl Serialize) -> Event {
    Event::default().json_data(data).expect("wire types have string keys")
}

/// An event that is named after its `type`.
pub fn typed_event(data: Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

/// Words a stream of deltas as one protocol's events.
pub trait Translator: Send + 'static {
    fn start(&mut self) -> Vec<Event> {
        Vec::new()
    }

    fn delta(&mut self, delta: Delta) -> Vec<Event>;

    fn end(&mut self) -> Vec<Event> {
        Vec::new()
    }

    /// Ends the stream.
    fn failure(&mut self, error: ApiError) -> Event {
        json_event(error)
    }

    /// Breaks a silence, where a comment will not do.
    fn ping(&mut self) -> Option<Event> {
        None
    }
}

pub fn respond(
    service: &Service,
    deltas: impl Stream<Item = Result<Delta, ApiError>> + Send + Unpin + 'static,
    mut translator: impl Translator,
) -> Response {
    let (comments, first) = (service.defaults.keep_alive, translator.start());
    let interval = comments.unwrap_or(PING_INTERVAL);
    let rest = stream::unfold(Some((deltas, translator)), move |state| async move {
        let ((mut deltas, mut translator), deadline) = (state?, Instant::now() + interval);
        loop {
            let events = match timeout_at(deadline, deltas.next()).await {
                Ok(Some(Ok(delta))) => translator.delta(delta),
                Ok(Some(Err(error))) => return Some((vec![translator.failure(error)], None)),
                Ok(None) => return Some((translator.end(), None)),
                Err(_) => {
                    let comment = comments.map(|_| Event::DEFAULT_KEEP_ALIVE);
                    let ping = Vec::from_iter(translator.ping().or(comment));
                    return Some((ping, Some((deltas, translator))));
                }
            };
            if !events.is_empty() {
                return Some((events, Some((deltas, translator))));
            }
        }
    });
    let rest = AssertUnwindSafe(rest).catch_unwind();
    // The translator is gone by then, so this is worded for the clients of any protocol.
    let apology =
        |_| vec![typed_event(json!({"type": "error", "error": ApiError::panicked().error}))];
    let rest = rest.map(move |events| events.unwrap_or_else(apology));
    let events = stream::iter(first).chain(rest.flat_map(stream::iter));
    ([("x-accel-buffering", "no")], Sse::new(events.map(Ok::<_, Infallible>))).into_response()
}
