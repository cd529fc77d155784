//! Guided decoding: masks the tokens that a reasoning budget or a grammar forbids.
//!
//! An output may start with reasoning between think tags. The reasoning is free text, but when its
//! budget runs out the closing tag is forced. The grammar applies only to the answer after it.
//!
//! Like the rest of a sampler, a guide advances only by emitted tokens, so a rejected draft needs
//! no rollback.

mod byte_grammar;
mod chart;
mod grammar;
mod matcher;
mod think_tag;

use std::sync::Arc;

use self::think_tag::TagStep;
pub use self::{
    byte_grammar::{ByteGrammar, Symbol},
    grammar::Grammar,
    think_tag::ThinkTag,
};
use crate::token::TokenId;

/// The reasoning that an output starts in, or may start with.
#[derive(Clone)]
pub struct ReasoningSpan {
    /// Whether the prompt has already opened the reasoning.
    pub is_open: bool,
    pub open: Arc<ThinkTag>,
    pub close: Arc<ThinkTag>,
    /// Forced as the budget's last token, because models end their reasoning with a newline.
    pub newline: Option<TokenId>,
    /// The whitespace tokens. They may come before the opening tag.
    pub blanks: Vec<TokenId>,
    /// The token that opens a tool call. A model may go from its reasoning straight to a call and
    /// then end its output, without the closing tag.
    pub call: Option<TokenId>,
    /// The most tokens that may stand between the tags.
    pub budget: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The output may still open its reasoning.
    Start,
    /// The output is this many bytes into a spelled opening tag.
    Opening(usize),
    Reasoning {
        tokens: usize,
        has_call: bool,
        /// The bytes of a spelled closing tag with which the output ends.
        closing: usize,
    },
    Answer,
    Ended,
    /// The grammar allows no next token, or finding one takes too much work.
    Stuck,
}

impl Phase {
    const NEW_REASONING: Self = Self::Reasoning { tokens: 0, has_call: false, closing: 0 };

    fn after_opening(step: TagStep) -> Self {
        match step {
            TagStep::Apart => Self::Answer,
            TagStep::Within(matched) => Self::Opening(matched),
            TagStep::Completes | TagStep::Overruns => Self::NEW_REASONING,
        }
    }
}

#[derive(Clone)]
pub struct Guide {
    phase: Phase,
    reasoning: Option<ReasoningSpan>,
    grammar: Option<Grammar>,
    end_tokens: Vec<TokenId>,
}

impl Guide {
    /// `None` if there is neither a grammar nor a reasoning budget.
    pub fn new(
        reasoning: Option<ReasoningSpan>,
        grammar: Option<Grammar>,
        end_tokens: &[TokenId],
    ) -> Option<Self> {
        let phase = match reasoning {
            Some(ReasoningSpan { is_open: true, .. }) => Phase::NEW_REASONING,
            Some(_) => Phase::Start,
            None => Phase::Answer,
        };
        let has_limits = grammar.is_some()
            || reasoning.as_ref().is_some_and(|reasoning| reasoning.budget.is_some());
        has_limits.then(|| Self { phase, reasoning, grammar, end_tokens: end_tokens.to_vec() })
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.phase == Phase::Stuck
    }

    pub(super) fn allows(&self, token: TokenId) -> bool {
        match (self.phase, &self.reasoning, &self.grammar) {
            (Phase::Start, Some(reasoning), _) if self.begins_opening(reasoning, token) => {
                // A spelled tag cannot be banned, since its start is ordinary text. With no budget
                // left it is closed at once.
                reasoning.budget != Some(0) || !reasoning.open.is_one_token()
            }
            (Phase::Opening(matched), Some(reasoning), Some(_)) => {
                reasoning.open.is_next(matched, token)
            }
            (Phase::Reasoning { tokens, has_call, closing }, Some(reasoning), grammar) => {
                match reasoning.budget.map(|budget| budget.saturating_sub(tokens)) {
                    _ if reasoning.close.is_next(closing, token) => true,
                    // The grammar would not see the text after the tag.
                    _ if grammar.is_some()
                        && reasoning.close.step(closing, token) == TagStep::Overruns =>
                    {
                        false
                    }
                    Some(0) => false,
                    Some(1) if reasoning.newline.is_some() => Some(token) == reasoning.newline,
                    // Inside the reasoning, end tokens are masked until a tool call has begun. With
                    // a grammar they stay masked, because the grammar has not checked that call.
                    _ => has_call && grammar.is_none() || !self.end_tokens.contains(&token),
                }
            }
            (Phase::Start | Phase::Answer, _, Some(grammar)) => grammar.allows(token),
            _ => true,
        }
    }

    /// Whether a first token goes to the opening tag. A token that may also start the grammar's text,
    /// such as `<`, goes to the grammar.
    fn begins_opening(&self, reasoning: &ReasoningSpan, token: TokenId) -> bool {
        reasoning.open.step(0, token) != TagStep::Apart
            && (reasoning.open.is_one_token()
                || self.grammar.as_ref().is_none_or(|grammar| !grammar.allows(token)))
    }

    pub(super) fn advance(&mut self, token: TokenId) {
        self.phase = match (self.phase, &self.reasoning) {
            (Phase::Ended | Phase::Stuck, _) => return,
            (Phase::Start, Some(reasoning)) if self.begins_opening(reasoning, token) => {
                Phase::after_opening(reasoning.open.step(0, token))
            }
            (Phase::Opening(matched), Some(reasoning)) => {
                Phase::after_opening(reasoning.open.step(matched, token))
            }
            (Phase::Start, Some(reasoning))
                if self.grammar.is_none() && reasoning.blanks.contains(&token) =>
            {
                Phase::Start
            }
            (Phase::Reasoning { tokens, has_call, closing }, Some(reasoning)) => {
                let (tokens, has_call) = (tokens + 1, has_call || Some(token) == reasoning.call);
                match reasoning.close.step(closing, token) {
                    TagStep::Apart => Phase::Reasoning { tokens, has_call, closing: 0 },
                    TagStep::Within(closing) => Phase::Reasoning { tokens, has_call, closing },
                    TagStep::Completes | TagStep::Overruns => Phase::Answer,
                }
            }
            _ if self.end_tokens.contains(&token) => Phase::Ended,
            _ => match self.grammar.as_mut().map(|grammar| grammar.advance(token)) {
                Some(Err(_)) => Phase::Stuck,
                _ => Phase::Answer,
            },
        };
    }
}
