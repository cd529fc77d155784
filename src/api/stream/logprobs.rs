//! Log-probabilities of tokens, in the layout of chat completions and of `/completion`.

use serde::Serialize;
use utoipa::ToSchema;

use super::deltas::OutputToken;
use crate::{text::Tokenizer, token::TokenId};

/// Puts -9999 in place of minus infinity, which JSON cannot hold.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

#[derive(Serialize, ToSchema)]
pub struct TokenLogprob {
    pub id: u32,
    pub token: String,
    /// The token's own bytes, which may be part of a character.
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Serialize, ToSchema)]
pub struct RankedLogprob {
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    pub top_logprobs: Vec<TokenLogprob>,
}

pub fn ranked<'a>(
    tokenizer: &Tokenizer,
    tokens: impl IntoIterator<Item = &'a OutputToken>,
) -> Vec<RankedLogprob> {
    let describe = |(token, logprob): (TokenId, f32)| {
        let bytes = tokenizer.bytes(token);
        TokenLogprob {
            id: token.0,
            token: String::from_utf8_lossy(bytes).into_owned(),
            bytes: bytes.to_vec(),
            logprob: finite(logprob),
        }
    };
    let rank = |OutputToken { sampled, .. }: &OutputToken| {
        let logprobs = sampled.logprobs.as_ref()?;
        let top_logprobs = logprobs.top.iter().copied().map(describe).collect();
        Some(RankedLogprob { chosen: describe((sampled.token, logprobs.chosen)), top_logprobs })
    };
    tokens.into_iter().filter_map(rank).collect()
}
