//! Who may call: API keys, and the origins that browsers are told to allow.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, Uri, header},
    middleware::Next,
    response::Response,
};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowOrigin, CorsLayer};

use super::error::ApiError;

pub struct Access {
    /// With none, any request is let in.
    pub keys: Vec<String>,
    pub cors_origins: Vec<String>,
    pub metrics: bool,
    pub slots: bool,
}

pub async fn check_key(
    State(keys): State<Arc<[String]>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    let header = |name: &str| headers.get(name).map(HeaderValue::as_bytes);
    let bearer = header(header::AUTHORIZATION.as_str())
        .and_then(|value| value.split_at_checked("bearer ".len()));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
    let is_known =
        |given: &[u8]| keys.iter().any(|key| key.as_bytes().ct_eq(given.trim_ascii()).into());
    if !keys.is_empty() && ![bearer, header("x-api-key")].into_iter().flatten().any(is_known) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong"));
    }
    Ok(next.run(request).await)
}

/// Pages on this machine are always allowed. `*` among `origins` allows all.
pub fn cors(origins: Vec<String>) -> CorsLayer {
    let allows = move |origin: &HeaderValue, _: &_| {
        let uri = Uri::try_from(origin.as_bytes()).unwrap_or_default();
        matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"))
            || origins
                .iter()
                .any(|allowed| allowed == "*" || origin == allowed.trim_end_matches('/'))
    };
    CorsLayer::very_permissive().allow_origin(AllowOrigin::predicate(allows))
}
