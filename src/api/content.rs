//! A message's text, from the string or the parts in which any protocol sends it.

use serde_json::Value;

use super::error::ApiError;

/// Parts are joined with a newline, as in llama-server.
pub fn text_of(content: &Value, field: &str) -> Result<String, ApiError> {
    join(content, field, |part, field| {
        Err(ApiError::not_text(&field, part["type"].as_str().unwrap_or_default()))
    })
}

/// A tool's result stays in the history, where a refusal would recur on every turn.
pub fn result_text(content: &Value, field: &str) -> Result<String, ApiError> {
    if !content.is_array() && !content.is_string() && !content.is_null() {
        return Ok(content.to_string());
    }
    join(content, field, |part, _| {
        Ok(match part["type"].as_str() {
            Some(kind) => format!("[{kind} left out: this model reads only text]"),
            None => part.to_string(),
        })
    })
}

fn join(
    content: &Value,
    field: &str,
    without_text: impl Fn(&Value, String) -> Result<String, ApiError>,
) -> Result<String, ApiError> {
    let text = |(index, part): (usize, &Value)| match text_in(part) {
        Some(text) => Ok(text.to_owned()),
        None => without_text(part, format!("{field}[{index}]")),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            Ok(parts.iter().enumerate().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        _ => Err(ApiError::invalid(field, "expected a string or an array of content parts")),
    }
}

pub fn text_in(part: &Value) -> Option<&str> {
    let document = Some(&part["source"]).filter(|source| source["type"] == "text");
    let places = [part, &part["text"], &part["refusal"], &document.unwrap_or_default()["data"]];
    places.into_iter().find_map(Value::as_str)
}
