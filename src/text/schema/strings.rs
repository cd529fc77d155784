//! Formats, lengths and excluded values, as regular expressions that the whole of a string must
//! match.

use std::collections::BTreeMap;

use regex_syntax::escape;

use super::{pattern::ANY_TEXT, variant::SizeBounds};

const YEAR: &str = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
const MULTIPLE_OF_FOUR: &str = "(0[48]|[2468][048]|[13579][26])";
const DAY: &str =
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
const TIME: &str =
    r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const CLOCK_SPAN: &str = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
const OCTET: &str = "(25[0-5]|(2[0-4]|1[0-9]|[1-9])?[0-9])";
const HEXTET: &str = "[0-9a-fA-F]{1,4}";
const LABEL_END: &str = "([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const MAILBOX_WORD: &str = "[a-zA-Z0-9_%+'-]+";
const URI_CHARACTER: &str = "[a-zA-Z0-9._~!$&'()*+,;=-]|%[0-9a-fA-F]{2}";
const JSON_POINTER: &str = "(/([^/~]|~[01])*)*";
const MAX_HOSTNAME: u64 = 253;

/// The regex for a `format`, and its greatest length if it has one. Rare spellings that few parsers
/// accept, such as leap seconds, are left out.
pub fn format(name: &str) -> Option<(String, Option<u64>)> {
    let date = format!("({YEAR}-{DAY}|([0-9]{{2}}{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)-02-29)");
    let subdomain = format!(r"([a-zA-Z0-9]{LABEL_END}\.)");
    let pattern = match name {
        "date" => date,
        "time" => TIME.to_owned(),
        "date-time" => format!("{date}T{TIME}"),
        "duration" => format!(
            "P([0-9]+W|{CLOCK_SPAN}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({CLOCK_SPAN})?)"
        ),
        "uuid" => uuid("[0-9a-fA-F]", "[0-9a-fA-F]"),
        // pydantic's formats name the UUID's version.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            uuid(&name[4..], "[89abAB]")
        }
        "email" | "idn-email" => {
            format!(r"{MAILBOX_WORD}(\.{MAILBOX_WORD})*@{subdomain}+[a-zA-Z]{{2,63}}")
        }
        "hostname" => {
            return Some((format!("{subdomain}*[a-zA-Z]{LABEL_END}"), Some(MAX_HOSTNAME)));
        }
        "idn-hostname" => r"([a-z0-9](-?[a-z0-9]){0,24}\.){0,4}[a-z](-?[a-z0-9]){0,24}".to_owned(),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => ipv6(),
        "uri" | "iri" => uri(false),
        "uri-reference" | "iri-reference" => uri(true),
        "uri-template" => {
            r"([a-zA-Z0-9._~!$&()*+,;=:@/?#-]|\{[+#./;?&]?[a-zA-Z0-9_]+(,[a-zA-Z0-9_]+)*\})*"
                .to_owned()
        }
        "regex" => plain_regex(),
        "json-pointer" => JSON_POINTER.to_owned(),
        "relative-json-pointer" => format!("(0|[1-9][0-9]*)(#|{JSON_POINTER})"),
        _ => return None,
    };
    Some((pattern, None))
}

fn uuid(version: &str, variant: &str) -> String {
    let hex = |count: u8| format!("[0-9a-fA-F]{{{count}}}");
    format!("{}-{}-{version}{}-{variant}{}-{}", hex(8), hex(4), hex(3), hex(3), hex(12))
}

/// Eight groups, or at most seven around a double colon.
fn ipv6() -> String {
    let groups = |least: usize, most: usize| match most {
        0 => String::new(),
        _ => format!("{HEXTET}(:{HEXTET}){{{},{}}}", least - 1, most - 1),
    };
    let short =
        (0..8).map(|before| format!("|{}::({})?", groups(before, before), groups(1, 7 - before)));
    groups(8, 8) + &String::from_iter(short)
}

/// A URI by RFC 3986.
fn uri(may_be_relative: bool) -> String {
    let [plain, in_path] = ["", "|[:@]"].map(|more| format!("({URI_CHARACTER}{more})"));
    let (segments, ipv6) = (format!("(/{in_path}*)*"), ipv6());
    let authority = format!(r"//(({plain}|:)*@)?({plain}*|\[({ipv6})\])(:[0-9]*)?");
    let rooted = format!("{authority}{segments}|/({in_path}+{segments})?");
    let absolute = format!("[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{in_path}+{segments})?");
    let relative =
        if may_be_relative { format!("|{rooted}|({plain}+{segments})?") } else { String::new() };
    format!(r"({absolute}{relative})(\?({in_path}|[/?])*)?(#({in_path}|[/?])*)?")
}

/// A regex for the regexes that every dialect reads, with groups nested at most two deep.
fn plain_regex() -> String {
    let class = r"\[\^?(a-z|A-Z|0-9|\\[dsw]|[a-zA-Z0-9_ .,@/+])+\]";
    let atom = format!(r"[^\\^$*+?()\[\]{{}}|]|\\[dDsSwWnt\\^$.*+?()\[\]{{}}|/]|{class}");
    let count = r"[*+?]\??|\{([0-9]{1,3},?|[01],[1-9][0-9]?)\}";
    let pieces = |group: &str| format!(r"(({atom}{group})({count})?|[$^|]|\\b)*");
    (0..2).fold(pieces(""), |inner, _| pieces(&format!(r"|\((\?:)?{inner}\)")))
}

/// A regex for any string but `texts`: one that is a shorter prefix of them, or that departs from
/// all of them at some character.
pub fn other_than<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let mut prefixes = BTreeMap::<&str, (String, bool)>::new();
    for text in texts {
        for (at, next) in text.char_indices() {
            prefixes.entry(&text[..at]).or_default().0 += &format!(r"\x{{{:x}}}", u32::from(next));
        }
        prefixes.entry(text).or_default().1 = true;
    }
    let way = |(prefix, (next, is_excluded)): (&str, (String, bool))| {
        let other = if next.is_empty() { "(?s:.)".to_owned() } else { format!("[^{next}]") };
        format!("{}({other}{ANY_TEXT}){}", escape(prefix), if is_excluded { "" } else { "?" })
    };
    Vec::from_iter(prefixes.into_iter().map(way)).join("|")
}

pub fn of_length(SizeBounds { least, most }: SizeBounds) -> String {
    let most = most.filter(|&most| most < i32::MAX as u64).map(|most| most.to_string());
    format!("(?s:.){{{least},{}}}", most.unwrap_or_default())
}
