//! Limits what may be drawn: a budget for the thought, and a grammar for the answer.
//!
//! Like the rest of a sampler, a guide advances only by emitted tokens, so drafts never touch it.

use anyhow::Result;
use llguidance::{Matcher, toktrie::SimpleVob};

use crate::token::TokenId;

/// A grammar at some point of a text, with the tokens that may come next.
pub struct Grammar {
    matcher: Matcher,
    allowed: SimpleVob,
}

impl Grammar {
    pub fn new(mut matcher: Matcher) -> Result<Self> {
        Ok(Self { allowed: matcher.compute_mask_or_eos()?, matcher })
    }

    pub fn next_tokens(&self) -> impl Iterator<Item = TokenId> {
        self.allowed.iter().map(TokenId)
    }

    fn advance(&mut self, token: TokenId) -> Result<()> {
        self.matcher.consume_token(token.0)?;
        self.allowed = self.matcher.compute_mask_or_eos()?;
        Ok(())
    }
}

/// Shares no cache, so that whether one choice runs into a limit does not depend on another.
impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), allowed: self.allowed.clone() }
    }
}

/// A thought that the output starts in, or may start with.
#[derive(Clone, Copy)]
pub struct Thought {
    pub is_open: bool,
    pub open: TokenId,
    pub close: TokenId,
    /// Models end a thought on a new line, so a thought that is cut short gets one too.
    pub newline: Option<TokenId>,
    /// Opens a tool call, which has to wait for the answer.
    pub call: Option<TokenId>,
    /// Most tokens between the tags.
    pub budget: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    Thought {
        tokens: usize,
    },
    Answer,
    Ended,
    /// The grammar has no way on, or finding one takes too much work.
    Stuck,
}

#[derive(Clone)]
pub struct Guide {
    place: Place,
    thought: Option<Thought>,
    grammar: Option<Grammar>,
    end_tokens: Vec<TokenId>,
}

impl Guide {
    /// `None` if there is nothing to limit.
    pub fn new(
        thought: Option<Thought>,
        grammar: Option<Grammar>,
        end_tokens: &[TokenId],
    ) -> Option<Self> {
        let place = match thought {
            Some(Thought { is_open: true, .. }) => Place::Thought { tokens: 0 },
            Some(_) => Place::Start,
            None => Place::Answer,
        };
        let has_limits =
            grammar.is_some() || thought.is_some_and(|thought| thought.budget.is_some());
        has_limits.then(|| Self { place, thought, grammar, end_tokens: end_tokens.to_vec() })
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.place == Place::Stuck
    }

    pub(super) fn allows(&self, token: TokenId) -> bool {
        match (self.place, &self.thought, &self.grammar) {
            (Place::Start, Some(thought), _) if token == thought.open => thought.budget != Some(0),
            (Place::Thought { tokens }, Some(thought), grammar) => {
                match thought.budget.map(|budget| budget - tokens) {
                    _ if token == thought.close => true,
                    Some(0) => false,
                    Some(1) if thought.newline.is_some() => Some(token) == thought.newline,
                    _ if Some(token) == thought.call => grammar.is_none(),
                    _ => !self.end_tokens.contains(&token),
                }
            }
            (Place::Start | Place::Answer, _, Some(grammar)) => grammar.allowed.is_allowed(token.0),
            (_, thought, _) => thought.is_none_or(|thought| token != thought.open),
        }
    }

    pub(super) fn advance(&mut self, token: TokenId) {
        self.place = match (self.place, &self.thought) {
            (Place::Ended | Place::Stuck, _) => return,
            (Place::Start, Some(thought)) if token == thought.open => Place::Thought { tokens: 0 },
            (Place::Thought { tokens }, Some(thought)) => {
                let is_over = token == thought.close || Some(token) == thought.call;
                if is_over { Place::Answer } else { Place::Thought { tokens: tokens + 1 } }
            }
            _ if self.end_tokens.contains(&token) => Place::Ended,
            _ => match self.grammar.as_mut().map(|grammar| grammar.advance(token)) {
                Some(Err(_)) => Place::Stuck,
                _ => Place::Answer,
            },
        };
    }
}
