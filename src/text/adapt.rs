//! Rewords a conversation for a chat template that cannot render some part of it: late system
//! messages, users' names, tools or tool calls. `abilities` finds out which rewordings a template
//! needs.

use std::mem;

use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::{
    calls::{self, CallFormat, JsonCalls},
    jinja::dumps,
};

pub fn content(message: &Json) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// For templates that allow a system message only at the top, or not even there. Any other becomes
/// a user message where it stands, so that the prefix cache still matches the turns before it. Such
/// templates often insist that roles alternate, so it is merged with a neighbour of the same role.
pub fn fold_system_messages(messages: Vec<Json>, allows_first: bool) -> Vec<Json> {
    let mut folded: Vec<Json> = Vec::new();
    let (mut last_was_system, mut is_at_top) = (false, allows_first);
    for mut message in messages {
        let is_system = message["role"] == "system";
        is_at_top &= is_system;
        if is_system && !is_at_top {
            message["role"] = json!("user");
        }
        match folded.last_mut() {
            Some(last) if (is_system || last_was_system) && last["role"] == message["role"] => {
                append(last, "\n\n", content(&message));
            }
            _ => folded.push(message),
        }
        last_was_system = is_system;
    }
    folded
}

/// Puts a user's `name` before their text, so that the model can tell several users apart.
pub fn inline_name(message: &mut Json) {
    let name =
        message["name"].as_str().filter(|name| !name.is_empty() && message["role"] == "user");
    if let Some(name) = name {
        message["content"] = json!(format!("{name}: {}", content(message)));
    }
}

fn append(message: &mut Json, between: &str, more: &str) {
    if let Json::String(text) = &mut message["content"] {
        text.extend([between, more].into_iter().skip(usize::from(text.is_empty())));
    }
}

/// Appends to the system message how to call a tool in `format`. `unlisted` are the tools to
/// describe first, if the template does not list them.
pub fn teach_tools(messages: &mut Vec<Json>, unlisted: Option<Vec<Json>>, format: &dyn CallFormat) {
    let list = unlisted.map_or("You can call tools.".to_owned(), |tools| {
        let list = Vec::from_iter(tools.iter().map(|tool| dumps(&tool["function"]))).join("\n");
        format!("You can call these tools:\n<tools>\n{list}\n</tools>")
    });
    let example = calls::example(format, "the tool's name", &json!({"a parameter": "its value"}));
    let description = format!(
        "{list}\n\n\
         To call one, write exactly this, and then wait for the result:\n{example}\n\
         Once you have the result, or if no tool is needed, answer in plain text."
    );
    match messages.first_mut().filter(|first| first["role"] == "system") {
        Some(system) => append(system, "\n\n", &description),
        None => messages.insert(0, json!({"role": "system", "content": description})),
    }
}

/// Makes calls part of the assistant's text, and their results part of the user's.
pub fn inline_calls(messages: Vec<Json>) -> Vec<Json> {
    let (mut inlined, mut follows_result): (Vec<Json>, bool) = (Vec::new(), false);
    for mut message in messages {
        let calls = message.as_object_mut().and_then(|message| message.shift_remove("tool_calls"));
        for call in calls.as_ref().and_then(Json::as_array).into_iter().flatten() {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            let text = calls::example(&JsonCalls, name, &call["function"]["arguments"]);
            append(&mut message, "\n", &text);
        }
        let is_result = message["role"] == "tool";
        if is_result {
            // Plain words work best here: unfamiliar tags make a small model repeat its call.
            let text = format!("The tool returned:\n{}", content(&message));
            message = json!({"role": "user", "content": text});
        }
        match inlined.last_mut() {
            Some(last) if follows_result && message["role"] == "user" => {
                append(last, "\n", content(&message));
            }
            _ => inlined.push(message),
        }
        follows_result = is_result;
    }
    inlined
}

/// The shape that a template needs an assistant message with tool calls to have.
#[derive(Clone, Copy, Default)]
pub struct CallStyle {
    /// `arguments` must be a string of JSON, and not an object.
    pub arguments_as_text: bool,
    /// `content` must be null, or the template drops the calls.
    pub has_no_content: bool,
    /// The template drops any text beside a call, so the text gets a message of its own.
    pub text_apart: bool,
    /// The template takes one call per message, so each call gets a message, followed by its
    /// result.
    pub one_at_a_time: bool,
    /// Ids must have nine characters, as in Mistral's templates.
    pub has_short_ids: bool,
    /// A user may not speak straight after a tool, so a blank assistant message goes between them.
    pub needs_reply_to_results: bool,
}

impl CallStyle {
    /// Reshapes the messages that have calls. Tool results must be in the order of their calls.
    pub fn apply(self, mut messages: Vec<Json>) -> Vec<Json> {
        messages.iter_mut().filter(|_| self.has_short_ids).for_each(shorten_ids);
        let (mut styled, mut messages) = (Vec::<Json>::new(), messages.into_iter().peekable());
        while let Some(mut message) = messages.next() {
            let follows_result = styled.last().is_some_and(|last| last["role"] == "tool");
            if self.needs_reply_to_results && follows_result && message["role"] == "user" {
                // Some of these templates refuse an empty one.
                styled.push(json!({"role": "assistant", "content": " "}));
            }
            let Some(Json::Array(mut calls)) = message.get_mut("tool_calls").map(Json::take) else {
                styled.push(message);
                continue;
            };
            let arguments =
                calls.iter_mut().filter_map(|call| call.pointer_mut("/function/arguments"));
            arguments
                .filter(|_| self.arguments_as_text)
                .for_each(|value| *value = dumps(value).into());
            if self.text_apart && !content(&message).is_empty() {
                styled.push(json!({"role": "assistant", "content": message["content"]}));
                message["content"] = json!("");
            }
            let per_message = if self.one_at_a_time { 1 } else { calls.len().max(1) };
            for calls in calls.chunks(per_message) {
                message["tool_calls"] = calls.into();
                if self.has_no_content {
                    message["content"] = Json::Null;
                }
                styled
                    .push(mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
                styled.extend(messages.next_if(|next| next["role"] == "tool"));
            }
        }
        styled
    }
}

/// Replaces each call's id by nine characters of its hash, so that a call and its result still match.
fn shorten_ids(message: &mut Json) {
    let shorten = |id: &mut Json| {
        let digest = Sha256::digest(id.as_str().unwrap_or_default());
        *id = String::from_iter(
            digest[..9].iter().filter_map(|&byte| char::from_digit(u32::from(byte) % 36, 36)),
        )
        .into();
    };
    if message["role"] == "tool" {
        shorten(&mut message["tool_call_id"]);
    }
    let calls = message.get_mut("tool_calls").and_then(Json::as_array_mut);
    calls.into_iter().flatten().filter_map(|call| call.get_mut("id")).for_each(shorten);
}

/// Fills in a tool's `description` and `parameters`, without which some templates fail.
pub fn complete_tool(mut tool: Json) -> Json {
    if let Json::Object(function) = &mut tool["function"] {
        function.entry("description").or_insert(json!(""));
        if let Json::Object(schema) =
            function.entry("parameters").or_insert(json!({"type": "object"}))
        {
            schema.entry("properties").or_insert(json!({}));
        }
    }
    tool
}
