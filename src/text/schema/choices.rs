//! Picks, from the variants of a place, those that a grammar is to allow.

use anyhow::{Result, ensure};

use super::{
    logic::TOO_MANY,
    place::{Demand, Relation, ValuePlace},
    state::{Rigor, Schema},
    variant::{Gap, JsonType, Variant},
};

/// llguidance tracks all array and object variants of a place at once, and has room for only so
/// many.
const MAX_CONTAINERS: usize = 400;

impl<'a> Schema<'a> {
    /// The variants of `place`, less those that are plainly impossible. If the rigor is strict, it
    /// fails on one that cannot be enforced.
    pub fn choices(&self, place: &ValuePlace<'a>) -> Result<Vec<Variant<'a>>> {
        let mut all = self.variants(place)?.to_vec();
        if let ([], [Demand(Relation::Fits, schema)], Rigor::Forgiving) =
            (&all[..], &place.0[..], self.rigor)
        {
            all = self.without_contradictions(schema)?;
        }
        // A schema with `properties` or `items` but no `type` allows any type, but means an object
        // or an array.
        if JsonType::ALL.iter().all(|&kind| all.iter().any(|variant| variant.kind == kind)) {
            let described = all.iter().filter(|variant| variant.describes_members());
            if let Some(kind) = described.map(|variant| variant.kind).next_back() {
                all.retain(|variant| variant.kind == kind);
            }
        }
        let mut possible = Vec::new();
        for mut variant in all {
            if variant.listed.is_some() {
                variant.listed = Some(self.fitting_values(&variant)?);
                variant.gap = None;
            }
            if !self.is_impossible(&variant, 1)? {
                possible.push(variant);
            }
        }
        // A `Gap::Rest` variant only approximates a negation, and may admit values that do not fit.
        // It is dropped if another variant offers values of the same type.
        let is_rest = |variant: &Variant| matches!(variant.gap, Some(Gap::Rest(_)));
        let covered =
            JsonType::ALL.map(|kind| possible.iter().any(|v| v.kind == kind && !is_rest(v)));
        possible.retain(|variant| !(is_rest(variant) && covered[variant.kind as usize]));
        possible.iter().try_for_each(|variant| self.allow_gap(variant.gap.as_ref()))?;
        let is_container =
            |variant: &&Variant| matches!(variant.kind, JsonType::Array | JsonType::Object);
        ensure!(possible.iter().filter(is_container).count() <= MAX_CONTAINERS, TOO_MANY);
        Ok(possible)
    }
}
