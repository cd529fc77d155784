//! Decides from a tool's schema what the text of an argument means. A bare `123` is a number for an
//! integer parameter, but a string for a postcode.
//!
//! If a grammar has constrained the value, it and this reader must agree. They do so through
//! [`ArgumentTypes::lookalikes`]: the grammar allows no string that would be read as another type.

use anyhow::Result;
use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::{loose, tool::Tool};
use crate::text::schema::{JsonType, Object, Schema};

/// The characters that can follow the `[` of a JSON array, and the `{` of an object.
const IN_ARRAY: &str = "\"[]{-0123456789tfn \t\r\n";
const IN_OBJECT: &str = "\"} \t\r\n";
const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// The JSON types that an argument may have.
#[derive(Default)]
pub struct ArgumentTypes {
    /// Empty if the argument may have any type.
    kinds: Vec<JsonType>,
    has_only_integers: bool,
    /// The strings of an `enum` or `const`. They stay strings even if they look like numbers or
    /// null.
    listed: Vec<String>,
    /// Whether a grammar has constrained the value to its schema, so that it needs no repair.
    pub is_bound: bool,
}

impl ArgumentTypes {
    pub fn of_argument(tool: &Tool, key: &str) -> Self {
        // This runs for every key, so it gets a small limit on work. The exception is a tool that a
        // grammar constrains, where the types must match the grammar's.
        let is_bound = tool.is_bound();
        let schema = if is_bound { tool.schema() } else { tool.schema().giving_up_early() };
        let types =
            schema.arguments().and_then(|all| Self::among(&schema, &all, Some(key), is_bound));
        types.unwrap_or(Self { is_bound, ..Self::default() })
    }

    /// The types of the member `key` in any of the `objects`. With no key, the types of the members
    /// that the objects do not name.
    pub fn among<'a>(
        schema: &Schema<'a>,
        objects: &[Object<'a>],
        key: Option<&str>,
        is_bound: bool,
    ) -> Result<Self> {
        let mut types = Self { has_only_integers: true, is_bound, ..Self::default() };
        let mut mixed = Vec::new();
        let places = objects.iter().flat_map(|object| schema.places(object, key));
        for place in places.filter(|place| is_bound || !place.is_undeclared()) {
            let choices = schema.choices(&place)?;
            for variant in &choices {
                types.kinds.push(variant.kind);
                types.has_only_integers &=
                    variant.kind != JsonType::Number || variant.has_only_integers();
                let texts = variant.listed.iter().flatten().filter_map(|value| value.as_str());
                types.listed.extend(texts.filter(|_| key.is_some()).map(str::to_owned));
            }
            mixed.extend(
                choices.iter().any(|variant| variant.kind != JsonType::String).then_some(place),
            );
        }
        types.has_only_integers &= !types.kinds.is_empty();
        // A bare `1` is ambiguous if one alternative of the schema lists the string "1" and another
        // allows numbers. It is read as the string only if that string is also valid in each
        // alternative that allows other types, since the model may have followed any of them.
        for place in mixed.iter().filter(|_| is_bound) {
            types.listed.retain(|text| schema.fits(&text.as_str().into(), place).unwrap_or(false));
        }
        Ok(types)
    }

    pub fn may_be_string(&self) -> bool {
        self.has(JsonType::String)
    }

    /// Whether a bare value that begins with `start` can only be a string.
    pub fn is_string(&self, start: &str) -> bool {
        let may_be_null = || ["null", "None"].iter().any(|null| null.starts_with(start.trim()));
        let is_textual = self.kinds.contains(&JsonType::String)
            && self.kinds.iter().all(|kind| matches!(kind, JsonType::String | JsonType::Null));
        is_textual && !(self.has(JsonType::Null) && may_be_null())
    }

    /// Whether a closing tag after `start` may end a bare value. It may not inside a quoted string
    /// of a constrained array or object, where the grammar allows the tag as text.
    pub fn may_end(&self, start: &str) -> bool {
        let opens = |kind, bracket, inside: &str| {
            let rest = start.trim_start_matches(SPACE).strip_prefix(bracket);
            self.has(kind) && rest.is_some_and(|rest| rest.starts_with(|c| inside.contains(c)))
        };
        let is_json =
            opens(JsonType::Array, '[', IN_ARRAY) || opens(JsonType::Object, '{', IN_OBJECT);
        if !self.is_bound || !is_json || self.lists(start) {
            return true;
        }
        start.replace(r"\\", "").replace("\\\"", "").matches('"').count().is_multiple_of(2)
    }

    /// The JSON for a whole bare value. Text that parses as no other type becomes a string.
    pub fn read_bare(&self, text: &str) -> String {
        self.other_than_string(text).unwrap_or_else(|| Json::from(text).to_string())
    }

    /// The JSON for a value that the model wrote as JSON, converted to the schema's type where it
    /// can be. Small models quote their numbers, and leave postcodes unquoted.
    pub fn read_json(&self, json: &str) -> String {
        if self.is_bound && serde_json::from_str::<IgnoredAny>(json).is_ok() {
            return json.trim().to_owned();
        }
        match loose::parse(json) {
            Some((Json::String(_), json)) if self.may_be_string() => json,
            Some((Json::String(text), _)) => self.read_bare(&text),
            Some((Json::Null, json)) => json,
            _ => self.read_bare(json.trim()),
        }
    }

    pub fn is_read_as_string(&self, text: &str) -> bool {
        self.other_than_string(text).is_none() && self.may_end(text)
    }

    /// A regex for the starts of bare values that are read as a type other than string: the opening
    /// of an array or object, or a whole scalar and the start of the `closing_tag`, as in `12<`.
    ///
    /// The grammar forbids strings that start this way. They could be misread as the other type,
    /// and llguidance's lexer cannot follow both readings at once.
    pub fn lookalikes(&self, with_null: bool, closing_tag: &str) -> Option<String> {
        let any_of = |chars: &str| format!("[{}]", regex_syntax::escape(chars));
        let end = any_of(&format!("<{}", &closing_tag[..1]));
        let word = |regex: &str| format!(r"({regex})[ \t\r\n]*{end}");
        let fraction = if self.has_only_integers { "" } else { r"(\.[0-9]+)?([eE][+-]?[0-9]+)?" };
        let all = [
            (JsonType::Null, word("null|None")),
            (JsonType::Boolean, word("true|false")),
            (JsonType::Number, word(&format!("-?(0|[1-9][0-9]*){fraction}"))),
            (JsonType::Array, format!(r"\[{}", any_of(IN_ARRAY))),
            (JsonType::Object, format!(r"\{{{}", any_of(IN_OBJECT))),
        ];
        let is_read =
            |(kind, _): &(JsonType, _)| self.has(*kind) && (with_null || *kind != JsonType::Null);
        let all = Vec::from_iter(all.into_iter().filter(is_read).map(|(_, regex)| regex));
        (!all.is_empty()).then(|| format!(r"[ \t\r\n]*({})", all.join("|")))
    }

    /// The JSON that bare text stands for, or `None` if it is a string.
    fn other_than_string(&self, text: &str) -> Option<String> {
        if self.lists(text) {
            return None;
        }
        let json = match text.trim_matches(SPACE) {
            _ if !self.is_bound => loose::parse(text)?.1,
            "None" => "null".to_owned(),
            json => serde_json::from_str::<IgnoredAny>(json).ok().map(|_| json.to_owned())?,
        };
        let fits = match json.bytes().next()? {
            b'"' => false,
            b'n' => self.has(JsonType::Null),
            b't' | b'f' => self.has(JsonType::Boolean),
            b'[' => self.has(JsonType::Array),
            b'{' => self.has(JsonType::Object),
            _ => {
                self.has(JsonType::Number)
                    && !(self.has_only_integers && json.contains(['.', 'e', 'E']))
            }
        };
        (fits || !self.may_be_string()).then_some(json)
    }

    fn lists(&self, text: &str) -> bool {
        self.listed.iter().any(|listed| listed == text)
    }

    fn has(&self, kind: JsonType) -> bool {
        self.kinds.is_empty() || self.kinds.contains(&kind)
    }
}
