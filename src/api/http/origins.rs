//! Keeps foreign web pages from calling the server through a user's browser.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::Response,
};
use tower_http::cors::{AllowOrigin, CorsLayer};

use super::error::ApiError;

/// Only installed programs, such as editors and desktop chat apps, have origins with these schemes.
/// A browser gives a local file the origin `null`, which any sandboxed frame has too.
const PROGRAM_SCHEMES: [&str; 6] =
    ["app", "file", "tauri", "vscode-file", "vscode-webview", "wails"];
/// No public DNS answers for these, so no foreign site can have a name under them.
const PRIVATE_DOMAINS: [&str; 3] = [".local", ".localhost", ".internal"];

#[derive(Clone)]
pub struct Origins {
    /// From `--cors-origins`, where `*` stands for all.
    listed: Arc<[String]>,
    has_keys: bool,
    is_on_loopback: bool,
}

impl Origins {
    pub fn new(listed: &[String], has_keys: bool, is_on_loopback: bool) -> Self {
        let normal = |origin: &String| origin.trim().trim_end_matches('/').to_lowercase();
        Self { listed: listed.iter().map(normal).collect(), has_keys, is_on_loopback }
    }

    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        let origin = origin.to_str().unwrap_or_default();
        let is_local = |host: String| {
            let is_this_machine = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
            host == "localhost"
                || host.ends_with(".localhost")
                || host.parse().is_ok_and(is_this_machine)
        };
        origin.split_once("://").is_some_and(|(scheme, _)| PROGRAM_SCHEMES.contains(&scheme))
            || host_of_origin(origin).is_some_and(is_local)
            || self.listed.iter().any(|listed| listed == "*" || listed == origin)
    }

    /// A site can point its own name at this machine (DNS rebinding). Its page is then of the same
    /// origin as the server, and only the `Host` header gives it away. A server with API keys needs
    /// no such check, because the page has no key.
    fn allows_host(&self, headers: &HeaderMap) -> bool {
        let Some(host) = headers.get(header::HOST) else { return true };
        let is_remote_program = !self.is_on_loopback && !headers.contains_key(header::ORIGIN);
        let is_trusted = |host: String| {
            let is_listed =
                |listed: &String| listed == "*" || host_of_origin(listed).as_ref() == Some(&host);
            !host.contains('.')
                || host.parse::<IpAddr>().is_ok()
                || PRIVATE_DOMAINS.iter().any(|domain| host.ends_with(domain))
                || self.listed.iter().any(is_listed)
        };
        let authority = Authority::try_from(host.as_bytes());
        self.has_keys || is_remote_program || authority.is_ok_and(|at| is_trusted(bare_host(&at)))
    }

    pub fn cors(self) -> CorsLayer {
        CorsLayer::very_permissive()
            .allow_origin(AllowOrigin::predicate(move |origin, _| self.allows_origin(origin)))
            .expose_headers([HeaderName::from_static("x-request-id"), header::RETRY_AFTER])
    }
}

fn host_of_origin(origin: &str) -> Option<String> {
    Uri::try_from(origin).ok()?.authority().map(bare_host)
}

/// In lower case, with no port, no final dot and no brackets around an IPv6 address.
fn bare_host(authority: &Authority) -> String {
    authority.host().trim_end_matches('.').trim_matches(['[', ']']).to_lowercase()
}

pub async fn check_origin(
    State(origins): State<Origins>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    if !origins.allows_host(headers) {
        let problem = "a server with no --api-key does not answer to this host name; \
            set a key, or add the name's origin to --cors-origins";
        return Err(ApiError::new(StatusCode::FORBIDDEN, problem));
    }
    // A browser sends a CORS preflight before it posts JSON, but not before it posts the same bytes
    // as a form or as plain text. A foreign page could thus make the server run inference, even
    // though it cannot read the reply.
    let is_foreign =
        headers.get(header::ORIGIN).is_some_and(|origin| !origins.allows_origin(origin));
    if is_foreign && !request.method().is_safe() && !declares_json(headers) {
        let problem = "this page's origin is not allowed; see --cors-origins";
        return Err(ApiError::new(StatusCode::FORBIDDEN, problem));
    }
    Ok(next.run(request).await)
}

fn declares_json(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    // If the header lists several types, a browser goes by the last.
    content_type.is_some_and(|text| text.starts_with("application/json") && !text.contains(','))
}
