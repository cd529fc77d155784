//! The HTTP front end. It translates each protocol to one request, and one stream of deltas back.
//!
//! A route in `routes` translates its body, `request` validates it, `generation` submits it to the
//! engine, and `stream` turns the engine's tokens into the deltas from which the route writes its
//! reply. `embedding` takes the place of `generation` for vectors and scores. `stored` keeps
//! responses, and `fleet` passes requests on to one of several models. `http` and `telemetry` serve them
//! all. This file puts the routes and layers together.
//!
//! A request is validated, rendered and tokenised before any header is sent, so a stream that
//! cannot start still gets a real status.

mod embedding;
mod fleet;
mod generation;
mod http;
mod lifecycle;
mod model_card;
mod openapi;
mod queue;
mod request;
mod routes;
mod service;
mod stored;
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
    fleet::{Fleet, FleetOptions, Offer, Report},
    http::api_keys::{ApiKey, ApiKeys},
    lifecycle::Lifecycle,
    model_card::{ModelCard, ModelFacts, Task},
    queue::Queue,
    request::body::Body,
    routes::status::ListedModel,
    service::{Defaults, EmbeddingRules, ReasoningFormat, Runner, Service},
    stored::ResponseStore,
};
use self::{
    http::{
        api_keys,
        body_limits::BodyLimits,
        cutoff,
        error::ApiError,
        origins::{self, Origins},
    },
    routes::{
        chat, completions, embeddings, messages, metrics, native, rerank, responses, status,
        tokenize, web_ui,
    },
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
    /// The name of this process's model, if it is one of several.
    pub as_child: Option<String>,
    /// A child has none, since its parent stores the responses.
    pub store: Option<Arc<ResponseStore>>,
}

type Routes = Router<Arc<Lifecycle>>;

pub fn router(lifecycle: Arc<Lifecycle>, options: &Options) -> Router {
    let (cutoff, traffic) = (
        lifecycle.cutoff.clone(),
        Arc::new(Traffic::new(options.keys.clone(), options.as_child.clone())),
    );
    let check_key = ServiceBuilder::new()
        .layer(middleware::from_fn_with_state(options.keys.clone(), api_keys::check_key))
        .layer(middleware::map_request(request_log::note_key));
    let routes = keyed_routes(options, lifecycle.fleet.as_ref())
        .route_layer(check_key)
        .merge(open_routes(options));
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
fn keyed_routes(options: &Options, fleet: Option<&Arc<Fleet>>) -> Routes {
    let to_model = |routes: Routes| match fleet {
        Some(fleet) => {
            routes.route_layer(middleware::from_fn_with_state(Arc::clone(fleet), fleet::forward))
        }
        None => routes,
    };
    let mut responses = to_model(response_routes());
    if let Some(store) = &options.store {
        let link = middleware::from_fn_with_state(Arc::clone(store), stored::link_and_store);
        responses =
            responses.route_layer(link).merge(stored_routes().with_state(Arc::clone(store)));
    }
    let routes = to_model(model_routes(options.slots))
        .merge(responses)
        .merge(listing_routes(options.metrics, fleet));
    match options.chat_page {
        true => routes.route("/web/render", post(web_ui::render)),
        false => routes,
    }
}

async fn unsupported(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, format!("{} is not supported", uri.path()))
}

/// The routes that one model answers.
fn model_routes(has_slots: bool) -> Routes {
    let rerank = ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"];
    rerank
        .into_iter()
        .fold(Router::new(), |routes, path| routes.route(path, post(rerank::rerank)))
        .route("/v1/chat/completions", post(chat::chat))
        .route("/chat/completions", post(chat::chat))
        .route("/v1/chat/completions/input_tokens", post(chat::chat_input_tokens))
        .route("/chat/completions/input_tokens", post(chat::chat_input_tokens))
        .route("/v1/messages", post(messages::create_message))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/completions", post(completions::complete))
        .route("/completion", post(native::complete_natively))
        .route("/completions", post(native::complete_natively))
        .route("/infill", post(native::infill))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/embeddings", post(embeddings::embed_natively))
        .route("/embedding", post(embeddings::embed_natively))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/tokenizer_info", get(tokenize::tokenizer_info))
        .route("/apply-template", post(tokenize::apply_template))
        .route("/props", get(status::props))
        .route("/model_info", get(status::model_info))
        .route("/get_model_info", get(status::model_info))
        .route("/server_info", get(status::model_info))
        .route("/get_server_info", get(status::model_info))
        .route("/slots", if has_slots { get(status::slots) } else { any(unsupported) })
        .route("/slots/{id}", any(unsupported))
}

fn response_routes() -> Routes {
    Router::new()
        .route("/v1/responses", post(responses::respond))
        .route("/responses", post(responses::respond))
        .route("/v1/responses/input_tokens", post(responses::input_tokens))
        .route("/responses/input_tokens", post(responses::input_tokens))
}

fn stored_routes() -> Router<Arc<ResponseStore>> {
    use stored::routes::{delete_response, get_response, list_input};
    ["/v1/responses", "/responses"].into_iter().fold(Router::new(), |routes, path| {
        routes
            .route(&format!("{path}/{{id}}"), get(get_response).delete(delete_response))
            .route(&format!("{path}/{{id}}/input_items"), get(list_input))
    })
}

/// The routes about all of the server's models, be it one or several.
fn listing_routes(has_metrics: bool, fleet: Option<&Arc<Fleet>>) -> Routes {
    let [models, model, metrics, load, unload] = match fleet {
        None => [
            get(status::models),
            get(status::model),
            get(metrics::metrics),
            any(unsupported),
            any(unsupported),
        ],
        Some(fleet) => {
            use fleet::routes::{load, metrics, model, models, unload};
            [get(models), get(model), get(metrics), post(load), post(unload)]
                .map(|route| route.with_state(Arc::clone(fleet)))
        }
    };
    Router::new()
        .route("/v1/models", models.clone())
        .route("/models", models)
        .route("/v1/models/{*id}", model)
        .route("/models/load", load)
        .route("/models/unload", unload)
        .route("/metrics", if has_metrics { metrics } else { any(unsupported) })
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
