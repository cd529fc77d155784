//! The fields that ask for structured output: OpenAI's, Anthropic's, llama-server's and vLLM's.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::body::Body;
use crate::{
    api::http::error::{ApiError, require},
    text::{Constraint, parse_bounded_json},
};

const MAX_BYTES: usize = 1 << 20;

/// Structured output. Only one of these fields may ask for it.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it is only described; `read` goes by `SOURCES`")]
pub struct ConstraintFields {
    /// OpenAI's chat form: a `type` of `text`, `json_object`, or `json_schema` with
    /// `json_schema.schema`. With `json_schema.strict`, a keyword that cannot be enforced is an
    /// error; otherwise it is ignored.
    response_format: Option<Value>,
    /// Where the Responses API has it.
    #[schema(inline)]
    text: Option<NestedFormat>,
    /// Where the Messages API has it.
    #[schema(inline)]
    output_config: Option<NestedFormat>,
    /// The older name of `output_config.format`.
    output_format: Option<Value>,
    /// A JSON schema, or its text.
    json_schema: Option<Value>,
    /// A regular expression that the whole answer must match.
    regex: Option<String>,
    /// GBNF, or llguidance's Lark.
    grammar: Option<String>,
    /// SGLang's name for `grammar`.
    ebnf: Option<String>,
    /// vLLM's form. Give one of its members.
    #[schema(inline)]
    structured_outputs: Option<StructuredOutputs>,
    /// vLLM's older name for `structured_outputs.json`.
    guided_json: Option<Value>,
    /// vLLM's older name for `structured_outputs.regex`.
    guided_regex: Option<String>,
    /// vLLM's older name for `structured_outputs.choice`.
    guided_choice: Option<Vec<String>>,
    /// vLLM's older name for `structured_outputs.grammar`.
    guided_grammar: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it is only described")]
struct NestedFormat {
    /// A `type` of `text`, `json_object`, or `json_schema` with `schema`.
    format: Option<Value>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it is only described")]
struct StructuredOutputs {
    /// A JSON schema, or its text.
    json: Option<Value>,
    /// `true` allows any JSON object.
    json_object: Option<bool>,
    regex: Option<String>,
    /// The answer is one of these texts.
    choice: Option<Vec<String>>,
    /// GBNF, or llguidance's Lark.
    grammar: Option<String>,
}

/// Gives `None` for a value that asks for no constraint, such as `{"type": "text"}`.
type ConstraintReader = fn(&Value) -> Result<Option<Constraint>, &'static str>;

/// The path of each field, and how to read it. Fields are read in place, since a schema can be large
/// and an empty value of any type must be let through.
const SOURCES: [(&str, ConstraintReader); 17] = [
    ("response_format", format),
    ("text.format", format),
    ("output_config.format", format),
    ("output_format", format),
    ("json_schema", schema),
    ("regex", regex),
    ("grammar", grammar),
    ("ebnf", grammar),
    ("structured_outputs.json", schema),
    ("structured_outputs.json_object", any_object),
    ("structured_outputs.regex", regex),
    ("structured_outputs.choice", choice),
    ("structured_outputs.grammar", grammar),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
];

/// The constraint on the answer, if any, with the field that asks for it.
pub(super) fn read(body: &Body) -> Result<Option<(&'static str, Constraint)>, ApiError> {
    let mut found = None;
    for (field, reader) in SOURCES {
        let Some(given) = body.get(field) else { continue };
        let problem = format!("is too long: at most {MAX_BYTES} bytes are allowed");
        require(given.to_string().len() <= MAX_BYTES, field, problem)?;
        let constraint = reader(given);
        let Some(constraint) = constraint.map_err(|problem| ApiError::invalid(field, problem))?
        else {
            continue;
        };
        if let Some((other, _)) = found.replace((field, constraint)) {
            return Err(ApiError::invalid(field, format!("cannot go with {other}")));
        }
    }
    if found.is_none()
        && body.get("structured_outputs").is_some_and(|given| given["json_object"] != false)
    {
        let problem = "expected one of json, json_object, regex, choice and grammar";
        return Err(ApiError::invalid("structured_outputs", problem));
    }
    Ok(found)
}

/// What the input of a custom tool must match. The `syntax` and `definition` may be nested in
/// `grammar`, as chat completions has them.
pub fn of_custom_tool(format: &Value, field: &str) -> Result<Option<Constraint>, ApiError> {
    if format.is_null() || format["type"] == "text" {
        return Ok(None);
    }
    require(
        format["type"] == "grammar",
        field,
        "expected an object whose type is text or grammar",
    )?;
    let grammar = format.get("grammar").unwrap_or(format);
    let definition = grammar["definition"].as_str().map(str::to_owned);
    let definition =
        definition.ok_or_else(|| ApiError::invalid(field, "the definition is missing"))?;
    let problem = format!("is too long: at most {MAX_BYTES} bytes are allowed");
    require(definition.len() <= MAX_BYTES, field, problem)?;
    match grammar["syntax"].as_str() {
        Some("regex") => Ok(Some(Constraint::Regex(definition))),
        Some("lark") => Ok(Some(Constraint::Grammar(definition))),
        _ => Err(ApiError::invalid(field, "expected a syntax of regex or lark")),
    }
}

fn format(format: &Value) -> Result<Option<Constraint>, &'static str> {
    let given =
        [&format["json_schema"]["schema"], &format["schema"]].into_iter().find(|s| !s.is_null());
    let is_strict = format["json_schema"]["strict"] == true || format["strict"] == true;
    match (format["type"].as_str(), given) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), None) => any_object(&json!(true)),
        (Some("json_object" | "json_schema"), Some(given)) if is_strict => {
            Ok(Some(Constraint::Schema(read_schema(given)?)))
        }
        (Some("json_object" | "json_schema"), Some(given)) => schema(given),
        (Some("json_schema"), None) => Err("the schema is missing"),
        _ => Err("expected an object whose type is text, json_object or json_schema"),
    }
}

fn schema(schema: &Value) -> Result<Option<Constraint>, &'static str> {
    Ok(Some(Constraint::LooseSchema(read_schema(schema)?)))
}

fn read_schema(schema: &Value) -> Result<Value, &'static str> {
    let parsed = schema.as_str().and_then(|text| parse_bounded_json(text.as_bytes()).ok());
    let schema = Some(parsed.unwrap_or_else(|| schema.clone()))
        .filter(|s: &Value| s.is_object() || s.is_boolean());
    schema.ok_or("expected a JSON schema")
}

fn any_object(switch: &Value) -> Result<Option<Constraint>, &'static str> {
    let is_on = switch.as_bool().ok_or("expected true or false")?;
    Ok(is_on.then(|| Constraint::Schema(json!({"type": "object"}))))
}

fn regex(regex: &Value) -> Result<Option<Constraint>, &'static str> {
    Ok(Some(Constraint::Regex(regex.as_str().ok_or("expected a string")?.to_owned())))
}

fn grammar(source: &Value) -> Result<Option<Constraint>, &'static str> {
    let source = source.as_str().ok_or("expected a string")?;
    Ok((!source.trim().is_empty()).then(|| Constraint::Grammar(source.to_owned())))
}

fn choice(texts: &Value) -> Result<Option<Constraint>, &'static str> {
    let texts = Vec::deserialize(texts).ok().filter(|texts| !texts.is_empty());
    Ok(Some(Constraint::Choice(texts.ok_or("expected one or more strings")?)))
}

#[cfg(test)]
mod tests {
    use utoipa::PartialSchema;

    use super::*;

    #[test]
    fn the_fields_that_are_described_are_those_that_are_read() {
        let (schema, mut described) = (json!(ConstraintFields::schema()), Vec::new());
        for (field, property) in schema["properties"].as_object().unwrap() {
            let mut variants = property["oneOf"].as_array().into_iter().flatten();
            match variants.find_map(|variant| variant["properties"].as_object()) {
                Some(members) => described.extend(members.keys().map(|m| format!("{field}.{m}"))),
                None => described.push(field.clone()),
            }
        }
        let mut read = SOURCES.map(|(path, _)| path);
        described.sort();
        read.sort_unstable();
        assert_eq!(described, read);
    }
}
