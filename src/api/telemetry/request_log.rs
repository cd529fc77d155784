//! The one log line of each request. The request's choices share it, and it is written when the
//! last of them has ended, which for a stream is long after the status was sent.
//!
//! The line never holds a key, a prompt, an answer or a query. Of the headers, it has only the
//! request's id and the address that a proxy forwards.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use axum::{
    extract::{ConnectInfo, MatchedPath, Request, State},
    http::{HeaderMap, Method, StatusCode},
    middleware::Next,
    response::Response,
};

use super::{
    tally::Tally,
    traffic::{KeyTokens, Traffic},
};
use crate::api::http::{api_keys::KeyName, error::ApiError};

/// A bound on the id and on the path, which the client chooses.
const MAX_LOGGED_CHARS: usize = 128;
/// nginx's status for a client that left before the reply.
const CLIENT_LEFT: u16 = 499;
/// These paths are polled every few seconds, so they are logged only at the debug level, unless the
/// key is wrong.
const PROBES: [&str; 2] = ["/health", "/metrics"];

#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<LogLine>>);

struct LogLine {
    traffic: Arc<Traffic>,
    id: String,
    client: Option<IpAddr>,
    forwarded_for: Option<IpAddr>,
    key: Option<KeyName>,
    route: Option<MatchedPath>,
    method: Method,
    path: String,
    arrival: Instant,
    status: Option<StatusCode>,
    error: Option<String>,
    tally: Option<Tally>,
    finish_reason: Option<&'static str>,
    is_left_to_child: bool,
}

/// The layer that gives each request its `RequestLog`, as an extension.
pub async fn log_request(
    State(traffic): State<Arc<Traffic>>,
    mut request: Request,
    next: Next,
) -> Response {
    let clip = |text: &str| text.chars().take(MAX_LOGGED_CHARS).collect();
    let id = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
    let client = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let log = RequestLog(Arc::new(Mutex::new(LogLine {
        traffic,
        id: clip(id.unwrap_or_default()),
        client: client.map(|client| client.ip().to_canonical()),
        forwarded_for: forwarded_for(request.headers()),
        key: None,
        route: request.extensions().get().cloned(),
        method: request.method().clone(),
        path: clip(request.uri().path()),
        arrival: Instant::now(),
        status: None,
        error: None,
        tally: None,
        finish_reason: None,
        is_left_to_child: false,
    })));
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    log.line().status = Some(response.status());
    response.extensions().get().into_iter().for_each(|error| log.note_error(error));
    if let Some(wrong_key) = response.extensions().get::<KeyName>() {
        log.line().key = Some(wrong_key.clone());
    }
    response
}

/// The last address, which is the one that the nearest proxy has added.
fn forwarded_for(headers: &HeaderMap) -> Option<IpAddr> {
    let addresses = headers.get_all("x-forwarded-for").iter().next_back()?.to_str().ok()?;
    addresses.rsplit(',').next()?.trim().parse().ok()
}

/// A layer for after the key check.
pub async fn note_key(request: Request) -> Request {
    if let Some(log) = request.extensions().get::<RequestLog>() {
        log.line().key = request.extensions().get().cloned();
    }
    request
}

/// A layer for the routes under a prefix, which are matched only after `log_request` has begun.
pub async fn note_route(request: Request) -> Request {
    if let Some(log) = request.extensions().get::<RequestLog>() {
        log.line().route = request.extensions().get().cloned();
    }
    request
}

impl RequestLog {
    fn line(&self) -> MutexGuard<'_, LogLine> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn arrival(&self) -> Instant {
        self.line().arrival
    }

    /// The counters of the request's key, if the server has keys.
    pub fn key_tokens(&self) -> Option<KeyTokens> {
        let line = self.line();
        line.key.as_ref().map(|name| line.traffic.tokens_of(name))
    }

    /// A 4xx error's message may quote the request, so only the name of its field is logged.
    pub fn note_error(&self, ApiError { status, error }: &ApiError) {
        let fault = status.is_server_error().then(|| error.message.clone());
        let field = error.param.as_deref().and_then(|path| path.split(['.', '[']).next());
        self.line().error = fault.or(field.map(|field| format!("invalid {field}")));
    }

    /// A model's own process has answered, and writes the line with more in it.
    pub fn leave_to_child(&self) {
        self.line().is_left_to_child = true;
    }

    pub fn note_choice(&self, tally: Tally, counts_prompt: bool, finish_reason: &'static str) {
        let mut line = self.line();
        line.tally.get_or_insert_default().add(tally, counts_prompt);
        line.finish_reason = Some(finish_reason);
    }
}

impl Drop for LogLine {
    fn drop(&mut self) {
        let Self { id, method, path, error, tally, finish_reason, .. } = &*self;
        let (method, status) = (method.as_str(), self.status.map_or(CLIENT_LEFT, u16::from));
        self.traffic.count_reply(self.route.as_ref().map(MatchedPath::as_str), status);
        if self.is_left_to_child {
            return;
        }
        let (key, model) = (self.key.as_ref().map(|name| &*name.0), self.traffic.model.as_deref());
        let [client, forwarded_for] =
            [self.client, self.forwarded_for].map(|address| address.map(|ip| ip.to_string()));
        if PROBES.iter().any(|probe| path.ends_with(probe)) && status != StatusCode::UNAUTHORIZED {
            return tracing::debug!(
                id,
                client,
                forwarded_for,
                key,
                method,
                path,
                status,
                "request"
            );
        }
        let tenths = |number: f64| (number * 10.0).round() / 10.0;
        let milliseconds = |time: Duration| tenths(time.as_secs_f64() * 1e3);
        tracing::info!(
            id,
            client,
            forwarded_for,
            key,
            method,
            path,
            model,
            status,
            ms = milliseconds(self.arrival.elapsed()),
            queue_ms = tally.map(|tally| milliseconds(tally.queue_time)),
            prompt_tokens = tally.map(|tally| tally.prompt_tokens),
            cached = tally.map(|tally| tally.cached_tokens),
            prompt_ms = tally.map(|tally| milliseconds(tally.prompt_time)),
            prompt_per_second = tally.map(|tally| tenths(tally.prompt_per_second())),
            generated = tally.map(|tally| tally.completion_tokens),
            generated_per_second = tally.map(|tally| tenths(tally.generated_per_second())),
            drafts = tally.map(|tally| tally.drafts),
            accepted = tally.map(|tally| tally.accepted_drafts),
            finish_reason,
            error,
            "request"
        );
    }
}
