//! A context-free grammar over bytes and tokens, in the form that the Earley parser in `chart.rs`
//! follows. `text::grammar` builds it.

use std::{collections::HashMap, ops::RangeInclusive};

/// A terminal or a nonterminal. Symbols refer to each other by index, and so can recurse.
pub enum Symbol {
    /// Any byte in one of the ranges.
    Bytes(Vec<RangeInclusive<u8>>),
    /// Any token with an id in one of the ranges.
    Tokens(Vec<RangeInclusive<u32>>),
    Sequence(Vec<u32>),
    Choice(Vec<u32>),
    /// A symbol, and its least and greatest count.
    Repeat(u32, u32, Option<u32>),
}

impl Symbol {
    fn children(&self) -> &[u32] {
        match self {
            Self::Sequence(children) | Self::Choice(children) => children,
            Self::Repeat(inner, ..) => std::slice::from_ref(inner),
            Self::Bytes(_) | Self::Tokens(_) => &[],
        }
    }
}

pub struct ByteGrammar {
    pub(super) symbols: Vec<Symbol>,
    /// The start symbol: a sequence with the caller's root as its only child.
    pub(super) root: u32,
    /// A closing tag, such as that of a tool's argument, at whose first occurrence the text must
    /// end. Empty if there is none. Its first byte must not recur in it, which keeps matching
    /// simple.
    pub(super) end: Vec<u8>,
    /// For each symbol, whether it can match the empty text.
    pub(super) is_nullable: Vec<bool>,
    /// The equivalence class of each byte. Bytes that the grammar never tells apart share a class,
    /// which keeps the chart's transition table small.
    pub(super) classes: [u8; 256],
    pub(super) class_count: usize,
}

impl ByteGrammar {
    pub fn new(mut symbols: Vec<Symbol>, root: u32, end: &str) -> Self {
        symbols.push(Symbol::Sequence(vec![root]));
        let root = symbols.len() as u32 - 1;
        let leaves = symbols.iter().filter_map(|symbol| match symbol {
            Symbol::Bytes(ranges) => Some(ranges.clone()),
            _ => None,
        });
        let (mut classes, mut class_count) = ([0; 256], 1);
        for ranges in leaves.chain(end.bytes().map(|byte| vec![byte..=byte])) {
            let mut refined = HashMap::new();
            for (byte, class) in (0..=u8::MAX).zip(&mut classes) {
                let next = refined.len() as u8;
                *class = *refined.entry((*class, holds(&ranges, byte))).or_insert(next);
            }
            class_count = refined.len();
        }
        Self {
            is_nullable: find_nullable(&symbols),
            symbols,
            root,
            end: end.into(),
            classes,
            class_count,
        }
    }

    /// The children of `symbol` that may come after `dot` of them have matched, and the dot after
    /// that.
    pub(super) fn next(&self, symbol: u32, dot: u32) -> (&[u32], u32) {
        match &self.symbols[symbol as usize] {
            Symbol::Sequence(symbols) => {
                (symbols.get(dot as usize..=dot as usize).unwrap_or_default(), dot + 1)
            }
            Symbol::Choice(options) if dot == 0 => (options, 1),
            // An unbounded repeat stops counting at its minimum, so that the same states recur.
            Symbol::Repeat(inner, least, None) => {
                (std::slice::from_ref(inner), (dot + 1).min(*least))
            }
            Symbol::Repeat(inner, _, Some(most)) if dot < *most => {
                (std::slice::from_ref(inner), dot + 1)
            }
            _ => (&[], dot),
        }
    }

    pub(super) fn may_end(&self, symbol: u32, dot: u32) -> bool {
        match &self.symbols[symbol as usize] {
            Symbol::Sequence(symbols) => dot as usize == symbols.len(),
            Symbol::Repeat(inner, least, _) => dot >= *least || self.is_nullable[*inner as usize],
            _ => dot == 1,
        }
    }

    /// Whether the child at `dot` can match the empty text, so that the dot may move past it.
    /// Always false for a `Repeat`, since `may_end` already accounts for empty repetitions.
    pub(super) fn may_skip(&self, symbol: u32, dot: u32) -> bool {
        !matches!(self.symbols[symbol as usize], Symbol::Repeat(..))
            && self.next(symbol, dot).0.iter().any(|&child| self.is_nullable[child as usize])
    }

    pub(super) fn is_leaf(&self, symbol: u32) -> bool {
        matches!(self.symbols[symbol as usize], Symbol::Bytes(_) | Symbol::Tokens(_))
    }
}

pub(super) fn holds<T: PartialOrd>(ranges: &[RangeInclusive<T>], value: T) -> bool {
    ranges.iter().any(|range| range.contains(&value))
}

/// For each symbol, whether it can match the empty text.
fn find_nullable(symbols: &[Symbol]) -> Vec<bool> {
    let needed = |symbol: &Symbol| match symbol {
        Symbol::Sequence(children) => children.len(),
        Symbol::Repeat(_, 0, _) => 0,
        _ => 1,
    };
    // For each symbol, how many more of its children must be nullable for it to be so.
    let mut needed = Vec::from_iter(symbols.iter().map(needed));
    let mut parents = vec![Vec::new(); symbols.len()];
    for (id, symbol) in symbols.iter().enumerate() {
        symbol.children().iter().for_each(|&child| parents[child as usize].push(id));
    }
    let mut found = Vec::from_iter((0..symbols.len()).filter(|&id| needed[id] == 0));
    while let Some(id) = found.pop() {
        for &parent in &parents[id] {
            found.extend((needed[parent] == 1).then_some(parent));
            needed[parent] = needed[parent].saturating_sub(1);
        }
    }
    needed.into_iter().map(|needed| needed == 0).collect()
}
