//! The methods of Python's `str`, `list` and `dict` that minijinja-contrib lacks or only
//! approximates. Methods that change a value are left out, since Transformers forbids them.

use std::sync::LazyLock;

use minijinja::{
    Error, State, Value,
    value::{Tuple, ValueKind},
};
use minijinja_contrib::pycompat;
use regex::Regex;

use super::{
    arguments::{Argument, bind, invalid},
    formats, python,
};

static DIGITS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^\d*$").unwrap());

pub fn call(state: &mut State, value: &Value, name: &str, given: &[Value]) -> Result<Value, Error> {
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    match (value.as_str(), name) {
        (Some(text), _) if let Some(result) = of_text(text, name, given)? => Ok(result),
        (None, "copy") if is_list || value.kind() == ValueKind::Map => Ok(value.clone()),
        (None, "index" | "count") if is_list => {
            let (wanted, mut items) = (given.first(), value.try_iter()?);
            let is_wanted = |item: &Value| Some(item) == wanted;
            let found = match name {
                "count" => Some(items.filter(is_wanted).count()),
                _ => items.position(|item| is_wanted(&item)),
            };
            found.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        _ => pycompat::unknown_method_callback(state, value, name, given),
    }
}

/// `None` for a method that is left to minijinja-contrib.
fn of_text(text: &str, name: &str, given: &[Value]) -> Result<Option<Value>, Error> {
    let all = |is_fit: fn(char) -> bool| !text.is_empty() && text.chars().all(is_fit);
    Ok(Some(match name {
        "split" | "rsplit" => {
            let [separator, most] = bind(given, ["sep", "maxsplit"])?;
            let cuts =
                most.integer()?.and_then(|most| most.try_into().ok()).unwrap_or(text.len() + 1);
            split(text, separator.optional_text()?, cuts, name == "rsplit")?.into_iter().collect()
        }
        "splitlines" => lines(text, bind(given, ["keepends"])?[0].is_true()).into_iter().collect(),
        "partition" | "rpartition" => {
            let [separator] = bind(given, ["sep"])?;
            let separator = separator.text()?;
            let (halves, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = halves.map_or(whole, |(before, after)| [before, separator, after]);
            Tuple::from(parts.map(Value::from)).into()
        }
        "removeprefix" => {
            text.strip_prefix(bind(given, ["prefix"])?[0].text()?).unwrap_or(text).into()
        }
        "removesuffix" => {
            text.strip_suffix(bind(given, ["suffix"])?[0].text()?).unwrap_or(text).into()
        }
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = bind(given, ["chars"])?;
            let chars = chars.optional_text()?;
            let goes = |c| chars.map_or(is_space(c), |chars| chars.contains(c));
            let text = if name == "rstrip" { text } else { text.trim_start_matches(goes) };
            if name == "lstrip" { text } else { text.trim_end_matches(goes) }.into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, name, bind(given, ["sub", "start", "end"])?)?
        }
        "ljust" | "rjust" | "center" | "zfill" => {
            pad(text, name, bind(given, ["width", "fillchar"])?)?.into()
        }
        "expandtabs" => expand_tabs(text, bind(given, ["tabsize"])?[0].width(8)?).into(),
        "format" => formats::braces(text, given)?.into(),
        "title" => title(text).into(),
        "casefold" => text.to_uppercase().to_lowercase().into(),
        "swapcase" => {
            let swap = |c: char| {
                if c.is_uppercase() {
                    c.to_lowercase().to_string()
                } else {
                    c.to_uppercase().to_string()
                }
            };
            String::from_iter(text.chars().map(swap)).into()
        }
        "istitle" => (text.chars().any(char::is_uppercase) && title(text) == text).into(),
        "isdigit" | "isdecimal" => (!text.is_empty() && DIGITS.is_match(text)).into(),
        "isspace" => all(is_space).into(),
        "isprintable" => text.chars().all(python::is_printable).into(),
        "isidentifier" => (all(is_in_word) && !text.starts_with(char::is_numeric)).into(),
        _ => return Ok(None),
    }))
}

/// Python's whitespace also includes the four ASCII separators, 0x1c to 0x1f.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

pub fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    cuts: usize,
    from_end: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut parts = Vec::new();
    match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_end => {
            parts.extend(text.rsplitn(cuts.saturating_add(1), separator))
        }
        Some(separator) => parts.extend(text.splitn(cuts.saturating_add(1), separator)),
        None => {
            let trim = |text: &'a str| {
                if from_end {
                    text.trim_end_matches(is_space)
                } else {
                    text.trim_start_matches(is_space)
                }
            };
            let mut rest = trim(text);
            while !rest.is_empty() {
                let cut = if from_end {
                    rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
                } else {
                    rest.split_once(is_space)
                };
                let (word, after) = cut.filter(|_| parts.len() < cuts).unwrap_or((rest, ""));
                parts.push(word);
                rest = trim(after);
            }
        }
    }
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

pub fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let ends_line =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let end = text.find(ends_line).unwrap_or(text.len());
        let next = if text[end..].starts_with("\r\n") {
            end + 2
        } else {
            text.ceil_char_boundary(end + 1)
        };
        lines.push(&text[..if keeps_ends { next } else { end }]);
        text = &text[next..];
    }
    lines
}

/// Positions count characters, and negative ones count from the end.
fn search(text: &str, name: &str, [wanted, start, end]: [Argument; 3]) -> Result<Value, Error> {
    let position = |at: i64| {
        if at < 0 {
            text.chars().count().saturating_sub(at.unsigned_abs() as usize)
        } else {
            at as usize
        }
    };
    let offset = |position| text.char_indices().map(|(at, _)| at).chain([text.len()]).nth(position);
    let start = start.integer()?.map_or(0, position);
    let end = end.integer()?.map(position).and_then(offset).unwrap_or(text.len());
    let part = offset(start).and_then(|start| text.get(start..end));
    if name.ends_with("with") {
        let choices = match &wanted.0 {
            Some(choices) if choices.as_str().is_none() => choices.try_iter()?.collect(),
            _ => vec![Value::from(wanted.text()?)],
        };
        let fits = |(part, choice): (&str, &str)| {
            if name == "startswith" { part.starts_with(choice) } else { part.ends_with(choice) }
        };
        return Ok(choices.iter().any(|choice| part.zip(choice.as_str()).is_some_and(fits)).into());
    }
    let wanted = wanted.text()?;
    if name == "count" {
        return Ok(part.map_or(0, |part| part.matches(wanted).count()).into());
    }
    let found = part.and_then(|part| {
        let at = if name.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) }?;
        Some(start + part[..at].chars().count())
    });
    let not_found = name.ends_with("find").then(|| Value::from(-1));
    found.map(Value::from).or(not_found).ok_or_else(|| invalid("the substring was not found"))
}

fn pad(text: &str, name: &str, [width, fill]: [Argument; 2]) -> Result<String, Error> {
    let (width, fill) = (width.width(80)?, fill.optional_text()?.unwrap_or(" "));
    let (missing, fill) =
        (width.saturating_sub(text.chars().count()), &fill[..fill.ceil_char_boundary(1)]);
    let before = match name {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        // `center`: if the padding is odd, Python puts the extra character first only if the width
        // is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    Ok([&fill.repeat(before), text, &fill.repeat(missing - before)].concat())
}

fn expand_tabs(text: &str, size: usize) -> String {
    let (mut expanded, mut column, size) = (String::new(), 0, size.min(python::MOST_INDENT));
    for c in text.chars() {
        let (c, count) = if c == '\t' { (' ', size - column % size.max(1)) } else { (c, 1) };
        expanded.extend(std::iter::repeat_n(c, count));
        column = if matches!(c, '\n' | '\r') { 0 } else { column + count };
    }
    expanded
}

fn title(text: &str) -> String {
    let (mut titled, mut follows_letter) = (String::new(), false);
    for c in text.chars() {
        match follows_letter {
            true => titled.extend(c.to_lowercase()),
            false => titled.extend(c.to_uppercase()),
        }
        follows_letter = c.is_lowercase() || c.is_uppercase();
    }
    titled
}
