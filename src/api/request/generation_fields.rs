//! The fields on length, stopping and streaming, which every generating route takes.

use std::time::Duration;

use serde::Deserialize;
use utoipa::ToSchema;

use super::logit_bias::LogitBias;
use crate::{
    api::http::error::{ApiError, require},
    text::{LineLimits, OutputRules, StopOptions, StopStrings, Tokenizer, TurnEnd},
    token::TokenId,
};

const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 1024;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Deserialize, ToSchema)]
pub struct GenerationFields {
    #[serde(default)]
    stream: bool,
    stream_options: Option<StreamOptions>,
    /// Choices per prompt. Choice `i` is sampled with `seed + i`.
    n: Option<usize>,
    /// llama-server's name for `n`.
    n_cmpl: Option<usize>,
    /// Most tokens to generate; -1 leaves the limit to the server. `max_tokens`,
    /// `max_output_tokens` and `n_predict` mean the same, and the first of the four that is given
    /// counts.
    max_completion_tokens: Option<i64>,
    max_tokens: Option<i64>,
    max_output_tokens: Option<i64>,
    n_predict: Option<i64>,
    /// Until this many tokens have been generated, stop tokens are banned and stop strings ignored.
    pub(super) min_tokens: Option<usize>,
    #[serde(default)]
    pub(super) ignore_eos: bool,
    stop: Option<Strings>,
    stop_sequences: Option<Strings>,
    #[serde(default)]
    stop_token_ids: Vec<u32>,
    #[serde(default)]
    include_stop_str_in_output: bool,
    /// Ends the text at a later line that has fewer spaces or tabs in front than this.
    #[serde(default)]
    n_indent: i64,
    /// After so many milliseconds of generating, the text ends with its next line break but the first.
    #[serde(default)]
    t_max_predict_ms: i64,
    /// `false` shows control tokens, such as role markers, in the text.
    pub(super) skip_special_tokens: Option<bool>,
    pub(super) logit_bias: Option<LogitBias>,
    /// `false` computes the whole prompt afresh, and reuses no prefix from the KV cache.
    pub(super) cache_prompt: Option<bool>,
    /// Cached prefixes are shared only among requests with the same API key and the same salt.
    #[serde(default)]
    pub(super) cache_salt: String,
    /// Puts `timings` in every chunk of a stream.
    #[serde(default)]
    timings_per_token: bool,
    /// Sends `prompt_progress` in a stream during the prefill.
    #[serde(default)]
    return_progress: bool,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    /// Puts the choice's usage so far in every chunk.
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
enum Strings {
    One(String),
    Many(Vec<String>),
}

impl From<Strings> for Vec<String> {
    fn from(strings: Strings) -> Self {
        match strings {
            Strings::One(one) => vec![one],
            Strings::Many(many) => many,
        }
    }
}

/// What a route needs to know of the request while it writes the reply.
#[derive(Clone, Copy)]
pub struct ReplyOptions {
    pub is_streamed: bool,
    pub choices_per_prompt: usize,
    /// The stream ends with a chunk that has the usage of the whole request.
    pub includes_usage: bool,
    pub has_usage_per_chunk: bool,
    pub has_timings_per_chunk: bool,
    pub shows_progress: bool,
}

impl GenerationFields {
    pub(super) fn choices_per_prompt(&self) -> Result<usize, ApiError> {
        let n = self.n_cmpl.or(self.n).unwrap_or(1);
        require(
            (1..=MAX_CHOICES).contains(&n),
            "n",
            format!("must be between 1 and {MAX_CHOICES}"),
        )?;
        Ok(n)
    }

    /// `None` leaves the limit to the server.
    pub(super) fn max_tokens(&self) -> Result<Option<usize>, ApiError> {
        let limits = [
            ("max_completion_tokens", self.max_completion_tokens),
            ("max_tokens", self.max_tokens),
            ("max_output_tokens", self.max_output_tokens),
            ("n_predict", self.n_predict),
        ];
        let Some((field, Some(limit))) = limits.into_iter().find(|(_, limit)| limit.is_some())
        else {
            return Ok(None);
        };
        require(limit >= -1, field, "must be at least 0, or -1 for no limit")?;
        Ok(limit.try_into().ok())
    }

    /// The strings and the tokens that end an output: the request's, the model's, and those of the
    /// `rules`.
    pub(super) fn take_stops(
        &mut self,
        tokenizer: &Tokenizer,
        rules: &OutputRules,
    ) -> Result<(StopStrings, Vec<TokenId>), ApiError> {
        let given = [self.stop.take(), self.stop_sequences.take()];
        let strings = Vec::from_iter(given.into_iter().flatten().flat_map(Vec::from));
        for (field, count) in
            [("stop", strings.len()), ("stop_token_ids", self.stop_token_ids.len())]
        {
            require(count <= MAX_STOPS, field, format!("at most {MAX_STOPS} are allowed"))?;
        }
        let are_short = strings.iter().all(|stop| stop.len() <= MAX_STOP_BYTES);
        require(are_short, "stop", format!("at most {MAX_STOP_BYTES} bytes each are allowed"))?;

        let mut tokens = Vec::from_iter(self.stop_token_ids.drain(..).map(TokenId));
        tokens.extend(strings.iter().filter_map(|stop| tokenizer.marker(stop)));
        let requested_tokens = tokens.clone();
        tokens.extend(tokenizer.end_tokens());
        let mut turn_ends = tokenizer.stop_strings().to_vec();
        turn_ends.extend(rules.banned_spelling.map(str::to_owned));
        match rules.turn_end.filter(|_| !self.ignore_eos) {
            Some(TurnEnd::Token(token)) => tokens.push(token),
            Some(TurnEnd::Spelled(text)) => turn_ends.push(text.to_owned()),
            None => {}
        }
        let options = StopOptions {
            tokens: requested_tokens,
            turn_ends,
            includes_match: self.include_stop_str_in_output,
            min_tokens: self.min_tokens.unwrap_or(0),
        };
        Ok((StopStrings::new(strings, options), tokens))
    }

    /// Zero and less turn a limit off.
    pub(super) fn line_limits(&self) -> LineLimits {
        let time = (self.t_max_predict_ms > 0)
            .then(|| Duration::from_millis(self.t_max_predict_ms as u64));
        LineLimits::new(self.n_indent.try_into().unwrap_or(0), time)
    }

    pub(super) fn reply_options(&self, choices_per_prompt: usize) -> ReplyOptions {
        let options = self.stream_options.unwrap_or_default();
        ReplyOptions {
            is_streamed: self.stream,
            choices_per_prompt,
            includes_usage: options.include_usage == Some(true),
            has_usage_per_chunk: options.continuous_usage_stats == Some(true),
            has_timings_per_chunk: self.timings_per_token,
            shows_progress: self.stream && self.return_progress,
        }
    }
}
