//! The items of a response's `output`.

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::{
    request::tools::{ToolKind, ToolName, ToolNames},
    stream::{
        output_blocks::{Block, BlockKind},
        raw_input::raw_input,
    },
};

#[derive(Serialize, ToSchema)]
pub struct Item {
    #[serde(flatten)]
    pub body: ItemBody,
    pub id: String,
    status: &'static str,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemBody {
    Reasoning {
        summary: Vec<Value>,
        content: Vec<Value>,
    },
    Message {
        role: &'static str,
        content: Vec<Value>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: Callee,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: Callee,
        input: String,
    },
    ToolSearchCall {
        call_id: String,
        execution: &'static str,
        arguments: Value,
    },
}

#[derive(Serialize, ToSchema)]
pub struct Callee {
    call_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    name: String,
}

/// The type of item that an output block becomes.
#[derive(Clone, Copy, PartialEq)]
pub enum ItemKind {
    Reasoning,
    Message,
    Function,
    Custom,
    Search,
}

impl ItemKind {
    pub fn of(block: &Block, names: &ToolNames) -> Self {
        match &block.kind {
            BlockKind::Reasoning => Self::Reasoning,
            BlockKind::Content => Self::Message,
            BlockKind::Call(name) => match names.get(name).map(|tool| tool.kind) {
                Some(ToolKind::Custom) => Self::Custom,
                Some(ToolKind::Search) => Self::Search,
                _ => Self::Function,
            },
        }
    }

    pub fn id(self, block: &Block) -> String {
        format!("{}_{:032x}", ["rs", "msg", "fc", "ctc", "tsc"][self as usize], block.serial)
    }

    /// The item's one part of content. Calls have none.
    pub fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
            ),
            Self::Function | Self::Custom | Self::Search => None,
        }
    }
}

impl Item {
    pub fn new(block: &Block, names: &ToolNames, has_summary: bool, is_closed: bool) -> Self {
        let kind = ItemKind::of(block, names);
        let content = Vec::from_iter(kind.part(&block.text).filter(|_| is_closed));
        let body = match &block.kind {
            BlockKind::Reasoning => {
                let summary = (has_summary && is_closed).then(|| summary_part(&block.text));
                ItemBody::Reasoning { summary: Vec::from_iter(summary), content }
            }
            BlockKind::Content => ItemBody::Message { role: "assistant", content },
            BlockKind::Call(name) => {
                let ToolName { namespace, name, kind } =
                    names.get(name).cloned().unwrap_or_else(|| ToolName::function(name));
                let (call_id, text) = (format!("call_{:032x}", block.serial), &block.text);
                let call = Callee { call_id: call_id.clone(), namespace, name };
                match kind {
                    ToolKind::Function => ItemBody::FunctionCall { call, arguments: text.clone() },
                    ToolKind::Custom => ItemBody::CustomToolCall { call, input: raw_input(text) },
                    ToolKind::Search => {
                        let arguments = serde_json::from_str(text).unwrap_or_else(|_| json!(text));
                        ItemBody::ToolSearchCall { call_id, execution: "client", arguments }
                    }
                }
            }
        };
        let status = match (is_closed, block.is_whole) {
            (false, _) => "in_progress",
            (true, true) => "completed",
            (true, false) => "incomplete",
        };
        Self { body, id: kind.id(block), status }
    }
}

/// A summary is the whole reasoning. Some clients read nothing else of a reasoning item.
pub fn summary_part(text: &str) -> Value {
    json!({"type": "summary_text", "text": text})
}
