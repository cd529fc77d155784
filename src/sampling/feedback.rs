//! The draw that ends the chain. Mirostat and adaptive-p steer it by what was drawn before.

use std::f64::consts::LN_2;

use super::{
    Settings, Stage,
    candidates::{Candidates, likeliest},
};
use crate::token::TokenId;

#[derive(Debug)]
pub enum Feedback {
    None,
    /// `mu` is the surprise, in bits, at which the list is cut.
    Mirostat {
        mu: f64,
    },
    /// A decaying average of the drawn probabilities, as `sum / weight`.
    Adaptive {
        sum: f64,
        weight: f64,
    },
}

impl Feedback {
    pub fn new(s: &Settings) -> Self {
        if s.mirostat != 0 {
            Self::Mirostat { mu: 2.0 * f64::from(s.mirostat_tau) }
        } else if s.adaptive_target >= 0.0 && s.stages.contains(&Stage::AdaptiveP) {
            let weight = 1.0 / (1.0 - f64::from(s.adaptive_decay));
            Self::Adaptive { sum: f64::from(s.adaptive_target) * weight, weight }
        } else {
            Self::None
        }
    }

    pub fn draw(&mut self, s: &Settings, candidates: &mut Candidates, chance: f64) -> TokenId {
        match self {
            Self::None => candidates.draw(candidates.softmax(), chance).token,
            Self::Mirostat { mu } => {
                let keep = if s.mirostat == 1 {
                    zipf_cut(candidates, *mu)
                } else {
                    surprise_cut(candidates, *mu)
                };
                candidates.keep_best(keep);
                let softmax = candidates.softmax();
                let drawn = candidates.draw(softmax, chance);
                let surprise = -softmax.ln_p(&drawn) / LN_2;
                *mu -= f64::from(s.mirostat_eta) * (surprise - f64::from(s.mirostat_tau));
                drawn.token
            }
            Self::Adaptive { sum, weight } => {
                let aim = (2.0 * f64::from(s.adaptive_target) - *sum / *weight).clamp(0.0, 1.0);
                let (softmax, before) = (candidates.softmax(), candidates.all().to_vec());
                candidates.adjust_all(|candidate| {
                    let distance = (softmax.p(candidate) - aim).abs() / 0.3;
                    let reshaped = 5.0 - 10.0 * distance * distance / (1.0 + distance);
                    if candidate.logit.is_finite() { reshaped as f32 } else { candidate.logit }
                });
                let token = candidates.draw(candidates.softmax(), chance).token;
                let drawn = &before[before.partition_point(|candidate| candidate.token < token)];
                *sum = softmax.p(drawn) + f64::from(s.adaptive_decay) * *sum;
                *weight = 1.0 + f64::from(s.adaptive_decay) * *weight;
                token
            }
        }
    }
}

/// Mirostat 2: how many candidates are at most `mu` bits of surprise.
fn surprise_cut(candidates: &Candidates, mu: f64) -> usize {
    let softmax = candidates.softmax();
    candidates.all().iter().filter(|candidate| -softmax.ln_p(candidate) / LN_2 <= mu).count()
}

/// Mirostat 1: fits Zipf's law to the top candidates, and solves it for `mu` bits of surprise.
fn zipf_cut(candidates: &mut Candidates, mu: f64) -> usize {
    let vocabulary = candidates.all().len() as f64;
    let (mut products, mut squares) = (0.0, 0.0);
    let pairs = candidates.best(100, likeliest).windows(2).filter(|pair| pair[1].logit.is_finite());
    for (rank, pair) in (1..).map(f64::from).zip(pairs) {
        let rank_step = ((rank + 1.0) / rank).ln();
        products += rank_step * f64::from(pair[0].logit - pair[1].logit);
        squares += rank_step * rank_step;
    }
    let exponent = products / squares;
    let excess = exponent - 1.0;
    (excess * mu.exp2() / (1.0 - vocabulary.powf(-excess))).powf(1.0 / exponent) as usize
}
