//! Jinja2's meaning for `~`, `%` and slices. minijinja's operators cannot be replaced, so the
//! template is parsed to find these, and its source is rewritten to use filters and a method.

use anyhow::{Context, Result};
use minijinja::{Error, Value, machinery::parse, syntax::SyntaxConfig, value::ValueKind};
use serde_json::Value as Json;

use super::{arguments::invalid, formats::printf};

/// `a ~ b` becomes `(a)|string ~ (b)|string`, and `a % b` becomes `(a)|percent(b)`, and `a[1:]`
/// becomes `a[1:].collect_slice()`.
pub fn spell_as_filters(source: &str, name: &str, syntax: SyntaxConfig) -> Result<String> {
    let tree = serde_json::to_value(parse(source, name, syntax)?)?;
    let mut edits = Vec::new();
    collect_edits(&tree, source, &mut edits).context("an operator cannot be located")?;
    // The sort is stable, so an inner expression is closed before the one around it.
    edits.sort_by_key(|edit| edit.at);
    let (mut spelled, mut copied) = (String::new(), 0);
    for Edit { at, replaces, text } in edits {
        spelled.extend([source.get(copied..at).context("two operators overlap")?, text]);
        copied = at + replaces;
    }
    Ok(spelled + &source[copied..])
}

/// Offsets and lengths are in bytes.
struct Edit {
    at: usize,
    replaces: usize,
    text: &'static str,
}

/// Walks minijinja's syntax tree, in which an expression is
/// `{"expr": kind, "inner": [fields, span]}`.
fn collect_edits(node: &Json, source: &str, edits: &mut Vec<Edit>) -> Option<()> {
    let members = node.as_object().into_iter().flat_map(|members| members.values());
    for child in members.chain(node.as_array().into_iter().flatten()) {
        collect_edits(child, source, edits)?;
    }
    let operator = |node: &Json| node["inner"][0]["op"].as_str().map(str::to_owned);
    let offset = |node: &Json, which| Some(node["inner"][1][which].as_u64()? as usize);
    if node["expr"] == "Slice" {
        edits.push(Edit { at: offset(node, "end_offset")?, replaces: 0, text: ".collect_slice()" });
    }
    let left = &node["inner"][0]["left"];
    let (sign, [before, between, after]) = match operator(node).as_deref() {
        // In `a ~ b ~ c` the left side is a string already. Wrapping it again would nest long
        // chains deeply.
        Some("Concat") if operator(left) == operator(node) => ('~', ["", "~(", ")|string "]),
        Some("Concat") => ('~', ["(", ")|string~(", ")|string "]),
        Some("Rem") => ('%', ["(", ")|percent(", ")"]),
        _ => return Some(()),
    };
    let left_end = offset(left, "end_offset")?;
    edits.extend([
        Edit { at: offset(node, "start_offset")?, replaces: 0, text: before },
        Edit { at: left_end + source.get(left_end..)?.find(sign)?, replaces: 1, text: between },
        Edit { at: offset(node, "end_offset")?, replaces: 0, text: after },
    ]);
    Some(())
}

/// minijinja's slice of a list is lazy, and is walked from its start at each index. A template that
/// looks at each message's neighbour in `messages[1:]` would then take quadratic time.
pub fn collect_slice(slice: &Value) -> Result<Value, Error> {
    match slice.kind() {
        ValueKind::Iterable => Ok(Vec::from_iter(slice.try_iter()?).into()),
        _ => Ok(slice.clone()),
    }
}

/// `left % right`: a formatted string, or a remainder with the sign of the divisor.
pub fn percent(left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let values: Vec<Value> =
            if right.is_tuple() { right.try_iter()?.collect() } else { vec![right.clone()] };
        return printf(pattern, &values).map(Value::from);
    }
    let by_zero = || invalid("a remainder of a division by zero");
    if let Some((a, b)) =
        left.as_i64().zip(right.as_i64()).filter(|_| left.is_integer() && right.is_integer())
    {
        let rest = a.checked_rem_euclid(b).ok_or_else(by_zero)?;
        return Ok(Value::from(if b < 0 && rest > 0 { rest + b } else { rest }));
    }
    let (a, b) = (f64::try_from(left.clone())?, f64::try_from(right.clone())?);
    let rest = Some(a.rem_euclid(b)).filter(|_| b != 0.0).ok_or_else(by_zero)?;
    Ok(Value::from(if b < 0.0 && rest > 0.0 { rest + b } else { rest }))
}
