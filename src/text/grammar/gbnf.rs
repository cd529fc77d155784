//! llama.cpp's GBNF, translated to Lark. Whatever does not recurse becomes a terminal, so a grammar
//! with no recursion is one regular expression.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::{Lark, literal};

const MAX_NESTING: usize = 100;

enum Node<'a> {
    /// A literal or a class of characters, in Lark's spelling.
    Text(String),
    Token(&'a str),
    Rule(&'a str),
    /// With what goes between the parts: a space, or a bar.
    Group(Vec<Node<'a>>, &'static str),
    Repeat(Box<Node<'a>>, String),
}

pub fn is_gbnf(source: &str) -> bool {
    Parser { rest: source }.definition().is_some()
}

/// Returns the name of `root`.
pub fn translate(source: &str, lark: &mut Lark) -> Result<String> {
    let mut parser = Parser { rest: source };
    let rules = parser.rules().map_err(|error| {
        let line = source[..source.len() - parser.rest.len()].matches('\n').count() + 1;
        anyhow::anyhow!("line {line}: {error}")
    })?;
    let mut translator =
        Translator { rules: &rules, lark, names: HashMap::new(), open: HashSet::new() };
    translator.rule("root")
}

struct Translator<'a> {
    rules: &'a HashMap<&'a str, Node<'a>>,
    lark: &'a mut Lark,
    names: HashMap<&'a str, String>,
    /// Rules whose own definition has not used them so far.
    open: HashSet<&'a str>,
}

fn is_terminal(name: &str) -> bool {
    name.starts_with('T')
}

impl<'a> Translator<'a> {
    fn rule(&mut self, rule: &'a str) -> Result<String> {
        if let Some(name) = self.names.get(rule) {
            self.open.remove(rule);
            return Ok(name.clone());
        }
        let node = self.rules.get(rule).with_context(|| format!("there is no rule {rule}"))?;
        let placeholder = self.lark.name("r");
        self.names.insert(rule, placeholder.clone());
        self.open.insert(rule);
        let name = self.node(node)?;
        if !self.open.remove(rule) {
            self.lark.define(&placeholder, &name);
        }
        self.names.insert(rule, name.clone());
        Ok(name)
    }

    fn node(&mut self, node: &'a Node<'a>) -> Result<String> {
        let (parts, between, suffix) = match node {
            Node::Text(text) => return Ok(self.lark.terminal(text)),
            Node::Token(token) => return Ok(self.lark.rule(token)),
            Node::Rule(rule) => return self.rule(rule),
            Node::Group(parts, between) => (&parts[..], *between, ""),
            Node::Repeat(inner, count) => (std::slice::from_ref(&**inner), "", &**count),
        };
        let parts: Vec<_> = parts.iter().map(|part| self.node(part)).collect::<Result<_>>()?;
        // Neighbours share a terminal, so that the lexer cannot cut between them wrongly.
        let runs = parts.chunk_by(|a, b| is_terminal(a) && is_terminal(b));
        let names = Vec::from_iter(runs.map(|run| match run {
            [only] => only.clone(),
            terminals => self.lark.terminal(&terminals.join(between)),
        }));
        let expression = names.join(between) + suffix;
        Ok(match &names[..] {
            [] => self.lark.terminal(r#""""#),
            [only] if suffix.is_empty() => only.clone(),
            [only] if is_terminal(only) => self.lark.terminal(&expression),
            _ => self.lark.rule(&expression),
        })
    }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn rules(&mut self) -> Result<HashMap<&'a str, Node<'a>>> {
        let mut rules = HashMap::new();
        while let Some(name) = self.definition() {
            rules.insert(name, self.alternatives(0)?);
        }
        ensure!(self.rest.is_empty(), "unexpected {:?}", self.take_char()?);
        Ok(rules)
    }

    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        taken
    }

    fn take_char(&mut self) -> Result<char> {
        let c = self.rest.chars().next().context("the grammar ends too early")?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    }

    /// Takes `name ::=`, if that comes next.
    fn definition(&mut self) -> Option<&'a str> {
        self.skip_space();
        let mut ahead = *self;
        let name = ahead.name();
        ahead.skip_space();
        (!name.is_empty() && ahead.take("::=")).then(|| {
            *self = ahead;
            name
        })
    }

    fn alternatives(&mut self, nesting: usize) -> Result<Node<'a>> {
        ensure!(nesting < MAX_NESTING, "parentheses are nested too deeply");
        let (mut options, mut sequence, mut repeats) = (Vec::new(), Vec::new(), 0);
        loop {
            self.skip_space();
            let is_end = self.rest.is_empty() || self.rest.starts_with(')') || { *self }
                .definition()
                .is_some();
            if is_end || self.take("|") {
                options.push(Node::Group(std::mem::take(&mut sequence), " "));
                if is_end {
                    return Ok(Node::Group(options, " | "));
                }
            } else if let Some(count) = self.count()? {
                let last = sequence.pop().context("there is nothing to repeat")?;
                repeats += 1;
                ensure!(nesting + repeats < MAX_NESTING, "repeats are nested too deeply");
                sequence.push(Node::Repeat(Box::new(last), count));
            } else {
                sequence.push(self.atom(nesting)?);
                repeats = 0;
            }
        }
    }

    fn count(&mut self) -> Result<Option<String>> {
        if !self.take("{") {
            return Ok(["*", "+", "?"].into_iter().find(|sign| self.take(sign)).map(str::to_owned));
        }
        let bounds = self.take_while(|c| c.is_ascii_digit() || ", ".contains(c)).replace(' ', "");
        ensure!(self.take("}"), "expected a count like {{2}} or {{2,5}}");
        Ok(Some(format!("{{{bounds}}}")))
    }

    fn atom(&mut self, nesting: usize) -> Result<Node<'a>> {
        let (start, name) = (self.rest, self.name());
        if !name.is_empty() {
            return Ok(Node::Rule(name));
        }
        Ok(match self.take_char()? {
            '(' => {
                let inner = self.alternatives(nesting + 1)?;
                ensure!(self.take(")"), "a parenthesis is not closed");
                inner
            }
            '.' => Node::Text("/(?s:.)/".to_owned()),
            '"' => {
                let mut text = String::new();
                while !self.take("\"") {
                    text.push(self.character()?);
                }
                Node::Text(literal(&text))
            }
            '[' => {
                let mut class = String::from(if self.take("^") { "^" } else { "" });
                while !self.take("]") {
                    class += &format!(r"\x{{{:x}}}", u32::from(self.character()?));
                    if !self.rest.starts_with("-]") && self.take("-") {
                        class += &format!(r"-\x{{{:x}}}", u32::from(self.character()?));
                    }
                }
                Node::Text(if class == "^" {
                    "/(?s:.)/".to_owned()
                } else {
                    format!("/[{class}]/")
                })
            }
            '<' => {
                self.take_while(|c| c != '>' && !c.is_whitespace());
                ensure!(self.take(">"), "a token is not closed");
                Node::Token(&start[..start.len() - self.rest.len()])
            }
            other => bail!("unexpected {other:?}"),
        })
    }

    /// In a literal or a class.
    fn character(&mut self) -> Result<char> {
        if !self.take("\\") {
            return self.take_char();
        }
        let digits = match self.take_char()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            c if c.is_ascii_punctuation() => return Ok(c),
            c => bail!("unknown escape \\{c}"),
        };
        let (hex, rest) = self.rest.split_at_checked(digits).unwrap_or_default();
        let c = u32::from_str_radix(hex, 16).ok().and_then(char::from_u32);
        let c = c.with_context(|| format!("expected {digits} hexadecimal digits"))?;
        self.rest = rest;
        Ok(c)
    }
}
