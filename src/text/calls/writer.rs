//! Turns what a format's reader finds into segments: a call's name, and then its arguments as a
//! growing JSON object. Each value gets the type that the tool's schema asks for. A string is
//! streamed as it comes; any other value waits for its end.
//!
//! A *bare* value is one that is written without JSON's quotes and escapes, as between
//! `<arg_value>` tags.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::{argument_types::ArgumentTypes, tool::Tool};
use crate::text::segments::{Output, Segment};

pub const MAX_NAME_BYTES: usize = 256;

pub struct CallWriter {
    tools: Arc<[Tool]>,
    pub out: Output,
    /// Text within a call's tags that is no part of the call. It follows the call as content.
    pub strays: String,
    /// How many calls have begun.
    pub calls: usize,
    pub is_in_call: bool,
    /// Whether text stands before the opening tag, on the same line.
    pub is_in_sentence: bool,
    pub lacks_opening_tag: bool,
    key: String,
    tool: Option<usize>,
    has_members: bool,
    /// The types that the current argument may have.
    pub types: ArgumentTypes,
    is_in_string: bool,
}

impl CallWriter {
    pub fn new(tools: Arc<[Tool]>) -> Self {
        Self {
            tools,
            out: Output::default(),
            strays: String::new(),
            calls: 0,
            is_in_call: false,
            is_in_sentence: false,
            lacks_opening_tag: false,
            key: String::new(),
            tool: None,
            has_members: false,
            types: ArgumentTypes::default(),
            is_in_string: false,
        }
    }

    /// Begins a call, or returns false if `written` cannot be a tool's name. An unknown tool is
    /// passed on, so that the client can tell the model of its mistake.
    pub fn begin(&mut self, written: &str) -> bool {
        let name = written.trim();
        self.tool = self.find(name);
        // An unknown name must not start with a space. Otherwise the prose "between <tool_call> and
        // </tool_call>" would call a tool named "and".
        let looks_like_name = name.contains(char::is_alphanumeric)
            && name.chars().all(is_name_character)
            && !written.starts_with(' ');
        if self.tool.is_none() && !looks_like_name {
            return false;
        }
        let name = self.tool.map_or(name, |tool| &self.tools[tool].name).to_owned();
        self.out.push(Segment::Call { index: self.calls, name });
        self.calls += 1;
        (self.is_in_call, self.has_members, self.is_in_string) = (true, false, false);
        true
    }

    pub fn is_offered(&self, name: &str) -> bool {
        self.find(name.trim()).is_some()
    }

    pub fn may_be_name(&self, start: &str) -> bool {
        let name = start.trim();
        start.len() <= MAX_NAME_BYTES
            && (name.chars().all(is_name_character)
                || self.tools.iter().any(|tool| tool.name.starts_with(name)))
    }

    /// The index of the tool with this name. Models drop the prefix of `namespace__name`, so the
    /// short name counts too if only one tool has it.
    fn find(&self, name: &str) -> Option<usize> {
        let names = || self.tools.iter().map(|tool| &tool.name).enumerate();
        let ending = format!("__{name}");
        let mut members = names().filter(|(_, full)| full.ends_with(&ending));
        let only_member = members.next().filter(|_| members.next().is_none());
        names().find(|(_, full)| *full == name).or(only_member).map(|(index, _)| index)
    }

    pub fn key(&mut self, key: &str) {
        let tool = self.tool.map(|tool| &self.tools[tool]);
        self.types = tool.map(|tool| ArgumentTypes::of_argument(tool, key)).unwrap_or_default();
        self.json(&format!("{}{}:", if self.has_members { ',' } else { '{' }, Json::from(key)));
        (self.has_members, self.key) = (true, key.to_owned());
    }

    /// Whether the tool has an argument of this name, besides the one that is being written.
    pub fn has_other_argument(&self, key: &str) -> bool {
        let properties = self.tool.map(|tool| &self.tools[tool].parameters["properties"]);
        key != self.key && properties.is_some_and(|properties| properties.get(key).is_some())
    }

    /// Appends raw JSON to the arguments.
    pub fn json(&mut self, json: &str) {
        self.out.push(Segment::Arguments { index: self.calls - 1, json: json.to_owned() });
    }

    /// Whether a bare value that begins with `start` can only be a string, and so can be streamed.
    pub fn is_string(&self, start: &str) -> bool {
        self.is_in_string || self.types.is_string(start)
    }

    /// Appends part of a bare string, escaped, after an opening quote if it is the first part.
    pub fn text(&mut self, text: &str) {
        let quoted = Json::from(text).to_string();
        self.json(&quoted[usize::from(self.is_in_string)..quoted.len() - 1]);
        self.is_in_string = true;
    }

    /// Writes a whole bare value, or the rest of one that `text` has begun.
    pub fn value(&mut self, text: &str) {
        if self.is_in_string {
            self.text(text);
            self.json("\"");
            self.is_in_string = false;
        } else {
            self.json(&self.types.read_bare(text));
        }
    }

    /// Writes the start of a key inside which the output has ended.
    pub fn unfinished_key(&mut self, start: &str) {
        if !start.is_empty() {
            self.json(if self.has_members { "," } else { "{" });
            self.text(start);
        }
    }

    /// Writes the start of a value inside which the output has ended. The arguments remain a prefix
    /// of valid JSON, since clients parse partial arguments.
    pub fn unfinished_value(&mut self, start: &str) {
        let parsed = serde_json::from_str::<IgnoredAny>(start);
        if self.is_string(start) || parsed.is_err_and(|error| !error.is_eof()) {
            self.text(start);
        } else {
            self.json(start.trim_start());
        }
    }

    pub fn stray(&mut self, text: &str) {
        if !text.trim().is_empty() {
            self.strays += text;
        }
    }

    pub fn end(&mut self) {
        self.json(if self.has_members { "}" } else { "{}" });
        self.out.push(Segment::CallEnd);
        self.is_in_call = false;
    }
}

fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || "_-.:/".contains(c)
}
