//! Receives a request's bytes, within bounds on time and memory.
//!
//! A short request passes straight through. Longer ones take turns at being parsed and tokenised, and
//! large ones also share a budget of memory, so that they cannot crowd out the others.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    http::{StatusCode, request::Parts},
};
use futures_util::TryStreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::ApiError;

pub const MAX_BYTES: usize = 32 << 20;
/// A body up to this size never waits.
const SHORT_BYTES: usize = 16 << 10;
/// A body up to this size is not charged to the budget, and never waits for a larger one.
const SMALL_BYTES: usize = 256 << 10;
/// For all large bodies together.
const BUDGET_BYTES: usize = 512 << 20;
/// Together, these leave some of the threads that prepare requests free for short ones.
const SMALL_AT_ONCE: usize = 8;
const LARGE_AT_ONCE: usize = 2;

#[derive(Clone)]
pub struct BodyLimits {
    timeout: Duration,
    budget: Arc<Semaphore>,
    small_turns: Arc<Semaphore>,
    large_turns: Arc<Semaphore>,
}

/// A body's share of the budget, and its turn at being parsed. Dropping it frees both.
#[derive(Default)]
pub struct BodyPermit {
    bytes: Option<OwnedSemaphorePermit>,
    turn: Option<OwnedSemaphorePermit>,
}

impl BodyPermit {
    /// For a body that has been parsed, and whose bytes must wait.
    pub fn end_turn(&mut self) {
        self.turn = None;
    }
}

/// Under the `BodyLimits` that the request has as an extension.
pub async fn receive(head: &Parts, body: Body) -> Result<(Vec<u8>, BodyPermit), ApiError> {
    let limits = head.extensions.get::<BodyLimits>();
    limits.ok_or_else(|| ApiError::internal("the request has no limits"))?.receive(body).await
}

impl BodyLimits {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout: timeout.unwrap_or(Duration::MAX),
            budget: Arc::new(Semaphore::new(BUDGET_BYTES)),
            small_turns: Arc::new(Semaphore::new(SMALL_AT_ONCE)),
            large_turns: Arc::new(Semaphore::new(LARGE_AT_ONCE)),
        }
    }

    async fn receive(&self, body: Body) -> Result<(Vec<u8>, BodyPermit), ApiError> {
        let too_slow = |_| {
            let problem = format!("the body did not arrive within {} s", self.timeout.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, problem)
        };
        let (bytes, mut permit) =
            tokio::time::timeout(self.timeout, self.collect(body)).await.map_err(too_slow)??;
        if bytes.len() > SHORT_BYTES {
            let turns =
                if bytes.len() > SMALL_BYTES { &self.large_turns } else { &self.small_turns };
            permit.turn = Arc::clone(turns).acquire_owned().await.ok();
        }
        Ok((bytes, permit))
    }

    async fn collect(&self, body: Body) -> Result<(Vec<u8>, BodyPermit), ApiError> {
        check_size(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        let mut chunks = body.into_data_stream().map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}"))
        });
        let (mut bytes, mut permit) = (Vec::new(), BodyPermit::default());
        while let Some(chunk) = chunks.try_next().await? {
            check_size(bytes.len() + chunk.len())?;
            bytes.extend_from_slice(&chunk);
            // Bytes are charged as they arrive, so a large Content-Length alone reserves nothing.
            if bytes.len() > SMALL_BYTES {
                let more = Arc::clone(&self.budget).try_acquire_many_owned(chunk.len() as u32);
                let more = more.map_err(|_| ApiError::unavailable("too many large requests"))?;
                match &mut permit.bytes {
                    Some(held) => held.merge(more),
                    none => *none = Some(more),
                }
            }
        }
        Ok((bytes, permit))
    }
}

fn check_size(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_BYTES {
        let problem = format!("the body is larger than {} MiB", MAX_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, problem));
    }
    Ok(())
}
