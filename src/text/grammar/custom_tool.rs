//! Parses the grammar of a custom tool's input: a regex, or the Lark of the Python library.
//!
//! llguidance reads Lark too, but cannot adapt a grammar to its place in a tool call. There the
//! input must either be escaped as a JSON string, or not contain its closing tag. Both changes need
//! access to the grammar's rules.

use anyhow::{Context, Result, bail, ensure};
use regex_syntax::escape;

use super::{
    rules::{Id, Node, Rules},
    scanner::{MAX_NESTING, Scanner},
};
use crate::text::{calls::Constraint, schema::pattern::check_size};

/// The rule for all that `%ignore` lists. No rule of the client's can have this name.
const IGNORED: &str = "%ignore";

/// Returns the rules and the id of their root.
pub fn read(constraint: &Constraint) -> Result<(Rules, Id)> {
    let mut rules = Rules::default();
    let root = match constraint {
        Constraint::Regex(regex) => {
            check_size(regex)?;
            rules.regex(regex)?
        }
        Constraint::Grammar(source) => {
            check_size(source)?;
            let text = Scanner::new(source);
            let mut parser =
                LarkParser { text, rules: &mut rules, ignored: Vec::new(), is_in_rule: false };
            parser.grammar().map_err(|error| parser.text.locate(&error))?
        }
        _ => bail!("expected a regex or a Lark grammar"),
    };
    Ok((rules, root))
}

struct LarkParser<'a> {
    text: Scanner<'a>,
    rules: &'a mut Rules,
    ignored: Vec<Id>,
    /// Whether a rule is being defined, and not a terminal. `%ignore` applies only within rules.
    is_in_rule: bool,
}

impl<'a> LarkParser<'a> {
    fn grammar(&mut self) -> Result<Id> {
        loop {
            self.skip_space(true);
            if self.text.rest.is_empty() {
                break;
            }
            self.statement()?;
            self.skip_space(false);
            ensure!(
                self.text.rest.is_empty() || self.text.take("\n"),
                "unexpected {:?}",
                self.text.take_char()?
            );
        }
        let ignored = match std::mem::take(&mut self.ignored) {
            none if none.is_empty() => Node::Sequence(none),
            some => Node::Repeat(self.rules.add(Node::Choice(some)), 0, None),
        };
        let ignored = self.rules.add(ignored);
        self.rules.define(IGNORED, ignored);
        let start = self.rules.named("start");
        Ok(self.rules.add(Node::Sequence(vec![start, ignored])))
    }

    fn statement(&mut self) -> Result<()> {
        self.is_in_rule = false;
        if self.text.take("%import") {
            return self.import();
        } else if self.text.take(IGNORED) {
            let ignored = self.alternatives(0)?;
            self.ignored.push(ignored);
            return Ok(());
        }
        // `?` and `!` before a name, and a priority after it, affect only Lark's parse tree, and
        // are skipped.
        self.text.take_while(|c| "?!".contains(c));
        let name = self.name();
        self.text.take_while(|c| c.is_ascii_digit() || ".- \t".contains(c));
        ensure!(
            !name.is_empty() && self.text.take(":"),
            "expected a name and a colon, %import or %ignore"
        );
        self.is_in_rule = !is_terminal(name);
        let body = self.alternatives(0)?;
        self.rules.define(name, body);
        Ok(())
    }

    fn import(&mut self) -> Result<()> {
        ensure!(self.name() == "common", "only common can be imported");
        let mut names = Vec::new();
        self.skip_space(false);
        if self.text.take(".") {
            let name = self.name();
            self.skip_space(false);
            names.push((name, if self.text.take("->") { self.name() } else { name }));
        } else {
            ensure!(self.text.take("("), "expected common.NAME or common (NAME, NAME)");
            let list = self.text.take_while(|c| c != ')');
            names.extend(list.split(',').map(|name| (name.trim(), name.trim())));
            self.text.take_char()?;
        }
        for (name, alias) in names {
            let regex = common(name).with_context(|| format!("there is no common.{name}"))?;
            let body = self.rules.regex(&regex)?;
            self.rules.define(alias, body);
        }
        Ok(())
    }

    fn skip_space(&mut self, skips_lines: bool) {
        loop {
            self.text.take_while(|c| c.is_whitespace() && (skips_lines || c != '\n'));
            if self.text.take("//") || self.text.take("#") {
                self.text.take_while(|c| c != '\n');
            } else if !self.text.take("\\\n") {
                return;
            }
        }
    }

    fn name(&mut self) -> &'a str {
        self.skip_space(false);
        self.text.take_while(|c| c.is_ascii_alphanumeric() || c == '_')
    }

    fn alternatives(&mut self, nesting: usize) -> Result<Id> {
        ensure!(nesting < MAX_NESTING, "parentheses are nested too deeply");
        let (mut options, mut sequence) = (Vec::new(), Vec::new());
        loop {
            self.skip_space(nesting > 0);
            if self.text.take("->") {
                self.name();
            } else if self.text.rest.is_empty() || self.text.rest.starts_with(['\n', '|', ')', ']'])
            {
                options.push(self.rules.add(Node::Sequence(std::mem::take(&mut sequence))));
                // A rule continues on the next line if that line starts with `|`.
                let line_end = self.text;
                self.skip_space(true);
                if !self.text.take("|") {
                    self.text = line_end;
                    return Ok(self.rules.add(Node::Choice(options)));
                }
            } else {
                let atom = self.atom(nesting)?;
                self.skip_space(false);
                let repeat = self.count()?.map(|(least, most)| Node::Repeat(atom, least, most));
                sequence.push(repeat.map_or(atom, |repeat| self.rules.add(repeat)));
            }
        }
    }

    fn count(&mut self) -> Result<Option<(u32, Option<u32>)>> {
        if !self.text.take("~") {
            return self.text.count();
        }
        let least = self.text.number().context("expected a count like ~2 or ~2..5")?;
        let most = if self.text.take("..") { self.text.number() } else { Some(least) };
        ensure!(most >= Some(least), "expected a count like ~2 or ~2..5");
        Ok(Some((least, most)))
    }

    fn atom(&mut self, nesting: usize) -> Result<Id> {
        let name = self.name();
        let terminal = if name.is_empty() {
            match self.text.take_char()? {
                open @ ('(' | '[') => {
                    let inner = self.alternatives(nesting + 1)?;
                    ensure!(
                        self.text.take(if open == '(' { ")" } else { "]" }),
                        "a {open} is not closed"
                    );
                    return Ok(if open == '(' {
                        inner
                    } else {
                        self.rules.add(Node::Repeat(inner, 0, Some(1)))
                    });
                }
                '"' => self.literal()?,
                '/' => {
                    let regex = self.delimited('/')?;
                    let flags = self.text.take_while(|c| "imsux".contains(c));
                    self.rules.regex(&if flags.is_empty() {
                        regex.to_owned()
                    } else {
                        format!("(?{flags}){regex}")
                    })?
                }
                other => bail!("unexpected {other:?}"),
            }
        } else if is_terminal(name) {
            self.rules.named(name)
        } else {
            return Ok(self.rules.named(name));
        };
        let ignored = self.is_in_rule.then(|| self.rules.named(IGNORED));
        Ok(self.rules.add(Node::Sequence(ignored.into_iter().chain([terminal]).collect())))
    }

    /// Parses what follows an opening quote: `"text"`, the case-insensitive `"text"i`, or
    /// `"a".."z"`.
    fn literal(&mut self) -> Result<Id> {
        let text = unescape(self.delimited('"')?)?;
        if self.text.take("i") {
            return self.rules.regex(&format!("(?i){}", escape(&text)));
        }
        self.skip_space(false);
        if !self.text.take("..") {
            return Ok(self.rules.text(&text));
        }
        self.skip_space(false);
        ensure!(self.text.take("\""), "expected the end of a range");
        let last = unescape(self.delimited('"')?)?;
        self.rules.regex(&format!("[{}-{}]", escape(&text), escape(&last)))
    }

    /// Returns the text before the first unescaped `end`, and moves past that `end`.
    fn delimited(&mut self, end: char) -> Result<&'a str> {
        let start = self.text.rest;
        loop {
            match self.text.take_char()? {
                '\\' => _ = self.text.take_char()?,
                c if c == end => return Ok(&start[..start.len() - self.text.rest.len() - 1]),
                _ => {}
            }
        }
    }
}

fn is_terminal(name: &str) -> bool {
    !name.contains(|c: char| c.is_ascii_lowercase())
}

fn unescape(literal: &str) -> Result<String> {
    let (mut text, mut rest) = (String::new(), Scanner::new(literal));
    while !rest.rest.is_empty() {
        // As in Python, a backslash stays unless it starts an escape.
        let is_escape = |after: &str| after.starts_with(|c| r#"nrtfxuU\"'"#.contains(c));
        let is_plain = rest.rest.strip_prefix('\\').is_some_and(|after| !is_escape(after));
        text.push(if is_plain { rest.take_char()? } else { rest.character()? });
    }
    Ok(text)
}

/// The terminals that Lark offers for import.
fn common(name: &str) -> Option<String> {
    if let Some(unsigned @ ("INT" | "FLOAT" | "NUMBER")) = name.strip_prefix("SIGNED_") {
        return Some(format!("[+-]?({})", common(unsigned)?));
    }
    Some(String::from(match name {
        "DIGIT" => r"\d",
        "HEXDIGIT" => "[[:xdigit:]]",
        "INT" => r"\d+",
        "DECIMAL" => r"\d+\.\d*|\.\d+",
        "FLOAT" => r"(\d+\.\d*|\.\d+)([eE][+-]?\d+)?|\d+[eE][+-]?\d+",
        "NUMBER" => r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?",
        "ESCAPED_STRING" => r#""([^"\\\n]|\\.)*""#,
        "LCASE_LETTER" => "[[:lower:]]",
        "UCASE_LETTER" => "[[:upper:]]",
        "LETTER" => "[[:alpha:]]",
        "WORD" => "[[:alpha:]]+",
        "CNAME" => r"[[:alpha:]_]\w*",
        "WS_INLINE" => "[[:blank:]]+",
        "WS" => r"[[:blank:]\f\r\n]+",
        "CR" => r"\r",
        "LF" => r"\n",
        "NEWLINE" => r"(\n|\r\n)+",
        "SH_COMMENT" => "#.*",
        "CPP_COMMENT" => "//.*",
        "SQL_COMMENT" => "--.*",
        "C_COMMENT" => r"/\*([^*]|\*+[^*/])*\*+/",
        _ => return None,
    }))
}
