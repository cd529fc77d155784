//! The items of a response's `output`.

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::request::{RAW_INPUT, ToolName, ToolNames};
use crate::api::blocks::{Block, Kind};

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
}

#[derive(Serialize, ToSchema)]
pub struct Callee {
    call_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    name: String,
}

/// What a block is to this protocol.
#[derive(Clone, Copy, PartialEq)]
pub enum ItemKind {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl ItemKind {
    pub fn of(block: &Block, names: &ToolNames) -> Self {
        match &block.kind {
            Kind::Reasoning => Self::Reasoning,
            Kind::Content => Self::Message,
            Kind::Call(name) if names.get(name).is_some_and(|tool| tool.is_custom) => Self::Custom,
            Kind::Call(_) => Self::Function,
        }
    }

    pub fn id(self, block: &Block) -> String {
        format!("{}_{:032x}", ["rs", "msg", "fc", "ctc"][self as usize], block.serial)
    }

    /// The item's one part of content. Calls have none.
    pub fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
            ),
            Self::Function | Self::Custom => None,
        }
    }
}

impl Item {
    pub fn new(block: &Block, names: &ToolNames, is_closed: bool) -> Self {
        let kind = ItemKind::of(block, names);
        let content = Vec::from_iter(kind.part(&block.text).filter(|_| is_closed));
        let body = match &block.kind {
            Kind::Reasoning => ItemBody::Reasoning { summary: Vec::new(), content },
            Kind::Content => ItemBody::Message { role: "assistant", content },
            Kind::Call(name) => {
                let unknown = ToolName { namespace: None, name: name.clone(), is_custom: false };
                let ToolName { namespace, name, is_custom } =
                    names.get(name).cloned().unwrap_or(unknown);
                let call =
                    Callee { call_id: format!("call_{:032x}", block.serial), namespace, name };
                if is_custom {
                    ItemBody::CustomToolCall {
                        call,
                        input: raw_input(&block.text).unwrap_or_default(),
                    }
                } else {
                    ItemBody::FunctionCall { call, arguments: block.text.clone() }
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

/// The text in the `arguments` of a custom tool's call, as far as they have come.
pub fn raw_input(arguments: &str) -> Option<String> {
    let parse = |ending| serde_json::from_str::<Value>(&format!("{arguments}{ending}")).ok();
    let Value::Object(members) = ["\"}", "}", ""].into_iter().find_map(parse)? else { return None };
    // A model may name the argument as it has seen it named elsewhere.
    let value = members.get(RAW_INPUT).or(members.values().next())?;
    Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}
