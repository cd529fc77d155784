//! A tree of elements as a flat list.

use std::{collections::BTreeMap, mem};

use serde::Serialize;

use super::tables::STAND_IN;

/// Elements below this depth are left out, and their text is kept. A browser cannot lay out thousands of levels.
const MAX_DEPTH: usize = 64;

/// As JSON: a string, `[name, attributes]` or null.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Part {
    Text(String),
    Open(String, BTreeMap<String, String>),
    Close,
}

#[derive(Default)]
pub struct Parts {
    list: Vec<Part>,
    depth: usize,
}

impl Parts {
    pub fn open<'a>(
        &mut self,
        name: &str,
        attributes: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) {
        self.depth += 1;
        if self.depth <= MAX_DEPTH {
            let attributes =
                attributes.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
            self.list.push(Part::Open(name.to_owned(), attributes.collect()));
        }
    }

    pub fn close(&mut self) {
        self.list.extend((self.depth <= MAX_DEPTH).then_some(Part::Close));
        self.depth -= 1;
    }

    pub fn text(&mut self, text: &str) {
        let text = &*text.replace(STAND_IN, "|");
        match self.list.last_mut() {
            _ if text.is_empty() => {}
            Some(Part::Text(before)) => *before += text,
            _ => self.list.push(Part::Text(text.to_owned())),
        }
    }

    /// An element that holds only text.
    pub fn leaf<'a>(
        &mut self,
        name: &str,
        attributes: impl IntoIterator<Item = (&'a str, &'a str)>,
        text: &str,
    ) {
        self.open(name, attributes);
        self.text(text);
        self.close();
    }

    pub fn take_if_closed(&mut self) -> Option<Vec<Part>> {
        (self.depth == 0).then(|| mem::take(&mut self.list))
    }
}
