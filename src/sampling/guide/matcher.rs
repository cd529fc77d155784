//! llguidance's matcher, kept from filling the memory with cached states.
//!
//! Its lexer builds an automaton lazily and never drops a state. Where it counts, as under
//! `maxLength`, no state ever recurs, and each mask adds dozens of them for each character ahead.
//! The text itself needs only one state for each byte. So from time to time, the text is replayed
//! into a copy of the matcher as it was at the start.
//!
//! Even that grows with the text, so a long `maxLength` is not counted at all until the output is
//! long enough to reach it.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use llguidance::{
    Matcher,
    toktrie::{SimpleVob, TokEnv},
};

/// The lexer's fuel is a measure of the states that it has built. A replay is due after this much,
/// and more for each token, so that replays stay a small part of all work.
const FUEL_PER_REPLAY: u64 = 1_000_000;
const FUEL_PER_TOKEN: u64 = 100;
/// Only a mask gives the lexer new fuel, so a replay computes one after this many tokens.
const TOKENS_PER_MASK: usize = 2048;

pub struct ReplayingMatcher {
    current: Matcher,
    /// `None` once a replay has failed.
    start: Option<Arc<Mutex<Matcher>>>,
    tokens: Vec<u32>,
    /// While `current` is a stand-in: how many more bytes it can follow before `start` must take
    /// over.
    bytes_left: Option<usize>,
    /// Spent since the latest replay.
    fuel: u64,
}

/// A deep copy. With a shared cache, one of a request's `n` choices could change whether another
/// runs into llguidance's limits.
impl Clone for ReplayingMatcher {
    fn clone(&self) -> Self {
        let (current, start) = (self.current.deep_clone(), self.start.clone());
        Self { current, start, tokens: self.tokens.clone(), ..*self }
    }
}

impl ReplayingMatcher {
    /// `stand_in` is a cheaper matcher, which agrees with `matcher` on texts of up to so many bytes.
    pub fn new(matcher: Matcher, stand_in: Option<(Matcher, usize)>) -> Self {
        let (current, bytes_left) = stand_in.unzip();
        let current = current.unwrap_or_else(|| matcher.deep_clone());
        let start = Some(Arc::new(Mutex::new(matcher)));
        Self { current, start, tokens: Vec::new(), bytes_left, fuel: 0 }
    }

    pub fn vocabulary(&self) -> Result<TokEnv> {
        self.current.tok_env()
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        if let Some(left) = self.bytes_left {
            let vocabulary = self.vocabulary()?;
            let trie = vocabulary.tok_trie();
            let left = left.saturating_sub(trie.token(token).len());
            // The next mask looks as far ahead as the longest token.
            self.bytes_left = Some(left).filter(|&left| left >= trie.max_token_len());
            if self.bytes_left.is_none() {
                self.current = self.replayed().context("the text is too long to follow")?;
                self.fuel = 0;
            }
        } else if self.fuel > FUEL_PER_REPLAY + FUEL_PER_TOKEN * self.tokens.len() as u64 {
            match self.replayed() {
                Some(replayed) => self.current = replayed,
                None => self.start = None,
            }
            self.fuel = 0;
        }
        self.tokens.push(token);
        self.current.consume_token(token)
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<SimpleVob> {
        let mask = self.current.compute_mask_or_eos()?;
        self.fuel += self.current.last_step_stats()?.lexer_cost;
        Ok(mask)
    }

    fn replayed(&self) -> Option<Matcher> {
        let start = self.start.as_ref()?;
        let mut matcher = start.lock().unwrap_or_else(PoisonError::into_inner).deep_clone();
        for tokens in self.tokens.chunks(TOKENS_PER_MASK) {
            matcher.compute_mask_or_eos().ok()?;
            tokens.iter().try_for_each(|&token| matcher.consume_token(token)).ok()?;
        }
        matcher.compute_mask_or_eos().ok().map(|_| matcher)
    }
}
