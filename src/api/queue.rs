//! Bounds the sequences that have been accepted and not yet read to their end. It only counts them;
//! the engine decides their order.
//!
//! One API key may fill the whole queue, but not against another. A key that holds less than an equal
//! share of the places is let in even when the queue is full. The queue is then over its size for a
//! while, which is better than throwing out a request that was accepted.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use super::http::error::{ApiError, require};
use crate::engine::Tenant;

/// How many places each tenant holds. A tenant that holds none has no entry.
#[derive(Default)]
struct Places(Mutex<HashMap<Tenant, usize>>);

impl Places {
    fn lock(&self) -> MutexGuard<'_, HashMap<Tenant, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Queue {
    places: Arc<Places>,
    size: usize,
    is_closed: AtomicBool,
}

/// One sequence's place in the queue. Dropping it frees the place.
pub struct QueuePermit {
    places: Arc<Places>,
    tenant: Tenant,
}

impl Drop for QueuePermit {
    fn drop(&mut self) {
        let mut places = self.places.lock();
        places.entry(self.tenant).and_modify(|held| *held -= 1);
        places.retain(|_, held| *held > 0);
    }
}

impl Queue {
    /// `size` counts the running sequences too.
    pub fn new(size: usize) -> Self {
        Self { places: Arc::default(), size, is_closed: AtomicBool::new(false) }
    }

    /// Refuses a request that `enter` would refuse now, before any work is spent on it.
    pub fn check_room(&self, tenant: Tenant) -> Result<(), ApiError> {
        self.check(&self.places.lock(), tenant, 1)
    }

    /// Takes a place for each of the sequences, or for none of them.
    pub fn enter(&self, tenant: Tenant, sequences: usize) -> Result<Vec<QueuePermit>, ApiError> {
        let problem = format!("prompts times n must not exceed the queue's {} places", self.size);
        require(sequences <= self.size, "n", problem)?;
        let mut places = self.places.lock();
        self.check(&places, tenant, sequences)?;
        let permit = |_| {
            *places.entry(tenant).or_default() += 1;
            QueuePermit { places: Arc::clone(&self.places), tenant }
        };
        Ok((0..sequences).map(permit).collect())
    }

    fn check(
        &self,
        places: &HashMap<Tenant, usize>,
        tenant: Tenant,
        sequences: usize,
    ) -> Result<(), ApiError> {
        if self.is_closed() {
            return Err(ApiError::shutting_down());
        }
        let held = places.get(&tenant).copied().unwrap_or(0);
        let share = self.size.div_ceil(places.len() + usize::from(held == 0));
        let fits =
            places.values().sum::<usize>() + sequences <= self.size || held + sequences <= share;
        fits.then_some(()).ok_or_else(|| ApiError::unavailable("the queue is full"))
    }

    pub fn close(&self) {
        // Under the lock, so that no request enters after `is_empty` has been seen to be true.
        let _places = self.places.lock();
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.places.lock().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_can_fill_the_queue_but_not_against_another() {
        let (queue, [first, second, third]) = (Queue::new(12), [1, 2, 3].map(|n| Tenant([n; 32])));
        let fill = |tenant| Vec::from_iter(std::iter::from_fn(|| queue.enter(tenant, 1).ok()));
        let mut held = [first, second, third].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [12, 6, 4]);
        held[0].truncate(4);
        assert!(queue.check_room(first).is_err());
        held[0].pop();
        assert_eq!(fill(first).len(), 1);
        drop(held);
        assert!(queue.is_empty());
    }
}
