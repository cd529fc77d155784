//! Python's two kinds of format string, `%` and `str.format`. Each field's value is converted here
//! as Python would convert it, and minijinja then does the padding and the digits.

use minijinja::{
    Error, Value,
    formatting::{FormatStyle, format},
};

use super::{arguments::invalid, python};

/// `pattern % values`
pub fn printf(pattern: &str, values: &[Value]) -> Result<String, Error> {
    let (mut out, mut rest, mut unused) = (String::new(), pattern, values.iter());
    while let Some((text, field)) = rest.split_once('%') {
        let named = field.strip_prefix('(').and_then(|field| field.split_once(')'));
        let field = named.map_or(field, |(_, field)| field);
        let mut after = field
            .trim_start_matches(|c| matches!(c, '0'..='9' | '#' | '-' | '+' | ' ' | '.'))
            .chars();
        let flags = &field[..field.len() - after.as_str().len()];
        let conversion =
            after.next().ok_or_else(|| invalid("a format ends in the middle of a field"))?;
        (out, rest) = (out + text, after.as_str());
        if conversion == '%' {
            out.push('%');
            continue;
        }
        let value = match (named, values.first()) {
            (Some((name, _)), Some(map)) => map.get_attr(name)?,
            _ => unused.next().ok_or_else(|| invalid("not enough values for a format"))?.clone(),
        };
        let (conversion, value) = match conversion {
            's' => ('s', python::string(&value).into()),
            'r' => ('s', python::repr(&value).into()),
            'd' | 'i' if !value.is_integer() && value.is_number() => {
                ('d', (f64::try_from(value)? as i128).into())
            }
            other => (other, value),
        };
        out += &format(FormatStyle::Printf, &format!("%{flags}{conversion}"), &[value])?;
    }
    Ok(out + rest)
}

/// `pattern.format(*values)`. The last of the `values` may hold the keyword arguments.
pub fn braces(pattern: &str, values: &[Value]) -> Result<String, Error> {
    let (mut out, mut rest, mut places) = (String::new(), pattern, 0..);
    while let Some(at) = rest.find(['{', '}']) {
        let (brace, after) = rest[at..].split_at(1);
        out += &rest[..at];
        if let Some(after) = after.strip_prefix(brace) {
            (out, rest) = (out + brace, after);
            continue;
        }
        let field = after.split_once('}').filter(|_| brace == "{");
        let (field, after) = field.ok_or_else(|| invalid("a format has a single brace"))?;
        let (path, flags) = field.split_once(':').unwrap_or((field, ""));
        let (path, conversion) = path.split_once('!').unwrap_or((path, ""));
        let mut steps = path.split(['.', '[']).map(|step| step.trim_end_matches(']'));
        let root = match steps.next().unwrap_or_default() {
            "" => places.next().and_then(|place| values.get(place)).cloned(),
            name => match name.parse::<usize>() {
                Ok(place) => values.get(place).cloned(),
                Err(_) => values.last().and_then(|named| named.get_attr(name).ok()),
            },
        };
        let root = root.ok_or_else(|| invalid("not enough values for a format"))?;
        let value = steps.try_fold(root, |value, step| match step.parse() {
            Ok(index) => value.get_item_by_index(index),
            Err(_) => value.get_attr(step),
        })?;
        let value = match conversion {
            "r" => python::repr(&value).into(),
            "" if !flags.is_empty() => value,
            _ => python::string(&value).into(),
        };
        out += &format(FormatStyle::StrFormat, &format!("{{:{flags}}}"), &[value])?;
        rest = after;
    }
    Ok(out + rest)
}
