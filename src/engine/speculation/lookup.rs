//! Drafts by prompt lookup: where a sequence's last tokens have occurred before, guess that what
//! followed them then follows again. An edit that repeats its input is drafted almost whole.
//!
//! A longer match earns more drafts. Each miss raises the length that a match needs and each hit
//! lowers it, so that about two first drafts in three are right, whatever the text.

use std::{
    collections::HashMap,
    ops::{Range, RangeInclusive},
};

use crate::token::TokenId;

const KEY_TOKENS: usize = 3;
const NEEDED_MATCH: RangeInclusive<usize> = KEY_TOKENS..=16;
/// A match's length is capped at this many tokens, to bound the cost of comparing.
const LONG_MATCH: usize = 64;
/// Occurrences of a key that are compared, latest first.
const CANDIDATES: usize = 16;

pub struct Lookup {
    /// For each key (a run of `KEY_TOKENS` tokens), the position just after its latest occurrence.
    latest: HashMap<[TokenId; KEY_TOKENS], u32>,
    /// For each position from `KEY_TOKENS` on, the nearest earlier position that follows the same key.
    previous: Vec<Option<u32>>,
    needed_match: usize,
}

impl Lookup {
    pub fn new() -> Self {
        Self { latest: HashMap::new(), previous: Vec::new(), needed_match: KEY_TOKENS + 1 }
    }

    /// The positions of at most `most` tokens to draft. From call to call, `tokens` only grows.
    pub fn propose(&mut self, tokens: &[TokenId], most: usize) -> Range<usize> {
        let unseen = (KEY_TOKENS..).zip(tokens.array_windows()).skip(self.previous.len());
        for (position, &key) in unseen {
            self.previous.push(self.latest.insert(key, position as u32));
        }
        let before = |&position: &usize| {
            Some((*self.previous.get(position.checked_sub(KEY_TOKENS)?)?)? as usize)
        };
        let match_len = |position: usize| {
            let pairs = tokens[..position].iter().rev().zip(tokens.iter().rev());
            pairs.take(LONG_MATCH).take_while(|(then, now)| then == now).count()
        };
        let candidates = std::iter::successors(before(&tokens.len()), before).take(CANDIDATES);
        let Some((len, start)) = candidates.map(|start| (match_len(start), start)).max() else {
            return 0..0;
        };
        let earned = len.checked_sub(self.needed_match).map_or(0, |surplus| 1 + surplus / 2);
        start..tokens.len().min(start + earned.min(most))
    }

    /// Whether the first of the proposed drafts was right.
    pub fn observe(&mut self, is_hit: bool) {
        let needed = if is_hit { self.needed_match - 1 } else { self.needed_match + 2 };
        self.needed_match = needed.clamp(*NEEDED_MATCH.start(), *NEEDED_MATCH.end());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes `output` after `prompt`, and counts the steps and the wrong drafts.
    fn replay(prompt: &[u32], output: &[u32]) -> (usize, usize) {
        let tokens = Vec::from_iter(prompt.iter().chain(output).copied().map(TokenId));
        let (mut lookup, mut known, mut steps, mut wrong) = (Lookup::new(), prompt.len(), 0, 0);
        while known < tokens.len() {
            let drafts = &tokens[lookup.propose(&tokens[..known], 7)];
            let right = drafts.iter().zip(&tokens[known..]).take_while(|(a, b)| a == b).count();
            if !drafts.is_empty() {
                lookup.observe(right > 0);
            }
            (known, steps, wrong) = (known + right + 1, steps + 1, wrong + drafts.len() - right);
        }
        (steps, wrong)
    }

    #[test]
    fn an_edit_that_repeats_its_input_takes_few_steps() {
        // Every line starts alike, so that only a long match finds the right one.
        let file = Vec::from_iter((0..12).flat_map(|n| [1, 2, 3, 4, 100 + n, 200 + n, 300 + n, 5]));
        let edited = [&file[..50], &[999], &file[51..]].concat();
        let (steps, _) = replay(&file, &edited);
        assert!(steps < edited.len() / 2, "{steps} steps");
    }

    #[test]
    fn matches_that_lead_nowhere_are_soon_passed_over() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (_, wrong) = replay(&[], &Vec::from_iter((0..2000).map(|_| rng.u32(..4))));
        assert!(wrong < 20, "{wrong} wrong drafts");
    }
}
