//! A model's settings under `config.json`'s names, and a record of those that nobody has read.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Mutex, PoisonError},
};

use anyhow::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub struct RawConfig {
    pub(super) values: Value,
    /// What to call the file in an error.
    source: &'static str,
    /// The keys that nothing has read yet. An object's members count too, as in `rope_scaling.factor`.
    unread: Mutex<BTreeSet<String>>,
    /// From a key here to the GGUF key that it came from, for messages.
    pub(super) spellings: HashMap<String, String>,
    /// Keys that only `--override-kv` has set.
    pub(super) invented: BTreeSet<String>,
}

pub struct UnreadSetting<'a> {
    pub key: String,
    pub value: &'a Value,
    /// The key as the user knows it.
    pub spelling: String,
    pub is_invented: bool,
}

impl RawConfig {
    pub(super) fn new(values: Value, source: &'static str) -> Self {
        let mut unread = BTreeSet::new();
        for (key, value) in values.as_object().into_iter().flatten() {
            let members = value.as_object().into_iter().flatten();
            unread
                .extend(members.map(|(member, _)| format!("{key}.{member}")).chain([key.clone()]));
        }
        Self {
            values,
            source,
            unread: unread.into(),
            spellings: HashMap::new(),
            invented: BTreeSet::new(),
        }
    }

    /// Every key that `T` has a field for counts as read from here on.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let mut ignored = BTreeSet::new();
        // A path has a `?` where it passes through an `Option`.
        let mut note =
            |path: serde_ignored::Path| _ = ignored.insert(path.to_string().replace(".?", ""));
        let settings = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(
            &self.values,
            &mut note,
        ));
        let settings = settings.map_err(|error| {
            let key = self.spellings.get(&error.path().to_string());
            Error::new(error)
                .context(key.map_or(self.source.to_owned(), |key| format!("key {key}")))
        })?;
        self.unread.lock().unwrap_or_else(PoisonError::into_inner).retain(|key| {
            ignored.contains(key)
                || key.split_once('.').is_some_and(|(outer, _)| ignored.contains(outer))
        });
        Ok(settings)
    }

    pub fn unread(&self) -> Vec<UnreadSetting<'_>> {
        let describe = |key: &String| UnreadSetting {
            key: key.clone(),
            value: key.splitn(2, '.').fold(&self.values, |value, step| &value[step]),
            spelling: self.spellings.get(key).unwrap_or(key).clone(),
            is_invented: self.invented.contains(key),
        };
        self.unread.lock().unwrap_or_else(PoisonError::into_inner).iter().map(describe).collect()
    }
}

impl Clone for RawConfig {
    fn clone(&self) -> Self {
        Self::new(self.values.clone(), self.source)
    }
}

/// Whether a setting has no effect: it is null, or equals `neutral`, or is a list of such values.
/// `false` counts as 0, and `true` as 1.
pub fn is_neutral(value: &Value, neutral: &Value) -> bool {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    match value {
        Value::Null => true,
        Value::Array(items) => items.iter().all(|item| is_neutral(item, neutral)),
        _ => value == neutral || number(value).is_some_and(|value| Some(value) == number(neutral)),
    }
}
