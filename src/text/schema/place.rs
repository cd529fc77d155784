//! The demands that a schema makes on one value: subschemas that it must fit or fail, and constants
//! that it must equal.

use std::{
    hash::{Hash, Hasher},
    ptr,
};

use serde_json::Value as Json;

const MAX_EXCERPT_CHARS: usize = 200;

pub static ANYTHING: Json = Json::Bool(true);
pub static NOTHING: Json = Json::Bool(false);
/// The demand that no value meets. On a member, it means that the key must be absent.
pub static FORBIDDEN: Demand = Demand(Relation::Fits, &NOTHING);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Relation {
    Fits,
    Fails,
    Equals,
}

/// One demand on a value. Demands are compared by address, so two are equal if they come from the
/// same spot in the schema.
#[derive(Clone, Copy)]
pub struct Demand<'a>(pub Relation, pub &'a Json);

impl PartialEq for Demand<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 && ptr::eq(self.1, other.1)
    }
}

impl Eq for Demand<'_> {}

impl Hash for Demand<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0, ptr::from_ref(self.1)).hash(state);
    }
}

/// All the demands on one value. A schema has finitely many places, however it recurses.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct ValuePlace<'a>(pub(super) Vec<Demand<'a>>);

impl<'a> ValuePlace<'a> {
    pub(super) fn of(schema: &'a Json) -> Self {
        let mut place = Self::default();
        place.add(Demand(Relation::Fits, schema));
        place
    }

    pub(super) fn add(&mut self, demand: Demand<'a>) {
        let is_void = demand.0 == Relation::Fits && demand.1 == true;
        if !is_void && !self.0.contains(&demand) {
            self.0.push(demand);
        }
    }

    /// Whether the schema says nothing about this value.
    pub fn is_undeclared(&self) -> bool {
        self.0.is_empty()
    }

    /// The error for a place at which no value fits.
    pub fn explain_contradiction(&self) -> String {
        let schemas = Vec::from_iter(self.0.iter().map(|demand| demand.1.to_string()));
        let excerpt = String::from_iter(schemas.join(" and ").chars().take(MAX_EXCERPT_CHARS));
        format!("no value that can be written fits {excerpt}")
    }
}
