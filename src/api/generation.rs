//! Starts a validated request on the engine, with one sequence for each prompt and choice.

use std::sync::Arc;

use axum::{extract::FromRequestParts, http::request::Parts};
use futures_util::FutureExt;
use tokio::sync::mpsc::Receiver;

use super::{
    http::{cutoff::Cutoff, error::ApiError},
    lifecycle::Lifecycle,
    request::validate::{ValidChoice, ValidRequest},
    service::Service,
    stream::deltas::{ChoiceStream, Deltas},
    telemetry::{choice_tracker::ChoiceTracker, request_log::RequestLog},
};
use crate::engine::{CacheScope, Choice, Engine, Request, RequestOptions, Tenant, Update};

/// A sequence is paused once its client has this many steps left to read.
const BACKLOG: usize = 256;

/// Who sent a request, and the log line that its choices report to.
pub struct Caller {
    pub tenant: Tenant,
    pub log: RequestLog,
    cutoff: Cutoff,
}

/// If the queue is full, this refuses the request before its body is read and tokenised.
impl FromRequestParts<Arc<Lifecycle>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        lifecycle: &Arc<Lifecycle>,
    ) -> Result<Self, ApiError> {
        let (Some(&tenant), Some(log)) =
            (parts.extensions.get(), parts.extensions.get::<RequestLog>())
        else {
            return Err(ApiError::internal("the request has not passed the key check and the log"));
        };
        lifecycle.loaded()?.queue.check_room(tenant)?;
        Ok(Self { tenant, log: log.clone(), cutoff: lifecycle.cutoff.clone() })
    }
}

/// Fails only if the queue cannot take all of the request's sequences.
pub fn start(
    service: &Service,
    request: &ValidRequest,
    caller: &Caller,
) -> Result<Deltas, ApiError> {
    let permits = service.queue.enter(caller.tenant, request.choices().count())?;
    // A tracker measures queue time from its creation, so the trackers are made before the engine
    // gets the request and can start on it.
    let track = |choice: ValidChoice| {
        ChoiceTracker::new(&service.choice_metrics, &caller.log, choice.is_first_of_prompt())
    };
    let trackers = Vec::from_iter(request.choices().map(track));
    let updates = submit(service.generator()?, request, caller.tenant);

    let parts = request.choices().zip(updates).zip(trackers).zip(permits).enumerate();
    let streams = parts.map(|(index, (((choice, updates), tracker), permit))| {
        let (prompt_tokens, reader) =
            (choice.prompt().tokens().len(), choice.reader(&service.tokenizer));
        ChoiceStream::new(
            index,
            prompt_tokens,
            updates,
            reader,
            request.reports_progress(),
            tracker,
            permit,
        )
    });
    let log = caller.log.clone();
    let cutoff = caller.cutoff.clone().reached().inspect(move |error| log.note_error(error));
    Ok(Deltas::new(streams.collect()).until(cutoff))
}

/// The only way into the engine. Gives the updates of each choice, in the order of the choices.
fn submit(engine: &Engine, request: &ValidRequest, tenant: Tenant) -> Vec<Receiver<Update>> {
    let options = RequestOptions {
        tenant,
        max_tokens: request.max_tokens(),
        stop_tokens: request.stop_tokens().to_vec(),
        score_prompt: request.scores_prompt(),
        pooling: None,
        reuse_prefix: request.reuses_prefix(),
        cache_scope: CacheScope::new(tenant, request.cache_salt()),
        speculate: true,
    };
    let choice =
        |choice: ValidChoice| Choice { prompt: choice.prompt().clone(), sampler: choice.sampler() };
    engine.submit(Request { options, choices: request.choices().map(choice).collect() }, BACKLOG)
}
