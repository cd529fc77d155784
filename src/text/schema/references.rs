//! Finds what a `$ref` points to, within the schema that holds it.

use std::{collections::HashMap, ptr};

use anyhow::{Context, Result};
use serde_json::Value as Json;

use super::variant::Keywords;

#[derive(Default)]
pub struct References<'a> {
    /// For each schema with a `$ref`, its base: the nearest enclosing schema with an `$id`, or the
    /// root.
    bases: HashMap<*const Keywords, &'a Json>,
    by_id: Vec<(&'a str, &'a Json)>,
    by_anchor: HashMap<(*const Json, &'a str), &'a Json>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Json) -> Self {
        let (mut found, mut pending) = (Self::default(), vec![(root, root)]);
        while let Some((value, mut base)) = pending.pop() {
            let id = value["$id"].as_str().map(|id| id.trim_end_matches('#'));
            if let Some(id) = id.filter(|id| !id.is_empty() && !id.starts_with('#')) {
                found.by_id.push((id, value));
                base = value;
            }
            if let Some(anchor) =
                value["$anchor"].as_str().or(id.and_then(|id| id.strip_prefix('#')))
            {
                found.by_anchor.insert((base, anchor), value);
            }
            match value {
                Json::Object(members) => {
                    found.bases.extend(members.get("$ref").map(|_| (ptr::from_ref(members), base)));
                    pending.extend(members.values().map(|member| (member, base)));
                }
                Json::Array(items) => pending.extend(items.iter().map(|item| (item, base))),
                _ => {}
            }
        }
        found
    }

    pub fn target(&self, holder: &Keywords, reference: &'a str) -> Result<&'a Json> {
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let base = if address.is_empty() {
            self.bases.get(&ptr::from_ref(holder)).copied()
        } else {
            self.with_id(address)
        };
        let target = base.and_then(|base| {
            let pointer = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
            base.pointer(&pointer)
                .or_else(|| self.by_anchor.get(&(ptr::from_ref(base), fragment)).copied())
        });
        target.with_context(|| format!("the $ref {reference} points to nothing in the schema"))
    }

    /// The schema whose `$id` is `address`. Either may be a relative URI, which matches the end of
    /// the other.
    fn with_id(&self, address: &str) -> Option<&'a Json> {
        let ends = |whole: &str, end: &str| {
            whole.ends_with(&format!("/{}", end.trim_start_matches(['.', '/'])))
        };
        let relative = || self.by_id.iter().find(|(id, _)| ends(id, address) || ends(address, id));
        self.by_id
            .iter()
            .find(|(id, _)| *id == address)
            .or_else(relative)
            .map(|(_, schema)| *schema)
    }
}
