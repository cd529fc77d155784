//! Log-probabilities for the client.

use super::candidates::{Candidates, likeliest};
use crate::token::TokenId;

/// What to report with each token.
#[derive(Clone, Copy)]
pub struct Report {
    pub alternatives: usize,
    /// The distribution that was drawn from, rather than that of the raw logits.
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
        let chosen = candidates.find(token).map_or(f32::NEG_INFINITY, |c| softmax.ln_p(c) as f32);
        let top = candidates.best(alternatives, likeliest).iter().take(alternatives);
        Self { chosen, top: top.map(|c| (c.token, softmax.ln_p(c) as f32)).collect() }
    }
}
