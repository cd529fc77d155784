//! The scanner that the parsers of GBNF and Lark share: a position in the source, escapes, and
//! counts of repetitions.

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

pub const MAX_NESTING: usize = 100;

#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    source: &'a str,
    pub rest: &'a str,
}

impl<'a> Scanner<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { source, rest: source }
    }

    /// Puts the current line's number before an error.
    pub fn locate(&self, error: &Error) -> Error {
        let line = self.source[..self.source.len() - self.rest.len()].matches('\n').count() + 1;
        anyhow!("line {line}: {error}")
    }

    pub fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()));
        taken
    }

    pub fn take_char(&mut self) -> Result<char> {
        let c = self.rest.chars().next().context("the grammar ends too early")?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    /// Takes a number, and the spaces around it.
    pub fn number(&mut self) -> Option<u32> {
        self.take_while(|c| c.is_ascii_digit() || c == ' ').trim().parse().ok()
    }

    /// Takes `*`, `+`, `?` or `{m,n}`, if one comes next, and returns its least and greatest count.
    pub fn count(&mut self) -> Result<Option<(u32, Option<u32>)>> {
        if !self.take("{") {
            let signs = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
            return Ok(signs.into_iter().find(|(sign, _)| self.take(sign)).map(|(_, count)| count));
        }
        let least = self.number().unwrap_or(0);
        let most = if self.take(",") { self.number() } else { Some(least) };
        let is_sound = self.take("}") && most.is_none_or(|most| least <= most);
        ensure!(is_sound, "expected a count like {{2}} or {{2,5}}");
        Ok(Some((least, most)))
    }

    /// Takes one character of a literal or a class, which may be escaped.
    pub fn character(&mut self) -> Result<char> {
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
            'f' => return Ok('\x0c'),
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
