//! The envelope that chat and text completions share, streamed and not.

use axum::{
    Json,
    response::{IntoResponse, Response, sse::Event},
};
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    deltas::{Delta, Deltas},
    error::ApiError,
    generation::Generation,
    lifecycle::off_thread,
    service::Service,
    sse::{self, Translator, json_event},
    usage::{PromptProgress, Tally, Timings, Usage},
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
}

/// How one route words its choices.
pub trait Wording: Send + Sync + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Choice: Serialize;
    type ChunkChoice: Serialize;

    fn whole(&self, choice: Delta) -> Self::Choice;
    /// Each becomes a chunk of its own.
    fn chunks(&self, delta: Delta) -> Vec<Self::ChunkChoice>;
}

struct Heading {
    id: String,
    created: i64,
    model: String,
}

impl Heading {
    fn reply<C>(
        &self,
        object: &'static str,
        choices: Vec<C>,
        usage: Option<Tally>,
        timings: Option<Tally>,
    ) -> Reply<C> {
        Reply {
            id: self.id.clone(),
            object,
            created: self.created,
            model: self.model.clone(),
            system_fingerprint: concat!("xingserve-", env!("CARGO_PKG_VERSION")),
            choices,
            usage: usage.map(Usage::from),
            timings: timings.map(Timings::from),
            prompt_progress: None,
        }
    }
}

pub async fn respond<W: Wording>(
    service: &Service,
    generation: Generation,
    deltas: Deltas,
    wording: W,
) -> Result<Response, ApiError> {
    let heading = Heading {
        id: format!("{}-{:032x}", W::ID_PREFIX, fastrand::u128(..)),
        created: jiff::Timestamp::now().as_second(),
        model: service.card.id.clone(),
    };
    if !generation.fields.stream {
        let whole = deltas.fold().await?;
        let total =
            Some(Tally::total(whole.iter().map(|choice| choice.tally), generation.choices()));
        let word = move || {
            let choices = whole.into_iter().map(|choice| wording.whole(choice)).collect();
            Json(heading.reply(W::OBJECT, choices, total, total)).into_response()
        };
        return off_thread(word).await;
    }
    let tallies = vec![Tally::default(); deltas.choices()];
    Ok(sse::respond(
        service,
        deltas.into_stream(),
        Chunks { heading, generation, wording, tallies },
    ))
}

struct Chunks<W> {
    heading: Heading,
    generation: Generation,
    wording: W,
    tallies: Vec<Tally>,
}

impl<W: Wording> Translator for Chunks<W> {
    fn delta(&mut self, delta: Delta) -> Vec<Event> {
        let (generation, tally) = (&self.generation, delta.tally);
        self.tallies[delta.index] = tally;
        let timings =
            (delta.stop.is_some() || generation.fields.timings_per_token).then_some(tally);
        let usage = generation.continuous_usage().then_some(tally);
        let mut progress =
            (generation.shows_progress() && delta.is_progress()).then(|| tally.into());
        let chunk = |choice| {
            let reply = self.heading.reply(W::CHUNK_OBJECT, vec![choice], usage, timings);
            json_event(Reply { prompt_progress: progress.take(), ..reply })
        };
        self.wording.chunks(delta).into_iter().map(chunk).collect()
    }

    fn end(&mut self) -> Vec<Event> {
        let total = Some(Tally::total(self.tallies.iter().copied(), self.generation.choices()));
        let usage = self.heading.reply::<W::ChunkChoice>(W::CHUNK_OBJECT, Vec::new(), total, total);
        let usage = self.generation.include_usage().then(|| json_event(usage));
        usage.into_iter().chain([Event::default().data("[DONE]")]).collect()
    }
}
