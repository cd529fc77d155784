//! Weakens a schema that is not strict until it compiles. Which keywords make
//! llguidance run into a limit shows only in compiling, so all costly ones are removed, and then
//! restored by bisection.

use serde_json::{Value as Json, json};

use crate::text::calls::Tool;

/// These go only if nothing compiles with them, and never from the schema of an answer.
const ESSENTIAL: [&str; 2] = ["enum", "multipleOf"];
const COSTLY: [&str; 9] = [
    "pattern",
    "format",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "multipleOf",
    "enum",
    "patternProperties",
];
const MAX_TRIALS: usize = 32;

/// The tool with no conditions on its arguments.
pub fn with_any_arguments(tool: &Tool) -> Tool {
    Tool { name: tool.name.clone(), parameters: json!({}), ..Tool::default() }
}

/// The tool with as much of its schema as `compiles`.
pub fn loosened_tool(tool: &Tool, compiles: impl Fn(&Tool) -> bool) -> Tool {
    let with = |parameters| Tool { parameters, ..with_any_arguments(tool) };
    let compiles = |schema: &Json| compiles(&with(schema.clone()));
    let schema = &tool.parameters;
    with(
        compiles(schema)
            .then(|| schema.clone())
            .or_else(|| loosened(schema, compiles))
            .or_else(|| keeping_at_least(schema, &[], compiles))
            .unwrap_or(json!({})),
    )
}

/// As much of `schema` as `compiles`, with its `ESSENTIAL` keywords.
pub fn loosened(schema: &Json, compiles: impl Fn(&Json) -> bool) -> Option<Json> {
    keeping_at_least(schema, &ESSENTIAL, compiles)
}

fn keeping_at_least(
    schema: &Json,
    essential: &[&str],
    compiles: impl Fn(&Json) -> bool,
) -> Option<Json> {
    let keeping = |kept: &[bool]| {
        let (mut less, mut kept) = (schema.clone(), kept.iter());
        retain_costly(&mut less, &mut |name| {
            essential.contains(&name) || kept.next() == Some(&true)
        });
        less
    };
    let mut kept = Vec::new();
    retain_costly(&mut schema.clone(), &mut |name| {
        kept.extend((!essential.contains(&name)).then_some(false));
        true
    });
    if kept.is_empty() || !compiles(&keeping(&kept)) {
        return None;
    }
    // The keywords are restored in runs. A run that does not compile is halved, and each half tried
    // again.
    let mut runs =
        std::collections::VecDeque::from([0..kept.len() / 2, kept.len() / 2..kept.len()]);
    for _ in 0..MAX_TRIALS {
        let Some(run) = runs.pop_front() else { break };
        kept[run.clone()].fill(true);
        if !compiles(&keeping(&kept)) {
            kept[run.clone()].fill(false);
            let middle = run.start.midpoint(run.end);
            runs.extend([run.start..middle, middle..run.end].into_iter().filter(|_| run.len() > 1));
        }
    }
    Some(keeping(&kept))
}

/// Raises each `maxLength` that would take much memory in counting to a value that is not counted,
/// and returns the least of them. The keyword stays, since a bare string without one may go on past
/// its closing tag. A limit beside a pattern is left alone, since it may change that pattern.
pub fn lift_long_limits(schema: &mut Json) -> Option<u64> {
    const LONG: u64 = 4096;
    const ENDLESS: u64 = 1 << 40;
    let members = match schema {
        Json::Object(members) => members,
        Json::Array(items) => return items.iter_mut().filter_map(lift_long_limits).min(),
        _ => return None,
    };
    let is_plain = !members.contains_key("pattern") && !members.contains_key("format");
    let lift = |(name, value): (&String, &mut Json)| match value.as_u64() {
        Some(limit @ LONG..) if name == "maxLength" && is_plain => {
            *value = json!(ENDLESS);
            Some(limit)
        }
        _ if is_constant(name, value) => None,
        _ => lift_long_limits(value),
    };
    members.iter_mut().filter_map(lift).min()
}

/// Whether a member of a schema is data, in which a key such as "format" is no keyword.
fn is_constant(name: &str, value: &Json) -> bool {
    name == "const" || name == "enum" && value.is_array()
}

/// Removes each costly keyword for which `keeps` returns false. The order of the calls is always
/// the same.
fn retain_costly(schema: &mut Json, keeps: &mut impl FnMut(&str) -> bool) {
    match schema {
        Json::Object(members) => {
            for (name, member) in members.iter_mut() {
                if !is_constant(name, member) {
                    retain_costly(member, keeps);
                }
            }
            // A property can be named "pattern" too. Its value is then an object, which that of a
            // keyword is not.
            let is_keyword =
                |name: &str, value: &Json| !value.is_object() || name == "patternProperties";
            members.retain(|name, value| {
                !(COSTLY.contains(&name.as_str()) && is_keyword(name, value)) || keeps(name)
            });
        }
        Json::Array(items) => items.iter_mut().for_each(|item| retain_costly(item, keeps)),
        _ => {}
    }
}
