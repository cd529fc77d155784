//! Keeps the digits of a number in a past call, such as a 21-digit id, that 64 bits cannot hold.
//!
//! Such a number goes through the chat template as a marked string, and is put back afterwards.

use std::{borrow::Cow, sync::LazyLock};

use regex::{Captures, Regex};

/// The most digits with which an f64 is printed. A number with more would lose some.
const FLOAT_DIGITS: usize = 17;

/// Random, so that no client's text holds it.
static MARK: LazyLock<String> = LazyLock::new(|| format!("number{:032x}", fastrand::u128(..)));
static MARKED: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = format!(r#"(?:\\?["'])?{0}:([-+.\deE]+):(?:\\?["'])?"#, *MARK);
    Regex::new(&pattern).expect("it is a regex")
});
static STRING_OR_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?s:[^"\\]|\\.)*"|-?[0-9][-+.0-9eE]*"#).expect("it is a regex")
});

/// Turns each long number in a JSON text into a marked string.
pub fn shield(json: &str) -> Cow<'_, str> {
    STRING_OR_NUMBER.replace_all(json, |found: &Captures| {
        let text = &found[0];
        let digits = text.bytes().take_while(|byte| !b"eE\"".contains(byte));
        let fits = digits.filter(u8::is_ascii_digit).count() <= FLOAT_DIGITS
            && !text.parse().is_ok_and(f64::is_infinite)
            || text.parse::<i64>().is_ok();
        if fits { text.to_owned() } else { format!("\"{}:{text}:\"", *MARK) }
    })
}

/// Puts the numbers back into a rendered prompt, without any quotes that the template gave them.
pub fn restore(prompt: String) -> String {
    if prompt.contains(&*MARK) { MARKED.replace_all(&prompt, "$1").into_owned() } else { prompt }
}
