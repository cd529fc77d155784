//! Bounds a client's grammar in llguidance's Lark, which llguidance gets as it is. Its budgets cover
//! neither its recursion, nor the parsing of regexes, nor a large `multipleOf`.

use anyhow::{Result, ensure};
use serde_json::{Deserializer, Value as Json};

use crate::text::schema::{MAX_DIVISOR, pattern};

const MAX_LEVELS: usize = 1 << 14;
/// Here `\w` and `\d` stand for all letters and digits of Unicode, which take kilobytes each.
const MAX_SHORTHANDS: usize = 4096;

/// An upper bound on how deeply llguidance recurses into `source`. Each level takes a definition, a
/// JSON member, a group or a negation.
pub fn levels(source: &str) -> usize {
    source.matches([':', '(', '[', '~']).count().min(MAX_LEVELS + 1)
}

pub fn check(source: &str) -> Result<()> {
    ensure!(levels(source) <= MAX_LEVELS, "it has over {MAX_LEVELS} rules and groups");
    pattern::check_size(source)?;
    let is_shorthand = |escape: &&str| escape.starts_with(['w', 'W', 'd', 'D']);
    let shorthands = source.split('\\').filter(is_shorthand).count();
    ensure!(shorthands <= MAX_SHORTHANDS, r"it has \w and \d over {MAX_SHORTHANDS} times");
    for (at, keyword) in source.match_indices("%json") {
        let schema = Deserializer::from_str(&source[at + keyword.len()..]).into_iter().next();
        ensure!(
            !schema.and_then(Result::ok).is_some_and(|schema| has_large_step(&schema)),
            "a multipleOf in %json has too many digits; send the schema as json_schema"
        );
    }
    Ok(())
}

fn has_large_step(schema: &Json) -> bool {
    let is_large = |step: f64| {
        let digits = step.abs().to_string().replace('.', "");
        !digits.parse().is_ok_and(|digits: u128| digits <= MAX_DIVISOR)
    };
    match schema {
        Json::Array(items) => items.iter().any(has_large_step),
        Json::Object(members) => {
            schema["multipleOf"].as_f64().is_some_and(is_large)
                || members.values().any(has_large_step)
        }
        _ => false,
    }
}
