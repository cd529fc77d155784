//! As much of JSON Schema as it takes to tell which type an argument has.

use serde_json::{Map, Value as Json};

pub type Schema = Map<String, Json>;

/// References can form cycles.
const MAX_EXPANSIONS: usize = 256;

/// The ways in which a value can fit `schema`, each with one `type` at most and with no `allOf`,
/// `anyOf` or `oneOf` at its top. A `$ref` is left there only if it leads nowhere.
pub fn variants(root: &Json, schema: &Json) -> Vec<Schema> {
    let follow = |reference: &Json| root.pointer(reference.as_str()?.strip_prefix('#')?);
    let mut found = Vec::new();
    let mut pending = vec![schema.as_object().cloned().unwrap_or_default()];
    for _ in 0..MAX_EXPANSIONS {
        let Some(mut schema) = pending.pop() else { break };
        if let Some(target) = schema.get("$ref").and_then(follow) {
            schema.shift_remove("$ref");
            pending.push(merged(schema, target));
        } else if let Some(Json::Array(parts)) = schema.shift_remove("allOf") {
            let parts = parts.iter().map(|part| follow(&part["$ref"]).unwrap_or(part));
            pending.push(parts.fold(schema, merged));
        } else if let Some(Json::Array(options)) =
            schema.shift_remove("anyOf").or_else(|| schema.shift_remove("oneOf"))
        {
            let options = options.iter().take(MAX_EXPANSIONS).rev();
            pending.extend(options.map(|option| merged(schema.clone(), option)));
        } else if let Some(types) = several_types(&schema) {
            for name in types.into_iter().rev() {
                schema.insert("type".to_owned(), name.into());
                pending.push(schema.clone());
            }
        } else {
            found.push(schema);
        }
    }
    found
}

/// Those in a list of types, or else those of the listed values.
fn several_types(schema: &Schema) -> Option<Vec<&'static str>> {
    const ALL: [&str; 7] = ["string", "integer", "number", "boolean", "null", "array", "object"];
    let has: Box<dyn Fn(&&str) -> bool> = match (schema.get("type"), listed_values(schema)) {
        (Some(Json::Array(names)), _) => Box::new(|name| names.iter().any(|given| given == name)),
        (None, Some(values)) => Box::new(|name| values.iter().any(|value| type_of(value) == *name)),
        _ => return None,
    };
    Some(ALL.into_iter().filter(has).collect())
}

pub fn listed_values(schema: &Schema) -> Option<&[Json]> {
    let only = schema.get("const").map(std::slice::from_ref);
    only.or_else(|| Some(schema.get("enum")?.as_array()?))
}

fn merged(mut schema: Schema, other: &Json) -> Schema {
    for (key, value) in other.as_object().cloned().unwrap_or_default() {
        match (key.as_str(), schema.get_mut(&key), value) {
            ("properties", Some(Json::Object(all)), Json::Object(more)) => all.extend(more),
            ("required", Some(Json::Array(all)), Json::Array(more)) => all.extend(more),
            (.., value) => _ = schema.insert(key, value),
        }
    }
    schema
}

fn type_of(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(number) if number.is_f64() => "number",
        Json::Number(_) => "integer",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}

/// The names of the types that an argument may have; none if it may have any.
#[derive(Default)]
pub struct Types(Vec<String>);

impl Types {
    pub fn of_argument(root: &Json, key: &str) -> Self {
        let objects = variants(root, root);
        let declared = objects.iter().filter_map(|object| {
            let listed = object.get("properties").and_then(|properties| properties.get(key));
            listed.or(object.get("additionalProperties").filter(|other| other.is_object()))
        });
        // Gemini's clients write types in capitals.
        let name = |variant: Schema| Some(variant.get("type")?.as_str()?.to_lowercase());
        let names: Option<_> =
            declared.flat_map(|schema| variants(root, schema)).map(name).collect();
        Self(names.unwrap_or_default())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|own| own == name)
    }

    /// A string, or perhaps null.
    pub fn is_textual(&self) -> bool {
        !self.0.is_empty()
            && self.has("string")
            && self.0.iter().all(|name| name == "string" || name == "null")
    }

    /// Whether bare text that reads as `value` means that, rather than itself.
    pub fn prefers(&self, value: &Json) -> bool {
        let fits = self.has(type_of(value)) || value.is_number() && self.has("number");
        !self.has("string") || fits && !value.is_string()
    }
}
