//! The HTTP front end: routes, wire types and server-sent events. Only this layer knows JSON.
//!
//! A request is validated, rendered and tokenised before any header is sent, so a stream that
//! cannot start still gets a real status.

mod access;
mod blocks;
mod body;
mod chat;
mod completions;
mod content;
mod conversation;
mod deltas;
mod error;
mod exchange;
mod generation;
mod logprobs;
mod messages;
mod metrics;
mod native;
mod openai;
mod openapi;
mod prompts;
mod responses;
mod sampler_fields;
mod service;
mod shape;
mod sse;
mod status;
mod thinking;
mod tokenize;
mod usage;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::{Method, StatusCode, Uri},
    middleware,
    response::IntoResponse,
    routing::{any, get, post},
};
use tower::ServiceBuilder;
use tower_http::{
    catch_panic::CatchPanicLayer,
    request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer},
};

pub use self::{
    access::Access,
    body::Body,
    chat::ReasoningFormat,
    error::ApiError,
    sampler_fields::{SamplerChoices, SamplerFields},
    service::{Defaults, Lifecycle, Service},
    status::{ModelCard, ModelFacts},
};

/// Routes of llama-server that this server does not offer.
const ABSENT: [&str; 9] = [
    "/embedding",
    "/embeddings",
    "/v1/embeddings",
    "/rerank",
    "/reranking",
    "/v1/rerank",
    "/v1/reranking",
    "/infill",
    "/slots/{id}",
];

pub fn router(lifecycle: Arc<Lifecycle>, access: Access) -> Router {
    let Access { keys, cors_origins, metrics, slots } = access;
    let absent = async |uri: Uri| {
        ApiError::new(StatusCode::NOT_IMPLEMENTED, format!("{} is not supported", uri.path()))
    };
    let routes =
        ABSENT.into_iter().fold(Router::new(), |routes, path| routes.route(path, any(absent)));
    let layers = ServiceBuilder::new()
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(access::cors(cors_origins))
        .layer(DefaultBodyLimit::max(body::MAX_BYTES));
    routes
        .route("/v1/chat/completions", post(chat::chat))
        .route("/chat/completions", post(chat::chat))
        .route("/v1/responses", post(responses::respond))
        .route("/responses", post(responses::respond))
        .route("/v1/responses/input_tokens", post(responses::input_tokens))
        .route("/v1/messages", post(messages::create_message))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/completions", post(completions::complete))
        .route("/completion", post(native::complete_natively))
        .route("/completions", post(native::complete_natively))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/apply-template", post(tokenize::apply_template))
        .route("/v1/models", get(status::models))
        .route("/models", get(status::models))
        .route("/v1/models/{*id}", get(status::model))
        .route("/metrics", if metrics { get(metrics::metrics) } else { any(absent) })
        .route("/props", get(status::props))
        .route("/model_info", get(status::model_info))
        .route("/get_model_info", get(status::model_info))
        .route("/server_info", get(status::model_info))
        .route("/get_server_info", get(status::model_info))
        .route("/slots", if slots { get(status::slots) } else { any(absent) })
        .route("/openapi.json", get(openapi::openapi))
        .route_layer(middleware::from_fn_with_state(keys.into(), access::check_key))
        .route("/", get("xingserve is running\n"))
        .route("/health", get(status::health))
        .route("/v1/health", get(status::health))
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not take {method}", uri.path()),
            )
        })
        .layer(CatchPanicLayer::custom(|_| {
            ApiError::internal("the request failed").into_response()
        }))
        .layer(middleware::map_response(messages::reword_errors))
        .layer(layers)
        .with_state(lifecycle)
}
