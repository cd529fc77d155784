//! A chat request's messages and tools, as a `ChatInput`.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::{
    api::{
        http::error::{ApiError, require},
        request::{
            body::Body,
            content_parts::{MediaPolicy, omission_note, result_text, text_of},
            role::RoleName,
            tools::{
                OfferedTool, RAW_INPUT, ToolKind, ToolList, ToolName, ToolNames, read_tool_choice,
                required_name,
            },
            unchecked::UncheckedChat,
        },
    },
    text::{ChatInput, Ending, Role, Turn},
};

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    messages: Vec<Message>,
    /// Each is `{"type": "function", "function": {name, description, parameters, strict}}`, or
    /// `{"type": "custom", "custom": {name, description, format}}`.
    #[serde(default)]
    tools: Vec<Map<String, Value>>,
    /// `auto`, `none`, `required`, or `{"type": "function", "function": {"name": …}}`.
    #[serde(default)]
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    /// The older form of `tools`. With it alone, a call comes back as `function_call`.
    #[serde(default)]
    functions: Vec<Map<String, Value>>,
    /// The older form of `tool_choice`.
    #[serde(default)]
    function_call: Value,
    add_generation_prompt: Option<bool>,
    /// By default, true when the last message is an assistant's text.
    continue_final_message: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a message object")]
struct Message {
    #[serde(with = "RoleName")]
    #[schema(value_type = RoleName)]
    role: Role,
    /// A string, or an array of text parts.
    #[serde(default)]
    content: Value,
    name: Option<String>,
    reasoning_content: Option<String>,
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    reasoning: Value,
    tool_calls: Option<Vec<ToolCall>>,
    tool_call_id: Option<String>,
    function_call: Option<FunctionCall>,
    refusal: Option<String>,
    #[serde(default)]
    audio: Value,
}

/// Has either `function` or `custom`.
#[derive(Deserialize, ToSchema)]
struct ToolCall {
    id: Option<String>,
    function: Option<FunctionCall>,
    custom: Option<CustomCall>,
}

#[derive(Deserialize, ToSchema)]
struct CustomCall {
    name: Option<String>,
    /// The raw text.
    #[serde(default)]
    input: Value,
}

#[derive(Default, Deserialize, ToSchema)]
struct FunctionCall {
    name: Option<String>,
    /// An object, or its JSON text.
    #[serde(default)]
    arguments: Value,
}

/// Whether the request offers tools only in the older form, and so expects calls in that form.
pub fn uses_functions(body: &Body) -> bool {
    let lists_any = |field| body.at(field).as_array().is_some_and(|list| !list.is_empty());
    lists_any("functions") && !lists_any("tools")
}

pub fn read_chat(body: &Body) -> Result<(UncheckedChat, ToolNames), ApiError> {
    let fields: ConversationFields = body.read()?;
    let latest = fields.messages.iter().rposition(|message| message.role != Role::System);
    let turn = |(index, message): (usize, Message)| {
        message.turn(&format!("messages[{index}]"), MediaPolicy::refused_if(Some(index) >= latest))
    };
    let turns: Vec<Turn> =
        fields.messages.into_iter().enumerate().map(turn).collect::<Result<_, _>>()?;
    let ending = match (fields.continue_final_message, fields.add_generation_prompt) {
        (Some(true), Some(true)) => {
            let problem = "cannot go with add_generation_prompt";
            return Err(ApiError::invalid("continue_final_message", problem));
        }
        (Some(true), _) => Ending::Continue,
        (None, None) if turns.last().is_some_and(Turn::is_unfinished) => Ending::Continue,
        (_, Some(false)) => Ending::Closed,
        _ => Ending::Answer,
    };
    let name_of = |tool: &Value| {
        let places = [&tool["function"], &tool["custom"], tool];
        places.into_iter().find_map(|place| place["name"].as_str()).map(str::to_owned)
    };
    let mut tools = ToolList::default();
    for (index, given) in fields.tools.into_iter().enumerate() {
        let (field, given) = (format!("tools[{index}]"), Value::from(given));
        tools.offer(match &given["type"] {
            kind if kind == "custom" => custom_tool(&given["custom"], &format!("{field}.custom")),
            kind if kind == "function" || kind.is_null() => {
                tool(given, &format!("{field}.function"))
            }
            _ => Err(ApiError::invalid(&format!("{field}.type"), "expected function or custom")),
        }?)?;
    }
    for (index, function) in fields.functions.into_iter().enumerate() {
        let given = json!({"type": "function", "function": function});
        tools.offer(tool(given, &format!("functions[{index}]"))?)?;
    }
    let choice =
        if fields.tool_choice.is_null() { fields.function_call } else { fields.tool_choice };
    let names = tools.names();
    let input = ChatInput {
        turns,
        ending,
        tools: tools.into_offered(),
        tool_choice: read_tool_choice(&choice, name_of)?,
        allows_parallel_calls: fields.parallel_tool_calls.unwrap_or(true) && !uses_functions(body),
    };
    Ok((UncheckedChat { field: "messages", input, is_reasoning_opt_in: false }, names))
}

fn custom_tool(custom: &Value, field: &str) -> Result<OfferedTool, ApiError> {
    let name = ToolName::function(required_name(custom, field)?);
    OfferedTool::custom(ToolName { kind: ToolKind::Custom, ..name }, custom, field)
}

/// Templates print a tool's JSON as it is, so the definition keeps its members and their order.
fn tool(mut definition: Value, field: &str) -> Result<OfferedTool, ApiError> {
    let function = &mut definition["function"];
    let name = ToolName::function(required_name(function, field)?);
    let parameters = function.get("parameters").unwrap_or_default();
    require(
        parameters.is_object() || parameters.is_null(),
        &format!("{field}.parameters"),
        "expected a JSON schema",
    )?;
    if let Value::Object(members) = function {
        members.retain(|_, value| !value.is_null());
    }
    Ok(OfferedTool { name, definition, input_constraint: None })
}

/// Whether a part of an assistant's message is reasoning, as Anthropic, Mistral or the AI SDK write it.
fn is_reasoning(part: &Value) -> bool {
    let kind = part["type"].as_str().unwrap_or_default();
    part["thinking"].is_string() || ["thinking", "redacted_thinking", "reasoning"].contains(&kind)
}

impl Message {
    fn turn(mut self, field: &str, media: MediaPolicy) -> Result<Turn, ApiError> {
        let mut turn = Turn {
            name: self.name,
            reasoning_content: self
                .reasoning_content
                .or(self.reasoning.as_str().map(str::to_owned)),
            tool_call_id: self.tool_call_id,
            ..Turn::new(self.role, String::new())
        };
        if let (Role::Assistant, Value::Array(parts)) = (self.role, &mut self.content) {
            let is_given_apart =
                turn.reasoning_content.as_ref().is_some_and(|text| !text.is_empty());
            for part in parts.extract_if(.., |part| is_reasoning(part)).filter(|_| !is_given_apart)
            {
                let text =
                    ["thinking", "reasoning", "text"].into_iter().find_map(|key| part.get(key));
                turn.add_reasoning(&text_of(text.unwrap_or_default(), field, MediaPolicy::Noted)?);
            }
        }
        let content_field = format!("{field}.content");
        turn.content = match self.role {
            Role::Tool => result_text(&self.content, &content_field),
            _ => text_of(&self.content, &content_field, media),
        }?;
        turn.add_text(&self.refusal.unwrap_or_default());
        if !self.audio.is_null() {
            turn.add_text(&omission_note("audio"));
        }
        let older = self.function_call.map(|call| ToolCall {
            id: None,
            function: Some(call),
            custom: None,
        });
        for call in self.tool_calls.into_iter().flatten().chain(older) {
            let as_function = |CustomCall { name, input }| FunctionCall {
                name,
                arguments: json!({RAW_INPUT: input}),
            };
            let FunctionCall { name, arguments } =
                call.custom.map(as_function).or(call.function).unwrap_or_default();
            turn.add_call(call.id, &name.unwrap_or_default(), arguments);
        }
        Ok(turn)
    }
}
