//! The Hermes format, which is also the fallback: `{"name": "ship", "arguments": {"kg": 3}}`
//! between `<tool_call>` tags. That outer object is the call's *envelope*. A list of envelopes is
//! read too.
//!
//! If the name comes before the arguments, as it usually does, the call begins at their opening
//! brace and they are streamed. Any other envelope is held to its end and parsed whole.

use std::{collections::HashMap, mem};

use serde_json::{Map, Value as Json, json, value::RawValue};

use crate::text::{
    calls::{
        format::{CallBody, CallFormat, Closing},
        json_arguments::{JsonArguments, Nesting},
        lark_terms::literal,
        loose,
        writer::{CallWriter, MAX_NAME_BYTES},
    },
    jinja::dumps,
};

/// The keys under which an envelope may hold the arguments.
const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];
/// The members of an envelope that only identify the call.
const LABELS: [&str; 3] = ["name", "type", "id"];
/// The most bytes of an envelope that may come before arguments that are streamed.
const MAX_HEAD_BYTES: usize = 2 * MAX_NAME_BYTES;

pub struct JsonCalls;

pub fn envelope(name: &str, arguments: &Json) -> String {
    dumps(&json!({"name": name, "arguments": arguments}))
}

/// A Lark expression for one envelope, with the expression `arguments` under `key`.
pub fn envelope_grammar(name: &str, key: &str, arguments: &str) -> String {
    let start = format!(r#"{{"name": {}, "{key}":"#, Json::from(name));
    format!(r#"{} " "? {arguments} "}}""#, literal(&start))
}

impl CallFormat for JsonCalls {
    fn body(&self) -> Box<dyn CallBody> {
        Box::<Envelopes>::default()
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        format!("\n{}\n", envelope(name, arguments))
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        envelope_grammar(name, "arguments", arguments)
    }
}

/// Reads a body of one or more envelopes.
#[derive(Default)]
pub struct Envelopes {
    /// Set for a format without tags. A call must then be told from an answer in JSON, so only an
    /// envelope with an offered tool, its arguments and no other data counts.
    is_untagged: bool,
    nesting: Nesting,
    /// The current envelope's text so far. Once its call has begun, only the text after the
    /// arguments.
    text: String,
    has_begun: bool,
    arguments: Option<JsonArguments>,
}

fn has_only_labels<'a>(mut keys: impl Iterator<Item = &'a String>) -> bool {
    keys.all(|key| LABELS.contains(&key.as_str()))
}

fn object(text: &str) -> Option<Map<String, Json>> {
    serde_json::from_str(text).ok()
}

impl Envelopes {
    pub fn without_tags() -> Self {
        Self { is_untagged: true, ..Self::default() }
    }

    fn begin(&self, envelope: &Map<String, Json>, writer: &mut CallWriter) -> Option<()> {
        let name = envelope.get("name")?.as_str()?;
        ((!self.is_untagged || writer.is_offered(name)) && writer.begin(name)).then_some(())
    }

    /// Begins the call, if its tool has been named and its arguments come next.
    fn begin_streaming(&self, writer: &mut CallWriter) -> Option<()> {
        let head =
            Some(&self.text).filter(|text| !self.has_begun && text.len() < MAX_HEAD_BYTES)?;
        let envelope = object(&format!("{head}0}}"))?;
        let mut keys = envelope.keys();
        keys.next_back()
            .filter(|key| ARGUMENTS.contains(&key.as_str()) && has_only_labels(keys))?;
        self.begin(&envelope, writer)
    }

    /// Writes the call of an envelope that could not be streamed, for instance because its name
    /// came last. Members that are neither labels nor the arguments are taken as more arguments.
    fn write_whole(&self, writer: &mut CallWriter) -> Option<()> {
        let (Json::Object(envelope), json) = loose::parse(&self.text)? else { return None };
        // The values' own text is passed on, because parsing would round a long number.
        let raw: HashMap<String, &RawValue> = serde_json::from_str(&json).ok()?;
        let holder = ARGUMENTS.into_iter().find(|&key| envelope.contains_key(key));
        let given = match holder.map(|key| (&envelope[key], raw[key].get())) {
            None | Some((Json::Null, _)) => "{}".to_owned(),
            Some((Json::String(encoded), _)) => loose::parse(encoded)?.1,
            Some((_, text)) => text.to_owned(),
        };
        let labels = if holder.is_some() { &LABELS[..] } else { &["name"] };
        let others =
            envelope.keys().filter(|&key| Some(&**key) != holder && !labels.contains(&&**key));
        let others = String::from_iter(others.map(|key| format!("{}:{},", json!(key), raw[key])));
        let members = given.strip_prefix('{')?;
        (!self.is_untagged || holder.is_some() && others.is_empty()).then_some(())?;

        self.begin(&envelope, writer)?;
        let mut arguments = JsonArguments::default();
        others.chars().chain(members.chars()).for_each(|c| _ = arguments.push(c, writer));
        Some(())
    }

    /// At the brace that closes an envelope. Returns false if it held no call.
    fn end_envelope(&mut self, writer: &mut CallWriter) -> bool {
        if mem::take(&mut self.has_begun) {
            let rest = object(&format!(r#"{{"name":0{}"#, self.text));
            if !rest.is_some_and(|rest| has_only_labels(rest.keys())) {
                writer.stray(&self.text);
            }
        } else if self.write_whole(writer).is_none() {
            return false;
        }
        self.text.clear();
        true
    }
}

impl CallBody for Envelopes {
    fn push(&mut self, c: char, writer: &mut CallWriter) -> bool {
        if let Some(arguments) = &mut self.arguments {
            if arguments.push(c, writer) {
                self.arguments = None;
            }
            return true;
        }
        if self.nesting.depth == 0 && c != '{' {
            return c.is_whitespace() || ",;".contains(c) || !self.is_untagged && "[]}".contains(c);
        }
        let is_member = c == '{' && self.nesting.depth == 1 && !self.nesting.is_in_string;
        if is_member && self.begin_streaming(writer).is_some() {
            self.text.clear();
            (self.has_begun, self.arguments) = (true, Some(JsonArguments::default()));
            return true;
        }
        self.nesting.push(c);
        self.text.push(c);
        let fits = match self.nesting.depth {
            0 => self.end_envelope(writer),
            // Without tags this may be an ordinary answer in JSON, which must not be held back to
            // its end.
            _ => !self.is_untagged || self.text.len() < MAX_HEAD_BYTES,
        };
        if !fits {
            self.text.pop();
        }
        fits
    }

    fn close(&mut self, how: Closing, writer: &mut CallWriter) {
        if let Some(arguments) = &mut self.arguments {
            arguments.close(how, writer);
        }
        writer.stray(&self.text);
    }

    fn is_in_string(&self) -> bool {
        self.arguments.as_ref().map_or(self.nesting.is_in_string, JsonArguments::is_in_string)
    }
}
