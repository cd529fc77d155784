//! DRY ("don't repeat yourself"): penalises the token that would lengthen a repeated passage.

use std::collections::HashMap;

use super::{Candidates, Settings, steps::last_n};
use crate::token::TokenId;

/// Token sequences that no repeat reaches across.
#[derive(Clone, Default)]
pub struct Breakers {
    /// By first token. An empty tail means that the token is a breaker by itself.
    tails: HashMap<TokenId, Vec<Vec<TokenId>>>,
}

impl Breakers {
    pub fn add(&mut self, head: TokenId, tail: Vec<TokenId>) {
        self.tails.entry(head).or_default().push(tail);
    }

    /// The length of the longest breaker at the start of `tokens`.
    fn leading(&self, tokens: &[TokenId]) -> Option<usize> {
        let tails = self.tails.get(&tokens[0])?.iter();
        tails.filter(|tail| tokens[1..].starts_with(tail)).map(|tail| 1 + tail.len()).max()
    }
}

pub fn penalize(candidates: &mut Candidates, s: &Settings, history: &[TokenId]) {
    let window = last_n(history, s.dry_penalty_last_n);
    if window.len() <= s.dry_allowed_length {
        return;
    }
    let breaker_end = |start: usize| Some(start + s.dry_breakers.leading(&window[start..])?);
    let since_breaker = window.len() - (0..window.len()).rev().find_map(breaker_end).unwrap_or(0);

    let mut longest: HashMap<TokenId, usize> = HashMap::new();
    for (back, matched) in suffix_matches(window).into_iter().enumerate().skip(1) {
        let (next, matched) = (window[window.len() - back], matched.min(since_breaker));
        if matched >= s.dry_allowed_length && s.dry_breakers.leading(&[next]).is_none() {
            longest.entry(next).and_modify(|n| *n = matched.max(*n)).or_insert(matched);
        }
    }
    let max_exponent = (f32::MAX.ln() / s.dry_base.ln()).floor();
    for (token, matched) in longest {
        let exponent = ((matched - s.dry_allowed_length) as f32).min(max_exponent);
        candidates.adjust(token, |logit| logit - s.dry_multiplier * s.dry_base.powf(exponent));
    }
}

/// Entry `k`: over how many tokens the text that ends `k` earlier equals the text that ends now.
/// This is the Z algorithm, run backwards, and takes linear time.
fn suffix_matches(tokens: &[TokenId]) -> Vec<usize> {
    let (len, back) = (tokens.len(), |k: usize| tokens[tokens.len() - 1 - k]);
    let (mut matches, mut known) = (vec![0; len], 0..0);
    for k in 1..len {
        let mut n = if k < known.end { matches[k - known.start].min(known.end - k) } else { 0 };
        while k + n < len && back(n) == back(k + n) {
            n += 1;
        }
        matches[k] = n;
        if k + n > known.end {
            known = k..k + n;
        }
    }
    matches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffix_matches_equal_a_direct_count() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let tokens: Vec<_> = (0..rng.usize(1..40)).map(|_| TokenId(rng.u32(0..2))).collect();
            let matches = suffix_matches(&tokens);
            for (k, &matched) in matches.iter().enumerate().skip(1) {
                let pairs = tokens.iter().rev().zip(tokens.iter().rev().skip(k));
                assert_eq!(matched, pairs.take_while(|(a, b)| a == b).count());
            }
        }
    }
}
