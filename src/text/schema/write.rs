//! Writes variants out as a JSON Schema again, with only those keywords that llguidance enforces
//! exactly. A place at which no value fits is written as `false`.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value as Json, json};

use super::{
    numbers::{self, Numbers},
    objects::Object,
    pattern,
    place::ValuePlace,
    state::{Rigor, Schema},
    variant::{JsonType, SizeBounds, Variant},
};

/// A larger subschema is written once under `$defs`, and referred to.
const MAX_INLINE_BYTES: usize = 256;
/// Both this writer and llguidance recurse once for each value within a value.
const MAX_NESTING: usize = 512;
/// No `maxLength` is lowered below this to make a pattern tractable.
const MIN_SHORTENED_CHARS: u64 = 60;
/// The work that each number of a written `enum` counts as.
const WORK_PER_NUMBER: usize = 32;
/// The escapes to allow where keys must be told apart. Without `\u`, a key has only one spelling.
const PLAIN_ESCAPES: &str = "nrbtf\\\"";

pub struct SchemaWriter<'s, 'a> {
    schema: &'s Schema<'a>,
    written: HashMap<ValuePlace<'a>, Json>,
    /// The places that are being written, with their names under `$defs`.
    open: HashMap<ValuePlace<'a>, String>,
    /// The names of the places that were reached again from within themselves.
    recursive: HashSet<String>,
    definitions: Map<String, Json>,
    needs_plain_escapes: bool,
    /// The latest place at which no value fitted, for the error message.
    contradiction: Option<ValuePlace<'a>>,
}

impl<'s, 'a> SchemaWriter<'s, 'a> {
    pub fn new(schema: &'s Schema<'a>) -> Self {
        Self {
            schema,
            written: HashMap::new(),
            open: HashMap::new(),
            recursive: HashSet::new(),
            definitions: Map::new(),
            needs_plain_escapes: false,
            contradiction: None,
        }
    }

    /// Writes the whole schema.
    pub fn value(mut self) -> Result<Json> {
        let root = self.place(&self.schema.root())?;
        self.finish_root(root)
    }

    /// Writes the whole schema as that of a call's arguments (see `Schema::arguments`).
    pub fn arguments(mut self) -> Result<Json> {
        let root = self.objects(&self.schema.arguments()?)?;
        self.finish_root(root)
    }

    /// Writes only the given variants. `None` if no value fits them.
    pub fn some(mut self, variants: &[Variant<'a>]) -> Result<Option<Json>> {
        let root = self.variants(variants)?;
        Ok((root != false).then(|| self.finish(root)))
    }

    fn finish_root(self, root: Json) -> Result<Json> {
        if root == false {
            bail!(self.contradiction.unwrap_or_else(|| self.schema.root()).explain_contradiction());
        }
        let options = self.schema.root["x-guidance"].as_object().cloned().unwrap_or_default();
        pattern::check_size(&self.schema.root["x-guidance"].to_string())?;
        let mut whole = self.finish(root);
        options.into_iter().for_each(|(name, option)| whole["x-guidance"][name] = option);
        Ok(whole)
    }

    fn finish(self, root: Json) -> Json {
        let mut options = json!({"lenient": self.schema.rigor != Rigor::Strict});
        if self.needs_plain_escapes {
            options["json_allowed_escapes"] = json!(PLAIN_ESCAPES);
        }
        json!({"allOf": [root], "$defs": self.definitions, "x-guidance": options})
    }

    fn place(&mut self, place: &ValuePlace<'a>) -> Result<Json> {
        let reference = |name: &str| json!({"$ref": format!("#/$defs/{name}")});
        if let Some(known) = self.written.get(place) {
            return Ok(known.clone());
        }
        if let Some(name) = self.open.get(place) {
            self.recursive.insert(name.clone());
            return Ok(reference(name));
        }
        ensure!(self.open.len() < MAX_NESTING, "values are nested over {MAX_NESTING} deep");
        let name = format!("d{}", self.written.len() + self.open.len());
        self.open.insert(place.clone(), name.clone());
        let choices = self.schema.choices(place)?;
        if choices.is_empty() && place.0.iter().all(|demand| demand.1.is_object()) {
            self.contradiction = Some(place.clone());
        }
        let mut written = self.variants(&choices)?;
        if self.recursive.contains(&name) || written.to_string().len() > MAX_INLINE_BYTES {
            let is_impossible = written == false;
            self.definitions.insert(name.clone(), written);
            written = if is_impossible { json!(false) } else { reference(&name) };
        }
        self.open.remove(place);
        self.written.insert(place.clone(), written.clone());
        Ok(written)
    }

    fn variants(&mut self, variants: &[Variant<'a>]) -> Result<Json> {
        if JsonType::ALL
            .iter()
            .all(|&kind| variants.iter().any(|v| v.kind == kind && v.is_whole_kind()))
        {
            return Ok(json!(true));
        }
        let options: Result<_> = variants.iter().map(|variant| self.variant(variant)).collect();
        options.map(any_of)
    }

    fn variant(&mut self, variant: &Variant<'a>) -> Result<Json> {
        let is_forgiving = self.schema.rigor == Rigor::Forgiving;
        if let Some(listed) = &variant.listed {
            let Some(unwritable) = listed.iter().find(|value| !is_writable(value)) else {
                return Ok(json!({"enum": listed}));
            };
            ensure!(is_forgiving, "the constant {unwritable} has more digits than can be followed");
        }
        match variant.kind {
            JsonType::Number => self.number(&variant.numbers),
            JsonType::String => self.string(variant),
            JsonType::Array => self.array(variant),
            _ => self.objects(&self.schema.objects(&variant.with(|v| v.listed = None), false)?),
        }
    }

    fn number(&self, numbers: &Numbers) -> Result<Json> {
        let may_stand_in = |less: &Numbers| match self.schema.rigor {
            Rigor::Strict => false,
            Rigor::Loose => less.has_steps() == numbers.has_steps(),
            Rigor::Forgiving => true,
        };
        let written = numbers.write().or_else(|error| {
            numbers.loosened().filter(may_stand_in).find_map(|less| less.write().ok()).ok_or(error)
        })?;
        self.schema.spend(WORK_PER_NUMBER * written["enum"].as_array().map_or(0, Vec::len))?;
        Ok(written)
    }

    /// Simplifies a string's conditions until llguidance can tell whether any text meets them.
    fn tractable(&self, mut string: Variant<'a>) -> Result<Variant<'a>> {
        let is_hard = |string: &Variant| self.schema.has_no_string(string).map(|is| is.is_none());
        if !is_hard(&string)? {
            return Ok(string);
        }
        if let Some(merged) = self.schema.patterns.merge(&string.patterns) {
            let merged = string.with(|string| string.patterns = vec![merged]);
            if !is_hard(&merged)? {
                return Ok(merged);
            }
        }
        // A pattern that keeps its texts short enough needs no check of their length.
        for (index, regex) in string.patterns.iter().enumerate() {
            let most = string.size.most.filter(|_| self.schema.rigor == Rigor::Strict);
            let Some(most) = most else { break };
            self.schema.spend(regex.len())?;
            let Some(short) = pattern::shortened(regex, most) else { continue };
            let short = string.with(|string| {
                (string.patterns[index], string.size.most) = (short.into(), None);
            });
            if self.schema.has_no_string(&short)? == Some(false) {
                return Ok(short);
            }
        }
        // A strict schema may lose values, so its strings get shorter. Any other loses conditions:
        // the length first, and then the patterns.
        while is_hard(&string)? {
            let SizeBounds { least, most } = string.size;
            match (self.schema.rigor, most) {
                (Rigor::Strict, Some(most)) if most / 2 >= least.max(MIN_SHORTENED_CHARS) => {
                    string.size.at_most(most / 2);
                }
                (Rigor::Strict, _) => {
                    let cause = "a string's pattern, format and length cannot be followed together";
                    return self.schema.leave_out(cause).map(|()| string);
                }
                _ if std::mem::take(&mut string.size) != SizeBounds::default() => {}
                _ => _ = string.patterns.pop(),
            }
        }
        Ok(string)
    }

    fn string(&self, variant: &Variant<'a>) -> Result<Json> {
        let variant = self.tractable(variant.clone())?;
        self.schema.spend(variant.patterns.iter().map(|pattern| pattern.len() / 8).sum())?;
        let mut schema = sized("string", "Length", variant.size);
        if !variant.patterns.is_empty() {
            let patterns = variant.patterns.iter().map(|regex| pattern::for_json(regex));
            let parts = patterns.map(|regex| Ok(json!({"type": "string", "pattern": regex?})));
            schema["allOf"] = parts.collect::<Result<_>>()?;
        }
        Ok(schema)
    }

    fn array(&mut self, variant: &Variant<'a>) -> Result<Json> {
        let items = (0..=variant.prefix_len()).map(|index| self.place(&variant.item(index)));
        let mut items = items.collect::<Result<Vec<_>>>()?;
        let possible = items.iter().position(|item| item == false);
        if possible.is_some_and(|possible| (possible as u64) < variant.size.least) {
            return Ok(json!(false));
        }
        let mut schema = sized("array", "Items", variant.size);
        schema["items"] = items.pop().into();
        schema["prefixItems"] = items.into();
        Ok(schema)
    }

    fn objects(&mut self, objects: &[Object<'a>]) -> Result<Json> {
        objects.iter().map(|object| self.object(object)).collect::<Result<_>>().map(any_of)
    }

    fn object(&mut self, object: &Object<'a>) -> Result<Json> {
        let (mut properties, mut required, mut patterned) = (Map::new(), Vec::new(), Map::new());
        for member in &object.named {
            let value = self.place(&member.place)?;
            if member.is_required && value == false {
                return Ok(value);
            }
            required.extend(member.is_required.then_some(member.key));
            properties.insert(member.key.to_owned(), value);
        }
        for (regex, place) in &object.patterned {
            patterned.insert(pattern::for_json(regex)?, self.place(place)?);
        }
        let mut rest = object.rest.as_ref().map_or(Ok(json!(false)), |rest| self.place(rest))?;
        let mut size = SizeBounds::default();
        if object.others.least > 0
            && rest == false
            && patterned.values().all(|value| value == false)
        {
            return Ok(json!(false));
        } else if object.others.most.is_some()
            && properties.values().filter(|value| **value != false).count() > required.len()
        {
            // llguidance can bound the count of unnamed members only if no named one is optional.
            (rest, patterned) = (json!(false), Map::new());
        } else if object.others != size {
            let count = required.len() as u64;
            size = SizeBounds {
                least: object.others.least + count,
                most: object.others.most.map(|most| most + count),
            };
        }
        // Under `additionalProperties`, llguidance lets a key repeat a named one through escapes,
        // such as "\u0061" for "a". Under `patternProperties` it does not. So additional keys are
        // allowed through the empty pattern, which matches every key.
        if rest == true && patterned.is_empty() && !properties.is_empty() {
            patterned.insert(String::new(), std::mem::replace(&mut rest, json!(false)));
        }
        self.needs_plain_escapes |=
            rest != false && !(properties.is_empty() && patterned.is_empty());
        let mut schema = sized("object", "Properties", size);
        schema["properties"] = properties.into();
        schema["required"] = required.into();
        schema["patternProperties"] = patterned.into();
        schema["additionalProperties"] = rest;
        Ok(schema)
    }
}

fn any_of(mut options: Vec<Json>) -> Json {
    options.retain(|option| option != false);
    if options.len() > 1 {
        json!({"anyOf": options})
    } else {
        options.pop().unwrap_or(json!(false))
    }
}

fn sized(kind: &str, unit: &str, size: SizeBounds) -> Json {
    let mut schema = json!({"type": kind});
    if size.least > 0 {
        schema[format!("min{unit}")] = json!(size.least);
    }
    // Generated schemas write "no limit" as a huge bound, which no answer could reach.
    if let Some(most) = size.most.filter(|&most| most < i32::MAX as u64) {
        schema[format!("max{unit}")] = json!(most);
    }
    schema
}

fn is_writable(value: &Json) -> bool {
    match value {
        Json::Number(number) => numbers::is_writable(number),
        Json::Array(items) => items.iter().all(is_writable),
        Json::Object(members) => members.values().all(is_writable),
        _ => true,
    }
}
