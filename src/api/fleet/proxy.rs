//! Passes a request to a model's process, and its reply back.

use std::net::{Ipv4Addr, SocketAddr};

use axum::{
    body::{Body, Bytes},
    extract::{ConnectInfo, Request},
    http::{HeaderValue, header, request::Parts},
    response::Response,
};
use futures_util::{StreamExt, stream};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;

use super::process::Address;
use crate::api::http::{
    api_keys::{PARENT_HEADER, vouch},
    cutoff::Cutoff,
    error::ApiError,
};

/// The parent's own layers set the others.
const REPLY_HEADERS: [&str; 4] =
    ["content-type", "cache-control", "retry-after", "x-accel-buffering"];
const CRASHED: &str = "the model's process has ended; see the server's log";

/// Each request has its own connection, so dropping the reply cancels the request.
pub async fn send(address: &Address, head: &Parts, body: Vec<u8>) -> Result<Response, ApiError> {
    let exchange = async {
        let mut request = Request::builder()
            .method(&head.method)
            .uri(head.uri.path_and_query().map_or("/", |path| path.as_str()));
        let client = head
            .extensions
            .get::<ConnectInfo<SocketAddr>>()
            .map(|client| client.ip().to_canonical().to_string());
        let forwarded = head.headers.get_all("x-forwarded-for").iter().next_back().cloned();
        let forwarded = forwarded.or_else(|| HeaderValue::try_from(client?).ok());
        for (name, value) in [
            ("x-request-id", head.headers.get("x-request-id").cloned()),
            ("x-forwarded-for", forwarded),
        ] {
            request = value.into_iter().fold(request, |request, value| request.header(name, value));
        }
        let request = request
            .header(PARENT_HEADER, vouch(&address.secret, &head.extensions))
            .body(Body::from(body))?;
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, address.port)).await?;
        stream.set_nodelay(true)?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        anyhow::Ok(sender.send_request(request).await?)
    };
    let (theirs, body) = exchange.await.map_err(|_| ApiError::unavailable(CRASHED))?.into_parts();
    let mut response = Response::new(Body::new(body));
    *response.status_mut() = theirs.status;
    for name in REPLY_HEADERS {
        theirs.headers.get(name).map(|value| response.headers_mut().insert(name, value.clone()));
    }
    Ok(response)
}

/// Keeps `held` until the reply has ended. A stream that is cut short ends with an error event.
pub async fn relay(
    response: Response,
    held: impl Send + 'static,
    cutoff: Cutoff,
) -> Result<Response, ApiError> {
    let (head, body) = response.into_parts();
    if head.headers.get(header::CONTENT_TYPE).is_none_or(|kind| kind != "text/event-stream") {
        let whole = axum::body::to_bytes(body, usize::MAX)
            .await
            .map_err(|_| ApiError::unavailable(CRASHED))?;
        return Ok(Response::from_parts(head, whole.into()));
    }
    let state = Some((body.into_data_stream(), Box::pin(cutoff.reached()), held));
    let chunks = stream::unfold(state, async |state| {
        let (mut chunks, mut cutoff, held) = state?;
        let error = tokio::select! {
            chunk = chunks.next() => match chunk? {
                Ok(chunk) => return Some((chunk, Some((chunks, cutoff, held)))),
                Err(_) => ApiError::internal(CRASHED),
            },
            error = &mut cutoff => error,
        };
        // The clients of every protocol understand this form.
        let data = json!({"type": "error", "error": error.error});
        Some((Bytes::from(format!("event: error\ndata: {data}\n\n")), None))
    });
    Ok(Response::from_parts(head, Body::from_stream(chunks.map(Ok::<_, std::convert::Infallible>))))
}
