//! Formulas, from LaTeX to MathML.
//!
//! The Markdown parser knows `$…$`. But models mostly write `\(…\)` and `\[…\]`, which it would take for
//! escapes, and it would read a line of `=` or `- x` within `$$…$$` as a heading or a list. So those
//! formulas are found first, and the parser gets a mask of the same length in their place.

use std::{borrow::Cow, collections::BTreeMap, ops::Range, sync::LazyLock};

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};
use pulldown_cmark::{Event, Options, Parser, Tag};
use regex::Regex;
use roxmltree::{Document, Node};

use super::parts::Parts;

/// This also bounds the converter's recursion.
const MAX_BYTES: usize = 4000;

static DELIMITER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\[\\()\[\]$]|\$\$|\n\s*\n").expect("it is a regex"));

pub struct Formulas {
    pub masked: String,
    /// From each mask's start to its end.
    masks: BTreeMap<usize, usize>,
}

impl Formulas {
    pub fn find(text: &str, options: Options) -> Self {
        let is_code = |(event, _): &(Event, _)| {
            matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_)))
        };
        let mut code = Parser::new_ext(text, options)
            .into_offset_iter()
            .filter(is_code)
            .map(|(_, range)| range)
            .peekable();
        let (mut masked, mut masks, mut open) =
            (text.to_owned(), BTreeMap::new(), None::<regex::Match>);
        for found in DELIMITER.find_iter(text) {
            // No formula reaches into code, or across an empty line.
            while code.next_if(|range| range.end <= found.start()).is_some() {
                open = None;
            }
            match (open.map(|open| open.as_str()), found.as_str()) {
                _ if code.peek().is_some_and(|range| range.start <= found.start()) => open = None,
                (Some(r"\("), r"\)") | (Some(r"\["), r"\]") | (Some("$$"), "$$") => {
                    let range = open.take().map_or(0, |open| open.start())..found.end();
                    // `\[1\]` is how a careful writer spells a citation.
                    let is_word =
                        text[range.start + 2..found.start()].chars().all(char::is_alphanumeric);
                    if !(is_word && found.as_str() == r"\]") {
                        masked.replace_range(
                            range.clone(),
                            &format!("${}$", "x".repeat(range.len() - 2)),
                        );
                        masks.insert(range.start, range.end);
                    }
                }
                (None, r"\(" | r"\[" | "$$") => open = Some(found),
                (_, other) if other.starts_with('\n') => open = None,
                _ => {}
            }
        }
        Self { masked, masks }
    }

    /// For text in which the parser has not taken a mask for a formula, as in raw HTML.
    pub fn unmask<'a>(&self, text: &'a str, parsed: &'a str, range: Range<usize>) -> Cow<'a, str> {
        let first = self.masks.range(..=range.start).next_back().map_or(0, |(&start, _)| start);
        let has_mask =
            self.masks.range(first..range.end.max(first)).any(|(_, &end)| end > range.start);
        text.get(range).filter(|_| has_mask).unwrap_or(parsed).into()
    }

    /// What cannot be converted is shown as it was written.
    pub fn write(
        &self,
        out: &mut Parts,
        text: &str,
        parsed: &str,
        range: Range<usize>,
        is_block: bool,
    ) {
        let source = text.get(range.clone()).unwrap_or(parsed);
        let (latex, is_block) = if self.masks.get(&range.start) == Some(&range.end) {
            // Within a quote, each line starts with its mark.
            (source[2..source.len() - 2].replace("\n>", "\n").into(), !source.starts_with(r"\("))
        } else if text
            .get(range.end..)
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_alphanumeric()))
        {
            // As in "$5-$10" and "$HOME/$USER".
            return out.text(source);
        } else {
            (self.unmask(text, parsed, range.start + 1..range.end - 1), is_block)
        };
        match to_mathml(&latex, is_block).as_deref().map(Document::parse) {
            Some(Ok(document)) => write_node(out, document.root_element()),
            _ => out.text(source),
        }
    }
}

fn to_mathml(latex: &str, is_block: bool) -> Option<String> {
    let display = if is_block { MathDisplay::Block } else { MathDisplay::Inline };
    // MathML Core has no box, and reasoning models put every result in one.
    let macros = vec![("boxed".to_owned(), r"{[\,#1\,]}".to_owned())];
    let config =
        MathCoreConfig { macros, allow_unreliable_rendering: true, ..MathCoreConfig::default() };
    let converter = LatexToMathML::new(config).ok().filter(|_| latex.len() <= MAX_BYTES)?;
    Some(converter.convert_with_local_state(latex, display).ok()?.mathml)
}

fn write_node(out: &mut Parts, node: Node) {
    if !node.is_element() {
        return out.text(node.text().unwrap_or_default());
    }
    out.open(
        node.tag_name().name(),
        node.attributes().map(|attribute| (attribute.name(), attribute.value())),
    );
    node.children().for_each(|child| write_node(out, child));
    out.close();
}
