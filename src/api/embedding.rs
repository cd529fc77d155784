//! Runs inputs through the model for their vectors or scores, on an encoder's worker or on the engine.

use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    generation::Caller,
    http::error::{ApiError, ENGINE_IS_DEAD},
    service::{EmbeddingRules, Runner, Service},
    telemetry::tally::Tally,
};
use crate::{
    engine::{CacheScope, Choice, Engine, Request, RequestOptions},
    pooling::{Pooler, Pooling},
    sampling::Sampler,
    token::TypedTokens,
    worker::ENCODER_ROWS,
};

/// A request has only so many jobs under way, so that others get their turns.
const JOBS_AT_ONCE: usize = 2;
/// The engine counts each input as a waiting sequence.
const MOST_INPUTS_IN_A_JOB: usize = 128;

/// Each input's pooled vector, not yet normalised, or its score. The inputs must be within the model's limits.
pub async fn run(
    service: &Service,
    rules: EmbeddingRules,
    caller: &Caller,
    inputs: Vec<TypedTokens>,
) -> Result<(Vec<Vec<f32>>, Tally), ApiError> {
    let (_place, start) = (service.queue.enter(caller.tenant, 1)?, std::time::Instant::now());
    let prompt_tokens = inputs.iter().map(|input| input.tokens.len()).sum();
    let run_job = |job| async move {
        match &service.runner {
            Runner::Encoder(worker) => {
                worker.submit(job).await.map_err(|_| ApiError::internal(ENGINE_IS_DEAD))
            }
            Runner::Decoder(engine) => on_engine(service, engine, rules, caller, job).await,
        }
    };
    let results: Vec<Vec<f32>> =
        stream::iter(into_jobs(inputs)).map(run_job).buffered(JOBS_AT_ONCE).try_concat().await?;
    if !results.iter().flatten().all(|x| x.is_finite()) {
        let problem = "the model's output is not numbers; its file may be damaged";
        return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, problem));
    }
    let tally = Tally { prompt_tokens, prompt_time: start.elapsed(), ..Tally::default() };
    caller.log.note_choice(tally, true, "stop");
    caller.log.key_tokens().inspect(|key| _ = key.prompt.inc_by(prompt_tokens as u64));
    Ok((results, tally))
}

fn into_jobs(inputs: Vec<TypedTokens>) -> Vec<Vec<TypedTokens>> {
    let (mut jobs, mut rows) = (Vec::<Vec<_>>::new(), 0);
    for input in inputs {
        let tokens = input.tokens.len();
        match jobs.last_mut().filter(|job| rows < ENCODER_ROWS && job.len() < MOST_INPUTS_IN_A_JOB)
        {
            Some(job) => job.push(input),
            None => (rows, _) = (0, jobs.push(vec![input])),
        }
        rows += tokens;
    }
    jobs
}

async fn on_engine(
    service: &Service,
    engine: &Engine,
    EmbeddingRules { pooling, width, .. }: EmbeddingRules,
    Caller { tenant, .. }: &Caller,
    inputs: Vec<TypedTokens>,
) -> Result<Vec<Vec<f32>>, ApiError> {
    let options = RequestOptions {
        tenant: *tenant,
        max_tokens: 0,
        stop_tokens: Vec::new(),
        score_prompt: false,
        pooling: Some(pooling),
        reuse_prefix: service.defaults.reuse_prefix && pooling == Pooling::Last,
        cache_scope: CacheScope::new(*tenant, ""),
        speculate: false,
    };
    let choice = |input: TypedTokens| {
        let prompt = service.prompt_from_tokens("input", input.tokens)?;
        Ok(Choice { prompt, sampler: Sampler::new(Arc::default(), 0, &[]) })
    };
    let choices = inputs.into_iter().map(choice).collect::<Result<_, ApiError>>()?;
    // Each update holds a chunk's hidden states, so few may wait.
    let pooled =
        engine.submit(Request { options, choices }, 8).into_iter().map(|mut updates| async move {
            let mut pooler = Pooler::new(pooling, width);
            while let Some(update) = updates.recv().await {
                pooler.push(&update.progress.outcome.states);
                if update.progress.finish.is_some() {
                    return Ok(pooler.finish());
                }
            }
            Err(ApiError::internal(ENGINE_IS_DEAD))
        });
    futures_util::future::try_join_all(pooled).await
}
