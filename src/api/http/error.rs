//! Errors in OpenAI's form. Bad input is never a 5xx, because SDKs retry those.

use std::fmt::Display;

use axum::{
    Json,
    extract::rejection::QueryRejection,
    http::{HeaderValue, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

pub const ENGINE_IS_DEAD: &str = "the engine has stopped; see the server's log";

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    pub error: Box<ErrorDetail>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ErrorDetail {
    pub message: String,
    r#type: &'static str,
    /// The request field at fault.
    pub param: Option<String>,
    pub code: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    n_prompt_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    n_ctx: Option<usize>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let r#type = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::NOT_IMPLEMENTED => "not_supported_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            StatusCode::INTERNAL_SERVER_ERROR => "server_error",
            _ => "invalid_request_error",
        };
        let message = message.to_string();
        let detail = ErrorDetail {
            message,
            r#type,
            param: None,
            code: None,
            n_prompt_tokens: None,
            n_ctx: None,
        };
        Self { status, error: Box::new(detail) }
    }

    pub fn invalid(field: &str, problem: impl Display) -> Self {
        let mut error = Self::new(StatusCode::BAD_REQUEST, format!("{field}: {problem}"));
        error.error.param = Some(field.to_owned());
        error
    }

    pub fn not_text(field: &str, kind: &str) -> Self {
        Self::invalid(
            field,
            format!("a part of type {kind:?} has no text, and this model reads only text"),
        )
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn no_route(uri: &Uri) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
    }

    pub fn panicked() -> Self {
        Self::internal("the request met a bug; see the server's log")
    }

    /// A 503, which tells the client to try again later or on another replica.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("the server is shutting down")
    }

    /// The prompt does not fit the context. Agents recognise that by the message, so it has
    /// llama-server's wording, OpenAI's wording, and OpenAI's code.
    pub fn overflow(field: &str, tokens: usize, context: usize) -> Self {
        let message = format!(
            "the request (at least {tokens} tokens, and one for the answer) exceeds the available \
             context size: this model's maximum context length is {context} tokens \
             (context_length_exceeded)"
        );
        let detail = ErrorDetail {
            message,
            r#type: "exceed_context_size_error",
            param: Some(field.to_owned()),
            code: Some("context_length_exceeded"),
            n_prompt_tokens: Some(tokens),
            n_ctx: Some(context),
        };
        Self { status: StatusCode::BAD_REQUEST, error: Box::new(detail) }
    }

    /// If this is a context overflow: the prompt's length and the context's, in tokens.
    pub fn overflow_counts(&self) -> Option<(usize, usize)> {
        self.error.n_prompt_tokens.zip(self.error.n_ctx)
    }
}

/// A 400 that names `field`, unless `condition` holds.
pub fn require(condition: bool, field: &str, problem: impl Display) -> Result<(), ApiError> {
    if condition { Ok(()) } else { Err(ApiError::invalid(field, problem)) }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(StatusCode::BAD_REQUEST, rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self)).into_response();
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("5"));
        }
        // The request log reads the error from here, and so does the layer that puts it in
        // Anthropic's form.
        response.extensions_mut().insert(self);
        response
    }
}
