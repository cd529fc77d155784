//! What chat completions and text completions share, streamed and not: the object around the
//! `choices`, with its id, usage and timings.

use std::mem;

use axum::{
    Json,
    response::{IntoResponse, Response, sse::Event},
};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::{
    http::{blocking::off_thread, error::ApiError, sse::json_event},
    request::generation_fields::ReplyOptions,
    service::Service,
    stream::{
        deltas::{Delta, Deltas},
        translator::{Translator, stream_reply},
        usage::{PromptProgress, Timings, Usage},
    },
    telemetry::tally::Tally,
};

#[derive(Serialize, ToSchema)]
pub struct Reply<C> {
    id: String,
    object: &'static str,
    /// Seconds since 1970.
    created: i64,
    model: String,
    system_fingerprint: &'static str,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<PromptProgress>,
    /// With `verbose`: the `prompt` and the `generation_settings`. In a stream, the first chunk has it.
    #[serde(rename = "__verbose", skip_serializing_if = "Option::is_none")]
    verbose: Option<Value>,
}

/// How one route turns a delta into its `choices`.
pub trait ChoiceFormat: Send + Sync + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Choice: Serialize;
    type ChunkChoice: Serialize;

    /// From a delta that holds all of a choice.
    fn whole(&self, choice: Delta) -> Self::Choice;
    /// Each of the results is sent in a chunk of its own. There is at least one if the delta
    /// `needs_chunk`, to carry the prompt's progress.
    fn chunks(&mut self, delta: Delta, needs_chunk: bool) -> Vec<Self::ChunkChoice>;
}

struct ReplyHeader {
    id: String,
    created: i64,
    model: String,
    verbose: Option<Value>,
}

impl ReplyHeader {
    fn reply<C>(
        &mut self,
        object: &'static str,
        choices: Vec<C>,
        usage: Option<Tally>,
        timings: Option<Timings>,
    ) -> Reply<C> {
        Reply {
            id: self.id.clone(),
            object,
            created: self.created,
            model: self.model.clone(),
            system_fingerprint: concat!("xingserve-", env!("CARGO_PKG_VERSION")),
            choices,
            usage: usage.map(Usage::from),
            timings,
            prompt_progress: None,
            verbose: self.verbose.take(),
        }
    }
}

pub async fn respond<F: ChoiceFormat>(
    service: &Service,
    options: ReplyOptions,
    deltas: Deltas,
    format: F,
    verbose: Option<Value>,
) -> Result<Response, ApiError> {
    let mut header = ReplyHeader {
        id: format!("{}-{:032x}", F::ID_PREFIX, fastrand::u128(..)),
        created: jiff::Timestamp::now().as_second(),
        model: service.card.id.clone(),
        verbose,
    };
    if !options.is_streamed {
        let whole = deltas.fold().await?;
        let total =
            Some(Tally::total(whole.iter().map(|choice| choice.tally), options.choices_per_prompt));
        let serialize = move || {
            let choices = whole.into_iter().map(|choice| format.whole(choice)).collect();
            Json(header.reply(F::OBJECT, choices, total, total.map(Timings::from))).into_response()
        };
        return off_thread(serialize).await;
    }
    let tallies = vec![Tally::default(); deltas.choices()];
    Ok(stream_reply(
        service.defaults.keep_alive,
        deltas.into_stream(),
        ChunkWriter { header, options, format, tallies },
    ))
}

struct ChunkWriter<F> {
    header: ReplyHeader,
    options: ReplyOptions,
    format: F,
    tallies: Vec<Tally>,
}

impl<F: ChoiceFormat> Translator for ChunkWriter<F> {
    fn delta(&mut self, delta: Delta) -> Vec<Event> {
        let (options, tally) = (self.options, delta.tally);
        self.tallies[delta.index] = tally;
        let timings = delta.timings(options.has_timings_per_chunk);
        let usage = options.has_usage_per_chunk.then_some(tally);
        let mut progress = (options.shows_progress && delta.is_progress()).then(|| tally.into());
        let is_first = delta.is_first;
        let choices = self.format.chunks(delta, progress.is_some());
        // As in llama-server, a chunk that only names the role has no timings.
        let mut is_opening = is_first && choices.len() > 1;
        let chunk = |choice| {
            let timings = timings.filter(|_| !mem::take(&mut is_opening));
            let reply = self.header.reply(F::CHUNK_OBJECT, vec![choice], usage, timings);
            json_event(Reply { prompt_progress: progress.take(), ..reply })
        };
        choices.into_iter().map(chunk).collect()
    }

    fn end(&mut self) -> Vec<Event> {
        let total =
            Some(Tally::total(self.tallies.iter().copied(), self.options.choices_per_prompt));
        let usage = self.header.reply::<F::ChunkChoice>(
            F::CHUNK_OBJECT,
            Vec::new(),
            total,
            total.map(Timings::from),
        );
        let usage = self.options.includes_usage.then(|| json_event(usage));
        usage.into_iter().chain([Event::default().data("[DONE]")]).collect()
    }
}
