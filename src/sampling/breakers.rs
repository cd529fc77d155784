//! DRY's sequence breakers, as tokens. `text::dry_breakers` finds them from their strings.

use std::collections::HashMap;

use crate::token::TokenId;

/// Token sequences, such as a newline, across which DRY matches no repetition.
#[derive(Clone, Default)]
pub struct Breakers {
    /// For each token that starts a breaker, the tokens that must follow it. An empty tail means
    /// that the token is a breaker by itself.
    tails: HashMap<TokenId, Vec<Vec<TokenId>>>,
}

impl Breakers {
    pub fn add(&mut self, head: TokenId, tail: Vec<TokenId>) {
        self.tails.entry(head).or_default().push(tail);
    }

    /// The length of the longest breaker at the start of `tokens`.
    pub(super) fn leading(&self, tokens: &[TokenId]) -> Option<usize> {
        let tails = self.tails.get(&tokens[0])?.iter();
        tails.filter(|tail| tokens[1..].starts_with(tail)).map(|tail| 1 + tail.len()).max()
    }
}
