//! Writes a grammar in llguidance's Lark dialect. Each method defines something, and returns the
//! name by which to use it.
//!
//! A terminal is a regular expression, which is fast to follow; a rule may recurse. The lexer is
//! greedy and never goes back, so text of any length shares a terminal with whatever ends it.

use std::fmt::Write;

use anyhow::{Result, ensure};
use llguidance::regex_to_lark;
use serde_json::{Map, Value as Json, json};

/// A little whitespace. It is bounded, like that in JSON, so that a model cannot get lost in it.
pub const SPACE: &str = "SPACE";
const SPACE_PATTERN: &str = r"[ \n]{1,3}";
const JSON_SPACE_PATTERN: &str = r" |\n[ \t]{0,40}";
const MAX_BYTES: usize = 16 << 20;

const ANY_TEXT: &str = "(?s:.*)";
const OCTET: &str = r"(25[0-5]|(2[0-4]|1\d|[1-9])?\d)";
const HEXTET: &str = "[0-9a-f]{1,4}";
const DATE: &str = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])";
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";

#[derive(Default)]
pub struct Lark {
    source: String,
    names: usize,
}

pub fn literal(text: &str) -> String {
    Json::from(text).to_string().replace('\x7f', r"\u007f")
}

fn pattern(regex: &str) -> String {
    format!("/(?:{})/", regex_to_lark(regex, "dw"))
}

impl Lark {
    /// A name that is to be defined later. One that starts with a capital is a terminal's.
    pub fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    pub fn is_too_large(&self) -> bool {
        self.source.len() > MAX_BYTES
    }

    pub fn define(&mut self, name: &str, expression: &str) {
        if !self.is_too_large() {
            _ = writeln!(self.source, "{name}: {expression}");
        }
    }

    fn add(&mut self, prefix: &str, expression: &str) -> String {
        let name = self.name(prefix);
        self.define(&name, expression);
        name
    }

    pub fn rule(&mut self, expression: &str) -> String {
        self.add("r", expression)
    }

    pub fn terminal(&mut self, expression: &str) -> String {
        self.add("T", expression)
    }

    /// The whole text must match, so anchors at its ends say nothing more.
    pub fn regex(&mut self, regex: &str) -> String {
        self.terminal(&pattern(without_anchors(regex).1))
    }

    pub fn choice<'a>(&mut self, texts: impl Iterator<Item = &'a str>) -> String {
        self.terminal(&Vec::from_iter(texts.map(literal)).join(" | "))
    }

    /// Any text, up to and with the first `end`.
    pub fn text_through(&mut self, end: &str) -> String {
        self.shortest(&format!("/{ANY_TEXT}/ {}", literal(end)))
    }

    fn shortest(&mut self, expression: &str) -> String {
        let name = self.name("r");
        self.define(&format!("{name}[lazy]"), expression);
        name
    }

    /// Unless it `is_strict`, keywords that cannot be followed are left out.
    pub fn json(&mut self, mut schema: Json, is_strict: bool) -> String {
        tighten_huge_bounds(&mut schema);
        let mut schema = match schema {
            Json::Object(schema) => schema,
            Json::Bool(true) => Map::new(),
            other => Map::from_iter([("allOf".to_owned(), json!([other]))]),
        };
        if let Json::Object(options) = schema.entry("x-guidance").or_insert(json!({})) {
            options.entry("whitespace_pattern").or_insert(json!(JSON_SPACE_PATTERN));
            options.entry("lenient").or_insert(json!(!is_strict));
        }
        self.rule(&format!("%json {}", Json::from(schema)))
    }

    /// The same for a `schema` whose references are to the `root` that it was taken from.
    pub fn json_within(&mut self, root: &Json, mut schema: Json, is_strict: bool) -> String {
        if !self.is_too_large() && move_references(&mut schema) {
            let mut root = root.clone();
            move_references(&mut root);
            root.as_object_mut().map(|root| root.shift_remove("$id"));
            schema = json!({"allOf": [schema], "$defs": {"root": root}});
        }
        self.json(schema, is_strict)
    }

    /// A string of `schema`, with no quotes or escapes, and then `end`.
    pub fn bare_string(
        &mut self,
        schema: &Map<String, Json>,
        values: Option<&[Json]>,
        end: &str,
    ) -> String {
        let text = |key| schema.get(key).and_then(Json::as_str);
        let [least, most] = ["minLength", "maxLength"].map(|key| schema.get(key)?.as_u64());
        let mut conditions = Vec::new();
        conditions.extend(values.map(|values| self.choice(values.iter().filter_map(Json::as_str))));
        conditions.extend(text("format").and_then(format_regex).map(|regex| pattern(&regex)));
        conditions.extend(text("pattern").map(|regex| {
            let (before, regex, after) = without_anchors(regex);
            pattern(&format!("{before}(?:{regex}){after}"))
        }));
        // The first `end` after a string that fits ends it. An earlier one has to be ruled out, which
        // is costly beside an upper bound, so it is done only as far as the string may not fit yet.
        let (least, head) =
            (least.unwrap_or(0), least.unwrap_or(0).saturating_add(end.len() as u64));
        let chars = |least: u64, most: Option<u64>| {
            format!("/(?s:.){{{least},{}}}/", most.map(|most| most.to_string()).unwrap_or_default())
        };
        let end = literal(end);
        let no_end = format!("~(/{ANY_TEXT}/ {end} /{ANY_TEXT}/)");
        let string = if !conditions.is_empty() || most.is_some_and(|most| most <= head) {
            conditions.extend([chars(least, most), no_end]);
            conditions.join(" & ")
        } else if least == 0 {
            chars(0, most)
        } else {
            let [short, long] = [least, head].map(|least| chars(least, Some(head)));
            let rest = chars(0, most.map(|most| most - head));
            format!("({short} & {no_end}) | ({long} & {no_end}) {rest}")
        };
        self.shortest(&format!("({string}) {end}"))
    }

    pub fn finish(self, start: &str) -> Result<String> {
        ensure!(!self.is_too_large(), "it is too large");
        Ok(format!("start: {start}\n{SPACE}: /{SPACE_PATTERN}/\n{}", self.source))
    }
}

/// With what a search for the regex would allow before and after it.
fn without_anchors(regex: &str) -> (&str, &str, &str) {
    let (before, regex) = regex.strip_prefix('^').map_or((ANY_TEXT, regex), |rest| ("", rest));
    let is_unescaped = |rest: &&str| rest.chars().rev().take_while(|&c| c == '\\').count() % 2 == 0;
    match regex.strip_suffix('$').filter(is_unescaped) {
        Some(rest) => (before, rest, ""),
        None => (before, regex, ANY_TEXT),
    }
}

fn format_regex(format: &str) -> Option<String> {
    Some(match format {
        "date" => DATE.to_owned(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{DATE}T{TIME}"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".to_owned(),
        "email" => r"[\w%+-]+(\.[\w%+-]+)*@[a-zA-Z\d-]+(\.[a-zA-Z\d-]+)+".to_owned(),
        "hostname" => {
            r"[a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?(\.[a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?)*"
                .to_owned()
        }
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => format!(
            "({HEXTET}:){{7}}{HEXTET}|({HEXTET}(:{HEXTET}){{0,2}})?::({HEXTET}(:{HEXTET}){{0,3}})?"
        ),
        "duration" => r"P(\d+[YMWD]|(\d+D)?T(\d+H(\d+M)?|\d+M(\d+S)?|\d+S))".to_owned(),
        _ => return None,
    })
}

/// Generated schemas give a 64-bit integer's bounds, with which llguidance's arithmetic overflows.
fn tighten_huge_bounds(schema: &mut Json) {
    const LARGEST: i64 = 999_999_999_999_999_999;
    for key in ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"] {
        let is_huge = |bound: &f64| {
            bound.abs() >= i64::MAX as f64 && (*bound < 0.0) == key.ends_with("inimum")
        };
        if let Some(bound) = schema[key].as_f64().filter(is_huge) {
            schema[key] = json!(LARGEST * bound.signum() as i64);
        }
    }
    match schema {
        Json::Object(members) => members.values_mut().for_each(tighten_huge_bounds),
        Json::Array(items) => items.iter_mut().for_each(tighten_huge_bounds),
        _ => {}
    }
}

/// Points them into `$defs/root`, and returns whether there were any.
fn move_references(schema: &mut Json) -> bool {
    let mut has_any = false;
    if let Some(Json::String(reference)) = schema.get_mut("$ref")
        && reference.starts_with('#')
    {
        reference.insert_str(1, "/$defs/root");
        has_any = true;
    }
    let visit = |inner| has_any |= move_references(inner);
    match schema {
        Json::Object(members) => members.values_mut().for_each(visit),
        Json::Array(items) => items.iter_mut().for_each(visit),
        _ => {}
    }
    has_any
}

/// llguidance's message, without its places in a source that the client never saw.
pub fn explain(error: &anyhow::Error) -> String {
    let message = error.to_string();
    let is_cause = |line: &&str| !line.contains(" | ") && !line.starts_with('<');
    let lines = Vec::from_iter(message.lines().take_while(is_cause).map(str::trim).take(8));
    lines.join(" ")
}
