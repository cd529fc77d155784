//! Turns the engine's updates into one stream of deltas, which is the same for every protocol. A
//! route only translates it, and an unstreamed reply is the same stream, folded.

use std::{mem, time::Instant};

use axum::http::StatusCode;
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::mpsc::Receiver;

use super::usage::Timings;
use crate::{
    api::{
        http::error::{ApiError, ENGINE_IS_DEAD},
        queue::QueuePermit,
        telemetry::{choice_tracker::ChoiceTracker, tally::Tally},
    },
    engine::{Finish, Update},
    sampling::{Logprobs, Sampled},
    text::{Output, OutputReader},
    worker::Fault,
};

#[derive(Clone, PartialEq)]
pub enum StopReason {
    /// An end-of-generation token, or one of `stop_token_ids`.
    Token,
    /// A stop string.
    Word(String),
    /// A stop token or string, after one or more tool calls that are all complete.
    Calls,
    Length,
}

impl StopReason {
    pub fn finish_reason(&self) -> &'static str {
        match self {
            Self::Token | Self::Word(_) => "stop",
            Self::Calls => "tool_calls",
            Self::Length => "length",
        }
    }
}

pub struct OutputToken {
    pub sampled: Sampled,
    /// The number of characters of output before this token.
    pub offset: usize,
    pub is_reasoning: bool,
}

/// What one choice has added since its previous delta.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub is_first: bool,
    /// Log-probabilities of the prompt's tokens from the second on, if asked for. All come in the
    /// first delta.
    pub prompt_scores: Vec<Logprobs>,
    pub tokens: Vec<OutputToken>,
    pub output: Output,
    /// The choice's totals so far.
    pub tally: Tally,
    pub stop: Option<StopReason>,
}

impl Delta {
    /// Whether this delta comes from the prefill, which ends with the first token.
    pub fn is_progress(&self) -> bool {
        self.tally.completion_tokens == self.tokens.len()
    }

    /// The timings to send with this delta. The last has them in any case.
    pub fn timings(&self, in_every_chunk: bool) -> Option<Timings> {
        match self.stop {
            Some(_) => Some(self.tally.into()),
            None => in_every_chunk.then(|| Timings::so_far(self.tally)),
        }
    }

    fn absorb(&mut self, later: Self) {
        self.prompt_scores.extend(later.prompt_scores);
        self.tokens.extend(later.tokens);
        self.output.append(later.output);
        (self.tally, self.stop) = (later.tally, later.stop);
    }
}

/// Turns one sequence's tokens into deltas. Dropping it cancels the sequence.
pub struct ChoiceStream {
    updates: Receiver<Update>,
    reader: OutputReader,
    reports_progress: bool,
    tracker: ChoiceTracker,
    _permit: QueuePermit,
    /// Collects updates until there is something to send.
    next: Delta,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl ChoiceStream {
    pub fn new(
        index: usize,
        prompt_tokens: usize,
        updates: Receiver<Update>,
        reader: OutputReader,
        reports_progress: bool,
        mut tracker: ChoiceTracker,
        permit: QueuePermit,
    ) -> Self {
        let next = Delta {
            index,
            is_first: true,
            tally: Tally { prompt_tokens, ..Tally::default() },
            ..Delta::default()
        };
        tracker.update(next.tally, tracker.queued);
        Self {
            updates,
            reader,
            reports_progress,
            tracker,
            _permit: permit,
            next,
            started: None,
            first_token: None,
        }
    }

    async fn next_delta(&mut self) -> Result<Delta, ApiError> {
        loop {
            let update = self.updates.recv().await;
            let update = update.ok_or_else(|| ApiError::internal(ENGINE_IS_DEAD))?;
            match update.progress.finish {
                Some(Finish::Failed(Fault::NotNumbers)) => {
                    let problem = "the model's logits are not numbers; its file may be damaged";
                    return Err(ApiError::internal(problem));
                }
                Some(Finish::Failed(Fault::Panic)) => return Err(ApiError::panicked()),
                _ => {}
            }
            let is_stuck = update.progress.finish == Some(Finish::Stuck);
            self.apply(update);
            if is_stuck && self.next.stop.is_none() {
                let problem = "the grammar allows no next token, or is too complex to follow";
                return Err(ApiError::new(StatusCode::BAD_REQUEST, problem));
            }
            if self.reports_progress || !self.next.tokens.is_empty() || self.next.stop.is_some() {
                break;
            }
        }
        let following =
            Delta { index: self.next.index, tally: self.next.tally, ..Delta::default() };
        Ok(mem::replace(&mut self.next, following))
    }

    fn apply(&mut self, Update { progress, step }: Update) {
        let Self { reader, next: delta, .. } = self;
        let (outcome, count) = (&progress.outcome, progress.outcome.sampled.len());
        delta.tally.drafts += outcome.drafts.len();
        delta.tally.computed_tokens += progress.prompt_tokens;
        delta.prompt_scores.extend(progress.outcome.scores);
        for (i, sampled) in progress.outcome.sampled.into_iter().enumerate() {
            let (offset, is_last) = (reader.chars, i + 1 == count);
            if is_last && progress.finish == Some(Finish::StopToken) {
                reader.push_stop_token(sampled.token);
            } else {
                reader.push(sampled.token, &mut delta.output);
            }
            delta.tokens.push(OutputToken {
                sampled,
                offset,
                is_reasoning: reader.is_in_reasoning(),
            });
            delta.tally.completion_tokens += 1;
            delta.tally.accepted_drafts += usize::from(!is_last);
            // With speculative decoding, a step's tokens may run past a stop string, or past the
            // only tool call that is allowed. The extra tokens are neither sent nor counted.
            if reader.is_over() {
                break;
            }
        }
        delta.stop = match (reader.stopped_by(), progress.finish) {
            (Some(word), _) => Some(StopReason::Word(word.to_owned())),
            (None, _) if reader.has_met_line_limit() => Some(StopReason::Length),
            (None, _) if reader.is_over() => Some(StopReason::Token),
            (None, Some(Finish::StopToken)) => Some(StopReason::Token),
            (None, Some(Finish::Length)) => Some(StopReason::Length),
            (None, _) => None,
        };
        if let Some(stop) = &mut delta.stop {
            reader.finish(*stop == StopReason::Length, &mut delta.output);
            // Text that was held back to the end can hold a stop string too.
            if let Some(word) = reader.stopped_by() {
                *stop = StopReason::Word(word.to_owned());
            }
            if reader.has_whole_calls() && *stop != StopReason::Length {
                *stop = StopReason::Calls;
            }
        }

        let started = *self.started.get_or_insert(step.start);
        self.first_token = self.first_token.or((count > 0).then_some(step.end));
        let first_token = self.first_token.unwrap_or(step.end);
        delta.tally = Tally {
            cached_tokens: progress.cached_tokens,
            reasoning_tokens: reader.reasoning_tokens,
            queue_time: started - self.tracker.queued,
            prompt_time: first_token - started,
            generation_time: step.end - first_token,
            ..delta.tally
        };
        self.tracker.update(delta.tally, step.end);
        if let Some(stop) = &delta.stop {
            self.tracker.finish(stop.finish_reason());
        }
    }
}

/// The deltas of all of a request's choices, as they come.
pub struct Deltas {
    choices: usize,
    stream: BoxStream<'static, Result<Delta, ApiError>>,
}

impl Deltas {
    pub fn new(choices: Vec<ChoiceStream>) -> Self {
        let deltas_of = |choice: ChoiceStream| {
            let deltas = stream::try_unfold(Some(choice), async |choice| {
                let Some(mut choice) = choice else { return Ok(None) };
                let delta =
                    choice.next_delta().await.inspect_err(|error| choice.tracker.fail(error))?;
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

    /// Ends the deltas with the error that `failure` gives, if that comes before their own end.
    pub fn until(self, failure: impl Future<Output = ApiError> + Send + 'static) -> Self {
        let mut deltas = self.stream.take_until(Box::pin(failure));
        let stream = stream::poll_fn(move |context| {
            let delta = deltas.poll_next_unpin(context);
            delta.map(|delta| delta.or_else(|| deltas.take_result().map(Err)))
        });
        Self { stream: stream.boxed(), ..self }
    }

    pub fn choices(&self) -> usize {
        self.choices
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Delta, ApiError>> + Send + Unpin {
        self.stream
    }

    /// Waits for the end, and gives each choice as a single delta.
    pub async fn fold(mut self) -> Result<Vec<Delta>, ApiError> {
        let empty = |index| Delta { index, is_first: true, ..Delta::default() };
        let mut whole: Vec<Delta> = (0..self.choices).map(empty).collect();
        while let Some(delta) = self.stream.try_next().await? {
            whole[delta.index].absorb(delta);
        }
        Ok(whole)
    }
}
