//! Runs the start of a sampler chain on a shortlist, where that provably leaves the candidates that
//! the whole row would.
//!
//! Top-k, min-p and a temperature of zero look only at the best logits. Top-p and top-n-sigma also
//! need sums over the rest of the row, its tail, which a GPU can give. Those sums round differently
//! from the host's, and leave out small changes such as a logit bias. So they are used as bounds,
//! and the cut stands only if it is the same at both.

use super::{
    candidates::Candidates,
    lanes,
    ranking::likeliest,
    settings::{SamplerSettings, Stage},
    stages,
};
use crate::token::Tail;

/// Bounds on the relative rounding error of the host's softmax, of a tail's weight, and of a variance.
const SOFTMAX_ERROR: f64 = 5e-6;
const TAIL_ERROR: f64 = 2e-4;
const VARIANCE_ERROR: f64 = 4e-5;

/// The start of a chain, up to its first stage that drops candidates.
pub struct Shortcut {
    /// How many stages come before the `cut`. They change each logit by itself.
    pub before: usize,
    pub cut: Stage,
    /// What a temperature among those stages multiplies the logits by, or 1.
    pub scale: f32,
}

impl Shortcut {
    /// `None` if the chain needs the whole row.
    pub fn of(s: &SamplerSettings) -> Option<Self> {
        let stages = Vec::from_iter(s.active_stages());
        let is_fixed_temperature = |stage| stage == Stage::Temperature && s.dynatemp_range <= 0.0;
        let per_token = stages.iter().take_while(|s| matches!(s, Stage::Penalties | Stage::Dry));
        let (penalties, adjusting) = (
            per_token.clone().filter(|&&stage| stage == Stage::Penalties).count(),
            per_token.count(),
        );
        let is_scaled = s.temperature > 0.0 && is_fixed_temperature(*stages.get(adjusting)?);
        let before = adjusting + usize::from(is_scaled);
        let cut = *stages.get(before)?;
        let can_cut = match cut {
            Stage::TopK | Stage::MinP => true,
            Stage::TopP => penalties <= 1,
            Stage::TopNSigma => penalties <= 1 && !is_scaled && !stages::keeps_masked(s),
            _ => s.temperature <= 0.0 && is_fixed_temperature(cut),
        };
        let scale = if is_scaled { s.temperature.recip() } else { 1.0 };
        (can_cut && s.report.is_none()).then_some(Self { before, cut, scale })
    }

    pub fn needs_tail(&self) -> bool {
        matches!(self.cut, Stage::TopP | Stage::TopNSigma)
    }

    /// Makes a cut that `needs_tail`, or returns `None` if it is in doubt. `floor` is the shortlist's
    /// own. With `is_masked`, any token of the tail may have been removed.
    pub fn cut_with_tail(
        &self,
        candidates: &mut Candidates,
        s: &SamplerSettings,
        (tail, floor): (Tail, f32),
        is_masked: bool,
    ) -> Option<()> {
        if self.cut == Stage::TopNSigma {
            let is_exact = !is_masked && candidates.outside()?.changed == 0;
            return is_exact.then(|| top_n_sigma(candidates, s.top_n_sigma, tail, floor))?;
        }
        // Weights are relative to that of the best candidate.
        let (max, outside) = (f64::from(candidates.max()), candidates.outside()?);
        let scaled_floor = f64::from(floor) * f64::from(self.scale);
        let weight = tail.weight * (scaled_floor - max).exp();
        let rounding = TAIL_ERROR + 4.0 * f64::from(f32::EPSILON) * scaled_floor.abs();
        let doubt =
            weight * rounding + outside.changed as f64 * (f64::from(outside.floor) - max).exp();
        let least = if is_masked { 0.0 } else { (weight - doubt).max(0.0) };
        doubt.is_finite().then(|| top_p(candidates, s, [least, weight + doubt]))?
    }
}

/// `tail` has the least and the most that the tail can weigh.
fn top_p(candidates: &mut Candidates, s: &SamplerSettings, tail: [f64; 2]) -> Option<()> {
    let listed = candidates.softmax();
    let lightest = listed.with_total(|total| (total + tail[0]) * (1.0 - SOFTMAX_ERROR));
    let heaviest = listed.with_total(|total| (total + tail[1]) * (1.0 + SOFTMAX_ERROR));
    let is_enough = |mass: f64| mass as f32 >= s.top_p;
    candidates.keep_run(heaviest, likeliest, s.min_keep, is_enough);
    // The kept tokens reach `top_p` even with the heaviest tail. The cut is certain if, without the
    // last, they fall short even with the lightest.
    let last = candidates.logits().iter().copied().fold(f32::MAX, f32::min);
    let one_fewer = lightest.mass(candidates.logits()) - lightest.p(last);
    (candidates.len() <= s.min_keep.max(1) || !is_enough(one_fewer)).then_some(())
}

fn top_n_sigma(candidates: &mut Candidates, n: f32, tail: Tail, floor: f32) -> Option<()> {
    let (mut count, mut sum, mut squares) = (tail.count as f64, tail.sum, tail.squares);
    for &logit in candidates.logits().iter().filter(|logit| logit.is_finite()) {
        let distance = f64::from(logit) - f64::from(floor);
        (count, sum, squares) = (count + 1.0, sum + distance, squares + distance * distance);
    }
    let (variance, doubt) =
        (squares / count - (sum / count).powi(2), VARIANCE_ERROR * squares / count);
    let (max, n) = (f64::from(candidates.max()), f64::from(n));
    let rounding = 4.0 * f64::from(f32::EPSILON) * (max.abs() + n * variance.sqrt());
    let lowest = (max - n * (variance + doubt).sqrt() - rounding) as f32;
    let highest = (max - n * (variance - doubt).sqrt() + rounding) as f32;
    let [most, fewest] =
        [lowest, highest].map(|line| lanes::count(candidates.logits(), |x| x >= line));
    (most == fewest && lowest > candidates.outside()?.floor).then(|| candidates.keep_best(most))
}
