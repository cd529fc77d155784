//! The moment at which a shutdown stops waiting. Each request that is left then ends with an error.

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use tokio::sync::watch;

use super::error::ApiError;

#[derive(Clone, Default)]
pub struct Cutoff(watch::Sender<bool>);

impl Cutoff {
    pub fn trigger(&self) {
        self.0.send_replace(true);
    }

    /// Waits for the cutoff, and gives the error that a request ends with.
    pub async fn reached(self) -> ApiError {
        let _ = self.0.subscribe().wait_for(|&is_reached| is_reached).await;
        ApiError::shutting_down()
    }
}

/// Answers 503 to a request that has no status yet at the cutoff. A stream has sent its status, and
/// gets the error with its deltas instead.
pub async fn refuse_at_cutoff(
    State(cutoff): State<Cutoff>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    tokio::select! {
        biased;
        response = next.run(request) => Ok(response),
        error = cutoff.reached() => Err(error),
    }
}
