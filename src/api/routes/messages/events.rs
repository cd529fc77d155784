//! A message, and the events by which a stream builds it.

use axum::response::sse::Event;
use serde::Serialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use utoipa::ToSchema;

use super::error::MessagesError;
use crate::api::{
    http::{error::ApiError, sse::typed_event},
    service::Service,
    stream::{
        deltas::{Delta, StopReason},
        output_blocks::{Block, BlockChange, BlockKind, OutputBlocks},
        translator::Translator,
    },
    telemetry::tally::Tally,
};

/// A placeholder, because clients drop a `thinking` block that has no signature. The server does
/// not check the signatures that clients send back.
const SIGNATURE: &str = "xingserve";

#[derive(Serialize, ToSchema)]
pub struct MessageObject {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<ContentBlock>,
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    /// Always null.
    stop_details: Option<Value>,
    /// Always null.
    container: Option<Value>,
    usage: MessageUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock {
    Thinking {
        thinking: String,
        signature: &'static str,
    },
    Text {
        text: String,
    },
    /// If the call was cut off, `input` is `{"arguments": TEXT}`, with the text so far.
    ToolUse {
        id: String,
        name: String,
        #[schema(value_type = Object)]
        input: Box<RawValue>,
    },
}

/// The three counts of input tokens add up to the prompt's length.
#[derive(Serialize, ToSchema)]
struct MessageUsage {
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
}

impl From<&Block> for ContentBlock {
    fn from(Block { kind, text, serial, .. }: &Block) -> Self {
        match kind {
            BlockKind::Reasoning => Self::Thinking {
                thinking: text.clone(),
                signature: if text.is_empty() { "" } else { SIGNATURE },
            },
            BlockKind::Content => Self::Text { text: text.clone() },
            BlockKind::Call(name) => Self::ToolUse {
                id: format!("toolu_{serial:032x}"),
                name: name.clone(),
                input: input(text),
            },
        }
    }
}

/// A call's `input`. It stays the model's own text, since parsing would round a long number.
fn input(arguments: &str) -> Box<RawValue> {
    let unfinished = |_| match arguments {
        "" => to_raw_value(&json!({})),
        _ => to_raw_value(&json!({"arguments": arguments})),
    };
    RawValue::from_string(arguments.to_owned()).or_else(unfinished).expect("it is JSON")
}

/// Builds the message from deltas, and gives the events of a stream as it goes.
pub struct MessageWriter {
    id: String,
    model: String,
    context: usize,
    blocks: OutputBlocks,
    tally: Tally,
    stop: Option<StopReason>,
}

impl MessageWriter {
    pub fn new(service: &Service) -> Self {
        let (id, model) = (format!("msg_{:032x}", fastrand::u128(..)), service.card.id.clone());
        Self {
            id,
            model,
            context: service.limits.context,
            blocks: OutputBlocks::default(),
            tally: Tally::default(),
            stop: None,
        }
    }

    pub fn object(&self) -> MessageObject {
        let Tally { prompt_tokens, cached_tokens, completion_tokens, .. } = self.tally;
        let (stop_reason, stop_sequence) = match &self.stop {
            None => (None, None),
            Some(StopReason::Token) => (Some("end_turn"), None),
            Some(StopReason::Calls) => (Some("tool_use"), None),
            Some(StopReason::Length) if prompt_tokens + completion_tokens >= self.context => {
                (Some("model_context_window_exceeded"), None)
            }
            Some(StopReason::Length) => (Some("max_tokens"), None),
            Some(StopReason::Word(word)) => (Some("stop_sequence"), Some(word.clone())),
        };
        MessageObject {
            id: self.id.clone(),
            r#type: "message",
            role: "assistant",
            model: self.model.clone(),
            content: self.blocks.all.iter().map(ContentBlock::from).collect(),
            stop_reason,
            stop_sequence,
            stop_details: None,
            container: None,
            usage: MessageUsage {
                input_tokens: prompt_tokens - cached_tokens,
                cache_read_input_tokens: cached_tokens,
                cache_creation_input_tokens: 0,
                output_tokens: completion_tokens,
            },
        }
    }
}

impl Translator for MessageWriter {
    fn delta(&mut self, Delta { is_first, output, tally, stop, .. }: Delta) -> Vec<Event> {
        self.tally = tally;
        let mut events = Vec::from_iter(
            is_first.then(|| json!({"type": "message_start", "message": self.object()})),
        );
        let report = &mut |change: BlockChange, index, block: &Block| {
            events.extend(block_events(change, index, block))
        };
        self.blocks.extend(&output, report);
        if let Some(stop) = &stop {
            self.blocks.finish(*stop == StopReason::Length, report);
        }
        self.stop = stop;
        events.into_iter().map(typed_event).collect()
    }

    fn end(&mut self) -> Vec<Event> {
        let MessageObject { stop_reason, stop_sequence, usage, .. } = self.object();
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        let events = [
            json!({"type": "message_delta", "delta": delta, "usage": usage}),
            json!({"type": "message_stop"}),
        ];
        events.map(typed_event).into()
    }

    fn failure(&mut self, error: ApiError) -> Event {
        typed_event(json!(MessagesError::from(&error)))
    }

    fn ping(&mut self) -> Option<Event> {
        Some(typed_event(json!({"type": "ping"})))
    }
}

fn block_events(change: BlockChange, index: usize, block: &Block) -> Vec<Value> {
    let delta = |kind: &str, field: &str, text: &str| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: text}});
    let stop = json!({"type": "content_block_stop", "index": index});
    match (change, &block.kind) {
        (BlockChange::Opened, _) => {
            vec![
                json!({"type": "content_block_start", "index": index, "content_block": ContentBlock::from(block)}),
            ]
        }
        (BlockChange::Grew(more), BlockKind::Reasoning) => {
            vec![delta("thinking_delta", "thinking", more)]
        }
        (BlockChange::Grew(more), BlockKind::Content) => vec![delta("text_delta", "text", more)],
        (BlockChange::Grew(more), BlockKind::Call(_)) => {
            vec![delta("input_json_delta", "partial_json", more)]
        }
        (BlockChange::Closed, BlockKind::Reasoning) => {
            vec![delta("signature_delta", "signature", SIGNATURE), stop]
        }
        (BlockChange::Closed, _) => vec![stop],
    }
}
