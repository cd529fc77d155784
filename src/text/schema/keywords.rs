//! What a single keyword does to a variant, both where the value must meet it and where, under a
//! negation, it must fail it. Nothing here recurses into subschemas; `logic` does that.

use std::{rc::Rc, slice};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::{
    numbers::Side,
    pattern::ANY_TEXT,
    place::{Demand, FORBIDDEN, Relation, ValuePlace},
    search,
    state::Schema,
    strings,
    variant::{Gap, JsonType, Keywords, Variant, entries, item_schemas},
};

pub type Variants<'a> = Vec<Variant<'a>>;

/// One keyword of a schema, and whether a value is to meet it or to fail it.
#[derive(Clone, Copy)]
pub struct Keyword<'a> {
    pub name: &'a str,
    pub value: &'a Json,
    pub siblings: &'a Keywords,
    pub holds: bool,
}

impl<'a> Keyword<'a> {
    /// The keywords of a schema. `type` comes first, since it leaves fewer variants for the others.
    pub fn all(siblings: &'a Keywords, holds: bool) -> impl Iterator<Item = Self> + Clone {
        let others = siblings.iter().filter(|(name, _)| *name != "type");
        let all = siblings.get_key_value("type").into_iter().chain(others);
        all.map(move |(name, value)| Self { name, value, siblings, holds })
    }

    /// The one type that the keyword constrains, if there is one. Values of other types always meet
    /// it.
    pub fn kind(self) -> Option<JsonType> {
        Some(match self.name {
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => {
                JsonType::Number
            }
            "minLength" | "maxLength" | "pattern" | "format" => JsonType::String,
            "items" | "prefixItems" | "minItems" | "maxItems" | "uniqueItems" | "contains"
            | "unevaluatedItems" => JsonType::Array,
            "properties"
            | "patternProperties"
            | "additionalProperties"
            | "required"
            | "minProperties"
            | "maxProperties"
            | "propertyNames"
            | "dependencies"
            | "dependentRequired"
            | "dependentSchemas"
            | "unevaluatedProperties" => JsonType::Object,
            _ => return None,
        })
    }

    /// Whether the keyword says which members an object has, or what they are.
    pub fn is_about_members(self) -> bool {
        self.kind() == Some(JsonType::Object)
            && !["minProperties", "maxProperties", "unevaluatedProperties"].contains(&self.name)
    }

    /// Whether every array meets this `uniqueItems` or `contains`, given its siblings.
    fn binds_nothing(self) -> bool {
        let count = |name| self.siblings.get(name).and_then(Json::as_f64);
        if self.name == "contains" {
            return count("minContains") == Some(0.0) && count("maxContains").is_none();
        }
        self.value == false || count("maxItems").is_some_and(|most| most <= 1.0)
    }

    fn expected(self, what: &str) -> String {
        format!("{} must be {what}", self.name)
    }

    pub fn list(self) -> Result<&'a [Json]> {
        Ok(self.value.as_array().with_context(|| self.expected("an array"))?)
    }

    pub fn map(self) -> Result<&'a Keywords> {
        self.value.as_object().with_context(|| self.expected("an object"))
    }

    pub fn text(self) -> Result<&'a str> {
        self.value.as_str().with_context(|| self.expected("a string"))
    }

    pub fn texts(self, list: &'a [Json]) -> Result<Vec<&'a str>> {
        let texts: Option<_> = list.iter().map(Json::as_str).collect();
        texts.with_context(|| self.expected("an array of strings"))
    }

    /// The variant, marked as inexact because this keyword cannot be enforced.
    fn unfollowed(self, variant: &Variant<'a>) -> Variant<'a> {
        let name = self.name;
        variant.with(|variant| {
            if !self.holds {
                let cause = format!("{name} cannot be followed within not, oneOf or if");
                variant.gap = Some(Gap::Rest(cause.into()));
            } else if variant.gap.is_none() {
                variant.gap = Some(Gap::Unfollowed(format!("{name} cannot be followed").into()));
            }
        })
    }

    /// For a variant whose values all meet the keyword: the variant itself, or nothing under a
    /// negation.
    pub fn met_by(self, variant: Variant<'a>) -> Variants<'a> {
        Vec::from_iter(self.holds.then_some(variant))
    }
}

impl<'a> Schema<'a> {
    /// Narrows a variant by a keyword that applies to its type. `logic` handles the cases that
    /// recurse: a `const` or `enum` that is not negated, dependencies, and negated keywords about
    /// members.
    pub(super) fn restrict(
        &self,
        mut variant: Variant<'a>,
        keyword: Keyword<'a>,
    ) -> Result<Variants<'a>> {
        let Keyword { name, value, siblings, holds } = keyword;
        match name {
            "type" => return typed(variant, keyword),
            "const" | "enum" => {
                let values = if name == "enum" { keyword.list()? } else { slice::from_ref(value) };
                // The regex for other strings spells out each prefix of these.
                let lengths = values.iter().filter_map(Json::as_str).map(str::len);
                self.spend(lengths.map(|length| length * length / 16).sum())?;
                return Ok(other_than(variant, values, keyword));
            }
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                let is_lower = name.ends_with("inimum");
                // In draft 4, a boolean makes the plain bound exclusive.
                let plain = siblings.get(if is_lower { "minimum" } else { "maximum" });
                let bound = match (value, plain) {
                    (Json::Number(bound), _) | (Json::Bool(true), Some(Json::Number(bound))) => {
                        bound
                    }
                    (Json::Bool(_), _) => return Ok(keyword.met_by(variant)),
                    _ => bail!(keyword.expected("a number")),
                };
                let side = if is_lower == holds { Side::Lower } else { Side::Upper };
                variant.numbers.bound(side, bound, name.starts_with("exclusive") == holds);
            }
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties"
            | "maxProperties" => {
                let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
                let count = count.with_context(|| keyword.expected("a count"))? as u64;
                match (name.starts_with("min"), holds) {
                    (true, true) => variant.size.at_least(count),
                    (false, true) => variant.size.at_most(count),
                    (true, false) if count == 0 => return Ok(Vec::new()),
                    (true, false) => variant.size.at_most(count - 1),
                    (false, false) => variant.size.at_least(count.saturating_add(1)),
                }
            }
            "multipleOf" if holds => {
                let step = value.as_number().filter(|step| step.as_f64() > Some(0.0));
                variant.numbers.step_by(step.with_context(|| keyword.expected("above zero"))?);
            }
            "pattern" => match self.patterns.search(keyword.text()?, holds) {
                Ok(patterns) => variant.patterns.extend(patterns.iter().cloned()),
                Err(cause) => {
                    self.spend(keyword.text()?.len())?;
                    ensure!(!search::is_malformed(keyword.text()?), "{cause}");
                    if holds {
                        variant.gap.get_or_insert(Gap::Unfollowed(cause));
                    } else {
                        variant = keyword.unfollowed(&variant);
                    }
                }
            },
            "format" => match strings::format(keyword.text()?) {
                Some((pattern, most)) if holds => {
                    variant.patterns.push(pattern.into());
                    most.into_iter().for_each(|most| variant.size.at_most(most));
                }
                // An unknown format is only an annotation.
                None => return Ok(keyword.met_by(variant)),
                _ => variant = keyword.unfollowed(&variant),
            },
            "uniqueItems" | "contains" if keyword.binds_nothing() => {
                return Ok(keyword.met_by(variant));
            }
            // Where they hold, `logic` applies these after all their siblings.
            "unevaluatedItems" | "unevaluatedProperties" if holds || value == true => {
                return Ok(keyword.met_by(variant));
            }
            "items" | "prefixItems" => return items(variant, keyword),
            "multipleOf"
            | "uniqueItems"
            | "contains"
            | "unevaluatedItems"
            | "unevaluatedProperties"
            | "$dynamicRef"
            | "$recursiveRef" => {
                variant = keyword.unfollowed(&variant);
            }
            "required" => {
                self.spend(keyword.list()?.len().pow(2) / 256)?;
                keyword.texts(keyword.list()?)?.into_iter().for_each(|key| variant.require(key));
            }
            "propertyNames" => variant.keys.add(Demand(Relation::Fits, keyword.value)),
            "properties" => add_layer(&mut variant, keyword.map().map(|_| keyword.siblings)?),
            "additionalProperties" => add_layer(&mut variant, keyword.siblings),
            "patternProperties" => {
                add_layer(&mut variant, keyword.siblings);
                for cause in
                    keyword.map()?.keys().filter_map(|key| self.patterns.search_as_one(key).err())
                {
                    variant.gap.get_or_insert(Gap::Unfollowed(cause));
                }
            }
            _ => return Ok(keyword.met_by(variant)),
        }
        Ok(vec![variant])
    }

    /// The demands on a member, from `properties`, `patternProperties` and `additionalProperties`.
    /// `key` is `None` for an unnamed member, and `matches` says which patterns its key matches.
    pub(super) fn place_of_key(
        &self,
        variant: &Variant<'a>,
        key: Option<&str>,
        matches: impl Fn(&Rc<str>) -> bool,
    ) -> ValuePlace<'a> {
        let mut place = ValuePlace::default();
        let schemas_in = |layer: &&'a Keywords| {
            let declared = key.and_then(|key| layer.get("properties")?.get(key));
            let patterned = self.patterned(layer).filter(|(pattern, _)| matches(pattern));
            let mut own =
                Vec::from_iter(declared.into_iter().chain(patterned.map(|(_, schema)| schema)));
            own.extend(layer.get("additionalProperties").filter(|_| own.is_empty()));
            own
        };
        let unevaluated = variant.unevaluated.iter().filter_map(|(layers, rest)| {
            layers.iter().all(|layer| schemas_in(layer).is_empty()).then_some(*rest)
        });
        for schema in variant.layers.iter().flat_map(schemas_in).chain(unevaluated) {
            place.add(Demand(Relation::Fits, schema));
        }
        place
    }

    /// The `patternProperties` of a layer. An unsupported pattern has already marked the variant as
    /// inexact, and here matches any key.
    pub(super) fn patterned(
        &self,
        layer: &'a Keywords,
    ) -> impl Iterator<Item = (Rc<str>, &'a Json)> {
        entries(layer, "patternProperties").map(|(regex, schema)| {
            (self.patterns.search_as_one(regex).unwrap_or_else(|_| ANY_TEXT.into()), schema)
        })
    }
}

/// The ways in which an object can fail a keyword about its members. Some may be impossible.
pub fn failing_members<'a>(variant: &Variant<'a>, keyword: Keyword<'a>) -> Result<Variants<'a>> {
    let failing = |key: &'a str, schema: &'a Json| {
        variant.with(|variant| {
            variant.require(key);
            variant.demand(key, Demand(Relation::Fails, schema));
        })
    };
    Ok(match keyword.name {
        "required" => {
            let keys = keyword.texts(keyword.list()?)?.into_iter();
            keys.map(|key| variant.with(|variant| variant.demand(key, FORBIDDEN))).collect()
        }
        "properties" => keyword.map()?.iter().map(|(key, schema)| failing(key, schema)).collect(),
        "additionalProperties" if !keyword.siblings.contains_key("patternProperties") => {
            let declared = keyword.siblings.get("properties").unwrap_or_default();
            let keys = variant.names().into_iter().filter(|key| declared.get(key).is_none());
            keys.map(|key| failing(key, keyword.value))
                .chain([keyword.unfollowed(variant)])
                .collect()
        }
        _ => vec![keyword.unfollowed(variant)],
    })
}

fn add_layer<'a>(variant: &mut Variant<'a>, layer: &'a Keywords) {
    if !variant.layers.iter().any(|known| std::ptr::eq(*known, layer)) {
        variant.layers.push(layer);
    }
}

fn typed<'a>(mut variant: Variant<'a>, keyword: Keyword<'a>) -> Result<Variants<'a>> {
    let names = keyword.value.as_array().map_or(slice::from_ref(keyword.value), Vec::as_slice);
    let (mut has_kind, mut has_integers) = (false, false);
    for name in names {
        let name =
            name.as_str().with_context(|| keyword.expected("a string or an array of them"))?;
        // Gemini's clients write types in capitals.
        match JsonType::ALL.into_iter().find(|kind| name.eq_ignore_ascii_case(kind.name())) {
            Some(kind) => has_kind |= kind == variant.kind,
            None if name.eq_ignore_ascii_case("integer") => has_integers = true,
            None => bail!("there is no type {name}"),
        }
    }
    // OpenAPI 3.0 has no type for null, and spells it as a nullable type that lists only null.
    let sibling = |name| keyword.siblings.get(name).unwrap_or_default();
    has_kind |= variant.kind == JsonType::Null
        && sibling("nullable") == true
        && sibling("enum").as_array().is_some_and(|listed| listed == &[Json::Null]);
    if has_kind || !has_integers || variant.kind != JsonType::Number {
        return Ok(Vec::from_iter((has_kind == keyword.holds).then_some(variant)));
    }
    if !keyword.holds {
        return Ok(Vec::from_iter(
            (!variant.numbers.is_integer).then(|| keyword.unfollowed(&variant)),
        ));
    }
    variant.numbers.is_integer = true;
    Ok(vec![variant])
}

/// Narrows a variant by a negated `const` or `enum`.
fn other_than<'a>(variant: Variant<'a>, values: &'a [Json], keyword: Keyword<'a>) -> Variants<'a> {
    let values = Vec::from_iter(values.iter().filter(|value| JsonType::of(value) == variant.kind));
    match variant.kind {
        _ if values.is_empty() => vec![variant],
        JsonType::String => {
            let pattern = strings::other_than(values.iter().filter_map(|value| value.as_str()));
            vec![variant.with(|variant| variant.patterns.push(pattern.into()))]
        }
        JsonType::Number => {
            let ranges =
                variant.numbers.around(values.iter().filter_map(|value| value.as_number()));
            ranges
                .into_iter()
                .map(|range| variant.with(|variant| variant.numbers = range))
                .collect()
        }
        _ => vec![keyword.unfollowed(&variant)],
    }
}

fn items<'a>(mut variant: Variant<'a>, keyword: Keyword<'a>) -> Result<Variants<'a>> {
    if keyword.name == "prefixItems" {
        keyword.list()?;
    }
    if keyword.holds {
        add_layer(&mut variant, keyword.siblings);
        return Ok(vec![variant]);
    }
    let (prefix, rest) = item_schemas(keyword.siblings);
    let failing = |(index, schema)| {
        variant.with(|variant| {
            variant.size.at_least(index as u64 + 1);
            variant.items.push((index, Demand(Relation::Fails, schema)));
        })
    };
    let ways = prefix.iter().chain(rest).enumerate().map(failing);
    Ok(ways.chain(rest.map(|_| keyword.unfollowed(&variant))).collect())
}
