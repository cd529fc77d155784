//! The chat page, and Swagger UI at `/docs`. Both are in the binary, and load nothing from
//! elsewhere.

use std::sync::Arc;

use axum::{
    Router,
    extract::OriginalUri,
    http::{Uri, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use utoipa_swagger_ui::Config;

use crate::api::{http::error::ApiError, lifecycle::Lifecycle};

/// The chat page's content security policy. It requires Trusted Types and allows no policy for
/// making them, so no string can be parsed as markup.
const CHAT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const DOCS_POLICY: &str =
    "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
const CHAT_FILES: [(&str, &str, &str); 7] = [
    ("/web/icon.svg", "image/svg+xml", include_str!("../../../web/icon.svg")),
    ("/web/style.css", "text/css; charset=utf-8", include_str!("../../../web/style.css")),
    ("/web/app.js", SCRIPT, include_str!("../../../web/app.js")),
    ("/web/client.js", SCRIPT, include_str!("../../../web/client.js")),
    ("/web/markdown.js", SCRIPT, include_str!("../../../web/markdown.js")),
    ("/web/settings.js", SCRIPT, include_str!("../../../web/settings.js")),
    ("/web/view.js", SCRIPT, include_str!("../../../web/view.js")),
];

pub fn chat() -> Router<Arc<Lifecycle>> {
    let index = async |uri: OriginalUri| {
        let page = include_str!("../../../web/index.html");
        add_slash(&uri).unwrap_or_else(|| file(CHAT_POLICY, "text/html; charset=utf-8", page))
    };
    CHAT_FILES.into_iter().fold(
        Router::new().route("/", get(index)),
        |routes, (path, kind, text)| {
            routes.route(path, get(async move || file(CHAT_POLICY, kind, text)))
        },
    )
}

pub fn docs() -> Router<Arc<Lifecycle>> {
    let config = Arc::new(Config::from("../openapi.json").use_base_layout().validator_url("none"));
    let swagger = get(async move |uri: Uri| {
        let found = utoipa_swagger_ui::serve(uri.path().trim_start_matches("/docs/"), config);
        let found = found.map_err(ApiError::internal)?.ok_or_else(|| ApiError::no_route(&uri))?;
        Ok::<_, ApiError>(file(DOCS_POLICY, &found.content_type, found.bytes))
    });
    Router::new()
        .route("/docs", get(async |uri: OriginalUri| add_slash(&uri).unwrap_or_default()))
        .route("/docs/", swagger.clone())
        .route("/docs/{file}", swagger)
}

/// Redirects a path that lacks its final slash. The pages' links are relative, as is this redirect,
/// so that they work under any proxy's prefix.
fn add_slash(uri: &Uri) -> Option<Response> {
    let last = uri.path().rsplit('/').next().filter(|last| !last.is_empty())?;
    Some(Redirect::temporary(&format!("{last}/")).into_response())
}

fn file(policy: &str, content_type: &str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, body).into_response()
}
