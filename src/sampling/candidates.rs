//! The tokens that the sampler chain has not ruled out yet, like llama.cpp's
//! `llama_token_data_array`.
//!
//! The list stays sorted by id and is never empty. Its logits lie side by side, so that a pass over
//! them vectorises, and it stores no ids until a token has been removed.

use super::{lanes, ranking::Ranking, softmax::SoftmaxNorm};
use crate::token::{Shortlist, TokenId};

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub token: TokenId,
    pub logit: f32,
}

/// Turns NaN into minus infinity and plus infinity into the largest float, so that softmax is
/// defined.
fn sanitize(logit: f32) -> f32 {
    // `clamp` would keep a NaN.
    let number = logit.max(f32::NEG_INFINITY);
    number.min(f32::MAX)
}

/// What is known of the tokens that a shortlist left out.
#[derive(Clone, Copy)]
pub struct Outside {
    /// An upper bound on their logits.
    pub floor: f32,
    /// At most this many of them have been changed in ways that a `Tail` does not reflect.
    pub changed: usize,
}

#[derive(Default)]
pub struct Candidates {
    /// Each is finite, or minus infinity for a candidate that is masked.
    logits: Vec<f32>,
    /// The id of each logit. It is empty while the list is a whole row, where an index is the id.
    tokens: Vec<TokenId>,
    /// Set if the list came from a shortlist.
    outside: Option<Outside>,
    ranking: Ranking,
}

impl Candidates {
    pub(super) fn reset_to(&mut self, shortlist: &Shortlist) {
        self.reset(&[]);
        self.outside = Some(Outside { floor: shortlist.floor, changed: 0 });
        self.tokens.extend(shortlist.entries.iter().map(|&(token, _)| token));
        self.logits.extend(shortlist.entries.iter().map(|&(_, logit)| sanitize(logit)));
    }

    /// How many candidates are sure to outrank every token that the shortlist left out.
    pub(super) fn above_floor(&self) -> usize {
        lanes::count(&self.logits, |logit| self.outside.is_none_or(|outside| logit > outside.floor))
    }

    pub(super) fn outside(&self) -> Option<Outside> {
        self.outside
    }

    /// Notes that up to `count` more tokens outside the shortlist have been changed.
    pub(super) fn count_changes_outside(&mut self, count: usize) {
        self.outside.iter_mut().for_each(|outside| outside.changed += count);
    }

    pub fn reset(&mut self, logits: &[f32]) {
        self.outside = None;
        self.tokens.clear();
        self.logits.clear();
        self.logits.extend(logits.iter().map(|&logit| sanitize(logit)));
    }

    pub(super) fn replace_with(&mut self, token: TokenId) {
        self.reset(&[0.0]);
        self.tokens.push(token);
    }

    pub(super) fn logits(&self) -> &[f32] {
        &self.logits
    }

    pub(super) fn len(&self) -> usize {
        self.logits.len()
    }

    fn is_whole_row(&self) -> bool {
        self.tokens.is_empty()
    }

    fn at(&self, index: usize) -> Candidate {
        let token = if self.is_whole_row() { TokenId(index as u32) } else { self.tokens[index] };
        Candidate { token, logit: self.logits[index] }
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = Candidate> {
        (0..self.len()).map(|index| self.at(index))
    }

    fn position(&self, token: TokenId) -> Option<usize> {
        if self.is_whole_row() {
            Some(token.index()).filter(|&index| index < self.len())
        } else {
            self.tokens.binary_search(&token).ok()
        }
    }

    pub(super) fn logit(&self, token: TokenId) -> Option<f32> {
        self.position(token).map(|at| self.logits[at])
    }

    /// Changes one token's logit. A token outside the shortlist has no entry, so `change` is
    /// applied to `floor`, the upper bound on all such logits. `change` must be monotonic for that
    /// bound to stay valid.
    pub(super) fn adjust(&mut self, token: TokenId, change: impl FnOnce(f32) -> f32) {
        if let Some(at) = self.position(token) {
            self.logits[at] = sanitize(change(self.logits[at]));
        } else if let Some(Outside { floor, changed }) = &mut self.outside {
            *floor = floor.max(change(*floor));
            *changed += 1;
        }
    }

    /// Like `adjust` for each token in `counts`, which is sorted by id and has no count of zero.
    /// `change` also gets the token's count, and must be monotonic in that too.
    pub(super) fn adjust_counted(
        &mut self,
        counts: &[(TokenId, u32)],
        change: impl Fn(f32, u32) -> f32,
    ) {
        if self.is_whole_row() {
            for &(token, count) in counts {
                if let Some(logit) = self.logits.get_mut(token.index()) {
                    *logit = sanitize(change(*logit, count));
                }
            }
            return;
        }
        let mut rest = counts;
        for (&token, logit) in self.tokens.iter().zip(&mut self.logits) {
            rest = &rest[rest.iter().take_while(|&&(counted, _)| counted < token).count()..];
            if let Some(&(_, count)) = rest.first().filter(|&&(counted, _)| counted == token) {
                *logit = sanitize(change(*logit, count));
            }
        }
        if let Some(Outside { floor, .. }) = &mut self.outside
            && let Some(most) = counts.iter().map(|&(_, count)| count).max()
        {
            *floor = floor.max(change(*floor, 1)).max(change(*floor, most));
        }
    }

    /// Until a shortlist has been cut, `change` must be monotonic.
    pub(super) fn adjust_all(&mut self, change: impl Fn(f32) -> f32) {
        self.outside.iter_mut().for_each(|outside| outside.floor = change(outside.floor));
        self.logits.iter_mut().for_each(|logit| *logit = sanitize(change(*logit)));
    }

    /// `keep` must accept at least one candidate.
    pub(super) fn retain(&mut self, keep: impl Fn(&Candidate) -> bool) {
        if self.is_whole_row() {
            self.tokens.extend((0..self.len() as u32).map(TokenId));
        }
        let mut kept = 0;
        for index in 0..self.len() {
            let candidate = self.at(index);
            (self.tokens[kept], self.logits[kept]) = (candidate.token, candidate.logit);
            kept += usize::from(keep(&candidate));
        }
        self.tokens.truncate(kept);
        self.logits.truncate(kept);
    }

    fn keep_chosen(&mut self) {
        let (was_whole_row, count) = (self.is_whole_row(), self.ranking.chosen().len());
        self.tokens.resize(self.tokens.len().max(count), TokenId(0));
        for (kept, index) in self.ranking.chosen().enumerate() {
            let token = if was_whole_row { TokenId(index as u32) } else { self.tokens[index] };
            (self.tokens[kept], self.logits[kept]) = (token, self.logits[index]);
        }
        self.tokens.truncate(count);
        self.logits.truncate(count);
    }

    pub(super) fn max(&self) -> f32 {
        lanes::max(&self.logits)
    }

    pub(super) fn softmax(&self) -> SoftmaxNorm {
        SoftmaxNorm::of(&self.logits)
    }

    /// In nats.
    pub(super) fn entropy(&self, softmax: SoftmaxNorm) -> f64 {
        softmax.entropy(&self.logits)
    }

    /// The `count` likeliest candidates, likeliest first. Ties go to the lower id.
    pub(super) fn best(&mut self, count: usize) -> Vec<Candidate> {
        self.ranking.sort_best(&self.logits, count);
        self.ranking.chosen().map(|index| self.at(index)).collect()
    }

    /// Keeps at least one.
    pub(super) fn keep_best(&mut self, count: usize) {
        if count.max(1) < self.len() {
            self.ranking.choose_best(&self.logits, count.max(1));
            self.keep_chosen();
        }
    }

    /// Ranks by the `merit` of each logit, and keeps the shortest prefix that has at least
    /// `min_keep` candidates and `enough` total probability.
    pub(super) fn keep_run(
        &mut self,
        softmax: SoftmaxNorm,
        merit: impl Fn(f32) -> f32,
        min_keep: usize,
        enough: impl Fn(f64) -> bool,
    ) {
        self.ranking.choose_run(&self.logits, softmax, merit, min_keep, enough);
        self.keep_chosen();
    }

    /// The candidate at `chance`, in `[0, 1)`, along the cumulative distribution.
    pub(super) fn draw(&self, softmax: SoftmaxNorm, chance: f64) -> Candidate {
        self.at(softmax.draw(&self.logits, chance))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::ranking::likeliest;

    /// From peaked to flat, with ties, both zeros and masked tokens.
    fn random_candidates(rng: &mut fastrand::Rng) -> Candidates {
        let spread = rng.choice([0.0, 0.1, 3.0, 30.0]).unwrap();
        let (has_ties, masked) = (rng.bool(), rng.choice([0.0, 0.0, 0.5, 1.0]).unwrap());
        let len = rng.choice([3, 140, 600, 6000]).unwrap();
        let logits = Vec::from_iter((0..rng.usize(1..len)).map(|_| {
            let logit = (rng.f32() - 0.5) * spread;
            let logit = if has_ties { logit.round() } else { logit };
            if rng.f32() < masked { f32::NEG_INFINITY } else { logit }
        }));
        let mut candidates = Candidates::default();
        candidates.reset(&logits);
        // As after a grammar's mask, an index in the list is no longer the token's id.
        candidates.retain(|candidate| candidate.token.0 % 7 != 1);
        candidates
    }

    fn fully_sorted(candidates: &Candidates, merit: impl Fn(f32) -> f32) -> Vec<Candidate> {
        let mut sorted = Vec::from_iter(candidates.iter());
        sorted.sort_by(|a, b| merit(b.logit).partial_cmp(&merit(a.logit)).unwrap());
        sorted
    }

    fn assert_kept(candidates: &Candidates, expected: &[Candidate], seed: u64) {
        let mut expected = Vec::from_iter(expected.iter().map(|candidate| candidate.token));
        expected.sort();
        assert!(candidates.iter().map(|c| c.token).eq(expected), "seed {seed}");
    }

    #[test]
    fn the_best_that_are_selected_are_those_of_a_full_sort() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut candidates = random_candidates(&mut rng);
            let sorted = fully_sorted(&candidates, likeliest);
            let count = rng.usize(1..=sorted.len());
            candidates.keep_best(count);
            assert_kept(&candidates, &sorted[..count], seed);
        }
    }

    #[test]
    fn the_run_that_is_selected_is_that_of_a_full_sort() {
        for seed in 0..600 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut candidates = random_candidates(&mut rng);
            let (softmax, is_typical) = (candidates.softmax(), rng.bool());
            let entropy = candidates.entropy(softmax);
            let merit = |logit: f32| match is_typical {
                true => -(-softmax.ln_p(logit) - entropy).abs() as f32,
                false => logit,
            };
            let any = rng.f32();
            let wanted = rng.choice([0.0, 0.5, 0.95, 2.0, any, any]).unwrap();
            let min_keep = rng.choice([0, 0, 0, 1, 130, 3000]).unwrap();

            let (sorted, mut count, mut mass) = (fully_sorted(&candidates, merit), 0, 0.0);
            while count < sorted.len() && (count < min_keep.max(1) || (mass as f32) < wanted) {
                mass += softmax.p(sorted[count].logit);
                count += 1;
            }
            candidates.keep_run(softmax, merit, min_keep, |mass| mass as f32 >= wanted);
            assert_kept(&candidates, &sorted[..count], seed);
        }
    }

    #[test]
    fn a_flat_vocabulary_takes_a_few_passes_and_no_sort() {
        let mut rng = fastrand::Rng::with_seed(0);
        let logits = Vec::from_iter((0..49_152).map(|_| rng.f32()));
        let (mut candidates, visits) = (Candidates::default(), std::cell::Cell::new(0));
        candidates.reset(&logits);
        let merit = |logit: f32| {
            visits.set(visits.get() + 1);
            logit
        };
        candidates.keep_run(candidates.softmax(), merit, 0, |mass| mass > 0.9);
        assert!(visits.get() < 4 * logits.len(), "{} visits", visits.get());
    }
}
