//! Server-sent events.

use std::{convert::Infallible, future::ready};

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::{
    deltas::{Delta, Deltas},
    service::Service,
};

pub fn json_event(data: impl Serialize) -> Event {
    Event::default().json_data(data).expect("wire types have string keys")
}

/// Streams the events that `translate` makes of each delta, and of the end (`None`). A failure is
/// one error event, and ends the stream.
pub fn respond(
    service: &Service,
    deltas: Deltas,
    mut translate: impl FnMut(Option<Delta>) -> Vec<Event> + Send + 'static,
) -> Response {
    let with_end = deltas.into_stream().map(Some).chain(stream::once(ready(None)));
    let events = with_end.scan(false, move |failed, item| {
        ready((!*failed).then(|| {
            let events = item.transpose().map(&mut translate);
            *failed = events.is_err();
            stream::iter(events.unwrap_or_else(|error| vec![json_event(error)]))
        }))
    });
    let sse = Sse::new(events.flatten().map(Ok::<_, Infallible>));
    let unbuffered = [("x-accel-buffering", "no")];
    match service.defaults.keep_alive {
        Some(interval) => {
            (unbuffered, sse.keep_alive(KeepAlive::new().interval(interval))).into_response()
        }
        None => (unbuffered, sse).into_response(),
    }
}
