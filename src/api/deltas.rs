//! What all generating routes have in common on the way out: one stream of deltas. A route only
//! translates it, and an unstreamed reply is the same stream, folded.

use std::{mem, time::Instant};

use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{error::ApiError, usage::Tally};
use crate::{
    engine::{Finish, Update},
    sampling::{Logprobs, Sampled},
    text::{OutputReader, Text},
};

#[derive(Clone, PartialEq)]
pub enum Stop {
    Token,
    Word(String),
    Length,
}

impl Stop {
    pub fn finish_reason(&self) -> &'static str {
        if *self == Self::Length { "length" } else { "stop" }
    }
}

pub struct Emitted {
    pub sampled: Sampled,
    /// Characters of output before it.
    pub offset: usize,
}

/// What is new in one choice.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub is_first: bool,
    /// For the prompt's tokens from the second on, if asked for. All come in the first delta.
    pub prompt_scores: Vec<Logprobs>,
    pub tokens: Vec<Emitted>,
    pub text: Text,
    /// The choice's totals so far.
    pub tally: Tally,
    pub stop: Option<Stop>,
}

impl Delta {
    fn absorb(&mut self, later: Self) {
        self.prompt_scores.extend(later.prompt_scores);
        self.tokens.extend(later.tokens);
        self.text.append(&later.text);
        (self.tally, self.stop) = (later.tally, later.stop);
    }
}

/// Turns one sequence's tokens into deltas. Dropping it cancels the sequence.
pub struct Choice {
    updates: UnboundedReceiver<Update>,
    reader: OutputReader,
    next: Delta,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl Choice {
    pub fn new(
        index: usize,
        prompt_tokens: usize,
        updates: UnboundedReceiver<Update>,
        reader: OutputReader,
    ) -> Self {
        let next = Delta {
            index,
            is_first: true,
            tally: Tally { prompt_tokens, ..Tally::default() },
            ..Delta::default()
        };
        Self { updates, reader, next, started: None, first_token: None }
    }

    async fn next_delta(&mut self) -> Result<Delta, ApiError> {
        while self.next.tokens.is_empty() && self.next.stop.is_none() {
            let update = self.updates.recv().await;
            let update = update.ok_or_else(|| {
                ApiError::internal("the engine has stopped; see the server's log")
            })?;
            if update.progress.finish == Some(Finish::Broken) {
                let problem = "the model's logits are not numbers; its file may be damaged";
                tracing::error!("{problem}");
                return Err(ApiError::internal(problem));
            }
            self.take(update);
        }
        let following =
            Delta { index: self.next.index, tally: self.next.tally, ..Delta::default() };
        Ok(mem::replace(&mut self.next, following))
    }

    fn take(&mut self, Update { progress, step }: Update) {
        let Self { reader, next: delta, .. } = self;
        let (outcome, count) = (&progress.outcome, progress.outcome.sampled.len());
        delta.tally.drafts += outcome.drafts.len();
        delta.prompt_scores.extend(progress.outcome.scores);
        for (i, sampled) in progress.outcome.sampled.into_iter().enumerate() {
            let (offset, is_last) = (reader.chars, i + 1 == count);
            if !(is_last && progress.finish == Some(Finish::StopToken)) {
                reader.push(sampled.token, &mut delta.text);
            }
            delta.tokens.push(Emitted { sampled, offset });
            delta.tally.completion_tokens += 1;
            delta.tally.accepted_drafts += usize::from(!is_last);
            // Whatever speculation accepted beyond a stop string does not count.
            if reader.stopped_by().is_some() {
                break;
            }
        }
        delta.stop = match (reader.stopped_by(), progress.finish) {
            (Some(word), _) => Some(Stop::Word(word.to_owned())),
            (None, Some(Finish::StopToken)) => Some(Stop::Token),
            (None, Some(Finish::Length)) => Some(Stop::Length),
            (None, _) => None,
        };
        if delta.stop.is_some() {
            reader.finish(&mut delta.text);
        }

        let started = *self.started.get_or_insert(step.start);
        self.first_token = self.first_token.or((count > 0).then_some(step.end));
        let first_token = self.first_token.unwrap_or(step.end);
        delta.tally = Tally {
            cached_tokens: progress.cached_tokens,
            reasoning_tokens: reader.reasoning_tokens,
            prompt_time: first_token - started,
            generation_time: step.end - first_token,
            ..delta.tally
        };
        if let Some(stop) = &delta.stop {
            delta.tally.log(stop.finish_reason());
        }
    }
}

/// The deltas of all of a request's choices, as they come.
pub struct Deltas {
    choices: usize,
    stream: BoxStream<'static, Result<Delta, ApiError>>,
}

impl Deltas {
    pub fn new(choices: Vec<Choice>) -> Self {
        let deltas_of = |choice: Choice| {
            let deltas = stream::try_unfold(Some(choice), async |choice| {
                let Some(mut choice) = choice else { return Ok(None) };
                let delta = choice.next_delta().await?;
                let rest = delta.stop.is_none().then_some(choice);
                Ok(Some((delta, rest)))
            });
            deltas.boxed()
        };
        Self {
            choices: choices.len(),
            stream: stream::select_all(choices.into_iter().map(deltas_of)).boxed(),
        }
    }

    pub fn choices(&self) -> usize {
        self.choices
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Delta, ApiError>> + Send + Unpin {
        self.stream
    }

    /// One delta for each choice, which holds all of it.
    pub async fn fold(mut self) -> Result<Vec<Delta>, ApiError> {
        let empty = |index| Delta { index, is_first: true, ..Delta::default() };
        let mut whole: Vec<Delta> = (0..self.choices).map(empty).collect();
        while let Some(delta) = self.stream.try_next().await? {
            whole[delta.index].absorb(delta);
        }
        Ok(whole)
    }
}
