//! Bounds the memory that a reply takes. An unstreamed reply is held whole. A stream holds only its
//! echo, and what its client has not read yet.

use super::generation_fields::ReplyOptions;
use crate::{
    api::http::error::{ApiError, require},
    engine::Prompt,
};

/// A token that is held takes about 60 bytes.
const MAX_TOKENS: usize = 4_000_000;
/// A log-probability takes about 250 bytes, with its token's spelling and its JSON.
const MAX_LOGPROBS: usize = 1_000_000;
/// For one token of each of a stream's choices. A few hundred steps may wait for a slow client.
const MAX_LOGPROBS_PER_STEP: usize = 131_072;
/// For the settings and the prompts that a reply repeats with each choice.
const MAX_REPEATED_BYTES: usize = 8 << 20;

pub(super) struct ReplySize<'a> {
    pub prompts: &'a [Prompt],
    pub options: ReplyOptions,
    pub echoes_prompts: bool,
    /// The number of alternatives for each token, if log-probabilities are on.
    pub alternatives: Option<usize>,
    /// What the protocol calls `alternatives`.
    pub logprobs_field: &'static str,
    pub context: usize,
}

impl ReplySize<'_> {
    /// The token limit under which the reply is sure to fit. A limit that `is_requested` is refused
    /// if it is too high, and the server's default is lowered.
    pub fn fit(&self, max_tokens: usize, is_requested: bool) -> Result<usize, ApiError> {
        let n = self.options.choices_per_prompt;
        let choices = self.prompts.len() * n;
        let lengths = || self.prompts.iter().map(|prompt| prompt.tokens().len());
        // A token's own entry takes twice as much as an alternative's.
        let weight = self.alternatives.map(|alternatives| alternatives + 2);
        let (field, most, what) = match weight {
            Some(weight) => (
                self.logprobs_field,
                MAX_LOGPROBS / weight,
                format!("{MAX_LOGPROBS} log-probabilities, at {weight} a token"),
            ),
            None => ("n", MAX_TOKENS, format!("{MAX_TOKENS} tokens")),
        };
        let echoed = if self.echoes_prompts { lengths().sum::<usize>() * n } else { 0 };
        require(echoed <= most, "echo", format!("may repeat at most {what}; split the request"))?;
        if self.options.is_streamed {
            let problem =
                format!("times the number of choices must be under {MAX_LOGPROBS_PER_STEP}");
            require(choices * weight.unwrap_or(0) <= MAX_LOGPROBS_PER_STEP, field, problem)?;
            return Ok(max_tokens);
        }
        let generated = lengths().map(|length| max_tokens.min(self.context - length) * n);
        if echoed + generated.sum::<usize>() <= most {
            return Ok(max_tokens);
        }
        let fitting = (most - echoed) / choices;
        let problem = format!(
            "an unstreamed reply may have at most {what}; stream it, ask for less, or set \
             max_tokens to {fitting} or lower"
        );
        require(!is_requested && fitting > 0, field, problem)?;
        Ok(fitting)
    }
}

/// `bytes` is the size of the settings and prompts in all choices of a reply.
pub(super) fn check_repeated(bytes: usize) -> Result<(), ApiError> {
    let problem = format!(
        "the settings and prompts that the reply repeats with each choice must not exceed \
         {MAX_REPEATED_BYTES} bytes; split the request"
    );
    require(bytes <= MAX_REPEATED_BYTES, "n", problem)
}
