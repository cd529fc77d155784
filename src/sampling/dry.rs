//! DRY ("don't repeat yourself"): penalises the token that would lengthen a repeated passage.

use std::collections::HashMap;

use super::{candidates::Candidates, settings::SamplerSettings, stages::last_n};
use crate::token::TokenId;

/// If emitting a token would extend a repetition of `n >= allowed_length` tokens, its logit loses
/// `multiplier * base^(n - allowed_length)`.
pub fn penalize(candidates: &mut Candidates, s: &SamplerSettings, history: &[TokenId]) {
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

/// Entry `k` is the length of the longest common suffix of `tokens` and of `tokens` without its
/// last `k`. This is the Z algorithm, run backwards, and takes linear time.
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
