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
/// An estimate of the share of a reply's time that good drafts save.
const HOPED_SAVING: f64 = 0.3;

#[derive(Default)]
pub struct CatchUpBudget {
    seconds: f64,
    /// The draft model's best speed so far. Short rounds are slower.
    rows_per_second: Option<f64>,
}

impl CatchUpBudget {
    /// How many rows are worth computing for each token that is still to come. One round may overdraw
    /// the budget, so a short prompt never waits for it.
    pub fn rows_per_token(&self, step_time: Duration) -> f64 {
        let affordable = |speed| HOPED_SAVING * step_time.as_secs_f64() * speed;
        if self.seconds < 0.0 {
            0.0
        } else {
            self.rows_per_second.map_or(f64::INFINITY, affordable)
        }
    }

    pub fn spend(&mut self, rows: usize, time: Duration) {
        self.seconds -= time.as_secs_f64();
        let speed = rows as f64 / time.as_secs_f64();
        self.rows_per_second = Some(self.rows_per_second.map_or(speed, |best| best.max(speed)));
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
            let seconds = (budget.rows_per_token(second) > 0.0).into();
            (0..seconds).for_each(|_| budget.spend(100, second));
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

    #[test]
    fn a_token_is_worth_the_rows_that_fit_in_the_time_it_may_save() {
        let mut budget = CatchUpBudget::default();
        budget.spend(1000, Duration::from_secs(1));
        budget.earn(Duration::ZERO, 10.0);
        assert_eq!(budget.rows_per_token(Duration::from_millis(100)).round(), 30.0);
    }
}
