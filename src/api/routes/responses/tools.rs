//! The kinds of tool in a Responses request, and changes to the list of them.

use serde_json::{Value, json};

use crate::api::{
    http::error::ApiError,
    request::tools::{OfferedTool, ToolKind, ToolList, ToolName, required_name, untaught},
};

const SEARCH: &str = "tool_search";
/// OpenAI's built-in tools. The client runs them, but only OpenAI's models know their arguments.
const UNTAUGHT: [&str; 6] =
    ["shell", "local_shell", "apply_patch", "computer", "computer_use_preview", "video_read"];

/// The tool that a call or a reference names, or `None` for a hosted tool.
pub fn name_in(reference: &Value) -> Option<ToolName> {
    let (kind, name) = match reference["type"].as_str() {
        Some(SEARCH) => (ToolKind::Search, Some(SEARCH)),
        Some("custom" | "custom_tool_call") => (ToolKind::Custom, reference["name"].as_str()),
        Some("function" | "function_call") | None => {
            (ToolKind::Function, reference["name"].as_str())
        }
        Some(_) => return None,
    };
    let namespace = reference["namespace"].as_str().map(str::to_owned);
    Some(ToolName { namespace, name: name?.to_owned(), kind })
}

pub fn offer_all(tools: &[Value], field: &str, list: &mut ToolList) -> Result<(), ApiError> {
    for (index, tool) in tools.iter().enumerate() {
        offer(tool, &format!("{field}[{index}]"), list)?;
    }
    Ok(())
}

fn offer(tool: &Value, field: &str, list: &mut ToolList) -> Result<(), ApiError> {
    if tool["type"] != "namespace" {
        return offered(tool, None, field)?.map_or(Ok(()), |tool| list.offer(tool));
    }
    let namespace = required_name(tool, field)?;
    // Templates know no namespaces, so the namespace's description joins that of its first tool.
    let mut about = tool["description"].as_str().filter(|text| !text.is_empty());
    for (index, member) in tool["tools"].as_array().into_iter().flatten().enumerate() {
        let field = format!("{field}.tools[{index}]");
        let Some(mut member) = offered(member, Some(namespace), &field)? else { continue };
        if let Some(about) = about.take() {
            let description = &mut member.definition["function"]["description"];
            let own = description.as_str().unwrap_or_default();
            *description =
                json!(format!("{own}\nAbout all {namespace} tools: {about}").trim_start());
        }
        list.offer(member)?;
    }
    Ok(())
}

/// `None` for a hosted tool, such as web search: a model may always answer without it.
fn offered(
    tool: &Value,
    namespace: Option<&str>,
    field: &str,
) -> Result<Option<OfferedTool>, ApiError> {
    let is_hosted = tool["execution"] == "server"
        || tool["environment"]["type"].as_str().is_some_and(|kind| kind.starts_with("container"));
    let (kind, name) = match tool["type"].as_str().unwrap_or("function") {
        "function" => (ToolKind::Function, required_name(tool, field)?),
        "custom" => (ToolKind::Custom, required_name(tool, field)?),
        SEARCH if tool["execution"] == "client" => (ToolKind::Search, SEARCH),
        kind if UNTAUGHT.contains(&kind) && !is_hosted => return Err(untaught(kind, field)),
        _ => return Ok(None),
    };
    let name = ToolName { namespace: namespace.map(str::to_owned), name: name.to_owned(), kind };
    if kind != ToolKind::Custom {
        return Ok(Some(OfferedTool::new(name, tool, tool["parameters"].clone())));
    }
    OfferedTool::custom(name, tool, field).map(Some)
}

/// Follows the `tools` of a `configuration_update` item.
pub fn update(update: &Value, field: &str, list: &mut ToolList) -> Result<(), ApiError> {
    let entries =
        |member: &'static str| update[member].as_array().into_iter().flatten().enumerate();
    if update["replace"].is_array() {
        list.switch(|_| true, false)?;
    }
    for (_, reference) in entries("remove") {
        switch(reference, false, list)?;
    }
    for member in ["replace", "add"] {
        for (index, entry) in entries(member) {
            match entry.get("definition") {
                Some(tool) => offer(tool, &format!("{field}.{member}[{index}].definition"), list)?,
                None => switch(&entry["reference"], true, list)?,
            }
        }
    }
    Ok(())
}

fn switch(reference: &Value, on: bool, list: &mut ToolList) -> Result<(), ApiError> {
    let namespace = reference["name"].as_str().filter(|_| reference["type"] == "namespace");
    let named = name_in(reference);
    let is_meant = |tool: &ToolName| match &named {
        Some(named) => (&named.namespace, &named.name) == (&tool.namespace, &tool.name),
        None => namespace.is_some() && tool.namespace.as_deref() == namespace,
    };
    list.switch(is_meant, on)
}
