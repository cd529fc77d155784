//! Log-probabilities for the client.

use super::candidates::Candidates;
use crate::token::TokenId;

/// Which log-probabilities to report with each token.
#[derive(Clone, Copy)]
pub struct Report {
    /// How many of the likeliest tokens to list, as in `top_logprobs`.
    pub alternatives: usize,
    /// Reports the distribution that the token was drawn from, and not the softmax of the raw
    /// logits.
    pub after_chain: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first.
    pub top: Vec<(TokenId, f32)>,
}

impl Logprobs {
    pub fn of(token: TokenId, candidates: &mut Candidates, alternatives: usize) -> Self {
        let softmax = candidates.softmax();
        let ln_p = |logit| softmax.ln_p(logit) as f32;
        let chosen = candidates.logit(token).map_or(f32::NEG_INFINITY, ln_p);
        let top = candidates.best(alternatives).into_iter();
        Self { chosen, top: top.map(|c| (c.token, ln_p(c.logit))).collect() }
    }
}
