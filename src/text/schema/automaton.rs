//! Turns regexes with assertions, and intersections and complements of regexes, into one plain
//! regex, which is all that llguidance takes as a `pattern`.
//!
//! 1. A text is read backwards. What follows a position is then already known, so a look-ahead is
//!    as easy as any other part. The character being read is the one before that position, which
//!    decides `^`, `\b` and a look-behind of one character. This gives a DFA for reversed texts.
//! 2. The subset construction turns it round. By Brzozowski's theorem, the result is minimal.
//! 3. The states are eliminated one by one, until a single edge holds the regex.
//!
//! Each step can grow exponentially, so each has a limit.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

use anyhow::{Context, Result, bail, ensure};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look, Repetition};

use super::javascript::LookAround;

pub const TOO_COMPLEX: &str = "it is too complex";
const MAX_NODES: usize = 8192;
const MAX_CLASSES: usize = 128;
const MAX_STEPS: usize = 8_000_000;
const MAX_STATES: usize = 400;
/// In operators and ranges of characters, summed over all edges.
const MAX_REGEX_SIZE: usize = 20_000;

/// A regex that a search of the text must find, or must not find.
pub struct Condition {
    pub regex: Hir,
    pub holds: bool,
}

/// A regex without assertions, for the whole of each text that meets all `conditions`. Adds the
/// work that it took to `steps`, which must start at zero.
pub fn plain_regex(conditions: &[Condition], steps: &mut usize) -> Result<Hir> {
    let mut tree = Tree::default();
    let mut all = Vec::new();
    for Condition { regex, holds } in conditions {
        let parts = vec![Node::Star(Box::new(tree.character(any())?)), tree.add(regex)?];
        all.push(Node::Ahead(Box::new(Node::Sequence(parts)), *holds));
    }
    let (root, letters) = (Node::Sequence(all), alphabet(&tree.classes)?);
    *steps += tree.nodes + tree.classes.len() * letters.len();
    // For each letter, whether each class has it. The last entry is for the start of the text.
    let memberships = letters.iter().map(|letter| {
        let sample = letter.ranges()[0].start();
        let has = |range: &ClassUnicodeRange| (range.start()..=range.end()).contains(&sample);
        tree.classes.iter().map(|class| class.iter().any(has)).collect()
    });
    let memberships: Vec<Vec<_>> = memberships.chain([vec![false; tree.classes.len()]]).collect();

    let mut read = |matching: &Vec<bool>, letter: usize| {
        let mut reading = Reading {
            previous: &memberships[letter],
            matching,
            matching_before: vec![false; matching.len()],
            steps: &mut *steps,
        };
        let holds = reading.holds(&root, true);
        ensure!(*reading.steps <= MAX_STEPS, TOO_COMPLEX);
        Ok((holds, reading.matching_before))
    };
    let at_end = vec![false; tree.characters];
    let (suffixes, backward) =
        explore(at_end, letters.len(), |state, letter| Ok(read(state, letter)?.1))?;
    let is_whole = suffixes.iter().map(|state| Ok(read(state, letters.len())?.0));
    let is_whole: Vec<bool> = is_whole.collect::<Result<_>>()?;

    // A forward state says, for each backward state, whether such a suffix completes the text.
    let (prefixes, forward) = explore(is_whole, letters.len(), |state, letter| {
        *steps += backward.len() / 4;
        ensure!(*steps <= MAX_STEPS, TOO_COMPLEX);
        Ok(backward.iter().map(|next| state[next[letter]]).collect())
    })?;
    ensure!(prefixes.len() <= MAX_STATES, TOO_COMPLEX);
    eliminate(edges(&prefixes, &forward, &letters), prefixes.len(), steps)
}

enum Node {
    /// One character of a class. Each has an `index` of its own.
    Character {
        class: usize,
        index: usize,
    },
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Star(Box<Node>),
    /// Whether the node must match next, or must not.
    Ahead(Box<Node>, bool),
    /// Whether a character of the class must come before, or must not.
    Behind(usize, bool),
}

/// Builds nodes, with each counted repetition written out.
#[derive(Default)]
struct Tree {
    classes: Vec<ClassUnicode>,
    characters: usize,
    nodes: usize,
}

impl Tree {
    fn class(&mut self, class: ClassUnicode) -> Result<usize> {
        let index = self.classes.iter().position(|known| *known == class);
        let index = index.unwrap_or(self.classes.len());
        self.classes.extend((index == self.classes.len()).then_some(class));
        ensure!(index < MAX_CLASSES, TOO_COMPLEX);
        Ok(index)
    }

    fn character(&mut self, class: ClassUnicode) -> Result<Node> {
        (self.characters, self.nodes) = (self.characters + 1, self.nodes + 1);
        ensure!(self.nodes <= MAX_NODES, TOO_COMPLEX);
        Ok(Node::Character { class: self.class(class)?, index: self.characters - 1 })
    }

    fn add(&mut self, hir: &Hir) -> Result<Node> {
        self.nodes += 1;
        ensure!(self.nodes <= MAX_NODES, TOO_COMPLEX);
        match LookAround::of(hir) {
            Some(LookAround { inner, is_ahead: true, holds }) => {
                return Ok(Node::Ahead(Box::new(self.add(inner)?), holds));
            }
            Some(LookAround { inner, holds, .. }) => {
                let class = one_character(inner)
                    .context("a look-behind of several characters is supported only before $")?;
                return Ok(Node::Behind(self.class(class)?, holds));
            }
            None => {}
        }
        let mut all =
            |parts: &[Hir]| parts.iter().map(|part| self.add(part)).collect::<Result<_>>();
        Ok(match hir.kind() {
            HirKind::Empty => Node::Sequence(Vec::new()),
            HirKind::Concat(parts) => Node::Sequence(all(parts)?),
            HirKind::Alternation(options) => Node::Choice(all(options)?),
            HirKind::Capture(group) => self.add(&group.sub)?,
            HirKind::Literal(literal) => {
                let text = str::from_utf8(&literal.0)?.chars();
                Node::Sequence(text.map(|c| self.character(only(c))).collect::<Result<_>>()?)
            }
            HirKind::Class(_) => self.character(one_character(hir).context("it is not UTF-8")?)?,
            HirKind::Repetition(Repetition { min, max, sub, .. }) => {
                let copy = |index| {
                    Ok(match (self.add(sub)?, max) {
                        (once, _) if index < *min => once,
                        (once, Some(_)) => Node::Choice(vec![once, Node::Sequence(Vec::new())]),
                        (once, None) => Node::Star(Box::new(once)),
                    })
                };
                let count = max.unwrap_or(min.saturating_add(1));
                Node::Sequence((0..count).map(copy).collect::<Result<_>>()?)
            }
            HirKind::Look(Look::Start) => Node::Behind(self.class(any())?, false),
            HirKind::Look(Look::End) => Node::Ahead(Box::new(self.character(any())?), false),
            HirKind::Look(look @ (Look::WordAscii | Look::WordAsciiNegate)) => {
                let ranges = [('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')];
                let word = ClassUnicode::new(ranges.map(|(a, b)| ClassUnicodeRange::new(a, b)));
                let way = |is_after_word| {
                    let behind = Node::Behind(self.class(word.clone())?, is_after_word);
                    let is_before_word = is_after_word != (*look == Look::WordAscii);
                    let next = Box::new(self.character(word.clone())?);
                    Ok(Node::Sequence(vec![behind, Node::Ahead(next, is_before_word)]))
                };
                Node::Choice([true, false].into_iter().map(way).collect::<Result<_>>()?)
            }
            HirKind::Look(_) => bail!("{hir} is not supported"),
        })
    }
}

fn any() -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])
}

fn only(character: char) -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new(character, character)])
}

/// The characters that `hir` matches, if it always matches exactly one.
fn one_character(hir: &Hir) -> Option<ClassUnicode> {
    match hir.kind() {
        HirKind::Class(Class::Unicode(class)) => Some(class.clone()),
        HirKind::Class(Class::Bytes(class)) => class.to_unicode_class(),
        HirKind::Literal(literal) => str::from_utf8(&literal.0).ok()?.parse().ok().map(only),
        _ => None,
    }
}

/// Divides all characters into *letters*: groups that none of the `classes` tells apart.
fn alphabet(classes: &[ClassUnicode]) -> Result<Vec<ClassUnicode>> {
    let mut letters = vec![any()];
    for class in classes {
        for mut outside in std::mem::take(&mut letters) {
            let mut inside = outside.clone();
            inside.intersect(class);
            outside.difference(class);
            letters.extend([inside, outside].into_iter().filter(|part| !part.ranges().is_empty()));
        }
        ensure!(letters.len() <= MAX_CLASSES, TOO_COMPLEX);
    }
    Ok(letters)
}

/// One step backwards through a text, from a position to the one before it.
struct Reading<'a> {
    /// For each class, whether it has the character before the position.
    previous: &'a [bool],
    /// For each `Node::Character`, whether it and all that follows it match from the position.
    matching: &'a [bool],
    /// The result: the same for the position before.
    matching_before: Vec<bool>,
    steps: &'a mut usize,
}

impl Reading<'_> {
    /// Whether `node` and all that follows it match from the position. `rest_holds` says whether
    /// what follows it would match from the position by itself.
    fn holds(&mut self, node: &Node, rest_holds: bool) -> bool {
        *self.steps += 1;
        match node {
            Node::Character { class, index } => {
                self.matching_before[*index] = rest_holds && self.previous[*class];
                self.matching[*index]
            }
            Node::Sequence(parts) => {
                parts.iter().rev().fold(rest_holds, |rest, part| self.holds(part, rest))
            }
            Node::Choice(options) => {
                options.iter().fold(false, |any, option| any | self.holds(option, rest_holds))
            }
            Node::Star(_) if *self.steps > MAX_STEPS => false,
            Node::Star(inner) => {
                // A round is followed by the star itself, whose value is known only afterwards.
                let holds = rest_holds || self.holds(inner, false);
                if holds {
                    self.holds(inner, true);
                }
                holds
            }
            Node::Ahead(inner, holds) => (self.holds(inner, true) == *holds) && rest_holds,
            Node::Behind(class, holds) => (self.previous[*class] == *holds) && rest_holds,
        }
    }
}

/// The states that can be reached from `start`, which comes first, and the index of the state that
/// follows each of them on each letter.
fn explore<S: Clone + Eq + Hash>(
    start: S,
    letters: usize,
    mut step: impl FnMut(&S, usize) -> Result<S>,
) -> Result<(Vec<S>, Vec<Vec<usize>>)> {
    let (mut indices, mut states) = (HashMap::from([(start.clone(), 0)]), vec![start]);
    let mut transitions = Vec::new();
    while let Some(state) = states.get(transitions.len()).cloned() {
        let next = |letter| {
            Ok(*indices.entry(step(&state, letter)?).or_insert_with_key(|new| {
                states.push(new.clone());
                states.len() - 1
            }))
        };
        transitions.push((0..letters).map(next).collect::<Result<_>>()?);
    }
    Ok((states, transitions))
}

/// The regex on each edge from one state to another, with its size.
type Edges = BTreeMap<(usize, usize), (Hir, usize)>;

/// The forward DFA's edges, less those to its dead state. Two more states follow its own: an entry
/// and an exit.
fn edges(states: &[Vec<bool>], transitions: &[Vec<usize>], letters: &[ClassUnicode]) -> Edges {
    let (entry, exit) = (states.len(), states.len() + 1);
    let mut edges = Edges::from([((entry, 0), (Hir::empty(), 1))]);
    for (from, next) in transitions.iter().enumerate() {
        let mut classes = BTreeMap::new();
        for (&to, letter) in next.iter().zip(letters).filter(|(to, _)| states[**to].contains(&true))
        {
            classes.entry(to).or_insert_with(ClassUnicode::empty).union(letter);
        }
        edges.extend(classes.into_iter().map(|(to, class)| {
            let size = class.ranges().len();
            ((from, to), (Hir::class(Class::Unicode(class)), size))
        }));
        // The first backward state is that of the empty suffix.
        edges.extend(states[from][0].then(|| ((from, exit), (Hir::empty(), 1))));
    }
    edges
}

/// Replaces each of the first `count` states by edges around it. The state that adds the least goes
/// first, which keeps the regex far smaller than a fixed order would.
fn eliminate(mut edges: Edges, count: usize, steps: &mut usize) -> Result<Hir> {
    let mut left = Vec::from_iter(0..count);
    loop {
        // For each state, the count and the total size of the edges into it, and of those out of it.
        let (mut into, mut out) = (vec![(0, 0); count + 2], vec![(0, 0); count + 2]);
        let mut total = 0;
        for (&(from, to), &(_, size)) in &edges {
            total += size;
            for side in [&mut into[to], &mut out[from]] {
                *side = (side.0 + usize::from(from != to), side.1 + size);
            }
        }
        *steps += edges.len();
        let growth = |&state: &usize| into[state].1 * out[state].0 + out[state].1 * into[state].0;
        let Some(state) = left.iter().copied().min_by_key(growth) else { break };
        ensure!(total.max(growth(&state)) <= MAX_REGEX_SIZE, TOO_COMPLEX);
        *steps += 16 * growth(&state);
        left.retain(|&other| other != state);

        let star = |sub| Repetition { min: 0, max: None, greedy: true, sub: Box::new(sub) };
        let (rounds, rounds_size) = edges
            .remove(&(state, state))
            .map_or((Hir::empty(), 0), |(once, size)| (Hir::repetition(star(once)), size + 1));
        let arrivals = Vec::from_iter(edges.extract_if(.., |edge, _| edge.1 == state));
        let departures = Vec::from_iter(edges.extract_if(.., |edge, _| edge.0 == state));
        for ((from, _), (before, before_size)) in &arrivals {
            for ((_, to), (after, after_size)) in &departures {
                let mut way = Hir::concat(vec![before.clone(), rounds.clone(), after.clone()]);
                let mut size = before_size + rounds_size + after_size;
                if let Some((other, other_size)) = edges.remove(&(*from, *to)) {
                    (way, size) = (Hir::alternation(vec![other, way]), size + other_size + 1);
                }
                edges.insert((*from, *to), (way, size));
            }
        }
    }
    Ok(edges.remove(&(count, count + 1)).map_or_else(Hir::fail, |(regex, _)| regex))
}
