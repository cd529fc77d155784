//! The repeat, frequency and presence penalties.
//!
//! Their window may be the whole context, so its tokens are counted once, and the counts then
//! follow each emitted token.

use std::sync::OnceLock;

use super::{candidates::Candidates, settings::SamplerSettings, stages::last_n};
use crate::token::TokenId;

/// How often each token occurs in a window. It is sorted by id, and has no count of zero.
struct Counts(Vec<(TokenId, u32)>);

impl Counts {
    fn of(window: &[TokenId]) -> Self {
        let mut window = window.to_vec();
        window.sort_unstable();
        Self(window.chunk_by(TokenId::eq).map(|same| (same[0], same.len() as u32)).collect())
    }

    fn position(&self, token: TokenId) -> Result<usize, usize> {
        self.0.binary_search_by_key(&token, |&(token, _)| token)
    }

    fn add(&mut self, token: TokenId) {
        match self.position(token) {
            Ok(at) => self.0[at].1 += 1,
            Err(at) => self.0.insert(at, (token, 1)),
        }
    }

    fn remove(&mut self, token: TokenId) {
        let Ok(at) = self.position(token) else { return };
        self.0[at].1 -= 1;
        if self.0[at].1 == 0 {
            self.0.remove(at);
        }
    }
}

/// What the repeat penalty multiplies a logit by: if that is at most 0, and if it is more. This is a
/// table because a branch on the sign would often be mispredicted.
pub fn repeat_factors(s: &SamplerSettings) -> [f32; 2] {
    [s.repeat_penalty, s.repeat_penalty.recip()]
}

/// Each window is counted when a penalty first needs it, so a sequence that waits holds no memory.
#[derive(Default)]
pub struct Penalties {
    /// The last `repeat_last_n` tokens.
    recent: OnceLock<Counts>,
    output: OnceLock<Counts>,
}

impl Penalties {
    /// The last `emitted` tokens of `history` are the output, and the rest are the prompt.
    pub fn apply(
        &self,
        candidates: &mut Candidates,
        s: &SamplerSettings,
        history: &[TokenId],
        emitted: usize,
    ) {
        let recent = || self.recent.get_or_init(|| Counts::of(last_n(history, s.repeat_last_n)));
        let output = || self.output.get_or_init(|| Counts::of(last_n(history, emitted)));
        let (repeat, frequency, presence) =
            (s.repeat_penalty, s.frequency_penalty, s.presence_penalty);
        if repeat != 1.0 {
            let factors = repeat_factors(s);
            let penalize = |logit: f32, _| logit * factors[usize::from(logit > 0.0)];
            candidates.adjust_counted(&recent().0, penalize);
        }
        if (frequency, presence) != (0.0, 0.0) {
            let counts = if s.counts_output_only { output() } else { recent() };
            candidates.adjust_counted(&counts.0, |logit, count| {
                logit - (count as f32 * frequency + presence)
            });
            candidates.count_changes_outside(counts.0.len());
        }
    }

    /// The tokens that the repeat penalty will apply to, once `drafts` have followed `history`.
    pub fn repeated(
        &self,
        s: &SamplerSettings,
        history: &[TokenId],
        drafts: &[TokenId],
    ) -> Vec<TokenId> {
        let drafts = last_n(drafts, s.repeat_last_n);
        let earlier = last_n(history, s.repeat_last_n - drafts.len());
        if earlier.len() < history.len() {
            return [earlier, drafts].concat();
        }
        // A whole context has far fewer distinct tokens than positions.
        let counts = self.recent.get_or_init(|| Counts::of(history));
        counts.0.iter().map(|&(token, _)| token).chain(drafts.iter().copied()).collect()
    }

    /// Moves the windows on by `token`, which `history` does not have yet.
    pub fn push(&mut self, s: &SamplerSettings, history: &[TokenId], token: TokenId) {
        if let Some(output) = self.output.get_mut() {
            output.add(token);
        }
        if let Some(recent) = self.recent.get_mut().filter(|_| s.repeat_last_n > 0) {
            recent.add(token);
            if let Some(oldest) = history.len().checked_sub(s.repeat_last_n) {
                recent.remove(history[oldest]);
            }
        }
    }
}
