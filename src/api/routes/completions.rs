//! `POST /v1/completions`

use std::{collections::BTreeMap, iter, sync::Arc};

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    body_schemas::GenerationRequest,
    envelope::{self, ChoiceFormat, Reply},
};
use crate::{
    api::{
        generation::{self, Caller},
        http::error::ApiError,
        lifecycle::Ready,
        request::{
            body::Body,
            prompts::PromptField,
            unchecked::{RequestInput, UncheckedLogprobs, UncheckedRequest},
            unsupported::ONLY_NATIVE,
            validate::validate,
        },
        stream::{
            deltas::{Delta, StopReason},
            logprobs::finite,
        },
    },
    engine::Prompt,
    sampling::Logprobs,
    text::{Detokenizer, Tokenizer},
    token::TokenId,
};

const MAX_LOGPROBS: usize = 100;

#[derive(Deserialize, ToSchema)]
pub struct CompletionFields {
    logprobs: Option<Alternatives>,
    /// llama-server's name for `logprobs`, where 0 asks for none.
    #[serde(default)]
    n_probs: usize,
    /// Repeats the prompt before the completion, with its log-probabilities if those are asked for.
    #[serde(default)]
    echo: bool,
    /// The text after the completion, for a model that has tokens for infill.
    suffix: Option<String>,
    /// Not supported above `n`.
    best_of: Option<usize>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected the number of alternatives to report")]
enum Alternatives {
    Count(usize),
    Switch(bool),
}

#[derive(Serialize, ToSchema)]
pub struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<ParallelLogprobs>,
    finish_reason: Option<&'static str>,
}

/// The first token of a prompt has no probability, so its entries are null.
#[derive(Default, Serialize, ToSchema)]
struct ParallelLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
    /// Each token's offset in characters of `text`.
    text_offset: Vec<usize>,
}

/// Continue a text
#[utoipa::path(
    post,
    path = "/v1/completions",
    request_body = inline(GenerationRequest<CompletionFields, PromptField>),
    responses(
        (status = OK, content((Reply<CompletionChoice> = "application/json"), (Reply<CompletionChoice> = "text/event-stream"))),
    )
)]
pub async fn complete(ready: Ready, caller: Caller, mut body: Body) -> Result<Response, ApiError> {
    let prepared = ready.prepare(move |service| {
        let (mut request, has_logprobs) =
            validate(service, &mut body, &[ONLY_NATIVE], |body| translate(body))?;
        let (options, tokenizer) = (request.reply_options(), Arc::clone(&service.tokenizer));
        let echoes =
            request.take_echoes().map(|(prompt, text)| Echo::new(&tokenizer, prompt, text));
        let format = CompletionFormat {
            echoes: echoes.collect(),
            tokenizer,
            choices_per_prompt: options.choices_per_prompt,
            has_logprobs,
        };
        Ok((generation::start(service, &request, &caller)?, options, format))
    });
    let (deltas, options, format) = prepared.await?;
    envelope::respond(&ready.0, options, deltas, format, None).await
}

/// Also says whether the reply has log-probabilities.
fn translate(body: &Body) -> Result<(UncheckedRequest, bool), ApiError> {
    let fields: CompletionFields = body.read()?;
    let alternatives = fields.logprobs.and_then(|given| match given {
        Alternatives::Count(count) => Some(count),
        Alternatives::Switch(on) => on.then_some(0),
    });
    let has_logprobs = alternatives.is_some() || fields.n_probs > 0;
    let request = UncheckedRequest {
        logprobs: UncheckedLogprobs {
            is_on: has_logprobs,
            alternatives: alternatives.unwrap_or(fields.n_probs),
            max_alternatives: MAX_LOGPROBS,
            field: "logprobs",
            after_chain: false,
        },
        echoes_prompts: fields.echo,
        suffix: fields.suffix,
        best_of: fields.best_of,
        ..UncheckedRequest::new(RequestInput::RawPrompts)
    };
    Ok((request, has_logprobs))
}

/// A prompt, as `echo` repeats it before the completion.
struct Echo {
    text: String,
    chars: usize,
    /// Each token, with its offset in characters of `text`.
    tokens: Vec<(TokenId, usize)>,
}

impl Echo {
    fn new(tokenizer: &Tokenizer, prompt: &Prompt, text: Option<String>) -> Self {
        let text = text.unwrap_or_else(|| tokenizer.decode(prompt.tokens()));
        let (mut detokenizer, mut chars) = (Detokenizer::after(tokenizer, &[]), 0);
        let mut tokens = Vec::new();
        for &token in prompt.tokens() {
            tokens.push((token, chars));
            let piece = detokenizer.push(tokenizer, token);
            // A BOS that encoding added is not in the text.
            if tokens.len() > 1 || text.starts_with(&piece) {
                chars += piece.chars().count();
            }
        }
        Self { chars: text.chars().count(), text, tokens }
    }
}

struct CompletionFormat {
    tokenizer: Arc<Tokenizer>,
    /// One for each prompt, or none without `echo`.
    echoes: Vec<Echo>,
    choices_per_prompt: usize,
    has_logprobs: bool,
}

impl CompletionFormat {
    /// A token's key in `top_logprobs`. Tokens that are part of a character are spelled as bytes,
    /// since U+FFFD would give them all one key.
    fn name(&self, token: TokenId) -> String {
        let bytes = self.tokenizer.bytes(token);
        str::from_utf8(bytes)
            .map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned)
    }

    fn logprobs<'a>(
        &self,
        tokens: impl Iterator<Item = ((TokenId, usize), Option<&'a Logprobs>)>,
    ) -> ParallelLogprobs {
        let mut table = ParallelLogprobs::default();
        for ((token, offset), logprobs) in tokens {
            table.tokens.push(self.name(token));
            table.text_offset.push(offset);
            table.token_logprobs.push(logprobs.map(|logprobs| finite(logprobs.chosen)));
            table.top_logprobs.push(logprobs.map(|logprobs| {
                let mut top = BTreeMap::new();
                for &(token, logprob) in logprobs.top.iter().chain([&(token, logprobs.chosen)]) {
                    top.entry(self.name(token)).or_insert(finite(logprob));
                }
                top
            }));
        }
        table
    }
}

impl ChoiceFormat for CompletionFormat {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;
    type Choice = CompletionChoice;
    type ChunkChoice = CompletionChoice;

    fn whole(&self, delta: Delta) -> CompletionChoice {
        let echo = self.echoes.get(delta.index / self.choices_per_prompt);
        let (start, echo) = (echo.map_or(0, |echo| echo.chars), echo.filter(|_| delta.is_first));
        let prompt_scores = iter::once(None).chain(delta.prompt_scores.iter().map(Some));
        let prompt =
            echo.into_iter().flat_map(|echo| echo.tokens.iter().copied()).zip(prompt_scores);
        let output = delta
            .tokens
            .iter()
            .map(|t| ((t.sampled.token, start + t.offset), t.sampled.logprobs.as_ref()));
        CompletionChoice {
            index: delta.index,
            logprobs: self.has_logprobs.then(|| self.logprobs(prompt.chain(output))),
            text: [echo.map_or("", |echo| &echo.text), &delta.output.content()].concat(),
            finish_reason: delta.stop.as_ref().map(StopReason::finish_reason),
        }
    }

    fn chunks(&mut self, delta: Delta, _: bool) -> Vec<CompletionChoice> {
        vec![self.whole(delta)]
    }
}
