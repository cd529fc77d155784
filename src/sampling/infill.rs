//! llama.cpp's sampler for infill, which ends a completion as soon as the model is unsure.

use super::{candidates::Candidates, settings::SamplerSettings};
use crate::token::TokenId;

/// Comparing texts takes quadratic time. Editors put a top-k of 40 before this stage.
const MOST_COMPARED: usize = 64;
const LEAST_PROBABILITY: f64 = 0.2;

pub fn narrow(candidates: &mut Candidates, s: &SamplerSettings) {
    let (Some(spelling), Some(&end)) = (&s.spelling, s.end_tokens.first()) else { return };
    let (softmax, is_end) = (candidates.softmax(), |token: TokenId| s.end_tokens.contains(&token));
    let ending: f64 =
        candidates.iter().filter(|c| is_end(c.token)).map(|c| softmax.p(c.logit)).sum();
    if 3.0 * ending * candidates.len() as f64 > 1.0 - ending {
        return candidates.retain(|candidate| is_end(candidate.token));
    }
    // If one token's text starts another's, the likelier takes the probability of both.
    let best = candidates.best(MOST_COMPARED).into_iter().filter(|c| !is_end(c.token));
    let mut texts = Vec::from_iter(best.map(|c| (c.token, softmax.p(c.logit))));
    for (i, j) in (0..texts.len()).flat_map(|i| (0..MOST_COMPARED).map(move |j| (i, j))) {
        let (Some(&(short, p)), Some(&(long, q))) = (texts.get(i), texts.get(j)) else { continue };
        let start = spelling.bytes(short);
        if i != j
            && p > 0.0
            && q > 0.0
            && !start.is_empty()
            && spelling.bytes(long).starts_with(start)
        {
            (texts[i].1, texts[j].1) = if q > p { (0.0, p + q) } else { (p + q, 0.0) };
        }
    }
    texts.retain(|&(_, p)| p >= LEAST_PROBABILITY);
    if texts.is_empty() {
        return candidates.replace_with(end);
    }
    let total = ending + texts.iter().map(|(_, p)| p).sum::<f64>();
    let least = total / (texts.len() + 1) as f64;
    let is_kept = |token| texts.iter().any(|&(text, p)| text == token && p >= least);
    candidates.retain(|candidate| is_end(candidate.token) || is_kept(candidate.token));
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::sampling::settings::Spelling;

    impl Spelling for [&'static str; 8] {
        fn bytes(&self, token: TokenId) -> &[u8] {
            self[token.index()].as_bytes()
        }
    }

    #[test]
    fn tokens_that_start_alike_count_together_and_doubt_ends_the_text() {
        let spelling = Arc::new(["", "in", "int", "a", "b", "c", "d", "e"]);
        let settings = SamplerSettings {
            spelling: Some(spelling),
            end_tokens: vec![TokenId(0)],
            ..Default::default()
        };
        for (chances, kept) in [
            ([0.01, 0.15, 0.16, 0.14, 0.14, 0.14, 0.13, 0.13], &[0, 2][..]),
            ([0.01, 0.05, 0.09, 0.17, 0.17, 0.17, 0.17, 0.17], &[0]),
            ([0.05, 0.0, 0.0, 0.95, 0.0, 0.0, 0.0, 0.0], &[0]),
            ([0.0, 0.0, 0.0, 0.7, 0.3, 0.0, 0.0, 0.0], &[0, 3]),
        ] {
            let mut candidates = Candidates::default();
            candidates.reset(&chances.map(f32::ln));
            narrow(&mut candidates, &settings);
            assert_eq!(Vec::from_iter(candidates.iter().map(|c| c.token.0)), kept);
        }
    }
}
