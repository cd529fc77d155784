//! Links, of which only those to the web and to mail can be followed.

use std::sync::LazyLock;

use regex::Regex;

use super::parts::Parts;

/// A bare address takes in parentheses only as a pair, and does not end with punctuation. Chinese has no
/// space before its punctuation, so that ends an address too.
static BARE_ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    let plain = r#"[^\s<>"()\[\]`，。；：！？、（）【】《》“”]"#;
    let pair = format!(r"\({plain}*\)");
    Regex::new(&format!(r"https?://(?:{plain}|{pair})*(?:[{plain}--[.,;:!?'*_~]]|{pair})"))
        .expect("it is a regex")
});

pub fn open(out: &mut Parts, address: &str) {
    let can_follow = ["http://", "https://", "mailto:"]
        .iter()
        .any(|scheme| address.to_lowercase().starts_with(scheme));
    match can_follow {
        true => out.open("a", [("href", address)]),
        false => out.open("span", [("title", address)]),
    }
}

pub fn write_text(out: &mut Parts, text: &str) {
    let mut written = 0;
    for address in BARE_ADDRESS.find_iter(text) {
        out.text(&text[written..address.start()]);
        out.leaf("a", [("href", address.as_str())], address.as_str());
        written = address.end();
    }
    out.text(&text[written..]);
}
