//! Finds the model that a request names, and passes the request on once that is loaded.

use std::{io, path::PathBuf, sync::Arc};

use axum::{
    Extension, Json,
    extract::{Query, Request, State, rejection::QueryRejection},
    http::{Method, StatusCode},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use serde_json::json;

use super::{
    pool::{Lease, Offer, Pool, Status},
    process::Address,
    proxy,
};
use crate::api::{
    http::{
        blocking::off_thread,
        body_limits::{self, BodyPermit},
        cutoff::Cutoff,
        error::ApiError,
    },
    queue::Queue,
    request::body::Body,
    telemetry::request_log::RequestLog,
};
use crate::engine::Tenant;

pub struct FleetOptions {
    pub most_loaded: usize,
    /// Whether a request loads its model.
    pub autoloads: bool,
    /// For all requests that wait or run.
    pub places: usize,
    /// Finds this server's own executable.
    pub program: fn() -> io::Result<PathBuf>,
}

pub struct Fleet {
    pub(super) pool: Arc<Pool>,
    autoloads: bool,
    pub queue: Queue,
    pub cutoff: Cutoff,
}

#[derive(Deserialize)]
pub struct Choice {
    pub(super) model: Option<String>,
    autoload: Option<String>,
}

impl Fleet {
    pub fn new(offers: Vec<Offer>, options: FleetOptions) -> Self {
        let pool = Arc::new(Pool::new(offers, options.most_loaded, options.program));
        Self {
            pool,
            autoloads: options.autoloads,
            queue: Queue::new(options.places),
            cutoff: Cutoff::default(),
        }
    }

    pub fn names(&self) -> String {
        Vec::from_iter(self.pool.offers.iter().map(|offer| &*offer.name)).join(", ")
    }

    /// Loads the models that are to be ready before any request, in the background.
    pub fn load_first_models(&self) {
        let pool = Arc::clone(&self.pool);
        tokio::spawn(async move {
            for model in (0..pool.offers.len()).filter(|&model| pool.offers[model].loads_at_start) {
                let _ = pool.lease(model).await.address().await;
            }
        });
    }

    /// How llama-server's clients recognise its router mode.
    fn props(&self) -> Response {
        let props = json!({
            "role": "router", "max_instances": self.pool.most_loaded.min(self.pool.offers.len()),
            "models_autoload": self.autoloads,
            "build_info": concat!("xingserve-", env!("CARGO_PKG_VERSION")),
        });
        Json(props).into_response()
    }

    pub(super) fn find(&self, name: Option<&str>) -> Result<usize, ApiError> {
        let offers = &self.pool.offers;
        let Some(name) = name.filter(|name| !name.is_empty() && offers.len() > 1) else {
            let problem = || ApiError::invalid("model", format!("name one of {}", self.names()));
            return (offers.len() == 1).then_some(0).ok_or_else(problem);
        };
        offers
            .iter()
            .position(|offer| offer.name == name || offer.aliases.iter().any(|alias| alias == name))
            .ok_or_else(|| {
                let problem =
                    format!("there is no model {name:.200}; the models are {}", self.names());
                let mut error = ApiError::new(StatusCode::NOT_FOUND, problem);
                (error.error.param, error.error.code) =
                    (Some("model".to_owned()), Some("model_not_found"));
                error
            })
    }

    pub(super) fn require_running(&self, model: usize) -> Result<(), ApiError> {
        match self.pool.status(model) {
            Status::Unloaded(_) => Err(ApiError::invalid(
                "model",
                format!("{} is not loaded", self.pool.offers[model].name),
            )),
            _ => Ok(()),
        }
    }

    pub(super) async fn load(&self, model: usize) -> Result<(Lease, Arc<Address>), ApiError> {
        let mut lease = self.pool.lease(model).await;
        let failed = |reason| {
            ApiError::internal(format!("{} failed to load: {reason}", self.pool.offers[model].name))
        };
        lease.address().await.map(|address| (lease, address)).map_err(failed)
    }
}

/// A layer that takes the place of the routes under it.
pub async fn forward(
    State(fleet): State<Arc<Fleet>>,
    Extension(tenant): Extension<Tenant>,
    Extension(log): Extension<RequestLog>,
    query: Result<Query<Choice>, QueryRejection>,
    request: Request,
    _: Next,
) -> Result<Response, ApiError> {
    let (Query(choice), (head, body)) = (query?, request.into_parts());
    let asks_about_all = head.uri.path() == "/props" && choice.model.is_none();
    if asks_about_all && fleet.pool.offers.len() > 1 {
        return Ok(fleet.props());
    }
    let place = fleet.queue.enter(tenant, 1)?;
    let (bytes, mut permit) = body_limits::receive(&head, body).await?;
    let (bytes, named) = match head.method {
        Method::POST => {
            off_thread(move || {
                let named = Body::parse(&bytes, BodyPermit::default())?
                    .at("model")
                    .as_str()
                    .map(str::to_owned);
                Ok::<_, ApiError>((bytes, named))
            })
            .await??
        }
        _ => (bytes, None),
    };
    permit.end_turn();
    let model = fleet.find(named.or(choice.model).as_deref())?;
    if !choice.autoload.map_or(fleet.autoloads, |switch| switch == "true" || switch == "1") {
        fleet.require_running(model)?;
    }
    let (lease, address) = fleet.load(model).await?;
    let response = proxy::send(&address, &head, bytes).await?;
    drop(permit);
    let response = proxy::relay(response, (lease, place), fleet.cutoff.clone()).await?;
    log.leave_to_child();
    Ok(response)
}
