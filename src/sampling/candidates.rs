//! The tokens that are still in the running.
//!
//! The list stays in order of id and is never empty. A step that needs an order ranks only as many
//! candidates as it keeps, so the whole vocabulary is sorted only if all of it is wanted.

use std::cmp::Ordering;

use crate::token::{Shortlist, TokenId};

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub token: TokenId,
    /// Finite, or minus infinity for a candidate that is masked.
    pub logit: f32,
}

/// Brings any result of arithmetic back into a logit's range.
fn tame(logit: f32) -> f32 {
    if logit.is_nan() { f32::NEG_INFINITY } else { logit.min(f32::MAX) }
}

/// The softmax over a list.
#[derive(Clone, Copy)]
pub struct Softmax {
    max: f32,
    ln_total: f64,
}

impl Softmax {
    /// When all are masked, all count alike.
    fn shifted(max: f32, logit: f32) -> f32 {
        if logit == max { 0.0 } else { logit - max }
    }

    pub fn ln_p(self, candidate: &Candidate) -> f64 {
        f64::from(Self::shifted(self.max, candidate.logit)) - self.ln_total
    }

    pub fn p(self, candidate: &Candidate) -> f64 {
        self.ln_p(candidate).exp()
    }
}

#[derive(Default)]
pub struct Candidates {
    list: Vec<Candidate>,
    ranked: Vec<Candidate>,
    /// For a shortlist: no token that is left out has a higher logit.
    floor: Option<f32>,
}

/// Ranks by logit.
pub fn likeliest(candidate: &Candidate) -> f32 {
    candidate.logit
}

impl Candidates {
    pub(super) fn reset_to(&mut self, shortlist: &Shortlist) {
        self.floor = Some(shortlist.floor);
        self.list.clear();
        self.list.extend(
            shortlist.entries.iter().map(|&(token, logit)| Candidate { token, logit: tame(logit) }),
        );
    }

    /// How many candidates are sure to outrank every token that the shortlist left out.
    pub(super) fn above_floor(&self) -> usize {
        self.list.iter().filter(|candidate| Some(candidate.logit) > self.floor).count()
    }

    pub fn reset(&mut self, logits: &[f32]) {
        self.floor = None;
        self.list.clear();
        let candidate = |(id, &logit)| Candidate { token: TokenId(id as u32), logit: tame(logit) };
        self.list.extend(logits.iter().enumerate().map(candidate));
    }

    pub(super) fn all(&self) -> &[Candidate] {
        &self.list
    }

    fn position(&self, token: TokenId) -> Option<usize> {
        self.list.binary_search_by_key(&token, |candidate| candidate.token).ok()
    }

    pub(super) fn find(&self, token: TokenId) -> Option<&Candidate> {
        self.position(token).map(|at| &self.list[at])
    }

    /// Changes one token's logit. `change` must keep logits in their order.
    pub(super) fn adjust(&mut self, token: TokenId, change: impl FnOnce(f32) -> f32) {
        if let Some(at) = self.position(token) {
            self.list[at].logit = tame(change(self.list[at].logit));
        } else if let Some(floor) = &mut self.floor {
            *floor = floor.max(change(*floor));
        }
    }

    pub(super) fn adjust_all(&mut self, change: impl Fn(&Candidate) -> f32) {
        self.list.iter_mut().for_each(|candidate| candidate.logit = tame(change(candidate)));
    }

    /// `keep` must hold for at least one.
    pub(super) fn retain(&mut self, keep: impl FnMut(&Candidate) -> bool) {
        self.list.retain(keep);
    }

    pub(super) fn max(&self) -> f32 {
        self.list.iter().map(likeliest).fold(f32::NEG_INFINITY, f32::max)
    }

    pub(super) fn softmax(&self) -> Softmax {
        let max = self.max();
        let weights = self.list.iter().map(|c| f64::from(Softmax::shifted(max, c.logit).exp()));
        Softmax { max, ln_total: weights.sum::<f64>().ln() }
    }

    /// In nats.
    pub(super) fn entropy(&self, softmax: Softmax) -> f64 {
        let ln_ps = self.list.iter().map(|candidate| softmax.ln_p(candidate));
        ln_ps.filter(|ln_p| ln_p.is_finite()).map(|ln_p| -ln_p * ln_p.exp()).sum()
    }

    /// The `count` candidates of highest `merit`, best first. Ties go to the lower id.
    pub(super) fn best(&mut self, count: usize, merit: impl Fn(&Candidate) -> f32) -> &[Candidate] {
        let count = count.clamp(1, self.list.len());
        let order = |a: &Candidate, b: &Candidate| {
            merit(b).partial_cmp(&merit(a)).unwrap_or(Ordering::Equal).then(a.token.cmp(&b.token))
        };
        // Whenever twice as many have gathered, drop the worse half and raise the bar.
        let mut bar = None;
        self.ranked.clear();
        for candidate in &self.list {
            if bar.is_none_or(|bar| merit(candidate) > bar) {
                self.ranked.push(*candidate);
                if self.ranked.len() == 2 * count {
                    bar = Some(merit(self.ranked.select_nth_unstable_by(count - 1, order).1));
                    self.ranked.truncate(count);
                }
            }
        }
        self.ranked.sort_unstable_by(order);
        self.ranked.truncate(count);
        &self.ranked
    }

    pub(super) fn keep_best(&mut self, count: usize) {
        if count < self.list.len() {
            self.best(count, likeliest);
            self.keep_ranked();
        }
    }

    /// Keeps the shortest run by `merit` that has at least `min_keep` and `enough` probability.
    pub(super) fn keep_run(
        &mut self,
        softmax: Softmax,
        merit: impl Fn(&Candidate) -> f32,
        min_keep: usize,
        enough: impl Fn(f64) -> bool,
    ) {
        let mut count = min_keep.max(128);
        loop {
            let mut mass = 0.0;
            let last = self.best(count, &merit).iter().enumerate().position(|(i, candidate)| {
                mass += softmax.p(candidate);
                i + 1 >= min_keep && enough(mass)
            });
            if let Some(last) = last {
                self.ranked.truncate(last + 1);
                return self.keep_ranked();
            }
            if count >= self.list.len() {
                return;
            }
            count *= 16;
        }
    }

    fn keep_ranked(&mut self) {
        self.ranked.sort_unstable_by_key(|candidate| candidate.token);
        self.list.clone_from(&self.ranked);
    }

    /// The candidate at `chance`, in `[0, 1)`, along the cumulative distribution.
    pub(super) fn draw(&self, softmax: Softmax, mut chance: f64) -> Candidate {
        let mut drawn = self.list[0];
        for candidate in self.list.iter().filter(|c| c.logit > f32::NEG_INFINITY) {
            drawn = *candidate;
            chance -= softmax.p(candidate);
            if chance < 0.0 {
                break;
            }
        }
        drawn
    }
}
