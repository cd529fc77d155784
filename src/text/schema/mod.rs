//! Converts a JSON Schema to a normal form, from which come both its grammar and the types that the
//! readers of calls give to bare values.
//!
//! llguidance supports only part of the standard, some of it loosely, and knows nothing of bare
//! strings. So `allOf`, `oneOf`, `not`, `if` and `$ref` are resolved here:
//!
//! - A [`ValuePlace`] is the list of subschemas that apply to one value, such as the root or a
//!   member.
//! - A [`Variant`] is one JSON type with plain conditions, such as "a string of at most 5
//!   characters".
//! - A value fits a place if it fits any of the place's variants.
//!
//! A place starts with six variants, one for each type, and each keyword narrows or splits them.
//! `{"type": "integer", "not": {"const": 0}}` leaves two: the integers below 0 and those above.
//! Members and items are places again, which are converted only when needed, so recursion is no
//! problem. [`SchemaWriter`] then writes the variants as a simple schema for llguidance.
//!
//! Under [`Rigor::Strict`], the grammar may leave out a value that fits, but never admits one that
//! does not.

mod automaton;
mod choices;
mod javascript;
mod keywords;
mod logic;
mod numbers;
mod objects;
pub mod pattern;
mod place;
mod references;
mod search;
mod state;
mod strings;
mod variant;
mod write;

pub use self::{
    numbers::MAX_DIVISOR,
    objects::Object,
    place::ValuePlace,
    state::{MAX_WORK, Rigor, Schema},
    strings::of_length,
    variant::{JsonType, SizeBounds, Variant},
    write::SchemaWriter,
};
