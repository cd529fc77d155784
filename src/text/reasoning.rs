//! Works out from a prompt whether its output starts inside reasoning, and tells the sampler.

use super::{
    template::{ChatTemplate, Ending},
    tokenizer::Tokenizer,
};
use crate::{sampling::ReasoningSpan, token::TokenId};

/// Whether an output is before, inside or after its reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reasoning {
    /// Reasoning is not looked for, and think tags are plain text.
    #[default]
    Ignored,
    /// The model may still open its reasoning with `<think>`.
    Possible,
    Open,
    Over,
}

impl Reasoning {
    pub fn after_chat_prompt(
        tokenizer: &Tokenizer,
        template: &ChatTemplate,
        prompt: &str,
        ending: Ending,
    ) -> Self {
        let [open, close] = tokenizer.think_spellings();
        // The template has opened the reasoning if `<think>` ends the prompt. An unclosed `<think>`
        // earlier in the prompt counts only if the last message is being continued; otherwise it is
        // just text in some message.
        let is_open = |(_, rest): (&str, &str)| {
            rest.trim().is_empty() || (ending == Ending::Continue && !rest.contains(close))
        };
        if prompt.rsplit_once(open).is_some_and(is_open) {
            Self::Open
        } else if tokenizer.think_tags().is_none()
            && !template.source.contains(close)
            && !template.source.contains(open)
        {
            Self::Ignored
        } else if prompt.trim_end().ends_with(close) {
            Self::Over
        } else {
            Self::Possible
        }
    }

    /// Describes to the sampler the reasoning that is open or may still be opened, if there is any.
    /// `call` is the token that opens a tool call.
    pub fn ahead(
        self,
        tokenizer: &Tokenizer,
        budget: Option<usize>,
        call: Option<TokenId>,
    ) -> Option<ReasoningSpan> {
        let [open, close] =
            matches!(self, Self::Possible | Self::Open).then(|| tokenizer.think_matchers())?;
        let (is_open, newline) = (self == Self::Open, tokenizer.newline());
        let all = (0..tokenizer.vocabulary() as u32).map(TokenId);
        let blanks = (!is_open && budget.is_some())
            .then(|| all.filter(|&token| tokenizer.bytes(token).trim_ascii().is_empty()).collect());
        let blanks = blanks.unwrap_or_default();
        Some(ReasoningSpan { is_open, open, close, newline, blanks, call, budget })
    }
}
