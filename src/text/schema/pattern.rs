//! Parses clients' regular expressions. A grammar matches whole texts and has no anchors, so `^`
//! and `$` are removed, and an unanchored end of a search is padded with `.*`.

use std::iter::successors;

use anyhow::{Result, anyhow, ensure};
use llguidance::regex_to_lark;
use regex_syntax::{
    Error,
    hir::{Class, ClassUnicode, ClassUnicodeRange, Dot, Hir, HirKind, Look, Repetition},
};

pub const ANY_TEXT: &str = "(?s:.*)";
/// A Unicode class takes a few bytes to write, but kilobytes once it is parsed.
const MAX_LARGE_CLASSES: usize = 1024;
/// Each takes up to a kilobyte while a regex is parsed.
const MAX_OPERATORS: usize = 100_000;

/// The texts that match `regex`, in Rust's syntax, from their start to their end.
pub fn whole(regex: &str) -> Result<Hir> {
    without_anchors(&parse(&regex_to_lark(regex, "dw"))?, [Edge::Fixed; 2])
}

/// The texts in which a search finds `regex`.
pub(super) fn searched(regex: &Hir) -> Result<Hir> {
    without_anchors(regex, [Edge::Open; 2])
}

pub(super) fn parse(regex: &str) -> Result<Hir> {
    regex_syntax::parse(regex).map_err(|error| match error {
        Error::Parse(error) => anyhow!("{}", error.kind()),
        Error::Translate(error) => anyhow!("{}", error.kind()),
        other => other.into(),
    })
}

/// Fails if the regexes in a client's `source` would take too much memory or time to parse.
/// Otherwise returns the count of their costly classes. Where case is ignored, any class is costly.
pub fn check_size(source: &str) -> Result<usize> {
    let operators = source.matches(['.', '?', '*', '+', '{', '[', '(', '\\']).count();
    ensure!(operators <= MAX_OPERATORS, "it has over {MAX_OPERATORS} operators");
    let sets_flag =
        |group: &str| group.chars().take_while(char::is_ascii_alphabetic).any(|c| c == 'i');
    let ignores_case = source.split("(?").skip(1).any(sets_flag);
    let is_large = |escape: &&str| escape.starts_with(['p', 'P']);
    let count = source.split('\\').skip(1).filter(is_large).count()
        + if ignores_case { source.matches('[').count() } else { 0 };
    ensure!(count <= MAX_LARGE_CLASSES, "it has over {MAX_LARGE_CLASSES} Unicode classes");
    Ok(count)
}

/// What lies at one end of a part of a regex.
#[derive(Clone, Copy, PartialEq)]
enum Edge {
    /// Any text, unless an anchor forbids it.
    Open,
    /// The end of the text.
    Fixed,
    /// Another part of the regex.
    Inner,
}

fn without_anchors(hir: &Hir, mut edges: [Edge; 2]) -> Result<Hir> {
    let mut parts = match hir.kind() {
        HirKind::Capture(capture) => return without_anchors(&capture.sub, edges),
        HirKind::Alternation(options) if !hir.properties().look_set().is_empty() => {
            let options = options.iter().map(|option| without_anchors(option, edges));
            return Ok(Hir::alternation(options.collect::<Result<_>>()?));
        }
        HirKind::Concat(parts) => &parts[..],
        _ => std::slice::from_ref(hir),
    };
    let is = |part: &Hir, look| *part.kind() == HirKind::Look(look);
    while let [first, rest @ ..] = parts
        && is(first, Look::Start)
        && edges[0] != Edge::Inner
    {
        (parts, edges[0]) = (rest, Edge::Fixed);
    }
    while let [rest @ .., last] = parts
        && is(last, Look::End)
        && edges[1] != Edge::Inner
    {
        (parts, edges[1]) = (rest, Edge::Fixed);
    }
    if parts.is_empty() {
        return Ok(padded(Hir::empty(), edges));
    }
    let part = |(index, part): (usize, &Hir)| {
        let is_outer = [index == 0, index + 1 == parts.len()];
        let edges = [0, 1].map(|side| if is_outer[side] { edges[side] } else { Edge::Inner });
        if part.properties().look_set().is_empty() {
            return Ok(padded(part.clone(), edges));
        }
        let is_group = matches!(part.kind(), HirKind::Capture(_) | HirKind::Alternation(_));
        ensure!(is_group, "only ^ at the start and $ at the end are supported as assertions");
        without_anchors(part, edges)
    };
    Ok(Hir::concat(parts.iter().enumerate().map(part).collect::<Result<_>>()?))
}

/// A regex for some of the texts of the plain `regex`, none longer than `most` characters. Its runs
/// of characters are cut short, and its groups repeat only a few times. `None` if runs of a useful
/// length do not fit.
pub(super) fn shortened(regex: &str, most: u64) -> Option<String> {
    const SHORTEST_RUN: u32 = 24;
    let regex = parse(regex).ok()?;
    let runs = successors(Some(u32::try_from(most).ok()?), |run| Some(run - run.div_ceil(4)));
    let mut tries = runs.take_while(|&run| run >= SHORTEST_RUN).map(|run| with_runs(&regex, run));
    tries.find(|(_, length)| *length <= most).map(|(short, _)| print(&short))
}

/// `hir` with no run of over `run` characters, and its greatest length in characters or more.
fn with_runs(hir: &Hir, run: u32) -> (Hir, u64) {
    const MAX_ROUNDS: u32 = 3;
    let all = |parts: &[Hir]| -> (_, Vec<_>) { parts.iter().map(|p| with_runs(p, run)).unzip() };
    match hir.kind() {
        HirKind::Capture(group) => with_runs(&group.sub, run),
        HirKind::Concat(parts) => {
            let (parts, lengths) = all(parts);
            (Hir::concat(parts), lengths.into_iter().fold(0, u64::saturating_add))
        }
        HirKind::Alternation(options) => {
            let (options, lengths) = all(options);
            (Hir::alternation(options), lengths.into_iter().max().unwrap_or(0))
        }
        HirKind::Repetition(repeat) => {
            let (sub, length) = with_runs(&repeat.sub, run);
            let limit = if length == 1 { run } else { MAX_ROUNDS };
            let max = repeat.max.map_or(limit, |max| max.min(limit)).max(repeat.min);
            let repeat = Repetition { max: Some(max), ..repeat.with(sub) };
            (Hir::repetition(repeat), length.saturating_mul(max.into()))
        }
        HirKind::Literal(literal) => (hir.clone(), literal.0.len() as u64),
        _ => (hir.clone(), 1),
    }
}

/// Prints a parsed regex.
pub fn print(hir: &Hir) -> String {
    print_with(hir, &ClassUnicode::clone)
}

/// Turns a regex for whole texts into a `pattern` for llguidance's JSON Schema.
///
/// If a character class contains every control character, llguidance also lets it match the escapes
/// `\"` and `\\`. That is wrong for a class that lacks the quote or the backslash. So NUL is
/// removed from such a class, which then no longer contains every control character.
pub fn for_json(regex: &str) -> Result<String> {
    let has = |class: &ClassUnicode, c| {
        class.iter().any(|range| (range.start()..=range.end()).contains(&c))
    };
    let guarded = print_with(&whole(regex)?, &|class| {
        let mut class = class.clone();
        if !(has(&class, '"') && has(&class, '\\')) {
            class.difference(&ClassUnicode::new([ClassUnicodeRange::new('\0', '\0')]));
        }
        class
    });
    Ok(format!("^{guarded}$"))
}

/// Prints `hir` with `change` applied to each class. `Hir`'s own printing would turn `(?:a+)?` into
/// the lazy `a+?`.
fn print_with(hir: &Hir, change: &dyn Fn(&ClassUnicode) -> ClassUnicode) -> String {
    let print = |hir| print_with(hir, change);
    match hir.kind() {
        HirKind::Class(Class::Unicode(class)) => {
            Hir::class(Class::Unicode(change(class))).to_string()
        }
        HirKind::Capture(capture) => print(&capture.sub),
        HirKind::Concat(parts) => parts.iter().map(print).collect(),
        HirKind::Alternation(options) => {
            format!("(?:{})", Vec::from_iter(options.iter().map(print)).join("|"))
        }
        HirKind::Repetition(Repetition { min, max, sub, .. }) => {
            format!(
                "(?:{}){{{min},{}}}",
                print(sub),
                max.map_or(String::new(), |max| max.to_string())
            )
        }
        _ => hir.to_string(),
    }
}

fn padded(hir: Hir, edges: [Edge; 2]) -> Hir {
    let any = Repetition { min: 0, max: None, greedy: true, sub: Box::new(Hir::dot(Dot::AnyChar)) };
    let pad = |edge| if edge == Edge::Open { Hir::repetition(any.clone()) } else { Hir::empty() };
    Hir::concat(vec![pad(edges[0]), hir, pad(edges[1])])
}
