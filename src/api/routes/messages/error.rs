//! Errors in Anthropic's form.

use axum::{
    Json,
    http::{StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::http::error::ApiError;

#[derive(Serialize, ToSchema)]
pub struct MessagesError {
    r#type: &'static str,
    /// Its `type` and `message`.
    error: Value,
}

impl From<&ApiError> for MessagesError {
    fn from(error: &ApiError) -> Self {
        let kind = match error.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Claude Code parses both numbers, and then compacts its history. A prompt that just fills
        // the context leaves no token for the answer, so its maximum is one less.
        let message = match error.overflow_counts() {
            Some((tokens, context)) => format!(
                "prompt is too long: {tokens} tokens > {} maximum",
                context - usize::from(tokens == context)
            ),
            None => error.error.message.clone(),
        };
        Self { r#type: "error", error: json!({"type": kind, "message": message}) }
    }
}

/// Puts any error under `/v1/messages` in Anthropic's form, even one from a layer such as the key
/// check.
pub async fn reword_errors(uri: Uri, response: Response) -> Response {
    let error =
        response.extensions().get::<ApiError>().filter(|_| uri.path().contains("/v1/messages"));
    match error.map(MessagesError::from) {
        Some(error) => {
            let (mut head, _) = response.into_parts();
            head.headers.remove(header::CONTENT_LENGTH);
            (head, Json(error)).into_response()
        }
        None => response,
    }
}
