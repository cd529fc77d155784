//! Advances a guide on a thread of its own, so that a costly grammar mask is worked out while the
//! next forward pass runs.
//!
//! The mask is the same wherever and whenever it is worked out. Only timing depends on this file.

use std::{
    panic::resume_unwind,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::guide::Guide;
use crate::token::TokenId;

/// A cheaper mask is worked out in place, since starting a thread would take as long.
const CHEAP: Duration = Duration::from_micros(200);
/// What is left of the estimate of a mask's cost after a mask that was cheaper.
const COST_DECAY: f64 = 0.8;

#[derive(Default)]
pub struct BackgroundGuide {
    /// `None` if there is no guide, or while `thread` has it.
    guide: Option<Guide>,
    /// An emitted token that the guide has yet to be told.
    unseen: Option<TokenId>,
    thread: Option<JoinHandle<(Guide, Duration)>>,
    cost: Duration,
}

impl BackgroundGuide {
    pub fn new(guide: Option<Guide>) -> Self {
        Self { guide, ..Self::default() }
    }

    /// The guide as of the last call to `catch_up`.
    pub fn get(&self) -> Option<&Guide> {
        self.guide.as_ref()
    }

    /// A cautious estimate of how long the next mask takes.
    pub fn cost(&self) -> Duration {
        self.cost
    }

    pub fn is_working(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Does no work yet. The guide must have caught up with the tokens before this one.
    pub fn push(&mut self, token: TokenId) {
        self.unseen = self.guide.is_some().then_some(token);
    }

    /// Starts on the mask that follows the last token, if masks have been costly.
    pub fn start(&mut self) {
        if self.cost > CHEAP
            && let Some(token) = self.unseen.take()
            && let Some(guide) = self.guide.take()
        {
            self.thread = Some(thread::spawn(move || {
                yield_to_the_model();
                advance(guide, token)
            }));
        }
    }

    /// Waits for the mask that follows the last token, or works it out now.
    pub fn catch_up(&mut self) {
        let (guide, time) = if let Some(thread) = self.thread.take() {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        } else if let Some(token) = self.unseen.take()
            && let Some(guide) = self.guide.take()
        {
            advance(guide, token)
        } else {
            return;
        };
        (self.guide, self.cost) = (Some(guide), time.max(self.cost.mul_f64(COST_DECAY)));
    }
}

fn advance(mut guide: Guide, token: TokenId) -> (Guide, Duration) {
    let start = Instant::now();
    guide.advance(token);
    (guide, start.elapsed())
}

/// The forward pass has a thread on every core, and all of them wait for the slowest. So this thread
/// takes only about a quarter of a busy core. Only Linux gives each thread its own priority.
fn yield_to_the_model() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(5);
}
