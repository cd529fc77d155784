//! The HTTP front end. It translates each protocol to one request, and one stream of deltas back.
//!
//! A route in `routes` translates its body, `request` validates it, `generation` submits it to the
//! engine, and `stream` turns the engine's tokens into the deltas from which the route writes its
//! reply. `http` and `telemetry` serve them all. This file puts the routes and layers together.
//!
//! A request is validated, rendered and tokenised before any header is sent, so a stream that
//! cannot start still gets a real status.

mod generation;
mod http;
mod lifecycle;
mod model_card;
mod openapi;
mod queue;
mod request;
mod routes;
mod service;
mod stream;
mod telemetry;

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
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
    http::api_keys::{ApiKey, ApiKeys},
    lifecycle::Lifecycle,
    model_card::{ModelCard, ModelFacts},
    queue::Queue,
    request::body::Body,
    service::{Defaults, ReasoningFormat, Service},
};
use self::{
    http::{
        api_keys,
        body_limits::BodyLimits,
        cutoff,
        error::ApiError,
        origins::{self, Origins},
    },
    routes::{chat, completions, messages, metrics, native, responses, status, tokenize, web_ui},
    telemetry::{request_log, traffic::Traffic},
};

pub struct Options {
    pub keys: ApiKeys,
    pub cors_origins: Vec<String>,
    /// Whether only this machine can connect.
    pub is_on_loopback: bool,
    /// The path under which all routes lie: empty, or like `/llm`.
    pub prefix: String,
    /// How long a request's body may take to arrive.
    pub timeout: Option<Duration>,
    pub metrics: bool,
    pub slots: bool,
    pub chat_page: bool,
}

/// Routes of llama-server that this server does not offer.
const UNSUPPORTED_ROUTES: [&str; 9] = [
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

type Routes = Router<Arc<Lifecycle>>;

pub fn router(lifecycle: Arc<Lifecycle>, options: &Options) -> Router {
    let (cutoff, traffic) =
        (lifecycle.cutoff.clone(), Arc::new(Traffic::new(options.keys.clone())));
    let check_key = ServiceBuilder::new()
        .layer(middleware::from_fn_with_state(options.keys.clone(), api_keys::check_key))
        .layer(middleware::map_request(request_log::note_key));
    let routes = keyed_routes(options).route_layer(check_key).merge(open_routes(options));
    let mut router = with_fallbacks(routes).with_state(Arc::clone(&lifecycle));
    if !options.prefix.is_empty() {
        router = router.layer(middleware::map_request(request_log::note_route));
        // The container image's health check does not know the prefix.
        let root = Router::new().route("/health", get(status::health));
        router = with_fallbacks(root.nest_service(&options.prefix, router)).with_state(lifecycle);
    }
    let origins =
        Origins::new(&options.cors_origins, options.keys.are_required(), options.is_on_loopback);
    let layers = ServiceBuilder::new()
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(middleware::from_fn_with_state(Arc::clone(&traffic), request_log::log_request))
        .layer(origins.clone().cors())
        .layer(middleware::map_response(messages::error::reword_errors))
        .layer(middleware::from_fn_with_state(origins, origins::check_origin))
        .layer(middleware::from_fn_with_state(cutoff, cutoff::refuse_at_cutoff))
        .layer(Extension(traffic))
        .layer(Extension(BodyLimits::new(options.timeout)));
    router.layer(CatchPanicLayer::custom(|_| ApiError::panicked().into_response())).layer(layers)
}

/// The routes that need an API key: all that reveal or compute anything.
fn keyed_routes(&Options { metrics, slots, .. }: &Options) -> Routes {
    let unsupported = async |uri: Uri| {
        ApiError::new(StatusCode::NOT_IMPLEMENTED, format!("{} is not supported", uri.path()))
    };
    UNSUPPORTED_ROUTES
        .into_iter()
        .fold(Router::new(), |routes, path| routes.route(path, any(unsupported)))
        .route("/v1/chat/completions", post(chat::chat))
        .route("/chat/completions", post(chat::chat))
        .route("/v1/chat/completions/input_tokens", post(chat::chat_input_tokens))
        .route("/chat/completions/input_tokens", post(chat::chat_input_tokens))
        .route("/v1/responses", post(responses::respond))
        .route("/responses", post(responses::respond))
        .route("/v1/responses/input_tokens", post(responses::input_tokens))
        .route("/responses/input_tokens", post(responses::input_tokens))
        .route("/v1/messages", post(messages::create_message))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/completions", post(completions::complete))
        .route("/completion", post(native::complete_natively))
        .route("/completions", post(native::complete_natively))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/tokenizer_info", get(tokenize::tokenizer_info))
        .route("/apply-template", post(tokenize::apply_template))
        .route("/v1/models", get(status::models))
        .route("/models", get(status::models))
        .route("/v1/models/{*id}", get(status::model))
        .route("/metrics", if metrics { get(metrics::metrics) } else { any(unsupported) })
        .route("/props", get(status::props))
        .route("/model_info", get(status::model_info))
        .route("/get_model_info", get(status::model_info))
        .route("/server_info", get(status::model_info))
        .route("/get_server_info", get(status::model_info))
        .route("/slots", if slots { get(status::slots) } else { any(unsupported) })
}

fn open_routes(options: &Options) -> Routes {
    let chat_page = match options.chat_page {
        true => web_ui::chat(),
        false => Router::new().route("/", get("xingserve is running\n")),
    };
    (chat_page.merge(web_ui::docs()))
        .route("/openapi.json", get(Json(openapi::document(&options.prefix))))
        .route("/health", get(status::health))
        .route("/v1/health", get(status::health))
}

/// Makes an unknown path or method a JSON error like any other.
fn with_fallbacks(routes: Routes) -> Routes {
    routes.fallback(async |uri: Uri| ApiError::no_route(&uri)).method_not_allowed_fallback(
        async |method: Method, uri: Uri| {
            let problem = format!("{} does not take {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, problem)
        },
    )
}
