//! What all generating routes have in common on the way in: their shared fields, and the start of
//! one sequence per prompt and choice.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    body::{Body, Strings},
    deltas::{Choice, Deltas},
    error::{ApiError, require},
    sampler_fields::SamplerChoices,
    service::Service,
};
use crate::{
    engine::{Prompt, Request},
    sampling::{Report, Sampler},
    text::{Encoding, OutputReader, Reasoning, StopStrings, dry_breakers},
    token::TokenId,
};

/// Prompts times choices.
const MAX_SEQUENCES: usize = 1024;
const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 1024;
const MAX_STOP_BYTES: usize = 1024;

/// Ignoring these would give an answer that breaks the client's constraint.
const UNSUPPORTED_FIELDS: [&str; 3] = ["grammar", "json_schema", "structured_outputs"];

#[derive(Deserialize, ToSchema)]
pub struct GenerationFields {
    #[serde(default)]
    pub stream: bool,
    stream_options: Option<StreamOptions>,
    /// Choices per prompt. Choice `i` is sampled with `seed + i`.
    pub n: Option<usize>,
    /// The first of these three that is given counts. -1 is the same as none.
    max_completion_tokens: Option<i64>,
    max_tokens: Option<i64>,
    n_predict: Option<i64>,
    /// End-of-generation tokens are banned until this many have been generated.
    min_tokens: Option<usize>,
    #[serde(default)]
    ignore_eos: bool,
    stop: Option<Strings>,
    #[serde(default)]
    stop_token_ids: Vec<u32>,
    #[serde(default)]
    include_stop_str_in_output: bool,
    logit_bias: Option<LogitBias>,
    /// `false` computes the whole prompt afresh.
    cache_prompt: Option<bool>,
    /// Cached prefixes are shared only among requests with the same salt.
    #[serde(default)]
    cache_salt: String,
    /// Puts `timings` in every chunk of a stream.
    #[serde(default)]
    pub timings_per_token: bool,
    response_format: Option<ResponseFormat>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    /// Puts the choice's usage so far in every chunk.
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct ResponseFormat {
    /// Only `text` is supported.
    r#type: Option<String>,
}

/// A token is an id or text; a bias is a number, or `false` for a ban.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected an object of token: bias, or an array of [token, bias]")]
enum LogitBias {
    Object(BTreeMap<String, Value>),
    Pairs(Vec<[Value; 2]>),
}

/// What a route decides for itself.
pub struct Job {
    pub prompts: Vec<Prompt>,
    pub report: Option<Report>,
    pub score_prompt: bool,
    pub reasoning: Reasoning,
}

pub struct Generation {
    pub fields: GenerationFields,
    pub sampler: SamplerChoices,
    pub max_tokens: usize,
}

impl Generation {
    pub fn read(service: &Service, body: &Body) -> Result<Self, ApiError> {
        let fields: GenerationFields = body.read()?;
        for field in UNSUPPORTED_FIELDS {
            require(!body.has(field), field, "constrained output is not supported")?;
        }
        let format = fields.response_format.as_ref().and_then(|format| format.r#type.as_deref());
        require(
            format.is_none_or(|format| format == "text"),
            "response_format",
            "only text is supported",
        )?;
        let choices_are_valid = fields.n.is_none_or(|n| (1..=MAX_CHOICES).contains(&n));
        require(choices_are_valid, "n", format!("must be between 1 and {MAX_CHOICES}"))?;

        let limits = [
            ("max_completion_tokens", fields.max_completion_tokens),
            ("max_tokens", fields.max_tokens),
            ("n_predict", fields.n_predict),
        ];
        let mut max_tokens = service.defaults.max_tokens;
        if let Some((field, Some(limit))) = limits.into_iter().find(|(_, limit)| limit.is_some()) {
            require(limit >= -1, field, "must be at least 0, or -1 for no limit")?;
            max_tokens = limit.try_into().unwrap_or(max_tokens);
        }
        let sampler = service.defaults.sampler.clone().overlay(body.read()?)?;
        Ok(Self { fields, sampler, max_tokens })
    }

    pub fn choices(&self) -> usize {
        self.fields.n.unwrap_or(1)
    }

    pub fn include_usage(&self) -> bool {
        self.fields
            .stream_options
            .as_ref()
            .is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn continuous_usage(&self) -> bool {
        self.fields
            .stream_options
            .as_ref()
            .is_some_and(|options| options.continuous_usage_stats == Some(true))
    }

    /// Choice `i` of prompt `p` gets the index `p * n + i`.
    pub fn start(&self, service: &Service, job: &Job) -> Result<Deltas, ApiError> {
        let (fields, tokenizer) = (&self.fields, &service.tokenizer);
        let sequences = job.prompts.len() * self.choices();
        require(
            sequences <= MAX_SEQUENCES,
            "prompt",
            format!("prompts times n must not exceed {MAX_SEQUENCES}"),
        )?;
        let stops = fields.stop.clone().map_or_else(Vec::new, Vec::from);
        for (field, count) in
            [("stop", stops.len()), ("stop_token_ids", fields.stop_token_ids.len())]
        {
            require(count <= MAX_STOPS, field, format!("at most {MAX_STOPS} are allowed"))?;
        }
        require(
            stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
            "stop",
            format!("at most {MAX_STOP_BYTES} bytes each are allowed"),
        )?;
        let stops = StopStrings::new(stops, fields.include_stop_str_in_output);
        let own_stop_tokens = fields.stop_token_ids.iter().copied().map(TokenId);
        let stop_tokens: Vec<TokenId> =
            own_stop_tokens.chain(tokenizer.end_tokens().iter().copied()).collect();

        let mut settings = self.sampler.settings.clone();
        settings.report = job.report;
        settings.logit_bias = logit_bias(service, fields.logit_bias.as_ref())?;
        (settings.min_tokens, settings.end_tokens) = if fields.ignore_eos {
            (usize::MAX, tokenizer.end_tokens().to_vec())
        } else {
            (fields.min_tokens.unwrap_or(0), stop_tokens.clone())
        };
        if settings.dry_multiplier != 0.0 {
            let breakers = dry_breakers(tokenizer, &self.sampler.dry_breakers);
            settings.dry_breakers =
                breakers.map_err(|error| ApiError::invalid("dry_sequence_breakers", error))?;
        }
        let (settings, seed) =
            (Arc::new(settings), self.sampler.seed.unwrap_or_else(|| fastrand::u64(..)));

        let cache_salt: Arc<str> = fields.cache_salt.as_str().into();
        let choice = |index: usize| {
            let (prompt, nth) = (&job.prompts[index / self.choices()], index % self.choices());
            let updates = service.engine.submit(Request {
                sampler: Sampler::new(
                    Arc::clone(&settings),
                    seed.wrapping_add(nth as u64),
                    prompt.tokens(),
                ),
                prompt: prompt.clone(),
                max_tokens: self.max_tokens,
                stop_tokens: stop_tokens.clone(),
                score_prompt: job.score_prompt,
                speculate: true,
                cache_salt: Arc::clone(&cache_salt),
                reuse_prefix: fields.cache_prompt.unwrap_or(service.defaults.reuse_prefix),
            });
            let reader = OutputReader::new(
                Arc::clone(tokenizer),
                prompt.tokens(),
                stops.clone(),
                job.reasoning,
            );
            Choice::new(index, prompt.tokens().len(), updates, reader)
        };
        Ok(Deltas::new((0..sequences).map(choice).collect()))
    }
}

fn logit_bias(
    service: &Service,
    given: Option<&LogitBias>,
) -> Result<Vec<(TokenId, f32)>, ApiError> {
    const FIELD: &str = "logit_bias";
    let as_token =
        |key: &String| key.parse::<i64>().map_or_else(|_| Value::from(&**key), Value::from);
    let pairs: Vec<(Value, &Value)> = match given {
        None => Vec::new(),
        Some(LogitBias::Object(map)) => {
            map.iter().map(|(key, bias)| (as_token(key), bias)).collect()
        }
        Some(LogitBias::Pairs(pairs)) => {
            pairs.iter().map(|[token, bias]| (token.clone(), bias)).collect()
        }
    };
    // Summed here, so that the sampler's work is bounded by the vocabulary.
    let mut sums = BTreeMap::new();
    for (token, bias) in pairs {
        let bias = if bias == false { Some(f64::NEG_INFINITY) } else { bias.as_f64() };
        let bias =
            bias.ok_or_else(|| ApiError::invalid(FIELD, "a bias must be a number or false"))?;
        let tokens = match (token.as_str(), token.as_i64()) {
            (Some(text), _) => service.encode(FIELD, text, Encoding::VERBATIM)?,
            (_, Some(id)) => Vec::from_iter(u32::try_from(id).map(TokenId)),
            _ => return Err(ApiError::invalid(FIELD, "a token must be an id or text")),
        };
        for token in tokens.into_iter().filter(|token| token.index() < service.limits.vocabulary) {
            *sums.entry(token).or_default() += bias as f32;
        }
    }
    Ok(sums.into_iter().collect())
}
