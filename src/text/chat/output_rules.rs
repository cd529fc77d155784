//! Decides what the model may write after a prompt, and how that output is read.

use super::{
    error::ChatError,
    input::ChatInput,
    tools::{ChatTool, ToolChoice},
};
use crate::{
    sampling::{Grammar, Guide},
    text::{
        calls::{Constraint, Tool, Toolbox},
        grammar::{Answer, Calling, Grammars},
        output::Reading,
        reasoning::Reasoning,
        reasoning_reader::Lead,
        template::{ChatTemplate, Ending, TurnEnd},
        tokenizer::Tokenizer,
    },
    token::TokenId,
};

#[derive(Default)]
pub struct OutputRules {
    /// Holds the sampler to the grammar and to the reasoning budget.
    pub guide: Option<Guide>,
    /// The token that opens a tool call, if the request has tools but forbids calling them.
    pub banned_token: Option<TokenId>,
    /// The same where the vocabulary spells that tag in several tokens. The output ends before it.
    pub banned_spelling: Option<&'static str>,
    pub turn_end: Option<TurnEnd>,
    pub reading: Reading,
}

impl OutputRules {
    /// For a prompt that is not a conversation, and so has no rule but its constraint.
    pub fn for_raw_prompt(
        tokenizer: &Tokenizer,
        grammars: &Grammars,
        constraint: &Constraint,
    ) -> Result<Self, ChatError> {
        let grammar = compile_alone(grammars, constraint)?;
        let guide = Guide::new(None, Some(grammar), tokenizer.end_tokens());
        Ok(Self { guide, ..Self::default() })
    }
}

/// The most tokens of reasoning.
#[derive(Clone, Copy)]
pub enum ReasoningBudget {
    /// A number that the request itself gives.
    Exact(usize),
    /// From a level of effort, or from the server's default.
    Rough(usize),
}

impl ReasoningBudget {
    /// The reasoning budget for an output of at most `room` tokens. It is capped at three quarters
    /// of `room`, to leave the rest for the answer. An `Exact` budget that fits is not capped.
    fn within(self, room: usize) -> usize {
        match self {
            Self::Exact(tokens) if tokens < room.saturating_sub(1) => tokens,
            Self::Exact(tokens) | Self::Rough(tokens) => tokens.min(room - room.div_ceil(4)),
        }
    }
}

/// The output of a rendered conversation, as far as it is known before any grammar is compiled.
pub struct ExpectedOutput<'a> {
    tokenizer: &'a Tokenizer,
    chat: &'a ChatInput,
    constraint: Option<&'a Constraint>,
    /// At the first token of the output.
    reasoning: Reasoning,
}

impl<'a> ExpectedOutput<'a> {
    /// `prompt` is the rendering of `chat`.
    pub fn new(
        tokenizer: &'a Tokenizer,
        template: &ChatTemplate,
        chat: &'a ChatInput,
        prompt: &str,
        constraint: Option<&'a Constraint>,
    ) -> Result<Self, ChatError> {
        let reasoning = Reasoning::after_chat_prompt(tokenizer, template, prompt, chat.ending);
        let continues_answer = chat.ending == Ending::Continue
            && chat.turns.last().is_some_and(|last| !last.content.is_empty())
            && reasoning != Reasoning::Open;
        // In the middle of an answer, a think tag is only text.
        let reasoning = if continues_answer { Reasoning::Ignored } else { reasoning };
        let output = Self { tokenizer, chat, constraint, reasoning };
        if continues_answer && output.is_constrained() {
            return Err(ChatError::ContinuedUnderConstraint);
        }
        Ok(output)
    }

    /// Whether a grammar governs the whole answer, so that it cannot be free text.
    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some() || self.chat.tool_choice.is_forced()
    }

    /// For an output of at most `room` tokens.
    pub fn rules(
        &self,
        template: &ChatTemplate,
        grammars: &Grammars,
        budget: Option<ReasoningBudget>,
        room: usize,
    ) -> Result<OutputRules, ChatError> {
        let Self { tokenizer, chat, reasoning, .. } = *self;
        let toolbox = self.toolbox(template);
        let call_token = toolbox.as_ref().and_then(|tools| tools.tag_tokens).map(|[open, _]| open);
        let (callable, forbidden) =
            if chat.may_call_tools() { (toolbox, None) } else { (None, toolbox) };
        // A constraint rules calls out by itself.
        let spelled = forbidden.filter(|_| call_token.is_none() && !self.is_constrained());
        let spelled_tags = spelled.map(|toolbox| toolbox.format.tags());

        let budget = budget.map(|budget| budget.within(room));
        let reasoning_ahead = reasoning.ahead(tokenizer, budget, call_token);
        let lead = self.lead(grammars, reasoning_ahead.is_some())?;
        let grammar = match spelled_tags.filter(|_| chat.ending != Ending::Continue) {
            Some(tags) => Some(compile_alone(grammars, &not_starting_a_call(tags))?),
            None => self.grammar(grammars, callable.as_ref(), lead)?,
        };
        Ok(OutputRules {
            guide: Guide::new(reasoning_ahead, grammar, tokenizer.end_tokens()),
            banned_token: call_token.filter(|_| callable.is_none()),
            banned_spelling: spelled_tags.flatten().map(|[open, _]| open),
            turn_end: template.turn_end(tokenizer),
            reading: Reading { reasoning, tools: callable, lead, inlines_reasoning: false },
        })
    }

    /// `None` if the request has no tools.
    fn toolbox(&self, template: &ChatTemplate) -> Option<Toolbox> {
        let ChatInput { tools, tool_choice, allows_parallel_calls, .. } = self.chat;
        let is_parallel = *allows_parallel_calls && !matches!(tool_choice, ToolChoice::Named(_));
        let tools = Vec::from_iter(tools.iter().map(ChatTool::signature));
        (!tools.is_empty()).then(|| template.toolbox(self.tokenizer, tools, is_parallel))
    }

    /// Decides whether whitespace at the start of the answer is dropped or kept. Models write some
    /// after `</think>`, and SentencePiece models start any text after a tag with a space. So a
    /// grammar allows that whitespace and the reader drops it. It is kept if the constraint's own
    /// text may begin with whitespace.
    fn lead(&self, grammars: &Grammars, may_reason: bool) -> Result<Lead, ChatError> {
        let expects_whitespace = may_reason || self.tokenizer.adds_space();
        Ok(match self.is_constrained() && expects_whitespace {
            true if self.constraint_may_start_with_whitespace(grammars)? => Lead::Answer,
            true => Lead::Markup,
            false => Lead::Either,
        })
    }

    fn constraint_may_start_with_whitespace(&self, grammars: &Grammars) -> Result<bool, ChatError> {
        let grammar = match self.constraint {
            None | Some(Constraint::Schema(_) | Constraint::LooseSchema(_)) => return Ok(false),
            Some(constraint) => compile_alone(grammars, constraint)?,
        };
        let is_whitespace =
            |token| self.tokenizer.bytes(token).first().is_some_and(u8::is_ascii_whitespace);
        Ok(grammar.next_tokens().any(is_whitespace))
    }

    /// `None` if the model may write anything.
    fn grammar(
        &self,
        grammars: &Grammars,
        callable: Option<&Toolbox>,
        lead: Lead,
    ) -> Result<Option<Grammar>, ChatError> {
        let (among, is_required) =
            (self.chat.tool_choice.names(), self.chat.tool_choice.is_forced());
        let restricts_calls = callable
            .is_some_and(|toolbox| !among.is_empty() || toolbox.tools.iter().any(Tool::is_bound));
        if !self.is_constrained() && !restricts_calls {
            return Ok(None);
        }
        let answer = Answer {
            // A forced call leaves no text for a constraint to apply to.
            constraint: self.constraint.filter(|_| !is_required),
            calling: callable.map(|toolbox| Calling { toolbox, among, is_required }),
            allows_lead: lead == Lead::Markup,
        };
        grammars.compile(answer).map(Some).map_err(|error| blame(grammars, answer, error))
    }
}

/// For a format with no token to ban. A model that has begun to spell a call cannot turn it into an
/// answer, so the call's first character is what is banned. A call without `tags` is a JSON object.
fn not_starting_a_call(tags: Option<[&str; 2]>) -> Constraint {
    let first = tags.and_then(|[open, _]| open.bytes().next()).unwrap_or(b'{');
    Constraint::Regex(format!(r"\s*(?:[^\s\x{first:02x}][\s\S]*)?"))
}

fn compile_alone(grammars: &Grammars, constraint: &Constraint) -> Result<Grammar, ChatError> {
    let answer = Answer { constraint: Some(constraint), ..Answer::default() };
    grammars.compile(answer).map_err(ChatError::BadConstraint)
}

/// Decides whether the constraint or the tools made the grammar of `answer` fail to compile. The
/// constraint is at fault if it also fails without the tools.
fn blame(grammars: &Grammars, answer: Answer, error: anyhow::Error) -> ChatError {
    let without_tools = Answer { calling: None, ..answer };
    let is_constraint_at_fault = answer.constraint.is_some()
        && (answer.calling.is_none() || grammars.compile(without_tools).is_err());
    if is_constraint_at_fault {
        ChatError::BadConstraint(error)
    } else {
        ChatError::BadTools(error)
    }
}

#[cfg(test)]
mod tests {
    use super::ReasoningBudget::{Exact, Rough};

    #[test]
    fn a_budget_leaves_a_quarter_for_the_answer_unless_an_exact_one_fits() {
        let budgets = [Rough(10), Rough(90), Exact(90), Exact(98), Exact(99), Exact(500)];
        assert_eq!(budgets.map(|budget| budget.within(100)), [10, 75, 90, 98, 75, 75]);
    }
}
