//! The stateless stages of the sampler chain. Each changes or removes candidates as llama.cpp's
//! sampler of the same name does.

use super::{
    candidates::{Candidate, Candidates},
    lanes,
    ranking::likeliest,
    settings::SamplerSettings,
};
use crate::token::TokenId;

pub fn last_n(history: &[TokenId], n: usize) -> &[TokenId] {
    &history[history.len().saturating_sub(n)..]
}

/// Whether the tokens that top-n-sigma rules out must stay in the list, masked. In llama.cpp they
/// always do, which shows only where the list's length counts.
pub fn keeps_masked(s: &SamplerSettings) -> bool {
    s.dynatemp_range > 0.0 || s.min_keep > 1
}

/// Rules out the logits that lie more than `top_n_sigma` standard deviations below the maximum.
pub fn top_n_sigma(candidates: &mut Candidates, s: &SamplerSettings) {
    let logits = candidates.logits();
    let is_unmasked = |logit: f32| logit >= f32::MIN;
    let count = lanes::count(logits, is_unmasked) as f64;
    let mean = (lanes::sum(logits, |x| if is_unmasked(x) { x } else { 0.0 }) / count) as f32;
    let squares =
        lanes::sum(logits, |x| if is_unmasked(x) { (x - mean) * (x - mean) } else { 0.0 });
    let line = candidates.max() - s.top_n_sigma * (squares / count).sqrt() as f32;
    if keeps_masked(s) {
        candidates.adjust_all(|logit| if logit < line { f32::NEG_INFINITY } else { logit });
    } else {
        candidates.keep_best(logits.len() - lanes::count(logits, |logit| logit < line));
    }
}

pub fn typical(candidates: &mut Candidates, mass: f32, min_keep: usize) {
    let softmax = candidates.softmax();
    let entropy = candidates.entropy(softmax);
    let typicality = |logit: f32| -(-softmax.ln_p(logit) - entropy).abs() as f32;
    candidates.keep_run(softmax, typicality, min_keep, |sum| sum as f32 > mass);
}

pub fn top_p(candidates: &mut Candidates, mass: f32, min_keep: usize) {
    candidates.keep_run(candidates.softmax(), likeliest, min_keep, |sum| sum as f32 >= mass);
}

pub fn min_p(candidates: &mut Candidates, ratio: f32, min_keep: usize) {
    let line = candidates.max() + ratio.min(1.0).ln();
    let above = lanes::count(candidates.logits(), |logit| logit >= line);
    candidates.keep_best(above.max(min_keep));
}

/// XTC ("exclude top choices"): of the candidates at or above the threshold, keeps only the least
/// likely.
pub fn xtc(candidates: &mut Candidates, s: &SamplerSettings, chance: f64) {
    if chance >= f64::from(s.xtc_probability) {
        return;
    }
    let softmax = candidates.softmax();
    let is_likely =
        |c: &Candidate| c.logit.is_finite() && softmax.p(c.logit) as f32 >= s.xtc_threshold;
    let likely = || candidates.iter().filter(is_likely);
    let Some(spared) = likely().rev().min_by(|a, b| a.logit.total_cmp(&b.logit)) else { return };
    if candidates.len() - (likely().count() - 1) >= s.min_keep {
        candidates.retain(|candidate| candidate.token == spared.token || !is_likely(candidate));
    }
}

pub fn temperature(candidates: &mut Candidates, temperature: f32) {
    let scale = temperature.recip();
    // A tiny temperature is greedy too: the logits would overflow, and then all be equal.
    if temperature <= 0.0 || !(candidates.max() * scale).is_finite() {
        return candidates.keep_best(1);
    }
    if temperature != 1.0 {
        candidates.adjust_all(|logit| logit * scale);
    }
}

/// The temperature rises with the entropy, within `temperature ± dynatemp_range`.
pub fn dynamic_temperature(candidates: &mut Candidates, s: &SamplerSettings) {
    let count = candidates.len();
    if s.dynatemp_range <= 0.0 || count == 1 {
        return temperature(candidates, s.temperature);
    }
    let (low, high) =
        ((s.temperature - s.dynatemp_range).max(0.0), s.temperature + s.dynatemp_range);
    let evenness = (candidates.entropy(candidates.softmax()) / (count as f64).ln()) as f32;
    temperature(candidates, low + (high - low) * evenness.powf(s.dynatemp_exponent));
}
