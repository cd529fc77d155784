//! Limits the time that a draft model spends on reading prompts.
//!
//! Before it can draft for a sequence, it must compute that whole sequence. This can take a tenth of
//! the trunk's time, and whether drafts will win that back is not known beforehand. So it may spend
//! only a small share of all time, and a part of what its drafts have already saved.

use std::time::Duration;

const SHARE_OF_TIME: f64 = 0.02;
const SHARE_OF_SAVINGS: f64 = 0.5;
/// Savings from long ago say little about today's requests.
const MOST_SECONDS: f64 = 30.0;

#[derive(Default)]
pub struct CatchUpBudget {
    seconds: f64,
}

impl CatchUpBudget {
    /// One round may overdraw the budget, so a short prompt never waits for it.
    pub fn is_open(&self) -> bool {
        self.seconds >= 0.0
    }

    pub fn spend(&mut self, time: Duration) {
        self.seconds -= time.as_secs_f64();
    }

    /// `saved_seconds` is negative if the step's drafts cost more than they gained.
    pub fn earn(&mut self, step_time: Duration, saved_seconds: f64) {
        let earned = SHARE_OF_TIME * step_time.as_secs_f64() + SHARE_OF_SAVINGS * saved_seconds;
        self.seconds = MOST_SECONDS.min(self.seconds + earned);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds spent in 1,000 steps of a second, by a draft model that is always behind.
    fn spent(saved_seconds: f64) -> u64 {
        let (mut budget, second) = (CatchUpBudget::default(), Duration::from_secs(1));
        let step = |_| {
            let seconds = budget.is_open().into();
            budget.spend(Duration::from_secs(seconds));
            budget.earn(second, saved_seconds);
            seconds
        };
        (0..1000).map(step).sum()
    }

    #[test]
    fn catching_up_takes_little_time_unless_drafts_have_paid_for_it() {
        assert!((20..=21).contains(&spent(0.0)));
        assert!((220..=221).contains(&spent(0.4)));
        assert_eq!(spent(-0.1), 1);
    }
}
