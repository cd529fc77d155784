//! Follows a think tag through the tokens of an output. The tag may be one token of the vocabulary,
//! or be spelled in several, in which case the state is the number of its bytes that are matched.

use std::collections::HashMap;

use crate::token::TokenId;

/// What a token does to the matching of a tag.
#[derive(Clone, Copy, PartialEq)]
pub enum TagStep {
    /// The token is no part of the tag.
    Apart,
    /// The output now ends with this many bytes of the tag.
    Within(usize),
    Completes,
    /// The token completes the tag, and has more text after it.
    Overruns,
}

pub struct ThinkTag {
    /// For each state, the tokens that are not `Apart`.
    steps: Vec<HashMap<TokenId, TagStep>>,
    /// For each state, the token that spells most of the rest of the tag, and nothing else.
    next: Vec<Option<TokenId>>,
}

impl ThinkTag {
    pub fn token(token: TokenId) -> Self {
        Self { steps: vec![[(token, TagStep::Completes)].into()], next: vec![Some(token)] }
    }

    /// `vocabulary` has each token's bytes. If the tag `must_lead`, only whitespace may come before
    /// it. The first byte of `spelling` must not recur in it.
    pub fn spelled(spelling: &str, must_lead: bool, vocabulary: &[&[u8]]) -> Self {
        let tag = spelling.as_bytes();
        let step = |mut matched: usize, bytes: &[u8]| {
            for (at, &byte) in bytes.iter().enumerate() {
                matched = match byte {
                    _ if byte == tag[matched] => matched + 1,
                    _ if must_lead && (matched > 0 || !byte.is_ascii_whitespace()) => {
                        return TagStep::Apart;
                    }
                    _ => usize::from(byte == tag[0]),
                };
                if matched == tag.len() {
                    return if at + 1 == bytes.len() {
                        TagStep::Completes
                    } else {
                        TagStep::Overruns
                    };
                }
            }
            if matched > 0 { TagStep::Within(matched) } else { TagStep::Apart }
        };
        let tokens = || (0..).map(TokenId).zip(vocabulary).filter(|(_, bytes)| !bytes.is_empty());
        let steps_from = |matched| {
            let steps = tokens().map(|(token, bytes)| (token, step(matched, bytes)));
            steps.filter(|&(_, step)| step != TagStep::Apart).collect()
        };
        let next_from = |matched: usize| {
            let fitting = tokens().filter(|(_, bytes)| tag[matched..].starts_with(bytes));
            // Of two tokens with the same bytes this takes the later, since byte tokens come first.
            fitting.max_by_key(|(_, bytes)| bytes.len()).map(|(token, _)| token)
        };
        Self {
            steps: (0..tag.len()).map(steps_from).collect(),
            next: (0..tag.len()).map(next_from).collect(),
        }
    }

    pub(super) fn is_one_token(&self) -> bool {
        self.steps.len() == 1
    }

    pub(super) fn step(&self, matched: usize, token: TokenId) -> TagStep {
        self.steps[matched].get(&token).copied().unwrap_or(TagStep::Apart)
    }

    /// Whether `token` is the one to force, in order to finish the tag.
    pub(super) fn is_next(&self, matched: usize, token: TokenId) -> bool {
        self.next[matched] == Some(token)
    }
}
