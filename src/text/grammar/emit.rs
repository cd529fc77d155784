//! Writes parsed rules into the Lark source without changing their language. Rules that do not
//! recurse become one terminal, a regex, which is llguidance's fastest case. Rules that recurse or
//! name tokens go to the sampler's Earley parser, since llguidance's greedy lexer would reject some
//! of their texts. So do very long chains of rules, which llguidance would compile recursively.

use std::{collections::HashMap, ops::RangeInclusive};

use anyhow::{Result, bail};
use regex_syntax::{
    hir::{Class, ClassUnicode, Hir},
    utf8::Utf8Sequences,
};

use super::{
    lark::{ANY_BYTES, Lark, regex_term},
    rules::{Id, Node, Rules},
};
use crate::{
    sampling::{ByteGrammar, Symbol},
    text::calls::lark_terms::literal,
};

/// The most levels of nodes that are written as a regex.
const MAX_HEIGHT: usize = 256;

/// Returns an expression for `root` followed by the closing tag `end`, which may be empty. The text
/// may contain that tag earlier only where a reader cannot mistake it for the end.
pub fn emit(mut rules: Rules, root: Id, end: &str, lark: &mut Lark) -> Result<String> {
    check_defined(&rules.nodes, root)?;
    if height(&rules.nodes, root, 0, &mut vec![None; rules.nodes.len()]).is_some() {
        let (text, tag) = (terminal(&rules.nodes, root, lark, &mut HashMap::new()), literal(end));
        // Within the text, the tag may not be followed by whitespace or `<`, or a reader would take
        // it for the end.
        let ended =
            format!(r"({text} {tag}) & ~({ANY_BYTES} {tag} /[<\p{{White_Space}}]/ {ANY_BYTES})");
        return Ok(lark.terminal(if end.is_empty() { &text } else { &ended }));
    }
    let tag = rules.text(end);
    let root = rules.add(Node::Sequence(vec![root, tag]));
    rules.share_prefixes();
    lark.chart(byte_grammar(rules.nodes, root, end))
}

/// Fails if `root` reaches a rule that is not defined.
fn check_defined(nodes: &[Node], root: Id) -> Result<()> {
    let (mut is_seen, mut pending) = (vec![false; nodes.len()], vec![root]);
    while let Some(id) = pending.pop() {
        if let Node::Missing(name) = &nodes[id] {
            bail!("there is no rule {name}");
        }
        if !std::mem::replace(&mut is_seen[id], true) {
            pending.extend(nodes[id].children());
        }
    }
    Ok(())
}

/// How many levels lie below `id`, which is `depth` levels below the root. `None` if it cannot be a
/// regex: it reaches a token, or goes deeper than `MAX_HEIGHT`, as any recursion does.
fn height(nodes: &[Node], id: Id, depth: usize, known: &mut [Option<usize>]) -> Option<usize> {
    if depth > MAX_HEIGHT || matches!(nodes[id], Node::Tokens(_)) {
        return None;
    }
    if known[id].is_none() {
        known[id] = Some(nodes[id].children().iter().try_fold(0, |most, &child| {
            Some(most.max(1 + height(nodes, child, depth + 1, known)?))
        })?);
    }
    known[id].filter(|height| depth + height <= MAX_HEIGHT)
}

fn terminal(nodes: &[Node], id: Id, lark: &mut Lark, names: &mut HashMap<Id, String>) -> String {
    if let Some(name) = names.get(&id) {
        return name.clone();
    }
    let class = |class: ClassUnicode| regex_term(&Hir::class(Class::Unicode(class)).to_string());
    let children = nodes[id].children().iter().map(|&child| terminal(nodes, child, lark, names));
    let children = Vec::from_iter(children);
    let expression = match &nodes[id] {
        Node::Text(text) => return literal(text),
        Node::Class(characters) => class(characters.clone()),
        Node::Choice(options) if options.is_empty() => class(ClassUnicode::empty()),
        Node::Choice(_) => children.join(" | "),
        Node::Repeat(_, least, most) => {
            format!(
                "{}{{{least},{}}}",
                children[0],
                most.map_or(String::new(), |most| most.to_string())
            )
        }
        _ if children.is_empty() => return literal(""),
        _ => children.join(" "),
    };
    let name = lark.terminal(&expression);
    names.insert(id, name.clone());
    name
}

/// Converts rules over characters to a grammar over UTF-8 bytes. Each node keeps its index, and the
/// symbols for bytes are added after the nodes.
fn byte_grammar(nodes: Vec<Node>, root: Id, end: &str) -> ByteGrammar {
    let mut more = ExtraSymbols { first: nodes.len(), symbols: Vec::new(), leaves: HashMap::new() };
    let ids = |children: Vec<Id>| children.into_iter().map(|id| id as u32).collect();
    let symbol = |node| match node {
        Node::Text(text) => {
            Symbol::Sequence(text.bytes().map(|byte| more.leaf(vec![byte..=byte])).collect())
        }
        Node::Class(class) => more.class(&class),
        Node::Tokens(ranges) => Symbol::Tokens(ranges),
        Node::Sequence(parts) => Symbol::Sequence(ids(parts)),
        Node::Choice(options) => Symbol::Choice(ids(options)),
        Node::Repeat(inner, least, most) => Symbol::Repeat(inner as u32, least, most),
        Node::Missing(_) => Symbol::Choice(Vec::new()),
    };
    let mut symbols = Vec::from_iter(nodes.into_iter().map(symbol));
    symbols.extend(more.symbols);
    ByteGrammar::new(symbols, root as u32, end)
}

struct ExtraSymbols {
    first: usize,
    symbols: Vec<Symbol>,
    leaves: HashMap<Vec<RangeInclusive<u8>>, u32>,
}

impl ExtraSymbols {
    fn add(&mut self, symbol: Symbol) -> u32 {
        self.symbols.push(symbol);
        (self.first + self.symbols.len() - 1) as u32
    }

    fn leaf(&mut self, bytes: Vec<RangeInclusive<u8>>) -> u32 {
        let leaf = self
            .leaves
            .get(&bytes)
            .copied()
            .unwrap_or_else(|| self.add(Symbol::Bytes(bytes.clone())));
        *self.leaves.entry(bytes).or_insert(leaf)
    }

    /// A class of characters: one terminal for those in ASCII, and a sequence of byte ranges for
    /// each run of longer UTF-8 encodings.
    fn class(&mut self, class: &ClassUnicode) -> Symbol {
        let (mut ascii, mut options) = (Vec::new(), Vec::new());
        for spelling in
            class.iter().flat_map(|range| Utf8Sequences::new(range.start(), range.end()))
        {
            let bytes = spelling.as_slice().iter().map(|range| range.start..=range.end);
            if spelling.len() == 1 {
                ascii.extend(bytes);
            } else {
                let leaves = bytes.map(|range| self.leaf(vec![range])).collect();
                options.push(self.add(Symbol::Sequence(leaves)));
            }
        }
        options.push(self.leaf(ascii));
        Symbol::Choice(options)
    }
}
