//! The recursive core of the conversion: applies subschemas to a list of variants.
//!
//! `allOf` narrows the list by each subschema in turn, and `anyOf` joins the results of narrowing
//! it by each. A negation is pushed inwards by De Morgan's laws, through the flag `holds`. Listed
//! values and plain contradictions are tested here too, since that needs the variants of members
//! and items.

use std::{collections::HashSet, rc::Rc, slice};

use anyhow::{Result, bail, ensure};
use serde_json::Value as Json;

use super::{
    keywords::{Keyword, Variants, failing_members},
    place::{ANYTHING, Demand, FORBIDDEN, NOTHING, Relation, ValuePlace},
    references::References,
    state::{Rigor, Schema},
    variant::{JsonType, Variant, are_equal},
};

/// The grammar's parser tracks all variants at once, so one keyword may add only about this many.
const MAX_GROWTH: usize = 256;
pub const TOO_MANY: &str = "the schema has too many alternatives";
/// How many levels of required members to search for a contradiction.
const LOOKAHEAD: usize = 3;

impl<'a> Schema<'a> {
    pub fn fits(&self, value: &Json, place: &ValuePlace<'a>) -> Result<bool> {
        self.nested(|| {
            for variant in self.variants(place)?.iter() {
                if variant.lists(value) && self.admits(variant, value)? {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    /// The variants of `place`. Together they hold exactly the values that fit, unless one has a
    /// `gap`.
    pub(super) fn variants(&self, place: &ValuePlace<'a>) -> Result<Rc<[Variant<'a>]>> {
        if let Some(known) = self.variants.borrow().get(place) {
            self.spend(known.len())?;
            return Ok(Rc::clone(known));
        }
        let narrow = |variants, &demand| self.narrow(variants, demand);
        let found = Rc::from(place.0.iter().try_fold(Variant::all(), narrow)?);
        self.variants.borrow_mut().insert(place.clone(), Rc::clone(&found));
        Ok(found)
    }

    pub(super) fn fitting_values(&self, variant: &Variant<'a>) -> Result<Vec<&'a Json>> {
        let mut fitting = Vec::new();
        for &value in variant.listed.iter().flatten() {
            fitting.extend(self.admits(variant, value)?.then_some(value));
        }
        Ok(fitting)
    }

    /// Whether `value` meets all of a variant's conditions other than its list.
    fn admits(&self, variant: &Variant<'a>, value: &Json) -> Result<bool> {
        self.spend(1)?;
        let mut admits = JsonType::of(value) == variant.kind && variant.has_size_of(value);
        match value {
            _ if !admits => {}
            Json::Number(number) => admits = variant.numbers.contains(number),
            Json::String(text) => {
                admits =
                    variant.patterns.iter().all(|pattern| self.patterns.matches(pattern, text));
            }
            Json::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    admits = admits && self.fits(item, &variant.item(index))?;
                }
            }
            Json::Object(members) => {
                admits = variant.required.iter().all(|&key| members.contains_key(key));
                for (key, member) in members {
                    admits = admits && self.fits(member, &self.member(variant, key)?)?;
                }
            }
            Json::Null | Json::Bool(_) => {}
        }
        if admits {
            self.allow_gap(variant.gap.as_ref())?;
        }
        Ok(admits)
    }

    /// Whether it can be shown, within `lookahead` levels of required members, that no value fits.
    pub(super) fn is_impossible(&self, variant: &Variant<'a>, lookahead: usize) -> Result<bool> {
        if variant.listed.is_some() {
            // After an error, the variant is not known to be impossible.
            return Ok(self.fitting_values(variant).is_ok_and(|values| values.is_empty()));
        }
        let needed = match variant.kind {
            JsonType::String => return Ok(self.has_no_string(variant)? == Some(true)),
            _ if lookahead == 0 => Vec::new(),
            JsonType::Array => Vec::from_iter((variant.size.least > 0).then(|| variant.item(0))),
            _ => variant
                .required
                .iter()
                .map(|key| self.member(variant, key))
                .collect::<Result<_>>()?,
        };
        // Under `Rigor::Forgiving`, `choices` skips the keywords that make a single schema
        // contradict itself. So such a schema does not make this variant impossible.
        let is_forgiven = |place: &&ValuePlace| {
            self.rigor == Rigor::Forgiving
                && matches!(place.0[..], [Demand(Relation::Fits, Json::Object(_))])
        };
        for place in needed.iter().filter(|place| !is_forgiven(place)) {
            if self.nested(|| self.are_impossible(&self.variants(place)?, lookahead - 1))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn are_impossible(&self, variants: &[Variant<'a>], lookahead: usize) -> Result<bool> {
        for variant in variants {
            if !self.is_impossible(variant, lookahead)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The place of the member `key` of an object variant.
    pub(super) fn member(&self, variant: &Variant<'a>, key: &str) -> Result<ValuePlace<'a>> {
        self.spend(variant.weight())?;
        if !variant.keys.is_undeclared() && !self.fits(&key.into(), &variant.keys)? {
            return Ok(ValuePlace::of(&NOTHING));
        }
        let matches = |pattern: &Rc<str>| self.patterns.matches(pattern, key);
        let mut place = self.place_of_key(variant, Some(key), matches);
        variant
            .members
            .iter()
            .filter(|(own, _)| *own == key)
            .for_each(|(_, more)| place.add(*more));
        Ok(place)
    }

    /// The part of `variants` that meets a demand.
    fn narrow(&self, variants: Variants<'a>, demand: Demand<'a>) -> Result<Variants<'a>> {
        match demand {
            Demand(Relation::Equals, value) => self.among(variants, slice::from_ref(value)),
            Demand(relation, schema) => self.apply(variants, schema, relation == Relation::Fits),
        }
    }

    /// The fallback for a schema that no value fits. It applies the keywords in order, and skips
    /// each one other than `not` that would leave no variant.
    pub(super) fn without_contradictions(&self, schema: &'a Json) -> Result<Variants<'a>> {
        let Json::Object(keywords) = schema else { return Ok(Vec::new()) };
        Keyword::all(keywords, true).try_fold(Variant::all(), |variants, keyword| {
            let left = self.follow(variants.clone(), keyword)?;
            Ok(if left.is_empty() && keyword.name != "not" { variants } else { left })
        })
    }

    /// The part of `variants` that fits `schema` if `holds`, and otherwise the part that does not.
    fn apply(&self, variants: Variants<'a>, schema: &'a Json, holds: bool) -> Result<Variants<'a>> {
        let keywords = match schema {
            _ if variants.is_empty() || !holds && !self.may_negate() => return Ok(variants),
            Json::Object(keywords) => Keyword::all(keywords, holds),
            Json::Bool(all) => return Ok(if *all == holds { variants } else { Vec::new() }),
            _ if self.rigor == Rigor::Forgiving => return self.apply(variants, &ANYTHING, holds),
            _ => bail!("a schema must be an object or a boolean"),
        };
        self.nested(|| {
            if holds {
                let follow_all = |all| {
                    keywords.clone().try_fold(all, |left, keyword| self.follow(left, keyword))
                };
                return with_unevaluated(variants, schema, follow_all);
            }
            // This is a negation. Listed values are simply tested one by one. Any other value fails
            // the schema by failing at least one of its keywords.
            let (mut listed, open): (Vec<_>, _) =
                variants.into_iter().partition(|v| v.listed.is_some());
            for variant in &mut listed {
                let mut failing = Vec::new();
                for value in variant.listed.take().into_iter().flatten() {
                    failing.extend((!self.fits(value, &ValuePlace::of(schema))?).then_some(value));
                }
                variant.listed = Some(failing);
            }
            listed.retain(|variant| !variant.is_contradictory());
            listed
                .extend(self.either(&open, keywords, |open, keyword| self.follow(open, keyword))?);
            Ok(listed)
        })
    }

    /// Narrows `variants` by each of the alternatives in `ways`, such as the options of an `anyOf`,
    /// and returns the union. If one alternative leaves a variant unchanged, the others can add
    /// nothing to it.
    fn either<T>(
        &self,
        variants: &[Variant<'a>],
        ways: impl IntoIterator<Item = T, IntoIter: Clone>,
        narrow: impl Fn(Variants<'a>, T) -> Result<Variants<'a>>,
    ) -> Result<Variants<'a>> {
        let (mut all, mut widest, ways) = (Vec::new(), 0, ways.into_iter());
        for variant in variants {
            let start = all.len();
            for way in ways.clone() {
                self.spend(variant.weight())?;
                let left = narrow(vec![variant.clone()], way)?;
                if left.iter().any(|part| part.is_all_of(variant)) {
                    all.truncate(start);
                    all.push(variant.clone());
                    break;
                }
                all.extend(left);
            }
            widest = widest.max(all.len() - start);
            let most = MAX_GROWTH + variants.len() + JsonType::ALL.len() * widest;
            ensure!(all.len() <= most, TOO_MANY);
        }
        Ok(all)
    }

    /// Negation can be costly. Unless the rigor is strict, it is skipped once half of the work is
    /// spent.
    fn may_negate(&self) -> bool {
        self.rigor == Rigor::Strict || self.work() < self.max_work / 2
    }

    /// Narrows `variants` by one keyword. Where the rigor allows, a keyword that gives an error is
    /// ignored.
    fn follow(&self, variants: Variants<'a>, keyword: Keyword<'a>) -> Result<Variants<'a>> {
        self.spend(variants.iter().map(Variant::weight).sum())?;
        let is_optional = self.rigor == Rigor::Forgiving
            || self.rigor == Rigor::Loose && ["not", "if"].contains(&keyword.name);
        let before = is_optional.then(|| variants.clone());
        let mut left = match (self.combine(variants, keyword), before) {
            (Err(_), Some(before)) => before.into_iter().flat_map(|v| keyword.met_by(v)).collect(),
            (left, _) => left?,
        };
        left.retain(|variant| !variant.is_contradictory());
        self.spend(0).map(|()| left)
    }

    /// Resolves the keywords that combine schemas, and hands the others on, one variant at a time.
    fn combine(&self, variants: Variants<'a>, keyword: Keyword<'a>) -> Result<Variants<'a>> {
        let Keyword { name, value, siblings, holds } = keyword;
        let apply = |variants, schema| self.apply(variants, schema, holds);
        match (name, holds) {
            ("$ref", _) => {
                let references = self.references.get_or_init(|| References::new(self.root));
                apply(variants, references.target(siblings, keyword.text()?)?)
            }
            ("not", _) => self.apply(variants, value, !holds),
            ("allOf", true) | ("anyOf", false) => keyword.list()?.iter().try_fold(variants, apply),
            ("anyOf", true) | ("allOf", false) => self.either(&variants, keyword.list()?, apply),
            ("oneOf", true) => match self.exactly_one(&variants, keyword.list()?) {
                Err(_) if self.rigor != Rigor::Strict => {
                    self.either(&variants, keyword.list()?, apply)
                }
                left => left,
            },
            ("oneOf", false) => {
                let options = keyword.list()?;
                let pairs = (0..options.len()).flat_map(|a| (0..a).map(move |b| [a, b]));
                let mut left = self.either(&variants, pairs, |variants, [a, b]| {
                    self.apply(self.apply(variants, &options[a], true)?, &options[b], true)
                })?;
                left.extend(options.iter().try_fold(variants, apply)?);
                Ok(left)
            }
            ("if", _) => {
                self.either(&variants, [(true, "then"), (false, "else")], |all, (is, next)| {
                    apply(self.apply(all, value, is)?, siblings.get(next).unwrap_or(&ANYTHING))
                })
            }
            ("const", true) => self.among(variants, slice::from_ref(value)),
            ("enum", true) => self.among(variants, keyword.list()?),
            _ => {
                let (mut left, most) = (Vec::new(), variants.len() + MAX_GROWTH);
                for variant in variants {
                    left.extend(match keyword.kind() {
                        Some(kind) if kind != variant.kind => keyword.met_by(variant),
                        _ if keyword.is_about_members() => {
                            self.restrict_members(variant, keyword)?
                        }
                        _ => self.restrict(variant, keyword)?,
                    });
                    ensure!(left.len() <= most, TOO_MANY);
                }
                Ok(left)
            }
        }
    }

    /// Like `restrict`, for the keywords about an object's members, some of which need to recurse.
    fn restrict_members(&self, variant: Variant<'a>, keyword: Keyword<'a>) -> Result<Variants<'a>> {
        match (keyword.name, keyword.holds) {
            ("dependencies" | "dependentRequired" | "dependentSchemas", true) => {
                self.dependencies(variant, keyword)
            }
            (_, true) => self.restrict(variant, keyword),
            ("additionalProperties", false) if keyword.value == true => Ok(Vec::new()),
            (_, false) => {
                let mut ways = failing_members(&variant, keyword)?;
                self.spend(ways.len() * variant.weight())?;
                // Dropping dead ends early keeps a series of negations from multiplying them.
                ways.retain(|way| !self.is_impossible(way, 1).unwrap_or(false));
                Ok(ways
                    .iter()
                    .find(|way| way.is_all_of(&variant))
                    .cloned()
                    .map_or(ways, |all| vec![all]))
            }
        }
    }

    /// Splits a variant on each key that the keyword names: the key is absent, or it is present
    /// along with whatever depends on it.
    fn dependencies(&self, variant: Variant<'a>, keyword: Keyword<'a>) -> Result<Variants<'a>> {
        keyword.map()?.iter().try_fold(vec![variant], |variants, (key, then)| {
            self.either(&variants, [false, true], |mut variants, is_present| {
                let others = then.as_array().map(|keys| keyword.texts(keys)).transpose()?;
                for variant in &mut variants {
                    if is_present {
                        variant.require(key);
                        others.iter().flatten().for_each(|other| variant.require(other));
                    } else {
                        variant.demand(key, FORBIDDEN);
                    }
                }
                let schema = if is_present && others.is_none() { then } else { &ANYTHING };
                self.apply(variants, schema, true)
            })
        })
    }

    /// `oneOf`: the values that fit one option and fail all others. Options mostly exclude each
    /// other anyway, so another is negated only if the two may overlap.
    fn exactly_one(&self, variants: &[Variant<'a>], options: &'a [Json]) -> Result<Variants<'a>> {
        if are_distinct_strings(options) {
            return self
                .either(variants, options, |variants, option| self.apply(variants, option, true));
        }
        self.either(variants, options.iter().enumerate(), |variants, (index, option)| {
            let mut left = self.apply(variants, option, true)?;
            let others = options[..index].iter().chain(&options[index + 1..]);
            for other in others.take_while(|_| self.may_negate()) {
                for variant in std::mem::take(&mut left) {
                    let shared = self.apply(vec![variant.clone()], other, true)?;
                    if self.are_impossible(&shared, LOOKAHEAD)? {
                        left.push(variant);
                    } else {
                        left.extend(self.apply(vec![variant], other, false)?);
                    }
                }
            }
            Ok(left)
        })
    }

    /// Narrows `variants` to the `values` of an `enum` or a `const`.
    fn among(&self, mut variants: Variants<'a>, values: &'a [Json]) -> Result<Variants<'a>> {
        for variant in &mut variants {
            self.spend(variant.weight() * values.len())?;
            variant.listed = Some(match &variant.listed {
                Some(listed) => {
                    let is_left = |own: &&Json| values.iter().any(|value| are_equal(own, value));
                    listed.iter().copied().filter(is_left).collect()
                }
                None => values.iter().filter(|value| JsonType::of(value) == variant.kind).collect(),
            });
        }
        variants.retain(|variant| !variant.is_contradictory());
        Ok(variants)
    }
}

/// Narrows `variants` by `follow_all`, and then by the `unevaluatedItems` and
/// `unevaluatedProperties` of `schema`. Those see only the layers that this schema adds, so the
/// earlier ones are set aside meanwhile.
fn with_unevaluated<'a>(
    variants: Variants<'a>,
    schema: &'a Json,
    follow_all: impl Fn(Variants<'a>) -> Result<Variants<'a>>,
) -> Result<Variants<'a>> {
    let [items, members] = ["unevaluatedItems", "unevaluatedProperties"].map(|key| schema.get(key));
    if items.or(members).is_none() {
        return follow_all(variants);
    }
    let mut all = Vec::new();
    for mut variant in variants {
        let rest = match variant.kind {
            JsonType::Array => items,
            JsonType::Object => members,
            _ => None,
        };
        let earlier = std::mem::take(&mut variant.layers);
        let known = variant.unevaluated.len();
        for mut part in follow_all(vec![variant])? {
            // An inner schema with the same keyword has evaluated all that its layers left.
            let rest = rest.filter(|_| part.unevaluated.len() == known);
            part.unevaluated.extend(rest.map(|rest| (part.layers.clone(), rest)));
            part.layers.splice(..0, earlier.iter().copied());
            all.push(part);
        }
    }
    Ok(all)
}

/// Whether each option is a different constant string. Schemas use such a `oneOf` to give titles to
/// the values of an enum, and comparing thousands of them in pairs would be too slow.
fn are_distinct_strings(options: &[Json]) -> bool {
    let texts = options.iter().filter_map(|option| option["const"].as_str());
    HashSet::<&str>::from_iter(texts).len() == options.len()
}
