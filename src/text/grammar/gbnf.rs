//! Parses llama.cpp's GBNF into [`Rules`], by recursive descent.

use anyhow::{Context, Result, bail, ensure};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::{
    rules::{Id, Node, Rules},
    scanner::{MAX_NESTING, Scanner},
};
use crate::text::tokenizer::Tokenizer;

pub fn is_gbnf(source: &str) -> bool {
    definition(&mut Scanner::new(source)).is_some()
}

/// Returns the rules and the id of their root.
pub fn read(source: &str, tokenizer: &Tokenizer) -> Result<(Rules, Id)> {
    let mut parser = GbnfParser { text: Scanner::new(source), rules: Rules::default(), tokenizer };
    parser.grammar().map_err(|error| parser.text.locate(&error))?;
    let root = parser.rules.named("root");
    Ok((parser.rules, root))
}

fn skip_space(text: &mut Scanner) {
    text.take_while(char::is_whitespace);
    while text.take("#") {
        text.take_while(|c| c != '\n');
        text.take_while(char::is_whitespace);
    }
}

fn name<'a>(text: &mut Scanner<'a>) -> &'a str {
    text.take_while(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

/// Takes `name ::=`, if that comes next.
fn definition<'a>(text: &mut Scanner<'a>) -> Option<&'a str> {
    skip_space(text);
    let mut ahead = *text;
    let name = name(&mut ahead);
    skip_space(&mut ahead);
    (!name.is_empty() && ahead.take("::=")).then(|| {
        *text = ahead;
        name
    })
}

struct GbnfParser<'a> {
    text: Scanner<'a>,
    rules: Rules,
    tokenizer: &'a Tokenizer,
}

impl GbnfParser<'_> {
    fn grammar(&mut self) -> Result<()> {
        while let Some(name) = definition(&mut self.text) {
            let body = self.alternatives(0)?;
            self.rules.define(name, body);
        }
        ensure!(self.text.rest.is_empty(), "unexpected {:?}", self.text.take_char()?);
        Ok(())
    }

    fn alternatives(&mut self, nesting: usize) -> Result<Id> {
        ensure!(nesting < MAX_NESTING, "parentheses are nested too deeply");
        let (mut options, mut sequence, mut repeats) = (Vec::new(), Vec::new(), 0);
        loop {
            skip_space(&mut self.text);
            let mut ahead = self.text;
            let is_end =
                ahead.rest.is_empty() || ahead.take(")") || definition(&mut ahead).is_some();
            if is_end || self.text.take("|") {
                options.push(self.rules.add(Node::Sequence(std::mem::take(&mut sequence))));
                if is_end {
                    return Ok(self.rules.add(Node::Choice(options)));
                }
            } else if let Some((least, most)) = self.text.count()? {
                let last = sequence.pop().context("there is nothing to repeat")?;
                repeats += 1;
                ensure!(nesting + repeats < MAX_NESTING, "repeats are nested too deeply");
                sequence.push(self.rules.add(Node::Repeat(last, least, most)));
            } else {
                sequence.push(self.atom(nesting)?);
                repeats = 0;
            }
        }
    }

    fn atom(&mut self, nesting: usize) -> Result<Id> {
        let name = name(&mut self.text);
        if !name.is_empty() {
            return Ok(self.rules.named(name));
        }
        let node = match self.text.take_char()? {
            '(' => {
                let inner = self.alternatives(nesting + 1)?;
                ensure!(self.text.take(")"), "a parenthesis is not closed");
                return Ok(inner);
            }
            '.' => Node::Class(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])),
            '"' => {
                let mut text = String::new();
                while !self.text.take("\"") {
                    text.push(self.text.character()?);
                }
                Node::Text(text)
            }
            '[' => Node::Class(self.class()?),
            '<' => self.tokens(false)?,
            '!' if self.text.take("<") => self.tokens(true)?,
            other => bail!("unexpected {other:?}"),
        };
        Ok(self.rules.add(node))
    }

    fn class(&mut self) -> Result<ClassUnicode> {
        let (is_negated, mut ranges) = (self.text.take("^"), Vec::new());
        while !self.text.take("]") {
            let first = self.text.character()?;
            let is_range = !self.text.rest.starts_with("-]") && self.text.take("-");
            let last = if is_range { self.text.character()? } else { first };
            ranges.extend((first <= last).then(|| ClassUnicodeRange::new(first, last)));
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        ensure!(!class.ranges().is_empty(), "a class has no characters");
        Ok(class)
    }

    /// Parses a token after its `<`: by name, as in `<think>`, or by ids, as in `<[1,5-9]>`.
    fn tokens(&mut self, is_negated: bool) -> Result<Node> {
        let name = self.text.take_while(|c| c != '>' && !c.is_whitespace());
        ensure!(self.text.take(">"), "a token is not closed");
        let count = self.tokenizer.vocabulary() as u32;
        let range = |ids: &str| {
            let (first, last) = ids.split_once('-').unwrap_or((ids, ids));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let ranges: Option<Vec<_>> = match name
            .strip_prefix('[')
            .and_then(|ids| ids.strip_suffix(']'))
        {
            Some(list) => list.split(',').map(range).collect(),
            None => self.tokenizer.find(&format!("<{name}>")).map(|token| vec![token.0..=token.0]),
        };
        let ranges =
            ranges.filter(|all| all.iter().all(|range| !range.is_empty() && *range.end() < count));
        let mut ranges = ranges.with_context(|| format!("there is no token <{name}>"))?;
        if is_negated {
            ranges.sort_by_key(|range| *range.start());
            let mut next = 0;
            for range in std::mem::take(&mut ranges).into_iter().chain([count..=count]) {
                ranges.extend((next < *range.start()).then(|| next..=range.start() - 1));
                next = next.max(range.end() + 1);
            }
        }
        Ok(Node::Tokens(ranges))
    }
}
