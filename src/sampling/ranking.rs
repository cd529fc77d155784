//! Finds the best logits of a list by some merit, in linear time. Ties go to the lower index.
//!
//! One vectorised pass finds the *leaders*: a few more of the best than are needed. Selection then
//! finds the worst one to keep among those alone, so nothing sorts the vocabulary.

use super::{lanes, softmax::SoftmaxNorm};

/// How many leaders to try first, and how many next. Each try costs a pass over the list.
const FEW: usize = 512;
const MANY: usize = 4096;
/// The distance between the logits that are probed to estimate where the leaders end.
const STRIDE: usize = 61;

/// The usual `merit` by which to rank logits.
pub fn likeliest(logit: f32) -> f32 {
    logit
}

/// A logit's merit and its index in the list, packed so that comparing them is one instruction.
/// The higher merit comes first, and then the lower index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(u64);

impl Rank {
    fn new(merit: f32, index: usize) -> Self {
        // Adding zero turns -0 into 0. The bits of a negative float grow as it falls, and flipping
        // those of a positive one makes them do the same.
        let bits = (merit + 0.0).to_bits();
        let falling = if bits >> 31 == 1 { bits } else { bits ^ (u32::MAX >> 1) };
        Self(u64::from(falling) << 32 | index as u64)
    }

    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Holds the latest choice, and scratch space that is kept to save allocations.
#[derive(Default)]
pub struct Ranking {
    /// A prefix of the ranking, in order of index unless `sort_best` chose it.
    leaders: Vec<Rank>,
    /// Ranks that selection may reorder.
    ranks: Vec<Rank>,
    /// The logits of some ranks, side by side.
    values: Vec<f32>,
}

impl Ranking {
    /// The indices of the latest choice.
    pub fn chosen(&self) -> impl ExactSizeIterator<Item = usize> {
        self.leaders.iter().map(|rank| rank.index())
    }

    /// Chooses the `count` highest logits, highest first.
    pub fn sort_best(&mut self, logits: &[f32], count: usize) {
        self.find_leaders(logits, count, likeliest);
        self.leaders.sort_unstable();
        self.leaders.truncate(count);
    }

    /// Chooses the `count` highest logits. `count` must be in `1..=logits.len()`.
    pub fn choose_best(&mut self, logits: &[f32], count: usize) {
        self.find_leaders(logits, count, likeliest);
        self.ranks.clone_from(&self.leaders);
        let last = *self.ranks.select_nth_unstable(count - 1).1;
        self.keep_up_to(last);
    }

    /// Ranks by `merit`, and chooses the shortest prefix that has at least `min_keep` members and
    /// `enough` total probability.
    pub fn choose_run(
        &mut self,
        logits: &[f32],
        softmax: SoftmaxNorm,
        merit: impl Fn(f32) -> f32,
        min_keep: usize,
        enough: impl Fn(f64) -> bool,
    ) {
        let mass_of = |ranks: &[Rank], values: &mut Vec<f32>| {
            values.clear();
            values.extend(ranks.iter().map(|rank| logits[rank.index()]));
            softmax.mass(values)
        };
        let mut count = min_keep.max(FEW);
        while self.find_leaders(logits, count, &merit) < logits.len() {
            let mass = mass_of(&self.leaders, &mut self.values);
            if enough(mass) {
                break;
            }
            // Skip the counts that would be too few even if the rest were as likely as these.
            let average = mass / self.leaders.len() as f64;
            count = MANY.max(4 * count);
            while count < logits.len() && !enough(average * count as f64) {
                count *= 4;
            }
        }
        // A binary search for the prefix's length, in which each probe only partitions the ranks that
        // are still in doubt. The best `short` are too few, and the best `long` are enough, or are
        // all there are.
        self.ranks.clone_from(&self.leaders);
        let (mut short, mut long, mut mass) = (0, self.ranks.len(), 0.0);
        while long - short > 1 {
            let probe = short.midpoint(long);
            let better = self.ranks[short..long].select_nth_unstable(probe - short).0;
            let more = mass_of(better, &mut self.values);
            if probe >= min_keep && enough(mass + more) {
                long = probe;
            } else {
                (short, mass) = (probe, mass + more);
            }
        }
        self.keep_up_to(self.ranks[short]);
    }

    /// Finds at least `count` leaders, or takes the whole list, and returns how many there are.
    fn find_leaders(&mut self, logits: &[f32], count: usize, merit: impl Fn(f32) -> f32) -> usize {
        let Self { leaders, ranks: probes, .. } = self;
        let rank = |index: usize| Rank::new(merit(logits[index]), index);
        probes.clear();
        probes.extend((0..logits.len()).step_by(STRIDE).map(rank));
        // About `STRIDE` logits lie between one probe and the next best. With this margin, a line at
        // the probe in this `place` is seldom too high.
        let mut place = count / STRIDE + count / STRIDE / 4 + 2;
        while place < probes.len() {
            let last = probes.select_nth_unstable(place).1.index();
            let line = merit(logits[last]);
            // A logit that ties with the probe outranks it only by coming first.
            let (before, after) = logits.split_at(last + 1);
            leaders.clear();
            lanes::for_each_index(before, |x| merit(x) >= line, |i| leaders.push(rank(i)));
            lanes::for_each_index(after, |x| merit(x) > line, |i| leaders.push(rank(last + 1 + i)));
            if leaders.len() >= count {
                return leaders.len();
            }
            place *= 2;
        }
        leaders.clear();
        leaders.extend((0..logits.len()).map(rank));
        leaders.len()
    }

    /// Keeps the leader of rank `last`, and all that are better.
    fn keep_up_to(&mut self, last: Rank) {
        // This has no branch, unlike `retain`, which would be mispredicted for every other leader.
        let mut kept = 0;
        for index in 0..self.leaders.len() {
            let rank = self.leaders[index];
            self.leaders[kept] = rank;
            kept += usize::from(rank <= last);
        }
        self.leaders.truncate(kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_are_found_even_if_only_probed_logits_are_high() {
        let logit = |index: usize| if index.is_multiple_of(STRIDE) { index as f32 } else { -1.0 };
        let (logits, mut ranking) =
            (Vec::from_iter((0..100 * STRIDE).map(logit)), Ranking::default());
        let mut sorted = Vec::from_iter(0..logits.len());
        sorted.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        for count in [0, 1, 40, 100, 500] {
            ranking.sort_best(&logits, count);
            assert_eq!(Vec::from_iter(ranking.chosen()), sorted[..count]);
        }
    }
}
