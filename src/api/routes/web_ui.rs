//! The chat page, and Swagger UI at `/docs`. Both are in the binary, and load nothing from
//! elsewhere.

use std::{sync::Arc, thread};

use axum::{
    Json, Router,
    extract::OriginalUri,
    http::{Uri, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use serde::Deserialize;
use utoipa_swagger_ui::Config;

use crate::{
    api::{
        http::{
            blocking::off_thread,
            error::{ApiError, require},
        },
        lifecycle::Lifecycle,
        request::body::Body,
    },
    markdown,
};

/// The chat page's content security policy. It requires Trusted Types and allows no policy for
/// making them, so no string can be parsed as markup.
const CHAT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const DOCS_POLICY: &str =
    "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'";

const MAX_RENDERED_BYTES: usize = 1 << 20;
const RENDER_STACK_BYTES: usize = 64 << 20;

/// The route, the content type and the text of each of these files in `web/`.
macro_rules! embedded {
    ($($kind:literal: $($name:literal)+;)+) => {
        &[$($((concat!("/web/", $name), $kind, include_str!(concat!("../../../web/", $name))),)+)+]
    };
}

const CHAT_FILES: &[(&str, &str, &str)] = embedded! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "messages.css" "panels.css" "style.css";
    "text/javascript; charset=utf-8":
    "answer.js" "app.js" "asking.js" "blocks.js" "client.js" "clipboard.js"
    "composer.js" "connection.js" "conversation.js" "database.js" "dom.js" "drafts.js"
    "editor.js" "library.js" "message.js" "navigation.js" "notices.js" "numbers.js"
    "replies.js" "settings.js" "sidebar.js" "storage.js" "transcript.js" "transfer.js";
};

pub fn chat() -> Router<Arc<Lifecycle>> {
    let index = async |uri: OriginalUri| {
        let page = include_str!("../../../web/index.html");
        add_slash(&uri).unwrap_or_else(|| file(CHAT_POLICY, "text/html; charset=utf-8", page))
    };
    CHAT_FILES.iter().fold(Router::new().route("/", get(index)), |routes, &(path, kind, text)| {
        routes.route(path, get(async move || file(CHAT_POLICY, kind, text)))
    })
}

#[derive(Deserialize)]
struct RenderFields {
    text: String,
    /// Whether the answer is still being written.
    #[serde(default)]
    partial: bool,
}

/// `POST /web/render`: an answer's Markdown, as parts from which the page builds elements.
pub async fn render(body: Body) -> Result<Response, ApiError> {
    let rendered = off_thread(move || {
        let RenderFields { text, partial } = body.read()?;
        require(
            text.len() <= MAX_RENDERED_BYTES,
            "text",
            format!("at most {MAX_RENDERED_BYTES} bytes are allowed"),
        )?;
        let thread = thread::Builder::new().stack_size(RENDER_STACK_BYTES);
        let thread = thread.spawn(move || Json(markdown::render(&text, partial)).into_response());
        thread.map_err(ApiError::internal)?.join().map_err(|_| ApiError::panicked())
    });
    rendered.await?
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
