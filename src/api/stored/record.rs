//! One stored response, as it lies in memory and in its file.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use sha2::{Digest, Sha256};

use crate::engine::Tenant;

/// As long as OpenAI keeps a response.
const LIFE_SECONDS: i64 = 30 * 24 * 3600;
/// An allowance for a record's place in memory, besides its text.
const OVERHEAD_BYTES: usize = 512;

/// A digest of the API key that made a response.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Owner(String);

impl From<Tenant> for Owner {
    fn from(tenant: Tenant) -> Self {
        let digest = Sha256::new_with_prefix("stored responses").chain_update(tenant.0).finalize();
        Self(digest.iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

/// A record has its conversation's whole history, so it outlives those that it was linked to. The fields
/// are those of the file format.
#[derive(Deserialize, Serialize)]
pub struct Record {
    pub id: String,
    pub owner: Owner,
    pub created_at: i64,
    /// Of the output, and of those input items that came with this request.
    pub item_ids: Vec<String>,
    /// An array of items, those of earlier turns included.
    pub input: Box<RawValue>,
    pub response: Box<RawValue>,
    /// Set if its file could not be written. It is no part of the format.
    #[serde(skip)]
    pub is_unsaved: bool,
}

impl Record {
    pub fn bytes(&self) -> usize {
        let ids: usize = self.item_ids.iter().map(|id| size_of::<String>() + id.len()).sum();
        OVERHEAD_BYTES + ids + self.input.get().len() + self.response.get().len()
    }

    pub fn has_expired(&self) -> bool {
        Timestamp::now().as_second().saturating_sub(self.created_at) > LIFE_SECONDS
    }

    pub fn input(&self) -> Vec<Value> {
        serde_json::from_str(self.input.get()).unwrap_or_default()
    }

    pub fn output(&self) -> Vec<Value> {
        #[derive(Default, Deserialize)]
        struct Response {
            output: Vec<Value>,
        }
        serde_json::from_str::<Response>(self.response.get()).unwrap_or_default().output
    }

    /// What starts the ids that `listed_input` makes up.
    pub fn made_up_ids(&self) -> String {
        self.id.replacen("resp_", "item_", 1) + "_"
    }

    /// The input in the full form that a listing has. An id could show in a prompt, so the stored items
    /// stay as they came.
    pub fn listed_input(&self) -> Vec<Value> {
        let mut items = self.input();
        for (index, item) in items.iter_mut().filter_map(Value::as_object_mut).enumerate() {
            item.retain(|_, value| !value.is_null());
            item.entry("id").or_insert(format!("{}{index}", self.made_up_ids()).into());
            item.entry("status").or_insert("completed".into());
            let is_message = *item.entry("type").or_insert("message".into()) == "message";
            let is_answer = item.get("role").is_some_and(|role| role == "assistant");
            if let Some(text) =
                item.get_mut("content").filter(|text| is_message && text.is_string())
            {
                *text = match is_answer {
                    true => {
                        serde_json::json!([{"type": "output_text", "text": text, "annotations": []}])
                    }
                    false => serde_json::json!([{"type": "input_text", "text": text}]),
                };
            }
        }
        items
    }
}
