//! `POST /completion` and `/infill`, llama-server's own routes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use axum::{
    Json,
    response::{IntoResponse, Response, sse::Event},
};
use serde::{Deserialize, Serialize};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{ObjectBuilder, RefOr, Schema, schema::AnyOfBuilder},
};

use super::body_schemas::GenerationRequest;
use crate::api::{
    generation::{self, Caller},
    http::{
        blocking::off_thread,
        error::{ApiError, require},
        sse::json_event,
    },
    lifecycle::Ready,
    request::{
        body::Body,
        generation_fields::ReplyOptions,
        infill::InfillFields,
        prompts::PromptField,
        unchecked::{RequestInput, UncheckedLogprobs, UncheckedRequest},
        validate::{Description, validate},
    },
    service::Service,
    stream::{
        deltas::{Delta, StopReason},
        logprobs::{RankedLogprob, TokenLogprob, ranked},
        translator::{Translator, stream_reply},
        usage::{PromptProgress, Timings},
    },
};

const MAX_PROBS: usize = 1000;
const MAX_RESPONSE_FIELDS: usize = 64;

#[derive(Deserialize, ToSchema)]
pub struct NativeFields {
    /// Alternatives to report with each token; 0 reports nothing. A number in `logprobs` means the same.
    #[serde(default)]
    n_probs: usize,
    /// Reports the probabilities that the sampler chain leaves, instead of the model's own
    /// log-probabilities.
    #[serde(default)]
    post_sampling_probs: bool,
    /// Fills `tokens` in an unstreamed reply.
    #[serde(default)]
    return_tokens: bool,
    /// The only fields to return in a choice's last object. `a/b` is the member `b` of `a`.
    #[serde(default)]
    response_fields: BTreeSet<String>,
}

#[derive(Serialize, ToSchema)]
struct NativeReply {
    index: usize,
    content: String,
    tokens: Vec<u32>,
    stop: bool,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_probabilities: Option<Vec<Probabilities>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<PromptProgress>,
    #[serde(flatten)]
    #[schema(value_type = Summary)]
    summary: Option<Summary>,
}

/// These fields come only with `stop: true`.
#[derive(Serialize, ToSchema)]
struct Summary {
    #[schema(required = false)]
    model: String,
    /// `eos`, `limit` or `word`.
    #[schema(required = false)]
    stop_type: &'static str,
    #[schema(required = false)]
    stopping_word: String,
    /// Prompt tokens that were found in the KV cache.
    #[schema(required = false)]
    tokens_cached: usize,
    /// Whether the output ran into the end of the context.
    #[schema(required = false)]
    truncated: bool,
    #[schema(required = false)]
    has_new_line: bool,
    /// The text of the prompt's tokens. It comes only if `response_fields` lists it.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<String>,
    #[schema(required = false)]
    generation_settings: Value,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Probabilities {
    Raw(RankedLogprob),
    AfterChain {
        #[serde(flatten)]
        chosen: TokenProb,
        top_probs: Vec<TokenProb>,
    },
}

#[derive(Serialize, ToSchema)]
struct TokenProb {
    id: u32,
    token: String,
    bytes: Vec<u8>,
    prob: f32,
}

impl From<TokenLogprob> for TokenProb {
    fn from(TokenLogprob { id, token, bytes, logprob }: TokenLogprob) -> Self {
        Self { id, token, bytes, prob: logprob.exp() }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Selection {
    All(Box<NativeReply>),
    /// The fields that `response_fields` lists.
    Some(BTreeMap<String, Box<RawValue>>),
}

/// A derived schema would be a `oneOf`, which a whole reply breaks by fitting both forms.
impl PartialSchema for Selection {
    fn schema() -> RefOr<Schema> {
        let some =
            ObjectBuilder::new().description(Some("The fields that `response_fields` lists."));
        Schema::AnyOf(AnyOfBuilder::new().item(NativeReply::schema()).item(some).build()).into()
    }
}

impl ToSchema for Selection {
    fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
        NativeReply::schemas(schemas);
    }
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum NativeReplies {
    One(Selection),
    /// For several prompts or choices.
    Many(Vec<Selection>),
}

/// Continue a text, in llama-server's form
#[utoipa::path(
    post,
    path = "/completion",
    request_body = inline(GenerationRequest<NativeFields, PromptField>),
    responses(
        (status = OK, content((NativeReplies = "application/json"), (Selection = "text/event-stream"))),
    )
)]
pub async fn complete_natively(
    ready: Ready,
    caller: Caller,
    body: Body,
) -> Result<Response, ApiError> {
    respond(ready, caller, body, RequestInput::RawPrompts).await
}

/// Fill in code at a cursor
#[utoipa::path(
    post,
    path = "/infill",
    request_body = inline(GenerationRequest<NativeFields, InfillFields>),
    responses(
        (status = OK, content((NativeReplies = "application/json"), (Selection = "text/event-stream"))),
    )
)]
pub async fn infill(ready: Ready, caller: Caller, body: Body) -> Result<Response, ApiError> {
    respond(ready, caller, body, RequestInput::Infill).await
}

async fn respond(
    ready: Ready,
    caller: Caller,
    mut body: Body,
    input: RequestInput,
) -> Result<Response, ApiError> {
    let prepared = ready.prepare(move |service| {
        let (request, fields) = validate(service, &mut body, &[], |body| translate(body, input))?;
        let description =
            request.describe(&service.tokenizer, fields.response_fields.contains("prompt"))?;
        let deltas = generation::start(service, &request, &caller)?;
        Ok((deltas, fields, request.reply_options(), description))
    });
    let (deltas, fields, options, description) = prepared.await?;
    let (service, has_new_line) = (Arc::clone(&ready.0), vec![false; deltas.choices()]);
    let mut writer = NativeWriter { service, fields, options, description, has_new_line };
    if options.is_streamed {
        return Ok(stream_reply(ready.0.defaults.keep_alive, deltas.into_stream(), writer));
    }
    let choices = deltas.fold().await?;
    off_thread(move || {
        let write = |whole| {
            let reply = writer.reply(whole);
            writer.select(reply)
        };
        let replies = Vec::from_iter(choices.into_iter().map(write));
        let replies = <[_; 1]>::try_from(replies)
            .map_or_else(NativeReplies::Many, |[only]| NativeReplies::One(only));
        Json(replies).into_response()
    })
    .await
}

fn translate(
    body: &Body,
    input: RequestInput,
) -> Result<(UncheckedRequest, NativeFields), ApiError> {
    let mut fields: NativeFields = body.read()?;
    let problem = format!("at most {MAX_RESPONSE_FIELDS} are allowed");
    require(fields.response_fields.len() <= MAX_RESPONSE_FIELDS, "response_fields", problem)?;
    if fields.n_probs == 0 {
        fields.n_probs = body.at("logprobs").as_u64().unwrap_or(0) as usize;
    }
    let request = UncheckedRequest {
        logprobs: UncheckedLogprobs {
            is_on: fields.n_probs > 0,
            alternatives: fields.n_probs,
            max_alternatives: MAX_PROBS,
            field: "n_probs",
            after_chain: fields.post_sampling_probs,
        },
        shares_penalty_window: true,
        ..UncheckedRequest::new(input)
    };
    Ok((request, fields))
}

struct NativeWriter {
    service: Arc<Service>,
    fields: NativeFields,
    options: ReplyOptions,
    description: Description,
    /// For each choice, whether its text has had a newline.
    has_new_line: Vec<bool>,
}

impl Translator for NativeWriter {
    /// Clients ignore the text of the chunk with `"stop": true`. So the last delta becomes two
    /// chunks: one with its text, and one with the stop.
    fn delta(&mut self, mut delta: Delta) -> Vec<Event> {
        let shows_progress = self.options.shows_progress && delta.is_progress();
        let prompt_progress = shows_progress.then(|| delta.tally.into());
        let last = delta.stop.take().map(|stop| Delta {
            index: delta.index,
            tally: delta.tally,
            stop: Some(stop),
            ..Delta::default()
        });
        let first = NativeReply { prompt_progress, ..self.reply(delta) };
        let last = last.map(|last| self.reply(last));
        [first].into_iter().chain(last).map(|reply| json_event(self.select(reply))).collect()
    }
}

impl NativeWriter {
    /// With `response_fields`, a choice's last object has only those.
    fn select(&self, reply: NativeReply) -> Selection {
        if !reply.stop || self.fields.response_fields.is_empty() {
            return Selection::All(Box::new(reply));
        }
        // As raw JSON, log-probabilities take a tenth of the memory that they would as `Value`s.
        let whole = to_raw_value(&reply).expect("wire types have string keys");
        let find = |path: &String| {
            let found = path.split('/').try_fold(&*whole, |object, key| {
                serde_json::from_str::<BTreeMap<&str, &RawValue>>(object.get()).ok()?.remove(key)
            });
            Some((path.clone(), found?.to_owned()))
        };
        Selection::Some(self.fields.response_fields.iter().filter_map(find).collect())
    }

    fn reply(&mut self, delta: Delta) -> NativeReply {
        let timings = delta.timings(self.options.has_timings_per_chunk);
        let Delta { index, tokens, output, tally, stop, .. } = delta;
        let content = output.content();
        self.has_new_line[index] |= content.contains('\n');
        let probabilities = ranked(&self.service.tokenizer, &tokens).into_iter().map(|entry| {
            if !self.fields.post_sampling_probs {
                return Probabilities::Raw(entry);
            }
            let top_probs = entry
                .top_logprobs
                .into_iter()
                .map(TokenProb::from)
                .filter(|top| top.prob > 0.0)
                .collect();
            Probabilities::AfterChain { chosen: entry.chosen.into(), top_probs }
        });
        let shows_tokens = self.fields.return_tokens || self.options.is_streamed;
        NativeReply {
            index,
            content,
            prompt_progress: None,
            tokens: tokens
                .iter()
                .filter(|_| shows_tokens)
                .map(|token| token.sampled.token.0)
                .collect(),
            stop: stop.is_some(),
            tokens_predicted: tally.completion_tokens,
            tokens_evaluated: tally.prompt_tokens,
            completion_probabilities: (self.fields.n_probs > 0 && !tokens.is_empty())
                .then(|| probabilities.collect()),
            timings,
            summary: stop.map(|stop| {
                let (stop_type, stopping_word) = match stop {
                    StopReason::Token | StopReason::Calls => ("eos", String::new()),
                    StopReason::Length => ("limit", String::new()),
                    StopReason::Word(word) => ("word", word),
                };
                Summary {
                    model: self.service.card.id.clone(),
                    stop_type,
                    stopping_word,
                    tokens_cached: tally.cached_tokens,
                    truncated: tally.prompt_tokens + tally.completion_tokens
                        == self.service.limits.context,
                    has_new_line: self.has_new_line[index],
                    prompt: self
                        .description
                        .prompts
                        .get(index / self.options.choices_per_prompt)
                        .cloned(),
                    generation_settings: self.description.settings.clone(),
                }
            }),
        }
    }
}
