//! Stored responses: `store`, `previous_response_id` and `item_reference`.
//!
//! This is a layer around `/v1/responses`, which sees only JSON going in and out. It makes a linked
//! request into one with its whole history, and keeps the response that comes back. So it works the
//! same in front of the route itself and in front of a model's own process, and outlives that process.

mod link;
mod record;
pub mod routes;
mod store;

use std::sync::Arc;

use axum::{
    Extension,
    body::{Body as HttpBody, Bytes},
    extract::{Request, State},
    http::header,
    middleware::Next,
    response::Response,
};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use self::record::{Owner, Record};
pub use self::store::ResponseStore;
use crate::{
    api::{
        http::{blocking::off_thread, body_limits, error::ApiError},
        request::body::Body,
    },
    engine::Tenant,
};

/// The events that end a stream, and hold the whole response.
const LAST_EVENTS: [&[u8]; 3] = [
    b"event: response.completed\ndata: ",
    b"event: response.incomplete\ndata: ",
    b"event: response.failed\ndata: ",
];

/// A record that waits for its response.
struct Pending {
    store: Arc<ResponseStore>,
    owner: Owner,
    item_ids: Vec<String>,
    input: Box<RawValue>,
}

pub async fn link_and_store(
    State(store): State<Arc<ResponseStore>>,
    Extension(tenant): Extension<Tenant>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    let (bytes, permit) = body_limits::receive(&head, body).await?;
    let only_counts = head.uri.path().ends_with("/input_tokens");
    let linked = off_thread(move || {
        let (mut body, owner) = (Body::parse(&bytes, permit)?, Owner::from(tenant));
        let Some(history) = link::history(&store, &owner, &body)? else { return Ok((bytes, None)) };
        let input =
            (!only_counts && body.at("store") != false).then(|| to_raw_value(&history.items));
        let input = input.transpose().map_err(ApiError::internal)?;
        let pending = input.map(|input| Pending { store, owner, item_ids: history.own_ids, input });
        if !history.is_linked {
            return Ok((bytes, pending));
        }
        body.set("input", history.items.into());
        Ok::<_, ApiError>((body.to_bytes(), pending))
    });
    let (bytes, pending) = linked.await??;
    head.headers.remove(header::CONTENT_LENGTH);
    let response = next.run(Request::from_parts(head, bytes.into())).await;
    let Some(pending) = pending.filter(|_| response.status().is_success()) else {
        return Ok(response);
    };
    let (head, body) = response.into_parts();
    if head.headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream") {
        return Ok(Response::from_parts(head, pending.watch(body)));
    }
    let json = axum::body::to_bytes(body, usize::MAX).await.map_err(ApiError::internal)?;
    pending.finish(json.clone(), false).await;
    Ok(Response::from_parts(head, json.into()))
}

impl Pending {
    /// Passes a stream on. The response is stored before its last event leaves, since the client may link
    /// to it at once.
    fn watch(self, body: HttpBody) -> HttpBody {
        let state = (body.into_data_stream(), Some(self), Vec::new());
        HttpBody::from_stream(stream::unfold(
            state,
            async |(mut chunks, mut pending, mut event)| {
                let chunk = chunks.next().await?;
                for line in
                    chunk.iter().flat_map(|chunk| chunk.split_inclusive(|&byte| byte == b'\n'))
                {
                    event.extend(line);
                    if event.ends_with(b"\n\n") {
                        let data = LAST_EVENTS.iter().find_map(|start| event.strip_prefix(*start));
                        if let Some((data, pending)) =
                            data.and_then(|data| Some((data, pending.take()?)))
                        {
                            pending.finish(Bytes::copy_from_slice(data), true).await;
                        }
                        event.clear();
                    }
                }
                Some((chunk, (chunks, pending, event)))
            },
        ))
    }

    async fn finish(self, json: Bytes, is_event: bool) {
        #[derive(Deserialize)]
        struct Event {
            response: Box<RawValue>,
        }
        #[derive(Deserialize)]
        struct Summary {
            id: String,
            created_at: i64,
            output: Vec<Item>,
        }
        #[derive(Deserialize)]
        struct Item {
            id: String,
        }
        let Self { store, owner, mut item_ids, input } = self;
        let stored = off_thread(move || {
            let response: Box<RawValue> = match is_event {
                true => serde_json::from_slice::<Event>(&json)?.response,
                false => serde_json::from_slice(&json)?,
            };
            let Summary { id, created_at, output } = serde_json::from_str(response.get())?;
            item_ids.extend(output.into_iter().map(|item| item.id));
            store.insert(Record {
                id,
                owner,
                created_at,
                item_ids,
                input,
                response,
                is_unsaved: false,
            });
            serde_json::Result::Ok(())
        });
        if !matches!(stored.await, Ok(Ok(()))) {
            tracing::error!("a response could not be read, and is not stored");
        }
    }
}
