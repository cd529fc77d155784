//! Parses JSON from a client, within bounds that its size alone does not give.

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;

/// Templates and schemas are walked recursively.
const MAX_DEPTH: usize = 100;
/// Parsed, a value takes forty times the two bytes that can spell it.
const MAX_VALUES: usize = 1 << 20;

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let (mut depth, mut values, mut is_quoted) = (0_usize, 0, false);
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => _ = bytes.next(),
            _ if is_quoted => {}
            b'[' | b'{' => {
                (depth, values) = (depth + 1, values + 1);
                ensure!(depth <= MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
    }
    ensure!(values <= MAX_VALUES, "it has more than {MAX_VALUES} values");
    Ok(serde_json::from_slice(text)?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn brackets_count_only_outside_strings() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse::<Value>(nested(MAX_DEPTH).as_bytes()).is_ok());
        let too_deep = nested(MAX_DEPTH + 1);
        let quoted = json!(["\\", format!("\"{too_deep}")]);
        assert_eq!(parse::<Value>(quoted.to_string().as_bytes()).unwrap(), quoted);
        let error = parse::<Value>(format!(r#"["\\",{too_deep}]"#).as_bytes()).unwrap_err();
        assert_eq!(error.to_string(), "it is nested more than 100 deep");
    }
}
