//! Turns an object variant into the ordered list of members that a grammar has the model write.

use std::{collections::HashSet, rc::Rc};

use anyhow::{Result, ensure};
use serde_json::Value as Json;

use super::{
    place::{Demand, NOTHING, Relation, ValuePlace},
    state::{Rigor, Schema},
    strings::of_length,
    variant::{JsonType, SizeBounds, Variant},
};

/// `minProperties` and `maxProperties` are enforced by enumerating which optional members are
/// present. This limits the count of combinations.
const MAX_SELECTIONS: usize = 256;
/// llguidance recurses once for each member of an object, and takes quadratic time.
const MAX_MEMBERS: usize = 4096;
/// The regex for a pattern and a length together grows with the length. If it is too large, a strict
/// schema's keys are held to this length.
const MAX_KEY_CHARS: u64 = 32;

#[derive(Clone)]
pub struct Member<'a> {
    pub key: &'a str,
    pub place: ValuePlace<'a>,
    pub is_required: bool,
}

#[derive(Clone, Default)]
pub struct Object<'a> {
    /// In the schema's order.
    pub named: Vec<Member<'a>>,
    /// Members with other keys: those that match a pattern, and then all the rest.
    pub patterned: Vec<(Rc<str>, ValuePlace<'a>)>,
    pub rest: Option<ValuePlace<'a>>,
    /// Bounds on the count of members that are not `named`.
    pub others: SizeBounds,
}

impl<'a> Schema<'a> {
    /// The objects that may be a call's arguments. Unlike in JSON Schema, arguments with
    /// `properties` have no other members unless `additionalProperties` allows them.
    pub fn arguments(&self) -> Result<Vec<Object<'a>>> {
        let mut all = Vec::new();
        for variant in
            self.choices(&self.root())?.iter().filter(|variant| variant.kind == JsonType::Object)
        {
            let has = |keyword| variant.layers.iter().any(|layer| layer.contains_key(keyword));
            let is_closed =
                has("properties") && !has("additionalProperties") || self.root.is_null();
            all.extend(self.objects(variant, is_closed)?);
        }
        Ok(all)
    }

    /// The places that may apply to the member `key` of `object`. With no key, those of any unnamed
    /// member.
    pub fn places(&self, object: &Object<'a>, key: Option<&str>) -> Vec<ValuePlace<'a>> {
        if let Some(member) = object.named.iter().find(|member| Some(member.key) == key) {
            return vec![member.place.clone()];
        }
        let matches = |pattern| key.is_none_or(|key| self.patterns.matches(pattern, key));
        let patterned = object.patterned.iter().filter(|(pattern, _)| matches(pattern));
        let mut places = Vec::from_iter(patterned.map(|(_, place)| place.clone()));
        places.extend(object.rest.clone().filter(|_| key.is_none() || places.is_empty()));
        places
    }

    /// The objects that together make up `variant`. If it `is_closed`, keys that it neither names
    /// nor has a pattern for are forbidden.
    pub(super) fn objects(
        &self,
        variant: &Variant<'a>,
        is_closed: bool,
    ) -> Result<Vec<Object<'a>>> {
        if let Some(listed) = &variant.listed {
            let member = |(key, value): (&'a String, _)| Member {
                key,
                place: ValuePlace(vec![Demand(Relation::Equals, value)]),
                is_required: true,
            };
            let named =
                |value: &&'a Json| value.as_object().into_iter().flatten().map(member).collect();
            return Ok(listed
                .iter()
                .map(|value| Object { named: named(value), ..Object::default() })
                .collect());
        }
        let mut object = Object::default();
        for (pattern, _) in variant.layers.iter().flat_map(|layer| self.patterned(layer)) {
            if object.patterned.iter().all(|(known, _)| *known != pattern) {
                let place = self.place_of_key(variant, None, |other| *other == pattern);
                object.patterned.push((pattern, place));
            }
        }
        let mut rest = self.place_of_key(variant, None, |_| false);
        if self.may_overlap(&object.patterned)? {
            self.leave_out("patternProperties that overlap cannot be followed")?;
            (object.patterned, rest) = Default::default();
        }
        object.rest = (!is_closed && !self.variants(&rest)?.is_empty()).then_some(rest);
        let mut names = variant.names();
        self.limit_keys(&variant.keys, &mut object, &mut names)?;
        ensure!(names.len() <= MAX_MEMBERS, "an object has over {MAX_MEMBERS} properties");
        let required = HashSet::<&str>::from_iter(variant.required.iter().copied());
        for key in names {
            let (place, is_required) = (self.member(variant, key)?, required.contains(key));
            object.named.push(Member { key, place, is_required });
        }
        self.counted(object, variant.size)
    }

    fn may_overlap(&self, patterned: &[(Rc<str>, ValuePlace<'a>)]) -> Result<bool> {
        for (index, (one, _)) in patterned.iter().enumerate() {
            for (other, _) in &patterned[..index] {
                let both =
                    Variant { patterns: vec![one.clone(), other.clone()], ..Variant::default() };
                if self.has_no_string(&both)? != Some(true) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Applies `propertyNames` to the keys that the schema does not name.
    fn limit_keys(
        &self,
        keys: &ValuePlace<'a>,
        object: &mut Object<'a>,
        names: &mut Vec<&'a str>,
    ) -> Result<()> {
        let mut strings = self.choices(keys)?;
        strings.retain(|variant| variant.kind == JsonType::String);
        if strings.iter().any(Variant::is_whole_kind)
            || object.rest.is_none() && object.patterned.is_empty()
        {
            return Ok(());
        }
        let listed = strings.iter().flat_map(|variant| variant.listed.iter().flatten());
        let mut seen = HashSet::<&str>::from_iter(names.iter().copied());
        names.extend(listed.filter_map(|key| key.as_str()).filter(|key| seen.insert(key)));
        strings.retain(|variant| variant.listed.is_none());
        if strings.is_empty() {
            *object = Object::default();
            return Ok(());
        }
        // Beside `patternProperties`, keys that match none of them are left out.
        let kinds = Vec::from_iter(match &object.rest {
            Some(rest) if object.patterned.is_empty() => vec![(None, rest)],
            _ => object.patterned.iter().map(|(own, place)| (Some(own), place)).collect(),
        });
        let limited = kinds.into_iter().map(|(pattern, place)| {
            let options = strings.iter().map(|string| self.key_regex(string, pattern));
            let options: Vec<_> = options.collect::<Option<_>>()?;
            Some((format!("(?:{})", options.join("|")).into(), place.clone()))
        });
        match limited.collect() {
            Some(patterned) => (object.patterned, object.rest) = (patterned, None),
            None => self.leave_out("propertyNames cannot be followed")?,
        }
        Ok(())
    }

    /// One regex for the keys that fit `string` and match `pattern`.
    fn key_regex(&self, string: &Variant, pattern: Option<&Rc<str>>) -> Option<Rc<str>> {
        let mut all = Vec::from_iter(string.patterns.iter().chain(pattern).cloned());
        let mut size = string.size;
        if all.is_empty() || size != SizeBounds::default() {
            let exact = [&all[..], &[of_length(size).into()]].concat();
            if let Some(exact) = self.patterns.merge(&exact) {
                return Some(exact);
            }
            size.at_most(MAX_KEY_CHARS.max(size.least));
            all.push(of_length(size).into());
        }
        self.patterns.merge(&all).filter(|_| size == string.size || self.rigor == Rigor::Strict)
    }

    /// Splits `object` so that its count of members is within `size`. Each split makes one optional
    /// member required or forbidden, until those that are left cannot break the bounds.
    fn counted(&self, object: Object<'a>, size: SizeBounds) -> Result<Vec<Object<'a>>> {
        let nothing = ValuePlace::of(&NOTHING);
        let (mut all, mut pending) = (Vec::new(), vec![object.clone()]);
        while let Some(mut next) = pending.pop() {
            self.spend(next.named.len())?;
            let is_optional = |member: &Member<'a>| !member.is_required && member.place != nothing;
            let least = next.named.iter().filter(|member| member.is_required).count() as u64;
            let most =
                least + next.named.iter().filter(|member| is_optional(member)).count() as u64;
            let has_others = next.rest.is_some() || !next.patterned.is_empty();
            if size.most.is_some_and(|limit| limit < least) || most < size.least && !has_others {
                continue;
            }
            let is_settled = size.least <= least && size.most.is_none_or(|limit| most <= limit);
            match next.named.iter().position(is_optional).filter(|_| !is_settled) {
                Some(first) => {
                    pending.push(next.clone());
                    pending
                        .last_mut()
                        .into_iter()
                        .for_each(|with| with.named[first].is_required = true);
                    next.named[first].place = nothing.clone();
                    pending.push(next);
                }
                None => {
                    next.others = SizeBounds {
                        least: size.least.saturating_sub(least),
                        most: size.most.map(|limit| limit - most),
                    };
                    all.push(next);
                }
            }
            if all.len() > MAX_SELECTIONS {
                self.leave_out("minProperties or maxProperties cannot be followed")?;
                return Ok(vec![object]);
            }
        }
        // A grammar cannot keep a model from repeating a key. So among the keys that the schema
        // does not name, it can guarantee one distinct member, but not two or more.
        if all.iter().any(|object| object.others.least <= 1) {
            all.retain(|object| object.others.least <= 1);
        } else if !all.is_empty() {
            self.leave_out("minProperties cannot be followed for keys that are not listed")?;
        }
        Ok(all)
    }
}
