//! Sends a stream of deltas as the server-sent events of one protocol.

use std::{panic::AssertUnwindSafe, time::Duration};

use axum::response::{Response, sse::Event};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::deltas::Delta;
use crate::api::http::{
    error::ApiError,
    sse::{self, json_event, typed_event},
};

/// For a protocol's own ping events, when SSE comments are turned off.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// Turns deltas into the events of one protocol.
pub trait Translator: Send + 'static {
    fn start(&mut self) -> Vec<Event> {
        Vec::new()
    }

    fn delta(&mut self, delta: Delta) -> Vec<Event>;

    fn end(&mut self) -> Vec<Event> {
        Vec::new()
    }

    /// The last event of a stream that has failed.
    fn failure(&mut self, error: ApiError) -> Event {
        json_event(error)
    }

    /// An event to send in a silence, for clients to which an SSE comment is no sign of life.
    fn ping(&mut self) -> Option<Event> {
        None
    }
}

/// `keep_alive` is the longest silence before a ping or a comment is sent. `None` turns comments off.
pub fn stream_reply(
    keep_alive: Option<Duration>,
    deltas: impl Stream<Item = Result<Delta, ApiError>> + Send + Unpin + 'static,
    mut translator: impl Translator,
) -> Response {
    let first = translator.start();
    let interval = keep_alive.unwrap_or(PING_INTERVAL);
    let rest = stream::unfold(Some((deltas, translator)), move |state| async move {
        let ((mut deltas, mut translator), deadline) = (state?, Instant::now() + interval);
        loop {
            let events = match timeout_at(deadline, deltas.next()).await {
                Ok(Some(Ok(delta))) => translator.delta(delta),
                Ok(Some(Err(error))) => return Some((vec![translator.failure(error)], None)),
                Ok(None) => return Some((translator.end(), None)),
                Err(_) => {
                    let comment = keep_alive.map(|_| Event::DEFAULT_KEEP_ALIVE);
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
    // After a panic the translator is gone and cannot format the error. So this event has a form
    // that the clients of every protocol understand.
    let panic_event =
        |_| vec![typed_event(json!({"type": "error", "error": ApiError::panicked().error}))];
    let rest = rest.map(move |events| events.unwrap_or_else(panic_event));
    sse::response(stream::iter(first).chain(rest.flat_map(stream::iter)))
}
