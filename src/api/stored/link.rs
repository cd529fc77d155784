//! Replaces a request's references to stored responses and items with the items themselves.

use std::collections::{HashMap, HashSet};

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::{record::Owner, store::ResponseStore};
use crate::api::{
    http::{body_limits::MAX_BYTES, error::ApiError},
    request::body::Body,
};

pub const WHY_MISSING: &str =
    "it has expired or been deleted, was not stored, or belongs to another API key";

pub struct History {
    pub items: Vec<Value>,
    /// Of the items that came with the request itself.
    pub own_ids: Vec<String>,
    /// Whether any item came from the store.
    pub is_linked: bool,
}

/// `None` if the input has a form that the route will refuse.
pub fn history(
    store: &ResponseStore,
    owner: &Owner,
    body: &Body,
) -> Result<Option<History>, ApiError> {
    let mut items = match body.get("previous_response_id") {
        None => Vec::new(),
        Some(Value::String(id)) => {
            let record = store.get(owner, id).ok_or_else(|| {
                let mut error = ApiError::invalid(
                    "previous_response_id",
                    format!("there is no response {id:.80}; {WHY_MISSING}"),
                );
                error.error.code = Some("previous_response_not_found");
                error
            })?;
            [record.input(), record.output()].concat()
        }
        Some(_) => return Err(ApiError::invalid("previous_response_id", "expected a string")),
    };
    let own = match body.at("input") {
        Value::String(text) => &[json!({"role": "user", "content": text})][..],
        Value::Array(own) => own,
        Value::Null if !items.is_empty() => &[],
        _ => return Ok(None),
    };
    let found = referenced_items(store, owner, &own.iter().filter_map(reference).collect());
    let (is_linked, mut own_ids, mut bytes) =
        (!items.is_empty() || !found.is_empty(), Vec::new(), 0);
    for (index, item) in own.iter().enumerate() {
        let Some(id) = reference(item) else {
            own_ids.extend(item["id"].as_str().map(str::to_owned));
            items.push(item.clone());
            continue;
        };
        let missing = || {
            ApiError::invalid(
                &format!("input[{index}]"),
                format!("there is no item {id:.80}; {WHY_MISSING}"),
            )
        };
        let (item, size) = found.get(id).ok_or_else(missing)?;
        bytes += size;
        if bytes > MAX_BYTES {
            let problem = format!("the referenced items are larger than {} MiB", MAX_BYTES >> 20);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, problem));
        }
        items.push(item.clone());
    }
    Ok(Some(History { items, own_ids, is_linked }))
}

/// OpenAI also takes a bare `{"id": …}` for a reference.
fn reference(item: &Value) -> Option<&str> {
    let is_reference =
        item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
    item["id"].as_str().filter(|_| is_reference)
}

/// By id, each with its size as JSON.
fn referenced_items(
    store: &ResponseStore,
    owner: &Owner,
    ids: &HashSet<&str>,
) -> HashMap<String, (Value, usize)> {
    if ids.is_empty() {
        return HashMap::new();
    }
    let made_up: HashSet<&str> = ids.iter().filter_map(|id| Some(&id[..=id.rfind('_')?])).collect();
    let records = store.find(owner, ids.len(), |record| {
        record.item_ids.iter().any(|id| ids.contains(&**id))
            || made_up.contains(&*record.made_up_ids())
    });
    let mut found = HashMap::new();
    // Outputs come first, since they are nearly always what is meant, and are far smaller than histories.
    let outputs = records.iter().flat_map(|record| record.output());
    for item in outputs.chain(records.iter().flat_map(|record| record.listed_input())) {
        if let Some(id) = item["id"].as_str().filter(|id| ids.contains(id)) {
            found.entry(id.to_owned()).or_insert_with(|| (item.clone(), item.to_string().len()));
        }
        if found.len() == ids.len() {
            break;
        }
    }
    found
}
