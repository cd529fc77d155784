//! The one form to which chat completions, Responses and Messages are translated, and its rendering
//! as a prompt.

use std::ops::Range;

use serde_json::{Map, Value, json};

use super::{
    error::ChatError,
    long_numbers, message_ranges,
    tool_results::with_results_in_order,
    tools::{ChatTool, ToolChoice},
    turns::Turn,
};
use crate::text::{
    template::{ChatTemplate, Conversation, Ending},
    tokenizer::{Encoding, Tokenizer},
};

pub struct ChatInput {
    pub turns: Vec<Turn>,
    pub ending: Ending,
    pub tools: Vec<ChatTool>,
    pub tool_choice: ToolChoice,
    pub allows_parallel_calls: bool,
}

impl ChatInput {
    /// The prompt's text, and how to tokenise it. With `quotes_control_tokens`, a control token that
    /// a message spells out, such as `<|im_end|>`, stays ordinary text.
    pub fn render(
        &self,
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        variables: Map<String, Value>,
        quotes_control_tokens: bool,
    ) -> Result<(String, Encoding), ChatError> {
        let conversation = self.conversation(tokenizer, variables, quotes_control_tokens);
        let text = template.render(conversation).map_err(ChatError::Template)?;
        let encoding = Encoding { is_quoted: quotes_control_tokens, ..Encoding::CHAT };
        Ok((long_numbers::restore(text), encoding))
    }

    /// The positions of the system, user and tool messages and of the tools, among the tokens of the
    /// text that `render` gives for the same arguments. `token_offsets` are the bytes of that text at
    /// which its tokens start. This costs another rendering.
    pub fn message_ranges(
        &self,
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        variables: Map<String, Value>,
        quotes_control_tokens: bool,
        token_offsets: &[usize],
    ) -> Vec<Range<usize>> {
        let conversation = self.conversation(tokenizer, variables, quotes_control_tokens);
        message_ranges::find(template, conversation, token_offsets)
    }

    fn conversation(
        &self,
        tokenizer: &Tokenizer,
        variables: Map<String, Value>,
        quotes_control_tokens: bool,
    ) -> Conversation {
        let turns = with_results_in_order(&self.turns);
        let definitions = || self.tools.iter().map(|tool| tool.definition.clone()).collect();
        let mut conversation = Conversation {
            messages: turns.into_iter().map(|turn| json!(turn)).collect(),
            // The tool choice changes nothing here, so that the cached prefix still matches.
            tools: (!self.tools.is_empty()).then(definitions),
            variables,
            ending: self.ending,
        };
        if quotes_control_tokens {
            conversation.quote(tokenizer);
        }
        conversation
    }

    /// Fails if the tool choice cannot be met with the tools on offer.
    pub fn check_tool_choice(&self) -> Result<(), ChatError> {
        let is_offered = |name: &String| self.tools.iter().any(|tool| tool.name == *name);
        if let Some(name) = self.tool_choice.names().iter().find(|name| !is_offered(name)) {
            return Err(ChatError::UnknownTool(name.clone()));
        }
        if self.tools.is_empty() && self.tool_choice.is_forced() {
            return Err(ChatError::NoToolToCall);
        }
        Ok(())
    }

    pub(super) fn may_call_tools(&self) -> bool {
        !self.tools.is_empty() && self.tool_choice != ToolChoice::None
    }
}
