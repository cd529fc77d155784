//! The items of a request's `input`, as turns. Every item is shown to the model in some form, since
//! a client that sent one will send it again with each later turn.

use serde_json::{Map, Value, json};

use super::tools;
use crate::{
    api::{
        http::error::{ApiError, require},
        request::{
            body::Body,
            content_parts::{MediaPolicy, omission_note, readable, result_text, text_of},
            role::RoleName,
            tools::{RAW_INPUT, ToolList},
        },
    },
    text::{Role, Turn},
};

/// Members that only link an item to others.
const LINKS: [&str; 6] = ["type", "id", "call_id", "status", "execution", "caller"];
/// Members in which a hosted tool's call holds its own result.
const RESULTS: [&str; 5] = ["output", "outputs", "result", "results", "error"];

pub struct ItemHistory<'a> {
    pub turns: Vec<Turn>,
    pub tools: ToolList,
    pub body: &'a mut Body,
}

impl ItemHistory<'_> {
    pub fn add_all(&mut self, items: &[Value]) -> Result<(), ApiError> {
        let is_instruction = |item: &Value| item["role"] == "system" || item["role"] == "developer";
        let latest = items.iter().rposition(|item| !is_instruction(item));
        for (index, item) in items.iter().enumerate() {
            self.add(
                item,
                &format!("input[{index}]"),
                MediaPolicy::refused_if(Some(index) >= latest),
            )?;
        }
        Ok(())
    }

    fn assistant(&mut self) -> &mut Turn {
        Turn::continuing(&mut self.turns, Role::Assistant)
    }

    fn add(&mut self, item: &Value, field: &str, media: MediaPolicy) -> Result<(), ApiError> {
        let member = |name| format!("{field}.{name}");
        let call_id = item["call_id"].as_str().or(item["id"].as_str()).map(str::to_owned);
        let listed_tools = item["tools"].as_array().map_or(&[][..], Vec::as_slice);
        match item["type"].as_str().unwrap_or("message") {
            "message" => {
                let role = RoleName::deserialize(&item["role"]).map_err(|_| {
                    ApiError::invalid(
                        &member("role"),
                        "expected system, developer, user or assistant",
                    )
                })?;
                let text = text_of(&item["content"], &member("content"), media)?;
                match role {
                    Role::Assistant => self.assistant().add_text(&text),
                    _ => self.turns.push(Turn::new(role, text)),
                }
            }
            "reasoning" => {
                let text = |name| text_of(&item[name], &member(name), MediaPolicy::Noted);
                let texts = [text("content")?, text("summary")?];
                if let Some(text) = texts.iter().find(|text| !text.is_empty()) {
                    self.assistant().add_reasoning(text);
                }
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let name = tools::name_in(item).map(|name| name.for_model()).unwrap_or_default();
                let arguments = match kind {
                    "function_call" => item["arguments"].clone(),
                    _ => json!({RAW_INPUT: item["input"]}),
                };
                self.assistant().add_call(call_id, &name, arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                self.turns
                    .push(Turn::result(call_id, result_text(&item["output"], &member("output"))?));
            }
            "additional_tools" => {
                tools::offer_all(listed_tools, &member("tools"), &mut self.tools)?
            }
            "tool_search_output" => {
                tools::offer_all(listed_tools, &member("tools"), &mut self.tools)?;
                let found = Value::from_iter(listed_tools.iter().map(|tool| tool["name"].clone()));
                self.turns.push(Turn::result(
                    call_id,
                    format!("Found, and now among your tools: {found}"),
                ));
            }
            "configuration_update" => {
                self.body.update("reasoning", "effort", &item["reasoning"]["effort"]);
                let is_plain = item["reasoning"]["experimental"]["persistent"].is_null();
                require(is_plain, &member("reasoning.experimental"), "is not supported")?;
                self.body.update("text", "format", &item["text"]["format"]);
                tools::update(&item["tools"], &member("tools"), &mut self.tools)?;
            }
            // One with an id has been replaced by its item.
            "item_reference" => {
                return Err(ApiError::invalid(&member("id"), "this field is required"));
            }
            "compaction_trigger" => {
                return Err(ApiError::invalid(field, "the server does not compact a conversation"));
            }
            "compaction" => {
                let text = "[earlier turns left out: another server has encrypted them]";
                self.turns.push(Turn::new(Role::System, text.to_owned()));
            }
            kind => self.add_other(kind, item, call_id),
        }
        Ok(())
    }

    /// For the calls and results of OpenAI's built-in tools, and for any item of a type that is
    /// unknown here.
    fn add_other(&mut self, kind: &str, item: &Value, call_id: Option<String>) {
        let mut members: Map<_, _> = readable(item).as_object().cloned().unwrap_or_default();
        members.retain(|key, value| !LINKS.contains(&key.as_str()) && !value.is_null());
        if kind == "image_generation_call" {
            members.entry("result").and_modify(|image| *image = omission_note("image").into());
        }
        if kind.ends_with("_output") {
            return self.turns.push(Turn::result(call_id, result_in(members)));
        }
        let Some(tool) = kind.strip_suffix("_call").or((kind == "program").then_some(kind)) else {
            let text = (!members.is_empty()).then(|| format!("{kind}: {}", Value::from(members)));
            return self.turns.extend(text.map(|text| Turn::new(Role::System, text)));
        };
        let (results, arguments): (Map<_, _>, Map<_, _>) =
            members.into_iter().partition(|(key, _)| RESULTS.contains(&key.as_str()));
        let arguments = item.get("arguments").cloned().unwrap_or(arguments.into());
        self.assistant().add_call(
            call_id.clone(),
            item["name"].as_str().unwrap_or(tool),
            arguments,
        );
        // A call of a hosted tool, such as web search, carries its own result. If it has neither a
        // result nor a `call_id`, no output item will follow, so its status serves as the result.
        if !results.is_empty() {
            self.turns.push(Turn::result(call_id, result_in(results)));
        } else if item["call_id"].is_null() {
            let status = item["status"].as_str().unwrap_or("completed");
            self.turns.push(Turn::result(call_id, status.to_owned()));
        }
    }
}

fn result_in(members: Map<String, Value>) -> String {
    match members.get("output") {
        Some(Value::String(text)) if members.len() == 1 => text.clone(),
        _ => Value::from(members).to_string(),
    }
}
