//! A chat request's messages and tools, made into what chat templates expect.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{
    error::{ApiError, require},
    service::Service,
};
use crate::text::{Conversation, Ending};

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    messages: Vec<Message>,
    /// Shown to the model. Its calls come back in `content`, as it wrote them.
    #[serde(default)]
    tools: Vec<Map<String, Value>>,
    /// `auto`, or `none` to hide the tools.
    pub tool_choice: Option<Value>,
    /// Variables for the template, such as `enable_thinking`.
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    reasoning_effort: Option<Effort>,
    add_generation_prompt: Option<bool>,
    /// By default, true when the last message is an assistant's text.
    continue_final_message: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

#[derive(Clone, Copy, PartialEq, Deserialize, serde::Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a message object")]
struct Message {
    role: Role,
    content: Option<Content>,
    name: Option<String>,
    reasoning_content: Option<String>,
    #[schema(value_type = Option<String>)]
    reasoning: Option<Value>,
    tool_calls: Option<Vec<ToolCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or an array of content parts")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, ToSchema)]
struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct ToolCall {
    id: Option<String>,
    function: FunctionCall,
}

#[derive(Deserialize, ToSchema)]
struct FunctionCall {
    name: String,
    /// An object, or its JSON text.
    arguments: Option<Value>,
}

impl ConversationFields {
    pub fn ending(&self) -> Result<Ending, ApiError> {
        let last = self
            .messages
            .last()
            .ok_or_else(|| ApiError::invalid("messages", "must not be empty"))?;
        let is_unfinished =
            last.role == Role::Assistant && last.tool_calls.as_ref().is_none_or(Vec::is_empty);
        Ok(match (self.continue_final_message, self.add_generation_prompt) {
            (Some(true), Some(true)) => {
                return Err(ApiError::invalid(
                    "continue_final_message",
                    "cannot go with add_generation_prompt",
                ));
            }
            (Some(true), _) => Ending::Continue,
            (None, None) if is_unfinished => Ending::Continue,
            (_, Some(false)) => Ending::Closed,
            _ => Ending::Answer,
        })
    }

    /// The prompt's text.
    pub fn render(self, service: &Service) -> Result<String, ApiError> {
        let ending = self.ending()?;
        let mut variables = service.defaults.template_variables.clone();
        if let Some(effort) = self.reasoning_effort {
            variables.insert("enable_thinking".to_owned(), json!(effort != Effort::None));
            variables.insert("reasoning_effort".to_owned(), json!(effort));
        }
        variables
            .extend(self.chat_template_kwargs.into_iter().filter(|(_, value)| !value.is_null()));
        // Any text is true to a template, "false" included.
        let thinking_is_valid = variables.get("enable_thinking").is_none_or(Value::is_boolean);
        require(
            thinking_is_valid,
            "chat_template_kwargs.enable_thinking",
            "must be true or false, without quotes",
        )?;

        let shows_tools = !self.tools.is_empty() && self.tool_choice != Some(json!("none"));
        let tools = shows_tools.then(|| self.tools.into_iter().map(Value::from).collect());
        let messages =
            self.messages.into_iter().enumerate().map(|(i, message)| message.for_template(i));
        let conversation = Conversation {
            messages: messages.collect::<Result<_, _>>()?,
            tools,
            variables,
            ending,
        };
        service.template.render(conversation).map_err(|error| ApiError::invalid("messages", error))
    }
}

impl Message {
    fn for_template(self, index: usize) -> Result<Value, ApiError> {
        let text_of = |(i, part): (usize, Part)| {
            let problem = || {
                format!(
                    "a part of type {:?} has no text, and this model reads only text",
                    part.r#type
                )
            };
            part.text.clone().or(part.refusal.clone()).ok_or_else(|| {
                ApiError::invalid(&format!("messages[{index}].content[{i}]"), problem())
            })
        };
        let content = match self.content {
            None => String::new(),
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => parts
                .into_iter()
                .enumerate()
                .map(text_of)
                .collect::<Result<Vec<_>, _>>()?
                .join("\n"),
        };
        let calls = self.tool_calls.filter(|calls| !calls.is_empty());
        let optional = [
            ("name", self.name.map(Value::from)),
            (
                "reasoning_content",
                self.reasoning_content.map(Value::from).or(self.reasoning.filter(Value::is_string)),
            ),
            (
                "tool_calls",
                calls.map(|calls| calls.into_iter().map(ToolCall::for_template).collect()),
            ),
            ("tool_call_id", self.tool_call_id.map(Value::from)),
        ];
        // Templates test for a key's presence, so an absent field must not become null.
        let given = optional.into_iter().filter_map(|(key, value)| Some((key, value?)));
        Ok([("role", json!(self.role)), ("content", content.into())]
            .into_iter()
            .chain(given)
            .collect())
    }
}

impl ToolCall {
    fn for_template(self) -> Value {
        let arguments = match self.function.arguments {
            Some(Value::String(text)) if text.trim().is_empty() => json!({}),
            Some(Value::String(text)) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
            other => other.unwrap_or_else(|| json!({})),
        };
        // A call that was cut off stays in the history for good, so it is shown rather than refused.
        let arguments =
            if arguments.is_object() { arguments } else { json!({"arguments": arguments}) };
        let mut call = json!({"type": "function", "function": {"name": self.function.name, "arguments": arguments}});
        if let Some(id) = self.id {
            call["id"] = id.into();
        }
        call
    }
}
