//! The bound on sequences that have been accepted and are not yet read to their end.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, TryAcquireError};

use super::error::{ApiError, require};

pub struct Queue {
    places: Arc<Semaphore>,
    size: usize,
}

/// Is given back when it is dropped.
pub type Place = OwnedSemaphorePermit;

impl Queue {
    /// `size` counts the running sequences too.
    pub fn new(size: usize) -> Self {
        Self { places: Arc::new(Semaphore::new(size)), size }
    }

    /// Takes all the places, or none.
    pub fn enter(&self, sequences: usize) -> Result<Vec<Place>, ApiError> {
        let problem = format!("prompts times n must not exceed the queue's {} places", self.size);
        require(sequences <= self.size, "n", problem)?;
        match Arc::clone(&self.places).try_acquire_many_owned(sequences as u32) {
            Ok(mut places) => Ok((0..sequences).filter_map(|_| places.split(1)).collect()),
            Err(TryAcquireError::NoPermits) => Err(ApiError::unavailable("the queue is full")),
            Err(TryAcquireError::Closed) => Err(ApiError::shutting_down()),
        }
    }

    pub fn close(&self) {
        self.places.close();
    }

    pub fn is_closed(&self) -> bool {
        self.places.is_closed()
    }

    pub fn is_empty(&self) -> bool {
        self.places.available_permits() == self.size
    }
}
