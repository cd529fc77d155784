//! Whether the server takes work. It listens before the model is loaded and while it shuts down,
//! and answers 503 at those times.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{extract::FromRequestParts, http::request::Parts};

use super::{
    fleet::Fleet,
    http::{
        blocking::off_thread,
        cutoff::Cutoff,
        error::{ApiError, ENGINE_IS_DEAD},
    },
    service::Service,
};
use crate::progress;

const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Lifecycle {
    service: OnceLock<Arc<Service>>,
    /// With several models, this process has no service of its own.
    pub(super) fleet: Option<Arc<Fleet>>,
    pub(super) cutoff: Cutoff,
}

impl Lifecycle {
    pub fn of_fleet(fleet: Arc<Fleet>) -> Self {
        Self { service: OnceLock::new(), cutoff: fleet.cutoff.clone(), fleet: Some(fleet) }
    }

    /// Starts to take work, once the model is loaded.
    pub fn open(&self, service: Service) {
        let _ = self.service.set(Arc::new(service));
    }

    /// The service, even if it is shutting down or its engine has died.
    pub fn loaded(&self) -> Result<&Arc<Service>, ApiError> {
        self.service.get().ok_or_else(|| {
            let progress = progress::current().map(|progress| format!(" ({progress})"));
            ApiError::unavailable(format!("the model is loading{}", progress.unwrap_or_default()))
        })
    }

    /// Waits until the engine's thread has stopped.
    pub async fn engine_death(&self) {
        while self.service.get().is_none_or(|service| service.runner.is_alive()) {
            tokio::time::sleep(10 * POLL).await;
        }
    }

    /// Refuses new work, and waits until all that was accepted has been answered.
    pub async fn drain(&self) {
        let of_fleet = self.fleet.as_ref().map(|fleet| &fleet.queue);
        let Some(queue) = of_fleet.or(self.service.get().map(|service| &service.queue)) else {
            return;
        };
        queue.close();
        while !queue.is_empty() {
            tokio::time::sleep(POLL).await;
        }
    }

    /// Ends the requests that are left, each with an error.
    pub fn cut_off(&self) {
        self.cutoff.trigger();
    }
}

/// An extractor of the service, which answers 503 unless that can take work.
pub struct Ready(pub Arc<Service>);

impl FromRequestParts<Arc<Lifecycle>> for Ready {
    type Rejection = ApiError;

    async fn from_request_parts(
        _: &mut Parts,
        lifecycle: &Arc<Lifecycle>,
    ) -> Result<Self, ApiError> {
        Self::of(lifecycle)
    }
}

impl Ready {
    pub fn of(lifecycle: &Lifecycle) -> Result<Self, ApiError> {
        match lifecycle.loaded()? {
            service if service.queue.is_closed() => Err(ApiError::shutting_down()),
            service if !service.runner.is_alive() => Err(ApiError::unavailable(ENGINE_IS_DEAD)),
            service => Ok(Self(Arc::clone(service))),
        }
    }

    /// Runs `work`, such as validating and tokenising, off the threads that serve connections.
    pub async fn prepare<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let service = Arc::clone(&self.0);
        off_thread(move || work(&service)).await?
    }
}
