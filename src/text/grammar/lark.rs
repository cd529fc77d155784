//! Builds a grammar's source in llguidance's Lark dialect. Most methods define a rule or a
//! terminal, and return the name by which an expression can use it.
//!
//! A terminal is a regular expression, which is fast to follow; a rule may recurse. llguidance's
//! lexer is greedy and never backtracks, so free text must be in one terminal with whatever ends
//! it.

use std::fmt::Write;

use anyhow::{Error, Result, ensure};
use llguidance::regex_to_lark;
use serde_json::{Value as Json, json};

use crate::{
    sampling::{ByteGrammar, Grammar},
    text::{
        calls::lark_terms::{SPACE, literal},
        schema::{MAX_WORK, pattern::ANY_TEXT},
    },
};

pub const SPACE_PATTERN: &str = r"[ \n]{1,3}";
pub const JSON_SPACE_PATTERN: &str = r" |\n[ \t]{0,40}";
/// Any bytes, written as the complement of the empty set. When this is negated, llguidance sees at
/// once that nothing can match. With `.*` in its place, it would search every text up to the length
/// bound to find that out.
pub const ANY_BYTES: &str = "(~/[a&&b]/)";
const MAX_BYTES: usize = 16 << 20;
/// The limit for all schemas of a grammar together. Each one has a limit of its own too.
const MAX_TOTAL_WORK: usize = 2 * MAX_WORK;

pub struct Lark {
    source: String,
    names: usize,
    error: Option<Error>,
    /// The size of the model's vocabulary. The ids after it are placeholders for the
    /// `byte_grammars`.
    vocabulary: usize,
    byte_grammars: Vec<ByteGrammar>,
    /// What converting the schemas has taken so far.
    pub work: usize,
}

pub fn regex_term(regex: &str) -> String {
    format!("/(?:{})/", regex_to_lark(regex, "dw"))
}

impl Lark {
    pub fn new(vocabulary: usize) -> Self {
        Self {
            source: String::new(),
            names: 0,
            error: None,
            vocabulary,
            byte_grammars: Vec::new(),
            work: 0,
        }
    }

    /// A fresh name. In Lark, terminals' names are in upper case, and rules' names in lower case.
    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    pub fn check_size(&self) -> Result<()> {
        ensure!(self.source.len() <= MAX_BYTES && self.work <= MAX_TOTAL_WORK, "it is too large");
        Ok(())
    }

    /// Keeps the first error for [`Self::finish`] to return, and gives the caller a dummy name to
    /// go on with.
    pub fn fail(&mut self, error: Error) -> String {
        self.error.get_or_insert(error);
        self.name("r")
    }

    fn define(&mut self, name: &str, expression: &str) {
        if self.source.len() <= MAX_BYTES {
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

    /// A terminal that matches `regex` from its start to its end.
    pub fn regex(&mut self, regex: &str) -> String {
        self.terminal(&regex_term(regex))
    }

    pub fn choice<'a>(&mut self, texts: impl Iterator<Item = &'a str>) -> String {
        self.terminal(&Vec::from_iter(texts.map(literal)).join(" | "))
    }

    /// Any text up to and including the first `end`.
    pub fn text_through(&mut self, end: &str) -> String {
        self.shortest(&format!("/{ANY_TEXT}/ {}", literal(end)))
    }

    /// A lexeme that ends as soon as it matches.
    pub fn shortest(&mut self, expression: &str) -> String {
        let name = self.name("r");
        self.define(&format!("{name}[lazy]"), expression);
        name
    }

    /// A rule for the JSON that fits `schema`, which must come from a `SchemaWriter`.
    pub fn json(&mut self, schema: &Json) -> String {
        let mut schema = schema.clone();
        if let Json::Object(options) = &mut schema["x-guidance"] {
            options.entry("whitespace_pattern").or_insert(json!(JSON_SPACE_PATTERN));
        }
        self.rule(&format!("%json {schema}"))
    }

    /// A placeholder token for text that the Earley parser follows. That text starts and ends
    /// between tokens.
    pub fn chart(&mut self, byte_grammar: ByteGrammar) -> Result<String> {
        let (index, most) = (self.byte_grammars.len(), Grammar::MAX_CHARTS);
        ensure!(index < most, "at most {most} grammars may recurse");
        self.byte_grammars.push(byte_grammar);
        Ok(format!("<[{}]>", self.vocabulary + index))
    }

    pub fn finish(mut self, start: &str) -> Result<(String, Vec<ByteGrammar>)> {
        self.error.take().map_or(Ok(()), Err)?;
        self.check_size()?;
        Ok((
            format!("start: {start}\n{SPACE}: /{SPACE_PATTERN}/\n{}", self.source),
            self.byte_grammars,
        ))
    }
}

/// llguidance's error message, without its excerpts of a generated source that the client never
/// saw.
pub fn explain(error: &Error) -> String {
    let message = error.to_string();
    if message.starts_with("NoExtension") {
        return "no text fits it".to_owned();
    }
    let is_cause = |line: &&str| !line.contains(" | ") && !line.starts_with('<');
    let lines = Vec::from_iter(message.lines().take_while(is_cause).map(str::trim).take(8));
    lines.join(" ")
}
