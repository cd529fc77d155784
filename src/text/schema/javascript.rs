//! Rewrites a JavaScript regex, which is what a schema's `pattern` is, in the syntax of
//! `regex_syntax`.
//!
//! That syntax has no look-around, so each one becomes a named group (see [`LookAround`]), and all
//! other groups stop capturing. pydantic passes on Python's and Rust's patterns as they are, so
//! their `(?i)`, `(?P<name>`, `\A`, `\z`, `\Z` and `[[:digit:]]` keep their meaning too.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use regex_syntax::hir::{Hir, HirKind};

pub const UNCLOSED_CLASS: &str = "a class is not closed";
const SPACE: &str =
    r"\t-\r\x20\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}";
const DOT: &str = r"[^\n\r\x{2028}\x{2029}]";
const ANY: &str = r"\x00-\x{10ffff}";
/// How each look-around opens, and the start of its group's name.
const LOOK_AROUNDS: [(&str, &str); 4] =
    [("?=", "ahead"), ("?!", "not_ahead"), ("?<=", "behind"), ("?<!", "not_behind")];

/// A look-ahead or look-behind in the parsed result of [`translate`].
#[derive(Clone, Copy)]
pub struct LookAround<'a> {
    pub inner: &'a Hir,
    pub is_ahead: bool,
    /// Whether `inner` must match, and not fail.
    pub holds: bool,
}

impl<'a> LookAround<'a> {
    pub fn of(hir: &'a Hir) -> Option<Self> {
        let HirKind::Capture(group) = hir.kind() else { return None };
        let name = group.name.as_deref()?;
        let (is_ahead, holds) = (name.contains("ahead"), !name.starts_with("not"));
        Some(Self { inner: &group.sub, is_ahead, holds })
    }
}

enum Atom {
    /// It may be half of a surrogate pair, which no text contains.
    CodePoint(u32),
    /// Several characters, as a class that can stand inside another.
    Class(String),
}

pub fn translate(regex: &str) -> Result<String> {
    let mut translator = Translator { rest: regex, output: String::new(), is_dot_all: false };
    while let Some(next) = translator.take_char() {
        translator.item(next)?;
    }
    Ok(translator.output)
}

struct Translator<'a> {
    rest: &'a str,
    output: String,
    is_dot_all: bool,
}

impl<'a> Translator<'a> {
    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take_char(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    /// Takes `open`, a word and `close`, if they come next, and returns the word.
    fn take_word(&mut self, open: &str, close: &str) -> Option<&'a str> {
        let inside = self.rest.strip_prefix(open)?;
        let length = inside.find(|c: char| !c.is_alphanumeric() && !"_$=,-".contains(c))?;
        self.rest = inside[length..].strip_prefix(close)?;
        Some(&inside[..length])
    }

    /// Takes exactly `count` digits, if they come next.
    fn take_digits(&mut self, count: usize, radix: u32) -> Option<u32> {
        let (digits, rest) = self.rest.split_at_checked(count)?;
        let value = digits.chars().try_fold(0, |sum, c| Some(sum * radix + c.to_digit(radix)?))?;
        self.rest = rest;
        Some(value)
    }

    /// Translates what starts with `first`, outside a class.
    fn item(&mut self, first: char) -> Result<()> {
        let assertions =
            [("b", r"(?-u:\b)"), ("B", r"(?-u:\B)"), ("A", r"\A"), ("z", r"\z"), ("Z", r"\z")];
        let text = match first {
            '\\' => match assertions.into_iter().find(|(letter, _)| self.take(letter)) {
                Some((_, assertion)) => assertion.to_owned(),
                None => {
                    let is_reference = self.rest.starts_with(|c| ('1'..='9').contains(&c))
                        || self.rest.starts_with("k<");
                    ensure!(!is_reference, "backreferences are not supported");
                    format!("[{}]", self.escape()?.in_class())
                }
            },
            '[' => self.class()?,
            '(' => self.group(),
            '{' => self.count().unwrap_or_else(|| r"\{".to_owned()),
            '.' if !self.is_dot_all => DOT.to_owned(),
            '}' | ']' => format!(r"\{first}"),
            _ => first.to_string(),
        };
        self.output += &text;
        Ok(())
    }

    /// The count after a `{`. Where none follows, the brace is an ordinary character.
    fn count(&mut self) -> Option<String> {
        let length = self.rest.find(|c: char| !c.is_ascii_digit() && c != ',')?;
        let (count, rest) = self.rest.split_at(length);
        if count.is_empty() || count.starts_with(',') || count.matches(',').count() > 1 {
            return None;
        }
        self.rest = rest.strip_prefix('}')?;
        Some(format!("{{{count}}}"))
    }

    fn group(&mut self) -> String {
        if let Some((_, name)) = LOOK_AROUNDS.into_iter().find(|(open, _)| self.take(open)) {
            // The position makes the name unique.
            return format!("(?P<{name}{}>", self.output.len());
        }
        let is_named = self.take_word("?<", ">").or_else(|| self.take_word("?P<", ">")).is_some();
        if is_named || !self.take("?") {
            return "(?:".to_owned();
        }
        self.is_dot_all |= self.rest.chars().take_while(char::is_ascii_lowercase).any(|c| c == 's');
        "(?".to_owned()
    }

    fn class(&mut self) -> Result<String> {
        let negation = if self.take("^") { "^" } else { "" };
        let mut members = String::new();
        while !self.take("]") {
            let first = self.class_atom()?;
            if self.rest.starts_with("-]") || !self.take("-") {
                members += &first.in_class();
                continue;
            }
            match (first, self.class_atom()?) {
                (Atom::CodePoint(first), Atom::CodePoint(last)) => {
                    ensure!(first <= last, "a range of characters is out of order");
                    members += &range(first, last);
                }
                // Beside a class, as in `[\w-.]`, a hyphen is an ordinary character.
                (first, last) => write!(members, r"{}\-{}", first.in_class(), last.in_class())?,
            }
        }
        if members.is_empty() {
            members = format!("[^{ANY}]");
        }
        Ok(format!("[{negation}{members}]"))
    }

    fn class_atom(&mut self) -> Result<Atom> {
        if let Some(name) = self.take_word("[:", ":]") {
            return Ok(Atom::Class(format!("[[:{name}:]]")));
        }
        match self.take_char().context(UNCLOSED_CLASS)? {
            '\\' => self.escape(),
            other => Ok(Atom::CodePoint(other.into())),
        }
    }

    /// What follows a backslash, other than an assertion or a backreference.
    fn escape(&mut self) -> Result<Atom> {
        if let Some(octal) = (1..=3).rev().find_map(|count| self.take_octal(count)) {
            return Ok(Atom::CodePoint(octal));
        }
        let letter = self.take_char().context("it ends with a backslash")?;
        let class = |members: &str| {
            let negation = if letter.is_uppercase() { "^" } else { "" };
            Ok(Atom::Class(format!("[{negation}{members}]")))
        };
        let code_point = match letter {
            'd' | 'D' => return class("0-9"),
            'w' | 'W' => return class("0-9A-Za-z_"),
            's' | 'S' => return class(SPACE),
            'p' | 'P' => {
                let name = self.take_word("{", "}").map(str::to_owned);
                let name = name.or_else(|| self.take_char().map(String::from));
                return class(&format!(r"\p{{{}}}", name.unwrap_or_default()));
            }
            'b' => Some(8),
            't' => Some(9),
            'n' => Some(10),
            'v' => Some(11),
            'f' => Some(12),
            'r' => Some(13),
            'c' if self.rest.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                self.take_char().map(|letter| u32::from(letter) % 32)
            }
            'x' | 'u' => match self.take_word("{", "}") {
                Some(hex) => Some(u32::from_str_radix(hex, 16)?),
                None if letter == 'x' => self.take_digits(2, 16),
                None => self.take_digits(4, 16).map(|unit| self.with_low_surrogate(unit)),
            },
            // JavaScript would read these as letters, but they come from another dialect.
            'Q' | 'E' | 'G' | 'K' | 'R' | 'X' | 'h' | 'H' => bail!(r"\{letter} is not supported"),
            _ => None,
        };
        Ok(Atom::CodePoint(code_point.unwrap_or(letter.into())))
    }

    fn take_octal(&mut self, count: usize) -> Option<u32> {
        let is_byte = count < 3 || self.rest.starts_with(['0', '1', '2', '3']);
        is_byte.then(|| self.take_digits(count, 8))?
    }

    /// Joins `unit` with the escape after it, if the two are a surrogate pair.
    fn with_low_surrogate(&mut self, unit: u32) -> u32 {
        let before = self.rest;
        if (0xd800..0xdc00).contains(&unit)
            && self.take(r"\u")
            && let Some(low @ 0xdc00..0xe000) = self.take_digits(4, 16)
        {
            return 0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00);
        }
        self.rest = before;
        unit
    }
}

impl Atom {
    fn in_class(self) -> String {
        match self {
            Self::CodePoint(only) => range(only, only),
            Self::Class(class) => class,
        }
    }
}

/// A range for the inside of a class, without the surrogates.
fn range(first: u32, last: u32) -> String {
    let is_surrogate = |code_point| (0xd800..0xe000).contains(&code_point);
    let first = if is_surrogate(first) { 0xe000 } else { first };
    let last = if is_surrogate(last) { 0xd7ff } else { last };
    if first <= last { format!(r"\x{{{first:x}}}-\x{{{last:x}}}") } else { format!("[^{ANY}]") }
}
