//! The sampler that ends the chain by selecting a token: a plain draw, Mirostat or adaptive-p. The
//! last two keep state, with which earlier draws steer later ones.

use std::f64::consts::LN_2;

use super::{
    candidates::Candidates,
    settings::{SamplerSettings, Stage},
};
use crate::token::TokenId;

#[derive(Debug)]
pub enum Selector {
    /// A draw from the softmax, which llama.cpp calls `dist`.
    Dist,
    /// `mu` is the most surprise (`-log2 p`) that a candidate may have. Each draw moves it, so that
    /// the average surprise approaches `mirostat_tau`.
    Mirostat { mu: f64 },
    /// Prefers tokens whose probability is near `adaptive_target`. `sum / weight` is a decaying
    /// average of the drawn tokens' probabilities, and the next draw aims to make up for its error.
    AdaptiveP { sum: f64, weight: f64 },
}

impl Selector {
    pub fn new(s: &SamplerSettings) -> Self {
        if s.mirostat != 0 {
            Self::Mirostat { mu: 2.0 * f64::from(s.mirostat_tau) }
        } else if s.adaptive_target >= 0.0 && s.stages.contains(&Stage::AdaptiveP) {
            let weight = 1.0 / (1.0 - f64::from(s.adaptive_decay));
            Self::AdaptiveP { sum: f64::from(s.adaptive_target) * weight, weight }
        } else {
            Self::Dist
        }
    }

    /// `chance` is uniform in `[0, 1)`.
    pub fn draw(
        &mut self,
        s: &SamplerSettings,
        candidates: &mut Candidates,
        chance: f64,
    ) -> TokenId {
        match self {
            Self::Dist => candidates.draw(candidates.softmax(), chance).token,
            Self::Mirostat { mu } => {
                let keep = if s.mirostat == 1 {
                    zipf_cut(candidates, *mu)
                } else {
                    surprise_cut(candidates, *mu)
                };
                candidates.keep_best(keep);
                let softmax = candidates.softmax();
                let drawn = candidates.draw(softmax, chance);
                let surprise = -softmax.ln_p(drawn.logit) / LN_2;
                *mu -= f64::from(s.mirostat_eta) * (surprise - f64::from(s.mirostat_tau));
                drawn.token
            }
            Self::AdaptiveP { sum, weight } => {
                let aim = (2.0 * f64::from(s.adaptive_target) - *sum / *weight).clamp(0.0, 1.0);
                let (softmax, before) = (candidates.softmax(), Vec::from_iter(candidates.iter()));
                candidates.adjust_all(|logit| {
                    let distance = (softmax.p(logit) - aim).abs() / 0.3;
                    let reshaped = 5.0 - 10.0 * distance * distance / (1.0 + distance);
                    if logit.is_finite() { reshaped as f32 } else { logit }
                });
                let token = candidates.draw(candidates.softmax(), chance).token;
                let drawn = &before[before.partition_point(|candidate| candidate.token < token)];
                *sum = softmax.p(drawn.logit) + f64::from(s.adaptive_decay) * *sum;
                *weight = 1.0 + f64::from(s.adaptive_decay) * *weight;
                token
            }
        }
    }
}

/// Mirostat 2: the count of candidates whose surprise is at most `mu` bits.
fn surprise_cut(candidates: &Candidates, mu: f64) -> usize {
    let softmax = candidates.softmax();
    candidates.logits().iter().filter(|&&logit| -softmax.ln_p(logit) / LN_2 <= mu).count()
}

/// Mirostat 1: fits Zipf's law to the 100 likeliest candidates, and derives from it the top-k that
/// corresponds to `mu`.
fn zipf_cut(candidates: &mut Candidates, mu: f64) -> usize {
    let vocabulary = candidates.len() as f64;
    let (mut products, mut squares) = (0.0, 0.0);
    let best = candidates.best(100);
    let pairs = best.windows(2).filter(|pair| pair[1].logit.is_finite());
    for (rank, pair) in (1..).map(f64::from).zip(pairs) {
        let rank_step = ((rank + 1.0) / rank).ln();
        products += rank_step * f64::from(pair[0].logit - pair[1].logit);
        squares += rank_step * rank_step;
    }
    let exponent = products / squares;
    let excess = exponent - 1.0;
    (excess * mu.exp2() / (1.0 - vocabulary.powf(-excess))).powf(1.0 / exponent) as usize
}
