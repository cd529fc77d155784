//! The softmax over a list of logits, and a draw from it.

use std::f32::consts::LOG2_E;

use super::lanes::{self, RUN};

/// A logit that is further than this below the maximum has no weight. A million of them would
/// together be lost in the rounding of an f32 total.
const NEGLIGIBLE: f32 = -32.0;

/// `e^x` for `x <= 0`, as `2^n * 2^f` with `|f| <= 1/2`. Unlike `f32::exp`, it vectorises.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this rounds a small float to an integer, which is then the low bits of the sum.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let exponent = x * LOG2_E;
    let rounded = exponent + ROUNDER;
    let f = exponent - (rounded - ROUNDER);
    // A minimax fit of `2^f`, good to about 1e-7.
    let square = f * f;
    let tail = (0.240_222_42 + f * 0.055_507_336) + square * (0.009_671_521 + f * 0.001_326_475);
    let fraction = (1.0 + f * 0.693_146_94) + square * tail;
    let power = f32::from_bits(fraction.to_bits().wrapping_add(rounded.to_bits() << 23));
    if x < NEGLIGIBLE { 0.0 } else { power }
}

/// `logit - max`, but 0 and not NaN if both are minus infinity: a fully masked list is uniform.
fn shifted(max: f32, logit: f32) -> f32 {
    if logit == max { 0.0 } else { logit - max }
}

/// The sum of `e^(logit - max)`. It skips the runs that have no weight, such as masked ones.
fn weight(max: f32, logits: &[f32]) -> f64 {
    if max == f32::NEG_INFINITY {
        return logits.len() as f64;
    }
    let has_weight = |logit: f32| logit - max >= NEGLIGIBLE;
    let runs = logits.chunks(RUN).filter(|run| has_weight(run[0]) || has_weight(lanes::max(run)));
    lanes::sum_of_runs(runs, |logit| exp(logit - max))
}

/// The normaliser of the softmax over a list of logits.
#[derive(Clone, Copy)]
pub struct SoftmaxNorm {
    max: f32,
    total: f64,
    ln_total: f64,
}

impl SoftmaxNorm {
    pub fn of(logits: &[f32]) -> Self {
        let max = lanes::max(logits);
        let total = weight(max, logits);
        Self { max, total, ln_total: total.ln() }
    }

    /// For a list that is only part of a row. `total` is relative to the weight of the maximum.
    pub fn with_total(self, change: impl FnOnce(f64) -> f64) -> Self {
        let total = change(self.total);
        Self { total, ln_total: total.ln(), ..self }
    }

    pub fn ln_p(self, logit: f32) -> f64 {
        f64::from(shifted(self.max, logit)) - self.ln_total
    }

    pub fn p(self, logit: f32) -> f64 {
        self.ln_p(logit).exp()
    }

    /// The total probability of some of the logits.
    pub fn mass(self, logits: &[f32]) -> f64 {
        weight(self.max, logits) / self.total
    }

    /// In nats.
    pub fn entropy(self, logits: &[f32]) -> f64 {
        let weighted = |x: f32| exp(x) * x.max(NEGLIGIBLE);
        let sum = lanes::sum(logits, |logit| weighted(shifted(self.max, logit)));
        self.ln_total - sum / self.total
    }

    /// The index at `chance`, in `[0, 1)`, along the cumulative distribution. If all logits are
    /// masked, it is the first.
    pub fn draw(self, logits: &[f32], chance: f64) -> usize {
        if self.max == f32::NEG_INFINITY {
            return 0;
        }
        let runs = logits.chunks(RUN).map(|run| weight(self.max, run));
        let (run, within) = locate(runs, chance * self.total);
        let members = logits[run * RUN..].iter().take(RUN);
        run * RUN + locate(members.map(|&logit| exp(logit - self.max).into()), within).0
    }
}

/// Lays the weights end to end, and returns which one `point` falls in, and how far into it. A point
/// that rounding has put past the end goes to the last weight that is not zero.
fn locate(weights: impl Iterator<Item = f64>, mut point: f64) -> (usize, f64) {
    let mut found = (0, point);
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        found = (index, point);
        point -= weight;
        if point < 0.0 {
            break;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_as_precise_as_its_argument() {
        for x in (0..=32_000).map(|step| step as f32 / -1000.0) {
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < f64::from(f32::EPSILON * (2.0 - x)), "{x}: {error}");
        }
        assert_eq!([0.0, -32.1, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn probabilities_entropy_and_draws_are_those_of_plain_f64() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let spread = rng.choice([0.0, 3.0, 30.0, 300.0]).unwrap();
            let masked = rng.choice([0.0, 0.5, 0.998]).unwrap();
            let mut logits = Vec::from_iter((0..rng.usize(..3000)).map(|_| {
                if rng.f32() < masked { f32::NEG_INFINITY } else { (rng.f32() - 0.5) * spread }
            }));
            logits.insert(rng.usize(..=logits.len()), 0.0);
            let softmax = SoftmaxNorm::of(&logits);
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            let ps = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit).exp() / total));
            let is_close = |a: f64, b: f64| (a - b).abs() < 2e-6;

            assert!(
                logits.iter().zip(&ps).all(|(&x, &p)| is_close(softmax.p(x), p)),
                "seed {seed}"
            );
            let entropy = ps.iter().filter(|&&p| p > 0.0).map(|p| -p * p.ln()).sum();
            assert!(is_close(softmax.entropy(&logits), entropy), "seed {seed}");
            for chance in [0.0, rng.f64(), rng.f64(), 1.0f64.next_down()] {
                let drawn = softmax.draw(&logits, chance);
                let start: f64 = ps[..drawn].iter().sum();
                let nearest = chance.clamp(start, start + ps[drawn]);
                assert!(ps[drawn] > 0.0 && is_close(nearest, chance), "seed {seed}");
            }
        }
    }
}
