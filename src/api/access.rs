//! Who may call: API keys, and the web pages that a browser may call for.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header},
    middleware::Next,
    response::Response,
};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};
use tower_http::cors::{AllowOrigin, CorsLayer};

use super::error::ApiError;

/// Digests, so that comparing takes the same time whatever a key's length. With none, any request
/// is let in.
#[derive(Clone)]
pub struct Keys(Arc<[[u8; 32]]>);

impl Keys {
    pub fn new(keys: &[String]) -> Self {
        Self(keys.iter().map(|key| Sha256::digest(key).into()).collect())
    }

    fn contains(&self, given: &[u8]) -> bool {
        let given = Sha256::digest(given.trim_ascii());
        self.0.iter().fold(Choice::from(0), |found, key| found | key.ct_eq(&given)).into()
    }
}

pub async fn check_key(
    State(keys): State<Keys>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    let header = |name: &str| headers.get(name).map(HeaderValue::as_bytes);
    let bearer = header(header::AUTHORIZATION.as_str())
        .and_then(|value| value.split_at_checked("bearer ".len()));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
    let given = [bearer, header("x-api-key")];
    if !keys.0.is_empty() && !given.into_iter().flatten().any(|key| keys.contains(key)) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong"));
    }
    Ok(next.run(request).await)
}

/// Pages on this machine are always allowed. `*` allows all.
#[derive(Clone)]
pub struct Origins(Arc<[String]>);

impl Origins {
    pub fn new(origins: &[String]) -> Self {
        Self(
            origins
                .iter()
                .map(|origin| origin.trim().trim_end_matches('/').to_lowercase())
                .collect(),
        )
    }

    fn allows(&self, origin: &HeaderValue) -> bool {
        let uri = Uri::try_from(origin.as_bytes()).unwrap_or_default();
        matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"))
            || self.0.iter().any(|allowed| allowed == "*" || origin == allowed)
    }

    pub fn cors(self) -> CorsLayer {
        CorsLayer::very_permissive()
            .allow_origin(AllowOrigin::predicate(move |origin, _| self.allows(origin)))
            .expose_headers([HeaderName::from_static("x-request-id"), header::RETRY_AFTER])
    }
}

/// A browser asks first only before it posts JSON. Any page may post the same bytes as a form or as
/// plain text, and would have the work done even though it cannot read the reply.
pub async fn check_origin(
    State(origins): State<Origins>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    let is_foreign = headers.get(header::ORIGIN).is_some_and(|origin| !origins.allows(origin));
    if is_foreign && !request.method().is_safe() && !declares_json(headers) {
        let problem = "this page's origin is not allowed; see --cors-origins";
        return Err(ApiError::new(StatusCode::FORBIDDEN, problem));
    }
    Ok(next.run(request).await)
}

fn declares_json(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    // Of several types, a browser goes by the last.
    content_type.is_some_and(|text| text.starts_with("application/json") && !text.contains(','))
}
