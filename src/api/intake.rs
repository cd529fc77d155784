//! Receives a request's bytes, within bounds on time and memory.
//!
//! A usual request passes straight through. Large ones share a budget of memory and take turns at
//! being parsed and tokenised, so that they cannot crowd out the others.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures_util::TryStreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::ApiError;

const MAX_BYTES: usize = 32 << 20;
/// A body is large beyond this.
const FREE_BYTES: usize = 256 << 10;
const BUDGET_BYTES: usize = 512 << 20;
const LARGE_AT_ONCE: usize = 2;

#[derive(Clone)]
pub struct Intake {
    timeout: Duration,
    budget: Arc<Semaphore>,
    turns: Arc<Semaphore>,
}

/// What a large body holds until it has been dealt with.
#[derive(Default)]
pub struct Claim {
    bytes: Option<OwnedSemaphorePermit>,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Intake {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout: timeout.unwrap_or(Duration::MAX),
            budget: Arc::new(Semaphore::new(BUDGET_BYTES)),
            turns: Arc::new(Semaphore::new(LARGE_AT_ONCE)),
        }
    }

    pub async fn receive(&self, body: Body) -> Result<(Vec<u8>, Claim), ApiError> {
        let too_slow = |_| {
            let problem = format!("the body did not arrive within {} s", self.timeout.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, problem)
        };
        let (bytes, mut claim) =
            tokio::time::timeout(self.timeout, self.collect(body)).await.map_err(too_slow)??;
        if bytes.len() > FREE_BYTES {
            claim._turn = Arc::clone(&self.turns).acquire_owned().await.ok();
        }
        Ok((bytes, claim))
    }

    async fn collect(&self, body: Body) -> Result<(Vec<u8>, Claim), ApiError> {
        check_size(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        let mut chunks = body.into_data_stream().map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}"))
        });
        let (mut bytes, mut claim) = (Vec::new(), Claim::default());
        while let Some(chunk) = chunks.try_next().await? {
            check_size(bytes.len() + chunk.len())?;
            bytes.extend_from_slice(&chunk);
            // Charged as it comes, so that announcing a large body claims nothing.
            if bytes.len() > FREE_BYTES {
                let more = Arc::clone(&self.budget).try_acquire_many_owned(chunk.len() as u32);
                let more = more.map_err(|_| ApiError::unavailable("too many large requests"))?;
                match &mut claim.bytes {
                    Some(held) => held.merge(more),
                    none => *none = Some(more),
                }
            }
        }
        Ok((bytes, claim))
    }
}

fn check_size(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_BYTES {
        let problem = format!("the body is larger than {} MiB", MAX_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, problem));
    }
    Ok(())
}
