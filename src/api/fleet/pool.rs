//! Decides which models are loaded.
//!
//! A request holds a `Lease` on its model until its reply has ended, and a model with a lease is never
//! unloaded. Requests whose model must be loaded stand in one line. The first makes room by unloading the
//! least recently used idle model. If all are busy, it marks one as *leaving*: new requests for that
//! model join the line too, so it soon becomes idle, and nobody waits for ever.

use std::{
    ffi::OsString,
    path::PathBuf,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use tokio::sync::{Notify, watch};

use super::process::{Address, Process};
use crate::api::model_card::Task;

/// A model that the operator has offered.
pub struct Offer {
    pub name: String,
    pub aliases: Vec<String>,
    pub task: Task,
    /// For its process.
    pub arguments: Vec<OsString>,
    pub loads_at_start: bool,
}

type Loaded = Result<Arc<Address>, String>;

#[derive(Clone)]
pub enum Status {
    /// With the reason, if it failed to load or crashed.
    Unloaded(Option<String>),
    Loading,
    Loaded(Arc<Address>),
}

struct Instance {
    loaded: watch::Receiver<Option<Loaded>>,
    stop: Arc<Notify>,
    is_stopping: bool,
}

struct Seat {
    instance: Option<Instance>,
    leases: usize,
    last_used: Instant,
    failure: Option<String>,
}

struct State {
    /// One for each offer.
    seats: Vec<Seat>,
    leaving: Option<usize>,
}

pub struct Pool {
    pub offers: Vec<Offer>,
    pub most_loaded: usize,
    program: fn() -> std::io::Result<PathBuf>,
    state: Mutex<State>,
    changes: watch::Sender<()>,
    line: tokio::sync::Mutex<()>,
}

pub struct Lease {
    pool: Arc<Pool>,
    model: usize,
    loaded: watch::Receiver<Option<Loaded>>,
}

/// The first place in the line.
struct Turn<'a>(
    &'a Pool,
    #[expect(dead_code, reason = "it is only held")] tokio::sync::MutexGuard<'a, ()>,
);

impl Pool {
    pub fn new(
        offers: Vec<Offer>,
        most_loaded: usize,
        program: fn() -> std::io::Result<PathBuf>,
    ) -> Self {
        let seat = |_| Seat { instance: None, leases: 0, last_used: Instant::now(), failure: None };
        let state = Mutex::new(State { seats: offers.iter().map(seat).collect(), leaving: None });
        Self {
            offers,
            most_loaded,
            program,
            state,
            changes: watch::Sender::default(),
            line: Default::default(),
        }
    }

    pub fn status(&self, model: usize) -> Status {
        let seat = &self.state().seats[model];
        let running = seat.instance.as_ref().filter(|instance| !instance.is_stopping);
        match running.map(|instance| instance.loaded.borrow().clone()) {
            Some(None) => Status::Loading,
            Some(Some(Ok(address))) => Status::Loaded(address),
            _ => Status::Unloaded(seat.failure.clone()),
        }
    }

    /// Waits until the model is loaded or loading.
    pub async fn lease(self: &Arc<Self>, model: usize) -> Lease {
        let (mut changes, mut place, mut turn) =
            (self.changes.subscribe(), pin!(self.line.lock()), None);
        loop {
            if let Some(lease) = self.try_lease(model, turn.is_some()) {
                return lease;
            }
            tokio::select! {
                first = &mut place, if turn.is_none() => turn = Some(Turn(self, first)),
                _ = changes.changed() => {}
            }
        }
    }

    /// Waits until the model has no lease, and then until its process has ended.
    pub async fn unload(&self, model: usize) {
        let mut changes = self.changes.subscribe();
        while self.state().seats[model].stop_if_idle() {
            let _ = changes.changed().await;
        }
    }

    fn try_lease(self: &Arc<Self>, model: usize, is_first: bool) -> Option<Lease> {
        let State { seats, leaving } = &mut *self.state();
        if is_first && seats[model].instance.is_none() {
            let running = seats
                .iter()
                .enumerate()
                .filter_map(|(i, seat)| Some((i, seat, seat.instance.as_ref()?)));
            if running.clone().count() < self.most_loaded {
                (seats[model].instance, seats[model].failure) = (Some(self.start(model)), None);
                self.changes.send_replace(());
            } else {
                // The choice stays the same while all are busy, or none of them would drain.
                let order = |&(i, seat, instance): &(usize, &Seat, &Instance)| {
                    (!instance.is_stopping, seat.leases > 0, Some(i) != *leaving, seat.last_used)
                };
                *leaving = running.min_by_key(order).map(|(i, ..)| i);
                seats[(*leaving)?].stop_if_idle();
            }
        }
        let seat = &mut seats[model];
        let instance = seat
            .instance
            .as_ref()
            .filter(|instance| !instance.is_stopping && *leaving != Some(model))?;
        (seat.leases, seat.last_used) = (seat.leases + 1, Instant::now());
        Some(Lease { pool: Arc::clone(self), model, loaded: instance.loaded.clone() })
    }

    fn start(self: &Arc<Self>, model: usize) -> Instance {
        let ((report, loaded), stop) = (watch::channel(None), Arc::new(Notify::new()));
        let (pool, stopped) = (Arc::clone(self), Arc::clone(&stop));
        tokio::spawn(async move {
            let name = &pool.offers[model].name;
            tracing::info!(model = name, "loading");
            let failure = pool
                .supervise(model, &report, &stopped)
                .await
                .err()
                .map(|error| format!("{error:#}"));
            match &failure {
                Some(cause) => tracing::error!(model = name, cause, "the model has failed"),
                None => tracing::info!(model = name, "unloaded"),
            }
            pool.change(|state| {
                (state.seats[model].instance, state.seats[model].failure) = (None, failure.clone())
            });
            report.send_replace(Some(Err(failure.unwrap_or_else(|| "it was unloaded".to_owned()))));
        });
        Instance { loaded, stop, is_stopping: false }
    }

    /// Returns when the model's process has ended.
    async fn supervise(
        &self,
        model: usize,
        report: &watch::Sender<Option<Loaded>>,
        stop: &Notify,
    ) -> anyhow::Result<()> {
        let mut process = Process::start(&(self.program)()?, &self.offers[model].arguments)?;
        let run = async {
            report.send_replace(Some(Ok(process.ready().await?)));
            process.ended().await
        };
        let result = tokio::select! {
            result = run => result,
            () = stop.notified() => Ok(()),
        };
        process.stop().await;
        result
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changes.send_replace(());
    }
}

impl Seat {
    /// Returns whether it still has a process.
    fn stop_if_idle(&mut self) -> bool {
        if let Some(instance) = self.instance.as_mut().filter(|_| self.leases == 0) {
            instance.is_stopping = true;
            instance.stop.notify_one();
        }
        self.instance.is_some()
    }
}

impl Lease {
    /// Waits for the load.
    pub async fn address(&mut self) -> Loaded {
        let loaded =
            self.loaded.wait_for(Option::is_some).await.ok().and_then(|loaded| loaded.clone());
        loaded.unwrap_or_else(|| Err("the server is shutting down".to_owned()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.change(|state| {
            let seat = &mut state.seats[self.model];
            (seat.leases, seat.last_used) = (seat.leases - 1, Instant::now());
        });
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.leaving = None);
    }
}
