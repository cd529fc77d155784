//! Whether the server takes work: it listens from before the model is loaded until after the last
//! request has finished.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{extract::FromRequestParts, http::request::Parts};

use super::{error::ApiError, service::Service};
use crate::progress;

pub const ENGINE_IS_DEAD: &str = "the engine has stopped; see the server's log";
const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Lifecycle(OnceLock<Arc<Service>>);

impl Lifecycle {
    pub fn open(&self, service: Service) {
        let _ = self.0.set(Arc::new(service));
    }

    /// Also while it is draining, or after its engine has died.
    pub fn loaded(&self) -> Result<&Arc<Service>, ApiError> {
        self.0.get().ok_or_else(|| {
            let progress = progress::current().map(|progress| format!(" ({progress})"));
            ApiError::unavailable(format!("the model is loading{}", progress.unwrap_or_default()))
        })
    }

    pub async fn engine_death(&self) {
        while self.0.get().is_none_or(|service| service.engine.is_alive()) {
            tokio::time::sleep(10 * POLL).await;
        }
    }

    /// Refuses new work, and waits until all that was accepted has been answered.
    pub async fn drain(&self) {
        let Some(service) = self.0.get() else { return };
        service.queue.close();
        while !service.queue.is_empty() {
            tokio::time::sleep(POLL).await;
        }
    }
}

/// Extracts the service, or answers 503.
pub struct Ready(pub Arc<Service>);

impl FromRequestParts<Arc<Lifecycle>> for Ready {
    type Rejection = ApiError;

    async fn from_request_parts(
        _: &mut Parts,
        lifecycle: &Arc<Lifecycle>,
    ) -> Result<Self, ApiError> {
        match lifecycle.loaded()? {
            service if service.queue.is_closed() => Err(ApiError::shutting_down()),
            service if !service.engine.is_alive() => Err(ApiError::unavailable(ENGINE_IS_DEAD)),
            service => Ok(Self(Arc::clone(service))),
        }
    }
}

impl Ready {
    /// Validates, renders and tokenises, off the HTTP threads.
    pub async fn prepare<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let service = Arc::clone(&self.0);
        off_thread(move || work(&service)).await?
    }
}

/// For work that grows with the request, which must not hold up other connections.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::panicked())
}
