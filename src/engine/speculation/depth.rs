//! Chooses the depth: how many tokens the MTP heads or the draft model draft in a step.
//!
//! A draft is not free: it runs a model, and its row activates more experts in the trunk.
//! Whether it pays depends on the text, the load and the machine, so both sides are measured: how
//! often drafts are accepted, and how long a step takes at each depth for each number of sequences.

use std::{collections::HashMap, ops::RangeInclusive, time::Duration};

use crate::worker::Outcome;

/// A *trial* is a step at a depth next to the best one, which keeps that depth's figures fresh. Trials
/// are at least this many steps apart.
const TRIAL_INTERVAL: f64 = 24.0;
/// Trials are also rare enough to waste no more than this share of the time.
const TRIAL_WASTE: f64 = 0.005;
/// But trials are never further apart than this, or figures from a slow spell could stay for good.
const LONGEST_TRIAL_INTERVAL: f64 = 256.0;
/// A step counts as at most this many times as long as the average, since it may have been stalled
/// by something that has nothing to do with its depth.
const OUTLIER_FACTOR: f64 = 1.5;
/// An untimed depth is tried only if its expected tokens per step exceed the previous depth's by this
/// factor.
const PROMISING_GAIN: f64 = 1.15;
/// Multiplies a depth's acceptance counts after each step that tested it, so that old steps fade.
const COUNT_DECAY: f64 = 0.99;
/// Replaces `COUNT_DECAY` after a step that tested no draft at that depth. The estimate then creeps
/// back to the assumed acceptance, so that drafting gets another chance.
const IDLE_DECAY: f64 = 0.998;
const ASSUMED_ACCEPTANCE: f64 = 0.7;
/// `ASSUMED_ACCEPTANCE` is a prior with the weight of this many drafts, so that a few early misses do
/// not end drafting.
const ASSUMED_DRAFTS: f64 = 4.0;
/// The weight of a new step's time in the moving average.
const TIME_WEIGHT: f64 = 0.3;
/// The first steps at a new batch size are slow, because they also grow buffers and build CUDA graphs.
const WARM_UP_STEPS: usize = 3;

#[derive(Clone, Copy)]
struct StepTime {
    seconds: f64,
    observed: usize,
}

/// Counts the drafts at one depth. A draft is tested only if all drafts before it were accepted.
#[derive(Clone, Default)]
struct Counts {
    tested: f64,
    accepted: f64,
}

pub struct DepthPolicy {
    allowed: RangeInclusive<usize>,
    acceptance: Vec<Counts>,
    /// By number of sequences and depth.
    step_times: HashMap<(usize, usize), StepTime>,
    steps_since_trial: usize,
    next_trial_is_deeper: bool,
}

impl DepthPolicy {
    pub fn new(allowed: RangeInclusive<usize>) -> Self {
        let acceptance = vec![Counts::default(); *allowed.end()];
        Self {
            allowed,
            acceptance,
            step_times: HashMap::new(),
            steps_since_trial: 0,
            next_trial_is_deeper: true,
        }
    }

    fn expected_tokens(&self, depth: usize) -> f64 {
        let chance = |counts: &Counts| {
            (counts.accepted + ASSUMED_DRAFTS * ASSUMED_ACCEPTANCE)
                / (counts.tested + ASSUMED_DRAFTS)
        };
        self.acceptance[..depth]
            .iter()
            .rev()
            .fold(1.0, |later, counts| 1.0 + chance(counts) * later)
    }

    /// Whether this depth needs no more timing with so many sequences.
    pub fn is_settled(&self, sequences: usize, depth: usize) -> bool {
        self.allowed.start() == self.allowed.end() || self.seconds(sequences, depth).is_some()
    }

    fn seconds(&self, sequences: usize, depth: usize) -> Option<f64> {
        let time = self.step_times.get(&(sequences, depth))?;
        (time.observed >= WARM_UP_STEPS).then_some(time.seconds)
    }

    /// How much longer a decode step's tokens would have taken without its drafts, if it had any.
    pub fn saved_seconds(&self, outcomes: &[Outcome], time: Duration) -> Option<f64> {
        outcomes.iter().find(|outcome| !outcome.drafts.is_empty())?;
        let tokens: usize = outcomes.iter().map(|outcome| outcome.sampled.len()).sum();
        let plain = self.seconds(outcomes.len(), 0)? * tokens as f64 / outcomes.len() as f64;
        // A stall has nothing to do with the drafts.
        Some((plain - time.as_secs_f64()).max(-plain))
    }

    pub fn choose(&mut self, sequences: usize) -> usize {
        let (least, most) = (*self.allowed.start(), *self.allowed.end());
        let (mut best, mut best_rate) = (least, 0.0);
        for depth in least..=most {
            let Some(seconds) = self.seconds(sequences, depth) else {
                // This depth is not timed yet. Try it if the depth before is the best so far, and it
                // promises enough more tokens.
                let gain = self.expected_tokens(depth) / self.expected_tokens(best);
                if depth == least || depth == best + 1 && gain >= PROMISING_GAIN {
                    return depth;
                }
                break;
            };
            let rate = self.expected_tokens(depth) / seconds;
            if rate > best_rate {
                (best, best_rate) = (depth, rate);
            }
        }
        let trial = if self.next_trial_is_deeper { best + 1 } else { best.saturating_sub(1) };
        let trial = trial.clamp(least, most);
        // `waste` is the time that a trial loses against the best depth, in units of one step at the
        // best depth. An untimed depth is assumed to lose one such step.
        let waste = self.seconds(sequences, trial).map_or(1.0, |seconds| {
            (seconds * best_rate - self.expected_tokens(trial)) / self.expected_tokens(best)
        });
        self.steps_since_trial += 1;
        if (self.steps_since_trial as f64)
            < (waste / TRIAL_WASTE).clamp(TRIAL_INTERVAL, LONGEST_TRIAL_INTERVAL)
        {
            return best;
        }
        (self.steps_since_trial, self.next_trial_is_deeper) = (0, !self.next_trial_is_deeper);
        trial
    }

    /// `time` is `None` for a step that also ran prefill or verified prompt-lookup drafts, since its
    /// time says nothing about the depth.
    pub fn observe(&mut self, outcomes: &[&Outcome], time: Option<Duration>) {
        for (i, counts) in self.acceptance.iter_mut().enumerate() {
            let tested = outcomes.iter().filter(|o| i < o.drafts.len() && i <= o.accepted_drafts());
            let accepted = outcomes.iter().filter(|o| i < o.accepted_drafts());
            let (tested, accepted) = (tested.count() as f64, accepted.count() as f64);
            let decay = if tested > 0.0 { COUNT_DECAY } else { IDLE_DECAY };
            counts.tested = decay * counts.tested + tested;
            counts.accepted = decay * counts.accepted + accepted;
        }
        let depth = outcomes.first().map_or(0, |outcome| outcome.drafts.len());
        if let Some(time) = time.filter(|_| outcomes.iter().all(|o| o.drafts.len() == depth)) {
            let seconds = time.as_secs_f64();
            let known = self
                .step_times
                .entry((outcomes.len(), depth))
                .or_insert(StepTime { seconds, observed: 0 });
            let seconds = seconds.min(OUTLIER_FACTOR * known.seconds);
            // Noise only ever slows a step, so a faster one is believed at once.
            known.seconds = seconds.min(known.seconds + TIME_WEIGHT * (seconds - known.seconds));
            known.observed += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{sampling::Sampled, token::TokenId};

    /// Each draft adds `cost` to a step of length 1.
    fn observe(policy: &mut DepthPolicy, depth: usize, accepted: usize, cost: f64) {
        let sampled = vec![Sampled { token: TokenId(0), logprobs: None }; accepted + 1];
        let outcome = Outcome { drafts: vec![TokenId(0); depth], sampled, ..Outcome::default() };
        policy.observe(&[&outcome], Some(Duration::from_secs_f64(1.0 + cost * depth as f64)));
    }

    /// The depth of most of the last steps.
    fn settles_at(policy: &mut DepthPolicy, acceptance: f64, cost: f64) -> usize {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut depths = Vec::new();
        for _ in 0..1500 {
            let depth = policy.choose(1);
            let accepted = (0..depth).take_while(|_| rng.f64() < acceptance).count();
            observe(policy, depth, accepted, cost);
            depths.push(depth);
        }
        depths[1000..].sort();
        depths[1250]
    }

    #[test]
    fn depth_follows_what_drafts_gain_and_cost() {
        let mut policy = DepthPolicy::new(0..=3);
        assert_eq!(settles_at(&mut policy, 0.05, 0.3), 0);
        assert_eq!(settles_at(&mut policy, 0.95, 0.3), 3);
        assert_eq!(settles_at(&mut policy, 0.6, 0.4), 1);
        assert_eq!(settles_at(&mut policy, 0.8, 1.2), 0);
    }

    #[test]
    fn useless_drafts_cost_little_from_the_first_step_on() {
        let (mut policy, mut drafts) = (DepthPolicy::new(0..=3), 0);
        for _ in 0..1000 {
            let depth = policy.choose(1);
            observe(&mut policy, depth, 0, 0.3);
            drafts += depth;
        }
        assert!(drafts < 40, "{drafts} drafts");
    }

    #[test]
    fn a_few_early_misses_do_not_end_drafting() {
        let mut policy = DepthPolicy::new(0..=1);
        for _ in 0..2 * WARM_UP_STEPS {
            let depth = policy.choose(1);
            observe(&mut policy, depth, 0, 0.3);
        }
        assert_eq!(policy.choose(1), 1);
    }

    #[test]
    fn drafting_recovers_from_stalls_whenever_they_come() {
        for (stalls, first_stall) in [(1, 0), (1, 4), (1, 100), (30, 2), (30, 100)] {
            let (mut policy, mut depths) = (DepthPolicy::new(0..=3), Vec::new());
            for step in 0..2000 {
                let depth = policy.choose(1);
                let is_stalled = (first_stall..first_stall + stalls).contains(&step);
                observe(&mut policy, depth, depth, if is_stalled { 2000.0 } else { 0.3 });
                depths.push(depth);
            }
            let recovered = if stalls == 1 { &depths[150..250] } else { &depths[1900..] };
            let deepest = recovered.iter().filter(|&&depth| depth == 3).count();
            assert!(deepest > 90, "{stalls} from step {first_stall}: {deepest}");
        }
    }

    #[test]
    fn equal_bounds_pin_the_depth() {
        assert_eq!(settles_at(&mut DepthPolicy::new(2..=2), 0.0, 5.0), 2);
    }
}
