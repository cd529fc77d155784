//! One way in which a value can fit a schema: a type, and conditions that must all hold.

use std::{collections::HashSet, rc::Rc};

use serde_json::{Map, Value as Json};

use super::{
    numbers::Numbers,
    place::{Demand, FORBIDDEN, Relation, ValuePlace},
};

pub type Keywords = Map<String, Json>;

/// All values of the types null and boolean.
static WORDS: [Json; 3] = [Json::Null, Json::Bool(true), Json::Bool(false)];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum JsonType {
    #[default]
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl JsonType {
    pub const ALL: [Self; 6] =
        [Self::Null, Self::Boolean, Self::Number, Self::String, Self::Array, Self::Object];

    pub fn of(value: &Json) -> Self {
        match value {
            Json::Null => Self::Null,
            Json::Bool(_) => Self::Boolean,
            Json::Number(_) => Self::Number,
            Json::String(_) => Self::String,
            Json::Array(_) => Self::Array,
            Json::Object(_) => Self::Object,
        }
    }

    pub fn name(self) -> &'static str {
        ["null", "boolean", "number", "string", "array", "object"][self as usize]
    }
}

/// Why a variant is inexact, and may hold values that do not fit. Each has the message for the
/// client.
#[derive(Clone)]
pub enum Gap {
    /// A keyword could not be enforced.
    Unfollowed(Rc<str>),
    /// A keyword could not be negated. The variant holds the values that fail the keyword, but may
    /// also hold some that meet it. Other variants may describe some of the failing values exactly.
    Rest(Rc<str>),
}

/// Bounds on the count of characters, items or members.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SizeBounds {
    pub least: u64,
    pub most: Option<u64>,
}

impl SizeBounds {
    pub fn at_least(&mut self, least: u64) {
        self.least = self.least.max(least);
    }

    pub fn at_most(&mut self, most: u64) {
        self.most = Some(self.most.map_or(most, |known| known.min(most)));
    }

    pub fn contains(self, count: usize) -> bool {
        (self.least..=self.most.unwrap_or(u64::MAX)).contains(&(count as u64))
    }
}

#[derive(Clone, Default)]
pub struct Variant<'a> {
    pub kind: JsonType,
    /// The only allowed values, as from `enum` or `const`. Null and booleans always have such a
    /// list.
    pub listed: Option<Vec<&'a Json>>,
    pub size: SizeBounds,
    /// Regular expressions, each of which the whole of a string must match.
    pub patterns: Vec<Rc<str>>,
    pub(super) numbers: Numbers,
    /// The schemas whose `properties`, `items` and the like apply. `allOf` can stack several.
    pub(super) layers: Vec<&'a Keywords>,
    /// The schema of each `unevaluatedItems` or `unevaluatedProperties`, after the layers whose
    /// items or members are exempt from it.
    pub(super) unevaluated: Vec<(Vec<&'a Keywords>, &'a Json)>,
    pub(super) required: Vec<&'a str>,
    /// Demands on single members, and below on single items, which come from negations and
    /// dependencies.
    pub(super) members: Vec<(&'a str, Demand<'a>)>,
    pub(super) items: Vec<(usize, Demand<'a>)>,
    /// The demands of `propertyNames`.
    pub(super) keys: ValuePlace<'a>,
    pub(super) gap: Option<Gap>,
}

impl<'a> Variant<'a> {
    /// One variant for each JSON type, which together hold every value.
    pub(super) fn all() -> Vec<Self> {
        Vec::from(JsonType::ALL.map(|kind| {
            let words = Vec::from_iter(WORDS.iter().filter(|word| JsonType::of(word) == kind));
            Self { kind, listed: (!words.is_empty()).then_some(words), ..Self::default() }
        }))
    }

    pub(super) fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }

    /// The cost of copying the variant, in the units of the schema's limit on work.
    pub(super) fn weight(&self) -> usize {
        let listed = self.listed.as_ref().map_or(0, Vec::len);
        1 + (listed
            + self.required.len()
            + self.members.len()
            + self.layers.len()
            + self.patterns.len()
            + self.unevaluated.len())
            / 16
    }

    pub(super) fn is_contradictory(&self) -> bool {
        self.listed.as_ref().is_some_and(Vec::is_empty)
            || self.size.most.is_some_and(|most| most < self.size.least)
            || self.size.most.is_some_and(|most| most < self.required.len() as u64)
            || self.numbers.is_empty()
            || self
                .members
                .iter()
                .any(|(key, demand)| *demand == FORBIDDEN && self.required.contains(key))
    }

    /// Whether this variant, which was narrowed from `whole`, still holds all of it. Narrowing only
    /// adds conditions, so counting them is enough.
    pub(super) fn is_all_of(&self, whole: &Self) -> bool {
        let counts = |of: &Self| {
            let lists = [
                of.patterns.len(),
                of.layers.len(),
                of.unevaluated.len(),
                of.required.len(),
                of.members.len(),
                of.items.len(),
                of.keys.0.len(),
            ];
            (lists, of.listed.as_ref().map(Vec::len), of.size, of.gap.is_some())
        };
        counts(self) == counts(whole) && self.numbers == whole.numbers
    }

    /// Whether every value of the variant's type fits.
    pub fn is_whole_kind(&self) -> bool {
        let words = WORDS.iter().filter(|word| JsonType::of(word) == self.kind).count();
        self.listed.as_ref().is_none_or(|listed| listed.len() == words)
            && self.size == SizeBounds::default()
            && self.numbers == Numbers::default()
            && self.patterns.is_empty()
            && self.required.is_empty()
            && !self.describes_members()
            && self.members.is_empty()
            && self.items.is_empty()
            && self.keys.is_undeclared()
    }

    pub fn has_only_integers(&self) -> bool {
        let is_integer = |value: &&Json| value.as_f64().is_some_and(|value| value.fract() == 0.0);
        self.listed.as_ref().map_or(self.numbers.is_integer, |all| all.iter().all(is_integer))
    }

    pub(super) fn describes_members(&self) -> bool {
        !self.layers.is_empty() || self.unevaluated.iter().any(|(_, rest)| **rest != true)
    }

    /// Whether `value` is in the list of allowed values, or there is no such list.
    pub(super) fn lists(&self, value: &Json) -> bool {
        self.listed.as_ref().is_none_or(|listed| listed.iter().any(|own| are_equal(own, value)))
    }

    pub(super) fn has_size_of(&self, value: &Json) -> bool {
        match value {
            Json::String(text) => self.size.contains(text.chars().count()),
            Json::Array(items) => self.size.contains(items.len()),
            Json::Object(members) => self.size.contains(members.len()),
            _ => true,
        }
    }

    pub(super) fn require(&mut self, key: &'a str) {
        if !self.required.contains(&key) {
            self.required.push(key);
        }
    }

    pub(super) fn demand(&mut self, key: &'a str, demand: Demand<'a>) {
        if !self.members.contains(&(key, demand)) {
            self.members.push((key, demand));
        }
    }

    /// The keys that the schema mentions, in its order.
    pub(super) fn names(&self) -> Vec<&'a str> {
        let declared = self.layers.iter().flat_map(|layer| entries(layer, "properties"));
        let others = self.required.iter().copied().chain(self.members.iter().map(|(key, _)| *key));
        let mut seen = HashSet::new();
        declared
            .map(|(key, _)| key.as_str())
            .chain(others)
            .filter(|key| seen.insert(*key))
            .collect()
    }

    /// How many of the first items have demands of their own.
    pub(super) fn prefix_len(&self) -> usize {
        let layers = self.layers.iter().map(|layer| item_schemas(layer).0.len());
        layers.chain(self.items.iter().map(|(index, _)| index + 1)).max().unwrap_or(0)
    }

    pub(super) fn item(&self, index: usize) -> ValuePlace<'a> {
        let mut place = ValuePlace::default();
        for (prefix, rest) in self.layers.iter().map(|layer| item_schemas(layer)) {
            prefix
                .get(index)
                .or(rest)
                .into_iter()
                .for_each(|s| place.add(Demand(Relation::Fits, s)));
        }
        for (layers, rest) in &self.unevaluated {
            let mut exempt = layers.iter().map(|layer| item_schemas(layer));
            if !exempt.any(|(prefix, rest)| index < prefix.len() || rest.is_some()) {
                place.add(Demand(Relation::Fits, rest));
            }
        }
        self.items.iter().filter(|(own, _)| *own == index).for_each(|(_, more)| place.add(*more));
        place
    }
}

/// The entries of an object-valued keyword of `layer`, such as `properties`.
pub fn entries<'a>(
    layer: &'a Keywords,
    keyword: &str,
) -> impl Iterator<Item = (&'a String, &'a Json)> + use<'a> {
    layer.get(keyword).and_then(Json::as_object).into_iter().flatten()
}

/// The schemas of an array's first items, and the schema of the rest. Older drafts use `items` and
/// `additionalItems` for `prefixItems` and `items`.
pub fn item_schemas(schema: &Keywords) -> (&[Json], Option<&Json>) {
    match (schema.get("prefixItems"), schema.get("items")) {
        (_, Some(Json::Array(prefix))) => (prefix, schema.get("additionalItems")),
        (Some(Json::Array(prefix)), rest) => (prefix, rest),
        (_, rest) => (&[], rest),
    }
}

/// Equality as JSON Schema defines it, by which 1 equals 1.0.
pub fn are_equal(a: &Json, b: &Json) -> bool {
    match (a, b) {
        (Json::Number(a), Json::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Json::Array(a), Json::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b))
        }
        (Json::Object(a), Json::Object(b)) => {
            a.len() == b.len()
                && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| are_equal(a, b)))
        }
        _ => a == b,
    }
}
