//! Counts replies by route and status, and tokens by the name of the API key. No label's value comes
//! from a client, so the number of series is bounded.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use crate::api::http::api_keys::{ApiKeys, KeyName};

/// The key of this name is the scraper's, and sees every key's tokens. Any other sees only its own.
const SCRAPER: &str = "metrics";

pub struct Traffic {
    /// The name of this process's model, if it is one of several.
    pub model: Option<String>,
    keys: ApiKeys,
    replies: Family<[(&'static str, String); 2], Counter>,
    tokens: Mutex<BTreeMap<KeyName, KeyTokens>>,
}

/// A clone adds to the same counters.
#[derive(Clone, Default)]
pub struct KeyTokens {
    pub prompt: Counter,
    pub cached: Counter,
    pub generated: Counter,
}

/// The encoder of metrics escapes nothing.
pub fn label_value(text: &str) -> String {
    text.replace(['"', '\\', '\n'], "_")
}

impl Traffic {
    pub fn new(keys: ApiKeys, model: Option<String>) -> Self {
        Self { model, keys, replies: Family::default(), tokens: Mutex::default() }
    }

    /// `route` is the pattern that the path matched, if any.
    pub fn count_reply(&self, route: Option<&str>, status: u16) {
        let route = route.unwrap_or("other").to_owned();
        self.replies.get_or_create(&[("route", route), ("status", status.to_string())]).inc();
    }

    pub fn tokens_of(&self, name: &KeyName) -> KeyTokens {
        self.tokens().entry(name.clone()).or_default().clone()
    }

    fn tokens(&self) -> MutexGuard<'_, BTreeMap<KeyName, KeyTokens>> {
        self.tokens.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers what the holder of the key `viewer` may see.
    pub fn register(&self, registry: &mut Registry, viewer: Option<&KeyName>) {
        // The parent has counted them.
        if self.model.is_none() {
            registry.register("xingserve_http_requests", "HTTP replies", self.replies.clone());
        }
        let Some(viewer) = viewer else { return };
        let mut tokens = self.tokens();
        // Each series starts at 0, because Prometheus sees no increase in a series' first value.
        for name in self.keys.names() {
            tokens.entry(name).or_default();
        }
        let families: [Family<[(&str, String); 1], Counter>; 3] = Default::default();
        let visible = tokens.iter().filter(|(name, _)| &*viewer.0 == SCRAPER || *name == viewer);
        for (KeyName(name), KeyTokens { prompt, cached, generated }) in visible {
            for (family, counter) in families.iter().zip([prompt, cached, generated]) {
                family.get_or_create(&[("key", name.to_string())]).inc_by(counter.get());
            }
        }
        let series = [
            ("xingserve_key_prompt_tokens", "Prompt tokens, cached or not"),
            ("xingserve_key_cached_tokens", "Prompt tokens found cached"),
            ("xingserve_key_generation_tokens", "Tokens generated"),
        ];
        for ((name, help), family) in series.into_iter().zip(families) {
            registry.register(name, help, family);
        }
    }
}
