//! Ends a streamed text at the first stop string. Text that might be the start of one is held back
//! until that is decided, so no part of a stop string is sent by mistake.

use std::{collections::VecDeque, sync::Arc};

use crate::token::TokenId;

/// A stop string, prepared for Knuth-Morris-Pratt matching. A character then costs the same however
/// long the stop is, and however much text is held.
struct Stop {
    text: String,
    /// For each prefix of `text`, the length in bytes of the longest shorter prefix that ends it.
    fallbacks: Vec<u32>,
    /// False for the end of the model's turn, which is never reported or included in the text.
    is_requested: bool,
}

impl Stop {
    fn new(text: String, is_requested: bool) -> Self {
        let mut stop = Self { text, fallbacks: vec![0, 0], is_requested };
        for end in 1..stop.text.len() {
            let matched = stop.step(stop.fallbacks[end] as usize, stop.text.as_bytes()[end]);
            stop.fallbacks.push(matched as u32);
        }
        stop
    }

    /// How many of the stop's bytes are matched after `byte`, if `matched` were before it.
    fn step(&self, mut matched: usize, byte: u8) -> usize {
        while self.text.as_bytes().get(matched) != Some(&byte) {
            if matched == 0 {
                return 0;
            }
            matched = self.fallbacks[matched] as usize;
        }
        matched + 1
    }
}

/// What a request says about stopping, beside its strings.
#[derive(Clone, Default)]
pub struct StopOptions {
    /// The request's stop tokens. The engine stops at them.
    pub tokens: Vec<TokenId>,
    /// Texts that spell the end of the model's turn.
    pub turn_ends: Vec<String>,
    /// Whether the request's stop string or stop token is part of the text.
    pub includes_match: bool,
    /// A stop string that ends within the first `min_tokens` tokens does not count.
    pub min_tokens: usize,
}

#[derive(Clone, Default)]
pub struct StopStrings {
    stops: Arc<[Stop]>,
    options: Arc<StopOptions>,
    /// For each stop, how many of its bytes the end of the text matches.
    progress: Vec<usize>,
    /// Each character, and whether it is shown if it turns out to be no part of a stop.
    held: VecDeque<(char, bool)>,
    held_bytes: usize,
    tokens: usize,
    matched: Option<usize>,
}

impl StopStrings {
    pub fn new(stops: impl IntoIterator<Item = String>, options: StopOptions) -> Self {
        let requested = stops.into_iter().map(|text| Stop::new(text, true));
        let turn_ends = options.turn_ends.iter().map(|text| Stop::new(text.clone(), false));
        let stops: Arc<[_]> =
            requested.chain(turn_ends).filter(|stop| !stop.text.is_empty()).collect();
        Self { progress: vec![0; stops.len()], stops, options: options.into(), ..Self::default() }
    }

    pub fn has_stopped(&self) -> bool {
        self.matched.is_some()
    }

    /// The request's stop string that ended the text.
    pub fn matched(&self) -> Option<&str> {
        Some(&self.stops[self.matched?]).filter(|stop| stop.is_requested).map(|stop| &*stop.text)
    }

    /// To be called for each token, before its text is pushed.
    pub fn count_token(&mut self) {
        self.tokens += 1;
    }

    /// Returns the text that is now known to come before any stop.
    pub fn push(&mut self, text: &str) -> String {
        self.push_text(text, true)
    }

    /// For the spelling of a control token, which is not shown but may be part of a stop.
    pub fn push_hidden(&mut self, spelling: &str) -> String {
        let is_in_a_stop = self.stops.iter().any(|stop| stop.text.contains(spelling));
        self.push_text(if is_in_a_stop { spelling } else { "" }, false)
    }

    /// Ends the text at a stop token, after a `flush`. Returns what is shown of its `text`.
    pub fn end_at(&mut self, token: TokenId, text: String) -> Option<String> {
        if self.has_stopped() || !self.options.tokens.contains(&token) {
            return None;
        }
        self.matched = self.stops.iter().position(|stop| stop.text == text);
        self.options.includes_match.then_some(text)
    }

    pub fn flush(&mut self) -> String {
        self.progress.fill(0);
        self.release_all_but(0)
    }

    fn push_text(&mut self, text: &str, is_shown: bool) -> String {
        if self.has_stopped() {
            return String::new();
        }
        let may_stop = self.tokens > self.options.min_tokens || self.options.min_tokens == 0;
        for c in text.chars() {
            self.held.push_back((c, is_shown));
            self.held_bytes += c.len_utf8();
            if let Some(index) = self.advance(c).filter(|_| may_stop) {
                self.matched = Some(index);
                let mut before = self.release_all_but(self.stops[index].text.len());
                self.flush();
                before += self.matched().filter(|_| self.options.includes_match).unwrap_or("");
                return before;
            }
        }
        self.release_all_but(self.progress.iter().copied().max().unwrap_or(0))
    }

    /// Returns the longest stop that ends with `c`.
    fn advance(&mut self, c: char) -> Option<usize> {
        let mut buffer = [0; 4];
        let (bytes, mut longest) = (c.encode_utf8(&mut buffer).as_bytes(), None);
        for (index, (stop, matched)) in self.stops.iter().zip(&mut self.progress).enumerate() {
            *matched = bytes.iter().fold(*matched, |matched, &byte| stop.step(matched, byte));
            if *matched == stop.text.len() && longest.is_none_or(|(_, most)| *matched > most) {
                longest = Some((index, *matched));
            }
        }
        longest.map(|(index, _)| index)
    }

    fn release_all_but(&mut self, bytes: usize) -> String {
        let mut released = String::new();
        while self.held_bytes > bytes
            && let Some((c, is_shown)) = self.held.pop_front()
        {
            self.held_bytes -= c.len_utf8();
            released.extend(is_shown.then_some(c));
        }
        released
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cutting_of_a_text_stops_at_the_same_place() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut word = |most| -> String {
            (0..rng.usize(1..=most)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]).collect()
        };
        for _ in 0..2000 {
            let (stops, pieces) = ([word(5), word(6)], [word(4), word(4), word(1), word(4)]);
            let text = pieces.concat();
            let ends = (0..=text.len()).filter(|&end| text.is_char_boundary(end));
            let mut cut = ends
                .filter_map(|end| stops.iter().filter_map(|s| text[..end].strip_suffix(s)).min());
            let expected = cut.next();

            let mut matcher = StopStrings::new(stops.clone(), StopOptions::default());
            let sent = pieces.map(|piece| matcher.push(&piece)).concat() + &matcher.flush();
            assert_eq!(sent, expected.unwrap_or(&text), "{stops:?}");
            assert_eq!(matcher.matched().is_some(), expected.is_some());
        }
    }
}
