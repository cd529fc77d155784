//! A Messages request, as a `ChatInput`.

use std::{borrow::Cow, mem};

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::{
    api::{
        http::error::{ApiError, require},
        request::{
            body::Body,
            content_parts::{MediaPolicy, part_text, readable, result_text, text_of},
            role::RoleName,
            tools::{OfferedTool, ToolList, ToolName, read_tool_choice, required_name, untaught},
            unchecked::UncheckedChat,
        },
    },
    text::{ChatInput, Ending, Role, Turn},
};

/// Prefixes of the types of Anthropic's built-in tools. The client runs them, but only Claude knows
/// their arguments.
const UNTAUGHT: [&str; 6] = ["bash_", "text_editor_", "memory_", "computer_", "browser_", "wait_"];
/// The first line of Claude Code's system prompt. It changes between requests, so it is dropped, or
/// no prefix would be found in the KV cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, ToSchema)]
pub struct MessagesFields {
    /// A string, or an array of text blocks.
    #[serde(default)]
    system: Value,
    messages: Vec<BlockMessage>,
    /// Hosted tools, which Anthropic's servers would run, are skipped.
    #[serde(default)]
    tools: Vec<Value>,
    /// A `type` of `auto`, `any`, `none`, or `tool` with a `name`; `disable_parallel_tool_use`.
    #[serde(default)]
    tool_choice: Value,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a message object")]
struct BlockMessage {
    #[serde(with = "RoleName")]
    #[schema(value_type = RoleName)]
    role: Role,
    /// A string, or an array of blocks.
    #[serde(default)]
    content: Value,
    /// With `next_user_message`, a system message is left out once a user message follows it.
    clear_at: Option<String>,
    /// A system message's `effort` holds until the next user message.
    #[serde(default)]
    output_config: Value,
}

/// A system message after the last user message may set the effort, which is written to `body`.
pub fn read_chat(body: &mut Body) -> Result<UncheckedChat, ApiError> {
    let fields: MessagesFields = body.read()?;
    require(!fields.messages.is_empty(), "messages", "must not be empty")?;
    let system = text_of(&fields.system, "system", MediaPolicy::Refused)?;
    let system = Vec::from_iter(system.split('\n').filter(|line| !line.starts_with(BILLING_LINE)))
        .join("\n");
    let turns = Vec::from_iter((!system.is_empty()).then(|| Turn::new(Role::System, system)));
    let mut history = MessageHistory { turns, tools: ToolList::default() };
    for (index, tool) in fields.tools.iter().enumerate() {
        history.offer(tool, &format!("tools[{index}]"))?;
    }
    let latest = fields.messages.iter().rposition(|message| message.role != Role::System);
    let latest_user = fields.messages.iter().rposition(|message| message.role == Role::User);
    for (index, message) in fields.messages.iter().enumerate() {
        if Some(index) > latest_user {
            body.update("output_config", "effort", &message.output_config["effort"]);
        }
        let is_cleared =
            message.clear_at.as_deref() == Some("next_user_message") && Some(index) < latest_user;
        if !is_cleared {
            let media = MediaPolicy::refused_if(Some(index) >= latest);
            history.add(message, &format!("messages[{index}].content"), media)?;
        }
    }
    let is_continued = history.turns.last().is_some_and(Turn::is_unfinished);
    let name_of = |tool: &Value| tool["name"].as_str().map(str::to_owned);
    let input = ChatInput {
        turns: history.turns,
        ending: if is_continued { Ending::Continue } else { Ending::Answer },
        tools: history.tools.into_offered(),
        tool_choice: read_tool_choice(&fields.tool_choice, name_of)?,
        allows_parallel_calls: fields.tool_choice["disable_parallel_tool_use"] != true,
    };
    Ok(UncheckedChat { field: "messages", input, is_reasoning_opt_in: true })
}

struct MessageHistory {
    turns: Vec<Turn>,
    tools: ToolList,
}

impl MessageHistory {
    /// A hosted tool, such as web search, is skipped: a model may always answer without it.
    fn offer(&mut self, tool: &Value, field: &str) -> Result<(), ApiError> {
        let (kind, schema) = (tool["type"].as_str().unwrap_or("custom"), &tool["input_schema"]);
        if kind == "custom" || schema.is_object() {
            let name = ToolName::function(required_name(tool, field)?);
            let is_valid = schema.is_object() || schema.is_null();
            require(is_valid, &format!("{field}.input_schema"), "expected a JSON schema")?;
            self.tools.offer(OfferedTool::new(name, tool, schema.clone()))
        } else if kind == "function" {
            Err(ApiError::invalid(&format!("{field}.input_schema"), "this field is required"))
        } else if UNTAUGHT.iter().any(|start| kind.starts_with(start)) {
            Err(untaught(kind, field))
        } else {
            Ok(())
        }
    }

    fn add(
        &mut self,
        message: &BlockMessage,
        field: &str,
        media: MediaPolicy,
    ) -> Result<(), ApiError> {
        let blocks = match &message.content {
            Value::Array(blocks) => Cow::from(blocks),
            Value::Null if message.role == Role::System => Cow::default(),
            other => Cow::from(vec![json!(text_of(other, field, media)?)]),
        };
        // The results of the client's tools come before the text that came with them.
        let (results, rest): (Vec<_>, Vec<_>) =
            blocks.iter().enumerate().partition(|(_, block)| block["type"] == "tool_result");
        // Anthropic's protocol merges consecutive assistant messages into one turn.
        let mut has_turn = message.role == Role::Assistant;
        for (index, block) in results.into_iter().chain(rest) {
            let field = format!("{field}[{index}]");
            let string = |member: &str| block[member].as_str().map(str::to_owned);
            let mut turn = |turns| open_turn(turns, message.role, &mut has_turn);
            match block["type"].as_str().unwrap_or_default() {
                "thinking" => {
                    turn(&mut self.turns).add_reasoning(&string("thinking").unwrap_or_default())
                }
                "compaction" => {
                    turn(&mut self.turns).add_text(&string("content").unwrap_or_default());
                    for change in block["tool_changes"].as_array().into_iter().flatten() {
                        self.change_tools(change, &field)?;
                    }
                }
                "tool_addition" | "tool_removal" => self.change_tools(block, &field)?,
                // Only Anthropic's servers can read or use these.
                "redacted_thinking" | "fallback" => {}
                kind if kind.ends_with("tool_use") => {
                    let name = block["name"].as_str().unwrap_or_default();
                    turn(&mut self.turns).add_call(string("id"), name, block["input"].clone());
                }
                kind if kind.ends_with("tool_result") => {
                    let is_hosted = kind != "tool_result" && block["content"].is_object();
                    let text = match is_hosted {
                        true => readable(&block["content"]).to_string(),
                        false => result_text(&block["content"], &format!("{field}.content"))?,
                    };
                    let text =
                        if block["is_error"] == true { format!("Error: {text}") } else { text };
                    self.turns.push(Turn::result(string("tool_use_id"), text));
                }
                _ => turn(&mut self.turns).add_text(&part_text(block, &field, media)?),
            }
        }
        if blocks.is_empty() && message.role != Role::System {
            open_turn(&mut self.turns, message.role, &mut has_turn);
        }
        Ok(())
    }

    fn change_tools(&mut self, change: &Value, field: &str) -> Result<(), ApiError> {
        let tool = &change["tool"];
        match tool.get("definition") {
            Some(definition) => self.offer(definition, &format!("{field}.tool.definition")),
            None => {
                let is_meant = |known: &ToolName| {
                    tool["type"] == "tool_reference" && tool["name"] == known.name
                };
                self.tools.switch(is_meant, change["type"] == "tool_addition")
            }
        }
    }
}

/// The turn that a message's next block belongs to. Unless the message `has_turn`, that is a new
/// one.
fn open_turn<'a>(turns: &'a mut Vec<Turn>, role: Role, has_turn: &mut bool) -> &'a mut Turn {
    if mem::replace(has_turn, true) {
        Turn::continuing(turns, role)
    } else {
        turns.push_mut(Turn::new(role, String::new()))
    }
}
