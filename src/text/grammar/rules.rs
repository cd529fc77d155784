//! A context-free grammar over characters, into which GBNF, Lark and regular expressions are
//! parsed.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
};

use anyhow::{Context, Result, bail};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};
use serde_json::Value as Json;

use crate::text::schema::pattern;

/// A choice among more options than this is turned into a trie.
const MAX_PLAIN_OPTIONS: usize = 16;

pub type Id = usize;

#[derive(Clone)]
pub enum Node {
    Text(String),
    Class(ClassUnicode),
    /// Any token with one of these ids.
    Tokens(Vec<RangeInclusive<u32>>),
    Sequence(Vec<Id>),
    Choice(Vec<Id>),
    Repeat(Id, u32, Option<u32>),
    /// A rule that has been used but not defined so far.
    Missing(String),
}

impl Node {
    pub fn children(&self) -> &[Id] {
        match self {
            Self::Sequence(children) | Self::Choice(children) => children,
            Self::Repeat(inner, ..) => std::slice::from_ref(inner),
            _ => &[],
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    First,
    Last,
}

/// The nodes refer to each other by their indices, and so can form cycles.
#[derive(Default)]
pub struct Rules {
    pub nodes: Vec<Node>,
    names: HashMap<String, Id>,
}

impl Rules {
    pub fn add(&mut self, node: Node) -> Id {
        match node {
            Node::Sequence(only) | Node::Choice(only) if only.len() == 1 => only[0],
            node => {
                self.nodes.push(node);
                self.nodes.len() - 1
            }
        }
    }

    pub fn text(&mut self, text: &str) -> Id {
        self.add(Node::Text(text.to_owned()))
    }

    pub fn named(&mut self, name: &str) -> Id {
        if !self.names.contains_key(name) {
            let id = self.add(Node::Missing(name.to_owned()));
            self.names.insert(name.to_owned(), id);
        }
        self.names[name]
    }

    /// Defines a rule. Recursion at either end becomes a loop, which is much faster to follow:
    /// `list ::= item list | end` becomes `item* end`.
    ///
    /// In general, the rule is `s ::= prefix s | s suffix | s infix s | atom`, which becomes
    /// `term (infix term)*` with `term ::= prefix* atom suffix*`. That has the same texts, but no
    /// longer a parse for each way of bracketing them.
    pub fn define(&mut self, name: &str, body: Id) {
        let rule = self.named(name);
        self.nodes[rule] = Node::Missing(name.to_owned());
        let [rounds, exits] = self.split(Some(body), rule, End::Last);
        let [infix, prefix] = self.split(rounds, rule, End::First);
        let [suffix, atom] = self.split(exits, rule, End::First);
        let atom = atom.unwrap_or_else(|| self.add(Node::Choice(Vec::new())));
        let [before, after] = [prefix, suffix].map(|part| part.map(|part| self.any_count(part)));
        let term =
            self.add(Node::Sequence([before, Some(atom), after].into_iter().flatten().collect()));
        let body = infix.map_or(term, |infix| {
            let next = self.add(Node::Sequence(vec![infix, term]));
            let parts = vec![term, self.any_count(next)];
            self.add(Node::Sequence(parts))
        });
        self.nodes[rule] = Node::Sequence(vec![body]);
    }

    fn any_count(&mut self, inner: Id) -> Id {
        self.add(Node::Repeat(inner, 0, None))
    }

    /// Splits node `id` into the ways that have `rule` at one `end`, less that `rule`, and all other
    /// ways. `None` stands for no way at all. For `item list | stop`, the rule `list` and the last
    /// end, the result is `[item, stop]`.
    fn split(&mut self, id: Option<Id>, rule: Id, end: End) -> [Option<Id>; 2] {
        let unchanged = [None, id];
        let Some(id) = id else { return unchanged };
        if id == rule {
            return [Some(self.add(Node::Sequence(Vec::new()))), None];
        }
        match self.nodes[id].clone() {
            // A sequence of one part is always a named rule. The search does not enter other rules.
            Node::Sequence(mut parts) if parts.len() > 1 => {
                let at = if end == End::First { 0 } else { parts.len() - 1 };
                let ways @ [Some(_), _] = self.split(Some(parts[at]), rule, end) else {
                    return unchanged;
                };
                ways.map(|way| {
                    parts[at] = way?;
                    Some(self.add(Node::Sequence(parts.clone())))
                })
            }
            Node::Choice(options) => {
                let ways = options.into_iter().map(|option| self.split(Some(option), rule, end));
                let ways = Vec::from_iter(ways);
                let sides = [0, 1].map(|side| Vec::from_iter(ways.iter().filter_map(|w| w[side])));
                if sides[0].is_empty() {
                    return unchanged;
                }
                sides.map(|side| (!side.is_empty()).then(|| self.add(Node::Choice(side))))
            }
            Node::Repeat(inner, 0, Some(1)) => match self.split(Some(inner), rule, end) {
                [None, _] => unchanged,
                [with_rule, other] => {
                    let optional = |other| Node::Repeat(other, 0, Some(1));
                    [with_rule, Some(self.add(other.map_or(Node::Sequence(Vec::new()), optional)))]
                }
            },
            _ => unchanged,
        }
    }

    /// `inner` between two texts that match the regexes.
    pub fn between(&mut self, before: &str, inner: Id, after: &str) -> Result<Id> {
        let parts = vec![self.regex(before)?, inner, self.regex(after)?];
        Ok(self.add(Node::Sequence(parts)))
    }

    /// Adds the nodes for a regex that a whole text must match.
    pub fn regex(&mut self, regex: &str) -> Result<Id> {
        self.parsed_regex(&pattern::whole(regex)?)
    }

    fn parsed_regex(&mut self, hir: &Hir) -> Result<Id> {
        let mut all =
            |parts: &[Hir]| parts.iter().map(|part| self.parsed_regex(part)).collect::<Result<_>>();
        let node = match hir.kind() {
            HirKind::Empty => Node::Sequence(Vec::new()),
            HirKind::Literal(literal) => Node::Text(String::from_utf8(literal.0.to_vec())?),
            HirKind::Class(Class::Unicode(class)) => Node::Class(class.clone()),
            HirKind::Class(Class::Bytes(class)) => {
                Node::Class(class.to_unicode_class().context("a class is not UTF-8")?)
            }
            HirKind::Capture(capture) => return self.parsed_regex(&capture.sub),
            HirKind::Concat(parts) => Node::Sequence(all(parts)?),
            HirKind::Alternation(options) => Node::Choice(all(options)?),
            HirKind::Repetition(repeat) => {
                Node::Repeat(self.parsed_regex(&repeat.sub)?, repeat.min, repeat.max)
            }
            HirKind::Look(_) => bail!("{hir} is not supported in a regex"),
        };
        Ok(self.add(node))
    }

    /// Turns long choices among texts into tries, so that the Earley parser need not try each text.
    pub fn share_prefixes(&mut self) {
        let mut id = 0;
        while let Some(node) = self.nodes.get(id) {
            if let Node::Choice(options) = node
                && options.len() > MAX_PLAIN_OPTIONS
            {
                self.nodes[id] = self.by_first_character(options.clone());
            }
            id += 1;
        }
    }

    fn by_first_character(&mut self, options: Vec<Id>) -> Node {
        let (mut rests, mut others) = (BTreeMap::<char, BTreeSet<String>>::new(), Vec::new());
        for option in options {
            let Node::Text(text) = &self.nodes[option] else {
                others.push(option);
                continue;
            };
            let mut text = text.chars();
            match text.next() {
                Some(first) => _ = rests.entry(first).or_default().insert(text.collect()),
                None => others.push(option),
            }
        }
        for (first, rests) in rests {
            // The texts are sorted, so the common prefix of the first and the last is common to
            // all.
            let [low, high] =
                [rests.first(), rests.last()].map(|rest| rest.map_or("", String::as_str).chars());
            let shared = String::from_iter(low.zip(high).map_while(|(a, b)| (a == b).then_some(a)));
            let rests = rests.iter().map(|rest| self.text(&rest[shared.len()..])).collect();
            let parts = vec![self.text(&format!("{first}{shared}")), self.add(Node::Choice(rests))];
            others.push(self.add(Node::Sequence(parts)));
        }
        Node::Choice(others)
    }

    /// Changes the grammar to match its texts as they are escaped inside a JSON string.
    pub fn escape(&mut self) {
        let escape = |text: &str| {
            let quoted = Json::from(text).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        };
        let special = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
        let special = ClassUnicode::new(special.map(|(from, to)| ClassUnicodeRange::new(from, to)));
        for id in 0..self.nodes.len() {
            match self.nodes[id].clone() {
                Node::Text(text) => self.nodes[id] = Node::Text(escape(&text)),
                Node::Class(mut plain) => {
                    let mut escaped = plain.clone();
                    escaped.intersect(&special);
                    plain.difference(&special);
                    let escaped = escaped.iter().flat_map(|range| range.start()..=range.end());
                    let escaped = escaped.map(|c| Node::Text(escape(&c.to_string())));
                    let options =
                        escaped.chain([Node::Class(plain)]).map(|option| self.add(option));
                    self.nodes[id] = Node::Choice(options.collect());
                }
                _ => {}
            }
        }
    }
}
