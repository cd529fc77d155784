//! The choices of a chat completion, whole and in chunks.

use std::{collections::HashMap, sync::Arc};

use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    api::{
        request::tools::{ToolKind, ToolNames},
        routes::envelope::ChoiceFormat,
        service::ReasoningFormat,
        stream::{
            deltas::{Delta, StopReason},
            logprobs::{RankedLogprob, ranked},
            raw_input::raw_input,
        },
    },
    text::{Segment, Tokenizer},
};

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChunkChoice {
    index: usize,
    delta: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

/// A whole message, or what a chunk adds to it.
#[derive(Default, Serialize, ToSchema)]
struct ChatMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    /// Always null, since a refusal comes as ordinary content. Only a first chunk has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    refusal: Option<()>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ChatCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<ChatFunction>,
}

impl ChatMessage {
    fn opening() -> Self {
        Self {
            role: Some("assistant"),
            content: Some(String::new()),
            refusal: Some(()),
            ..Self::default()
        }
    }
}

/// In a stream, only a call's first chunk has its id, type and name.
#[derive(Default, Serialize, ToSchema)]
struct ChatCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<ChatFunction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom: Option<ChatCustom>,
}

#[derive(Serialize, ToSchema)]
struct ChatCustom {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    input: String,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatFunction {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    /// For the answer's tokens: its text, its tool calls and its end token.
    content: Vec<RankedLogprob>,
    /// Always null.
    refusal: Option<Vec<RankedLogprob>>,
    /// For the reasoning's tokens, its tags included.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    reasoning_content: Vec<RankedLogprob>,
}

pub struct ChatFormat {
    pub tokenizer: Arc<Tokenizer>,
    pub has_logprobs: bool,
    pub reasoning_format: ReasoningFormat,
    pub includes_reasoning: bool,
    /// The request used the older `functions`, so its one call goes in `function_call`.
    pub uses_functions: bool,
    pub names: ToolNames,
    /// For each streamed choice that is inside a custom tool's call: the call's index, and its
    /// arguments so far. Only the whole arguments show whether they are one string, and a chunk
    /// cannot be taken back, so the input is sent when the call ends.
    pub open_inputs: HashMap<usize, (usize, String)>,
}

impl ChatFormat {
    fn is_custom(&self, name: &str) -> bool {
        self.names.get(name).is_some_and(|tool| tool.kind == ToolKind::Custom)
    }

    /// What a segment adds to a streamed choice, as one message for each chunk.
    fn stream(&mut self, choice: usize, segment: &Segment) -> Vec<ChatMessage> {
        if let (Segment::Arguments { json, .. }, Some((_, arguments))) =
            (segment, self.open_inputs.get_mut(&choice))
        {
            *arguments += json;
            return Vec::new();
        }
        let mut messages = Vec::from_iter(self.close_input(choice));
        if let Segment::Call { index, name } = segment
            && self.is_custom(name)
        {
            self.open_inputs.insert(choice, (*index, String::new()));
        }
        if *segment != Segment::CallEnd {
            self.add(segment, messages.push_mut(ChatMessage::default()));
        }
        messages
    }

    fn close_input(&mut self, choice: usize) -> Option<ChatMessage> {
        let (index, arguments) = self.open_inputs.remove(&choice)?;
        let custom = Some(ChatCustom { name: None, input: raw_input(&arguments) });
        let call = ChatCall { index: Some(index), custom, ..ChatCall::default() };
        Some(ChatMessage { tool_calls: vec![call], ..ChatMessage::default() })
    }

    fn add(&self, segment: &Segment, message: &mut ChatMessage) {
        match segment {
            Segment::Reasoning(_) if !self.includes_reasoning => {}
            Segment::Call { name, .. } if self.uses_functions => {
                message.function_call.get_or_insert_default().name = Some(name.clone());
            }
            Segment::Arguments { json, .. } if self.uses_functions => {
                message.function_call.get_or_insert_default().arguments += json;
            }
            Segment::Reasoning(text) if self.reasoning_format == ReasoningFormat::Vllm => {
                *message.reasoning.get_or_insert_default() += text;
            }
            Segment::Reasoning(text) => *message.reasoning_content.get_or_insert_default() += text,
            Segment::Content(text) => *message.content.get_or_insert_default() += text,
            Segment::Call { index, name } => {
                let (is_custom, name) = (self.is_custom(name), || Some(name.clone()));
                message.tool_calls.push(ChatCall {
                    index: Some(*index),
                    id: Some(format!("call_{:024x}", fastrand::u128(..1 << 96))),
                    r#type: Some(if is_custom { "custom" } else { "function" }),
                    function: (!is_custom)
                        .then(|| ChatFunction { name: name(), arguments: String::new() }),
                    custom: is_custom.then(|| ChatCustom { name: name(), input: String::new() }),
                });
            }
            Segment::Arguments { index, json } => {
                let call = message
                    .tool_calls
                    .pop()
                    .unwrap_or_else(|| ChatCall { index: Some(*index), ..ChatCall::default() });
                match message.tool_calls.push_mut(call) {
                    ChatCall { custom: Some(custom), .. } => custom.input += json,
                    call => call.function.get_or_insert_default().arguments += json,
                }
            }
            Segment::CallEnd => {}
        }
    }

    fn finish_reason(&self, stop: &StopReason) -> &'static str {
        if self.uses_functions && *stop == StopReason::Calls {
            "function_call"
        } else {
            stop.finish_reason()
        }
    }

    fn logprobs(&self, delta: &Delta) -> Option<ChatLogprobs> {
        let of_part = |is_reasoning: bool| {
            let tokens = delta.tokens.iter().filter(|token| token.is_reasoning == is_reasoning);
            ranked(&self.tokenizer, tokens.filter(|_| self.includes_reasoning || !is_reasoning))
        };
        self.has_logprobs.then(|| ChatLogprobs {
            content: of_part(false),
            refusal: None,
            reasoning_content: of_part(true),
        })
    }
}

impl ChoiceFormat for ChatFormat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Choice = ChatChoice;
    type ChunkChoice = ChatChunkChoice;

    fn whole(&self, delta: Delta) -> ChatChoice {
        let mut message = ChatMessage::opening();
        delta.output.segments().iter().for_each(|segment| self.add(segment, &mut message));
        for call in &mut message.tool_calls {
            call.index = None;
            call.custom.iter_mut().for_each(|custom| custom.input = raw_input(&custom.input));
        }
        let finish_reason = delta.stop.as_ref().map(|stop| self.finish_reason(stop));
        ChatChoice { index: delta.index, message, logprobs: self.logprobs(&delta), finish_reason }
    }

    /// The role, each segment and the finish get a chunk of their own, as from OpenAI.
    fn chunks(&mut self, delta: Delta, needs_chunk: bool) -> Vec<ChatChunkChoice> {
        let chunk = |message| ChatChunkChoice {
            index: delta.index,
            delta: message,
            logprobs: None,
            finish_reason: None,
        };
        let mut chunks = Vec::new();
        for segment in delta.output.segments() {
            chunks.extend(self.stream(delta.index, segment).into_iter().map(chunk));
        }
        if delta.stop.is_some() {
            chunks.extend(self.close_input(delta.index).map(chunk));
        }
        // Log-probabilities need a chunk even if the delta has no text.
        if self.has_logprobs && !delta.tokens.is_empty() || needs_chunk && !delta.is_first {
            let last = chunks.pop().unwrap_or_else(|| chunk(ChatMessage::default()));
            chunks.push(ChatChunkChoice { logprobs: self.logprobs(&delta), ..last });
        }
        let opening = delta.is_first.then(|| chunk(ChatMessage::opening()));
        let closing = delta.stop.as_ref().map(|stop| ChatChunkChoice {
            finish_reason: Some(self.finish_reason(stop)),
            ..chunk(ChatMessage::default())
        });
        opening.into_iter().chain(chunks).chain(closing).collect()
    }
}
