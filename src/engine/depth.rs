//! How many tokens to take from the draft block.
//!
//! A draft is not free: it runs the draft block, and its row wakes more experts in the trunk.
//! Whether it pays depends on the text, the load and the machine, so both sides are measured: how
//! often drafts are accepted, and how long a step takes at each depth for each number of sequences.

use std::{collections::HashMap, ops::RangeInclusive, time::Duration};

use crate::worker::Outcome;

/// A neighbouring depth is tried now and then, to keep its figures fresh: at most once in so many
/// steps,
const TRIAL_INTERVAL: f64 = 24.0;
/// and so seldom that trials waste no more than this share of the time.
const TRIAL_WASTE: f64 = 0.005;
/// A depth is not timed while it would give less than this many times the tokens of the one before.
const PROMISING_GAIN: f64 = 1.15;
/// What is left of a depth's acceptance counts after a step that tested it.
const COUNT_DECAY: f64 = 0.99;
/// And after one that did not. The estimate creeps back to the assumed one, so that drafting gets
/// another chance.
const IDLE_DECAY: f64 = 0.998;
const ASSUMED_ACCEPTANCE: f64 = 0.7;
/// The assumption counts as this many drafts, so that a few early misses do not end drafting.
const ASSUMED_DRAFTS: f64 = 4.0;
/// The weight of a new time.
const TIME_WEIGHT: f64 = 0.3;
/// The first steps of a new shape also grow buffers and build graphs.
const WARM_UP_STEPS: usize = 3;

#[derive(Clone, Copy)]
struct StepTime {
    seconds: f64,
    observed: usize,
}

/// Of the drafts at one depth whose predecessors were accepted.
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

    /// Whether the choice does not wait for more typical steps of this kind.
    pub fn is_settled(&self, sequences: usize, depth: usize) -> bool {
        self.allowed.start() == self.allowed.end() || self.seconds(sequences, depth).is_some()
    }

    fn seconds(&self, sequences: usize, depth: usize) -> Option<f64> {
        let time = self.step_times.get(&(sequences, depth))?;
        (time.observed >= WARM_UP_STEPS).then_some(time.seconds)
    }

    pub fn choose(&mut self, sequences: usize) -> usize {
        let (least, most) = (*self.allowed.start(), *self.allowed.end());
        let (mut best, mut best_rate) = (least, 0.0);
        for depth in least..=most {
            let Some(seconds) = self.seconds(sequences, depth) else {
                // Climb for as long as it helps.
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
        // In steps at the best depth. A trial that has never been timed is taken to waste one.
        let waste = self.seconds(sequences, trial).map_or(1.0, |seconds| {
            (seconds * best_rate - self.expected_tokens(trial)) / self.expected_tokens(best)
        });
        self.steps_since_trial += 1;
        if (self.steps_since_trial as f64) < TRIAL_INTERVAL.max(waste / TRIAL_WASTE) {
            return best;
        }
        (self.steps_since_trial, self.next_trial_is_deeper) = (0, !self.next_trial_is_deeper);
        trial
    }

    /// `time` is `None` for a step that also read prompts or verified looked-up drafts.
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
    fn equal_bounds_pin_the_depth() {
        assert_eq!(settles_at(&mut DepthPolicy::new(2..=2), 0.0, 5.0), 2);
    }
}
