//! A message's text, from the string or the parts in which any protocol sends it.

use serde_json::{Map, Value};

use crate::api::http::error::ApiError;

/// The types of content parts that are not text. Each may also have the prefix `input_`.
const MEDIA: &str = "image image_url audio audio_url video video_url video_reference file document \
    computer_screenshot container_upload";
/// The members in which a media part has its data. A tool's result that only looks like one, such
/// as `{"type": "file", "path": …}`, has none of them.
const DATA_MEMBERS: &str = "source data file file_id file_data file_url image_url input_audio audio_url \
    video_url video_id";
/// Members that are for a provider's own bookkeeping, and would tell a model nothing.
const OPAQUE: [&str; 3] = ["cache_control", "encrypted_content", "encrypted_index"];

/// What becomes of an image, or another part that this model cannot read.
#[derive(Clone, Copy, PartialEq)]
pub enum MediaPolicy {
    /// The request is refused. This is for the message that is to be answered.
    Refused,
    /// A note takes the part's place. This is for earlier messages, where a refusal would recur on
    /// every turn.
    Noted,
}

impl MediaPolicy {
    pub fn refused_if(is_latest: bool) -> Self {
        if is_latest { Self::Refused } else { Self::Noted }
    }
}

/// Parts are joined with a newline, as in llama-server.
pub fn text_of(content: &Value, field: &str, media: MediaPolicy) -> Result<String, ApiError> {
    let text = |(index, part)| part_text(part, &format!("{field}[{index}]"), media);
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            Ok(parts.iter().enumerate().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        Value::Object(_) if media == MediaPolicy::Noted => part_text(content, field, media),
        _ if media == MediaPolicy::Noted => Ok(content.to_string()),
        _ => Err(ApiError::invalid(field, "expected a string or an array of content parts")),
    }
}

/// The text of a tool's result, which may be any JSON.
pub fn result_text(content: &Value, field: &str) -> Result<String, ApiError> {
    match content {
        Value::Object(_) | Value::Number(_) | Value::Bool(_) => Ok(content.to_string()),
        _ => text_of(content, field, MediaPolicy::Noted),
    }
}

pub fn part_text(part: &Value, field: &str, media: MediaPolicy) -> Result<String, ApiError> {
    let (kind, source) = (part["type"].as_str().unwrap_or_default(), &part["source"]);
    let titled = |content: &Value, member: &str| {
        let heading = [("Title", "title"), ("Source", "source"), ("Context", "context")];
        let line = |(label, key)| Some(format!("{label}: {}\n", part[key].as_str()?));
        let heading = String::from_iter(heading.into_iter().filter_map(line));
        Ok(heading + &text_of(content, &format!("{field}.{member}"), media)?)
    };
    let is_plain = kind.is_empty() || kind.ends_with("text") || kind == "refusal";
    // An object with no type, and with more members than `text`, is a tool's own data.
    let is_data = kind.is_empty() && has_own_data(part);
    let text = [part, &part["text"], &part["refusal"]].into_iter().find_map(Value::as_str);
    let text = text.filter(|_| !is_data || media == MediaPolicy::Refused);
    match (kind, source["type"].as_str(), text) {
        (.., Some(text)) if is_plain => Ok(text.to_owned()),
        ("document", Some("text"), _) => titled(&source["data"], "source.data"),
        ("document", Some("content"), _) => titled(&source["content"], "source.content"),
        ("search_result", ..) => titled(&part["content"], "content"),
        _ if media == MediaPolicy::Refused && (is_plain || is_media(kind)) => {
            Err(ApiError::not_text(field, kind))
        }
        _ if is_media(kind) && !has_own_data(part) => Ok(omission_note(kind)),
        ("", ..) => Ok(part.to_string()),
        _ => Ok(readable(part).to_string()),
    }
}

/// Prepares a value to be shown to the model as JSON: without base64 data and `OPAQUE` members.
pub fn readable(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(readable).collect(),
        Value::Object(members) => {
            let is_encoded = members.get("type").is_some_and(|kind| kind == "base64");
            let member = |(key, value): (&String, &Value)| match is_encoded && key == "data" {
                true => (key.clone(), omission_note("data").into()),
                false => (key.clone(), readable(value)),
            };
            let shown = members.iter().filter(|(key, _)| !OPAQUE.contains(&key.as_str()));
            shown.map(member).collect::<Map<_, _>>().into()
        }
        Value::String(url) if url.starts_with("data:") && url.contains(";base64,") => {
            omission_note("data").into()
        }
        other => other.clone(),
    }
}

fn is_media(kind: &str) -> bool {
    MEDIA.split(' ').any(|media| media == kind.trim_start_matches("input_"))
}

fn has_own_data(part: &Value) -> bool {
    part.as_object().is_some_and(|members| members.len() > 1)
        && DATA_MEMBERS.split(' ').all(|member| part[member].is_null())
}

pub fn omission_note(kind: &str) -> String {
    format!("[{kind} left out: this model reads only text]")
}
