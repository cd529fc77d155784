//! The input of a custom tool's call. The model writes it as the one string argument of a function.

use serde_json::Value;

/// The one string in the JSON `arguments` of a custom tool's call, which may be unfinished:
/// `{"input":"ab` gives `ab`. Any key will do, since a model may not call it `input`.
pub fn raw_input_so_far(arguments: &str) -> Option<String> {
    let parse = |ending| serde_json::from_str::<Value>(&format!("{arguments}{ending}")).ok();
    let Value::Object(members) =
        [r#""}"#, "}", "", r#"":""}"#, r#"""}"#].into_iter().find_map(parse)?
    else {
        return None;
    };
    match Vec::from_iter(members.into_values()).as_slice() {
        [] => Some(String::new()),
        [Value::String(text)] => Some(text.clone()),
        _ => None,
    }
}

/// Arguments that are not one string are passed on as they are, so that nothing of them is lost.
pub fn raw_input(arguments: &str) -> String {
    raw_input_so_far(arguments).unwrap_or_else(|| arguments.to_owned())
}
