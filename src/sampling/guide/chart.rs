//! An Earley parser that follows a recursive grammar byte by byte, and says which tokens may come
//! next.
//!
//! llguidance cannot do this job. Its lexer is greedy, so under `"a"+ item` it leaves no `a` for
//! `item`, and with a lexeme for each character it is far too slow.
//!
//! An Earley *item* is a symbol with a dot, which says how many of its children have matched. A set
//! of items describes every way in which the text so far can go on. The three usual operations lead
//! from one set to the next:
//!
//! - predict (`leaves`) descends from each dot to the terminals that may come next;
//! - scan (`scan`) moves the dot past the terminals that match a byte;
//! - complete (`settle`) resumes the parents of the symbols that have ended.
//!
//! In the textbook, an item finds its parents by the position at which it began. Here it names its
//! *continuation*, the interned list of those parents. No item then depends on a position, and
//! within a string or a word the same set comes up again and again. So the sets are interned too,
//! and serve as the states of a lazily built automaton that caches their transitions and token
//! masks.

use std::{collections::hash_map::Entry, sync::Arc};

use anyhow::{Result, ensure};
use llguidance::{
    HashMap, HashSet,
    toktrie::{Recognizer, SimpleVob, TokEnv},
};

use super::byte_grammar::{ByteGrammar, Symbol, holds};

/// Roughly how many items one token may visit. Only a very ambiguous grammar comes near it.
const MAX_WORK: usize = 5_000_000;
/// When the cached states outgrow this, the chart drops all but the current one.
const CACHE_BYTES: usize = if cfg!(test) { 1 << 20 } else { 16 << 20 };
/// The limit on the cache together with what the current state needs.
const MAX_BYTES: usize = 128 << 20;

type StateId = u32;
/// The empty set, from which no text goes on.
const DEAD: StateId = 0;
/// Marks a transition that has not been computed yet.
const UNKNOWN: StateId = u32::MAX;
/// The continuation of the start symbol. Reaching it means that the text is complete.
const FINISH: u32 = 0;

/// A symbol of which `dot` children have matched, and the id of the items to resume when it ends.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct EarleyItem {
    symbol: u32,
    dot: u32,
    continuation: u32,
}

/// What identifies a state. As in an LR parser's kernel, predicted items are left out.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct StateKernel {
    /// The items that have begun and can match more, sorted.
    items: Arc<[EarleyItem]>,
    /// Whether the text may end here.
    is_whole: bool,
    /// How many bytes of the grammar's end tag the text ends with.
    tag_bytes: usize,
}

/// A kernel, and what has been computed from it so far.
#[derive(Clone, Default)]
struct ChartState {
    kernel: StateKernel,
    /// Each terminal that may come next, with the item that follows from matching it.
    leaves: Option<Arc<[(u32, EarleyItem)]>>,
    mask: Option<Arc<SimpleVob>>,
}

#[derive(Clone)]
pub struct Chart {
    grammar: Arc<ByteGrammar>,
    vocabulary: TokEnv,
    states: Vec<ChartState>,
    state_ids: HashMap<StateKernel, StateId>,
    /// The next state, as `[states, byte classes]`.
    transitions: Vec<StateId>,
    continuations: Vec<Arc<[EarleyItem]>>,
    continuation_ids: HashMap<Arc<[EarleyItem]>, u32>,
    current: StateId,
    /// Spent since the latest token, against `MAX_WORK`.
    work: usize,
    /// An estimate of the memory that the cache takes.
    bytes: usize,
    max_bytes: usize,
}

impl Chart {
    pub fn new(grammar: Arc<ByteGrammar>, vocabulary: TokEnv) -> Self {
        let start = EarleyItem { symbol: grammar.root, dot: 0, continuation: FINISH };
        let mut chart = Self::empty(grammar, vocabulary);
        chart.current = chart.settle(vec![start], 0);
        chart
    }

    fn empty(grammar: Arc<ByteGrammar>, vocabulary: TokEnv) -> Self {
        let mut chart = Self {
            grammar,
            vocabulary,
            states: Vec::new(),
            state_ids: HashMap::default(),
            transitions: Vec::new(),
            continuations: vec![Arc::default()],
            continuation_ids: HashMap::default(),
            current: DEAD,
            work: 0,
            bytes: 0,
            max_bytes: CACHE_BYTES,
        };
        chart.intern(StateKernel::default());
        chart
    }

    /// Whether the text may end here.
    pub fn is_whole(&self) -> bool {
        self.states[self.current as usize].kernel.is_whole
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<Arc<SimpleVob>> {
        if let Some(mask) = &self.states[self.current as usize].mask {
            return Ok(Arc::clone(mask));
        }
        let vocabulary = Arc::clone(&self.vocabulary);
        let (trie, start) = (vocabulary.tok_trie(), self.current);
        let mut mask = trie.alloc_token_set();
        trie.add_bias(&mut TrieWalk { chart: self, path: vec![start] }, &mut mask, &[]);
        for (leaf, _) in self.leaves(start).iter() {
            if let Symbol::Tokens(ranges) = &self.grammar.symbols[*leaf as usize] {
                ranges.iter().for_each(|range| mask.allow_range(range.clone()));
            }
        }
        trie.eos_tokens().iter().for_each(|&end| mask.disallow_token(end));
        ensure!(!self.is_overworked(), "the grammar is too ambiguous");
        self.bytes += size_of_val(mask.as_slice());
        Ok(Arc::clone(self.states[start as usize].mask.insert(Arc::new(mask))))
    }

    fn is_overworked(&self) -> bool {
        self.work > MAX_WORK || self.bytes > MAX_BYTES
    }

    /// A chart with only the current state, and the continuations that it can reach.
    fn without_cache(&self) -> Self {
        let mut fresh = Self::empty(Arc::clone(&self.grammar), Arc::clone(&self.vocabulary));
        let (mut ids, mut kept) = (HashMap::from_iter([(FINISH, FINISH)]), vec![FINISH]);
        let mut renumber = |items: &[EarleyItem], kept: &mut Vec<u32>| {
            let mut items = items.to_vec();
            for EarleyItem { continuation, .. } in &mut items {
                *continuation = *HashMap::entry(&mut ids, *continuation).or_insert_with(|| {
                    kept.push(*continuation);
                    kept.len() as u32 - 1
                });
            }
            items.sort_unstable();
            Arc::<[_]>::from(items)
        };
        let kernel = &self.states[self.current as usize].kernel;
        let items = renumber(&kernel.items, &mut kept);
        fresh.current = fresh.intern(StateKernel { items, ..*kernel });
        while let Some(&old) = kept.get(fresh.continuations.len()) {
            let items = renumber(&self.continuations[old as usize], &mut kept);
            fresh.bytes += 64 + size_of_val(&*items);
            fresh.continuation_ids.insert(Arc::clone(&items), fresh.continuations.len() as u32);
            fresh.continuations.push(items);
        }
        fresh.max_bytes = CACHE_BYTES + 2 * fresh.bytes;
        fresh
    }

    /// Moves past `token`, which the mask must allow.
    ///
    /// A token can match in two ways at once: as the bytes that it spells, and by its id in a
    /// `Symbol::Tokens`. The new state is the union of both.
    pub fn advance(&mut self, token: u32) {
        if self.bytes > self.max_bytes {
            *self = self.without_cache();
        }
        self.work = 0;
        let vocabulary = Arc::clone(&self.vocabulary);
        let bytes = vocabulary.tok_trie().token(token);
        let start = if bytes.is_empty() { DEAD } else { self.current };
        let spelled = bytes.iter().fold(start, |state, &byte| self.after(state, byte));
        let is_named = |leaf: &Symbol| matches!(leaf, Symbol::Tokens(all) if holds(all, token));
        let mut items = self.scan(self.current, is_named);
        self.current = spelled;
        if !items.is_empty() {
            let StateKernel { items: more, is_whole, .. } = &self.states[spelled as usize].kernel;
            let root = self.grammar.root;
            items.extend(more.iter().copied().chain(is_whole.then_some(EarleyItem {
                symbol: root,
                dot: 1,
                continuation: FINISH,
            })));
            self.current = self.settle(items, 0);
        }
    }

    #[inline]
    fn after(&mut self, state: StateId, byte: u8) -> StateId {
        let class = usize::from(self.grammar.classes[usize::from(byte)]);
        let index = state as usize * self.grammar.class_count + class;
        if self.transitions[index] == UNKNOWN {
            self.transitions[index] = self.find_after(state, byte);
        }
        self.transitions[index]
    }

    #[cold]
    fn find_after(&mut self, state: StateId, byte: u8) -> StateId {
        if self.is_overworked() {
            return DEAD;
        }
        let (end, tag_bytes) = (&self.grammar.end, self.states[state as usize].kernel.tag_bytes);
        let tag_bytes = if end.get(tag_bytes) == Some(&byte) {
            tag_bytes + 1
        } else {
            usize::from(end.first() == Some(&byte))
        };
        let items = self.scan(state, |leaf| matches!(leaf, Symbol::Bytes(all) if holds(all, byte)));
        self.settle(items, tag_bytes)
    }

    /// Earley's scan: the items that follow from each next terminal that `matches`.
    fn scan(&mut self, state: StateId, matches: impl Fn(&Symbol) -> bool) -> Vec<EarleyItem> {
        let leaves = self.leaves(state);
        self.work += leaves.len() / 16;
        let matching =
            leaves.iter().filter(|(leaf, _)| matches(&self.grammar.symbols[*leaf as usize]));
        matching.map(|&(_, item)| item).collect()
    }

    /// Earley's completion: adds to `pending` the continuation of each item that may end, and
    /// returns the state for the result.
    fn settle(&mut self, mut pending: Vec<EarleyItem>, tag_bytes: usize) -> StateId {
        let (mut seen, mut ended, mut items) = (HashSet::default(), HashSet::default(), Vec::new());
        while let Some(item @ EarleyItem { symbol, dot, continuation }) = pending.pop() {
            self.work += 1;
            if !seen.insert(item) {
                continue;
            }
            let (children, next) = self.grammar.next(symbol, dot);
            items.extend((!children.is_empty()).then_some(item));
            pending.extend(
                self.grammar.may_skip(symbol, dot).then_some(EarleyItem { dot: next, ..item }),
            );
            if self.grammar.may_end(symbol, dot) && ended.insert(continuation) {
                pending.extend(self.continuations[continuation as usize].iter());
            }
        }
        if tag_bytes > 0 && tag_bytes == self.grammar.end.len() {
            items.clear();
        }
        items.sort_unstable();
        let tag_bytes = if items.is_empty() { 0 } else { tag_bytes };
        self.intern(StateKernel {
            items: items.into(),
            is_whole: ended.contains(&FINISH),
            tag_bytes,
        })
    }

    fn intern(&mut self, kernel: StateKernel) -> StateId {
        *self.state_ids.entry(kernel).or_insert_with_key(|kernel| {
            self.states.push(ChartState { kernel: kernel.clone(), ..ChartState::default() });
            self.transitions.resize(self.states.len() * self.grammar.class_count, UNKNOWN);
            self.bytes += 2 * size_of::<ChartState>()
                + size_of_val(&*kernel.items)
                + 4 * self.grammar.class_count;
            self.states.len() as StateId - 1
        })
    }

    /// Earley's prediction: the terminals that may come next in `state`. Each nonterminal on the
    /// way down gets its continuation, which is made of the items that call it.
    fn leaves(&mut self, state: StateId) -> Arc<[(u32, EarleyItem)]> {
        if let Some(leaves) = &self.states[state as usize].leaves {
            return Arc::clone(leaves);
        }
        let Prediction { leaves, callers, order } =
            Prediction::new(&self.grammar, &self.states[state as usize].kernel.items);
        self.work += leaves.len() + 4 * callers.len();
        let mut continuations = HashMap::<u32, u32>::default();
        for symbol in order {
            // In a left recursion, a continuation is needed before its items are known. It then
            // gets a fresh id, and is not interned.
            let mut resolve = |caller: &CallingItem| {
                caller.resolve(|symbol| {
                    *continuations.entry(symbol).or_insert_with(|| {
                        self.continuations.push(Arc::default());
                        self.continuations.len() as u32 - 1
                    })
                })
            };
            let mut items = Vec::from_iter(callers[&symbol].iter().map(&mut resolve));
            items.sort_unstable();
            items.dedup();
            // A tail call: its only caller has nothing left to match, so the symbol takes over that
            // caller's continuation. Right recursion then comes back to the same states.
            if let [only] = items[..]
                && self.grammar.next(only.symbol, only.dot).0.is_empty()
                && self.grammar.may_end(only.symbol, only.dot)
                && let Entry::Vacant(entry) = continuations.entry(symbol)
            {
                entry.insert(only.continuation);
                continue;
            }
            let (items, count) =
                (Arc::<[EarleyItem]>::from(items), self.continuations.len() as u32);
            let id = *continuations.entry(symbol).or_insert_with(|| {
                *self.continuation_ids.entry(Arc::clone(&items)).or_insert(count)
            });
            self.continuations.extend((id == count).then(Arc::default));
            if self.continuations[id as usize].is_empty() {
                self.bytes += 64 + size_of_val(&*items);
                self.continuations[id as usize] = items;
            }
        }
        let leaves = leaves
            .iter()
            .map(|(leaf, caller)| (*leaf, caller.resolve(|symbol| continuations[&symbol])));
        let leaves = Arc::<[_]>::from_iter(leaves);
        self.bytes += size_of_val(&*leaves);
        Arc::clone(self.states[state as usize].leaves.insert(leaves))
    }
}

/// The item to resume when a predicted child ends. If the caller's own symbol was predicted at this
/// position too, its continuation is not known yet.
#[derive(Clone, Copy)]
struct CallingItem {
    symbol: u32,
    dot: u32,
    continuation: Option<u32>,
}

impl CallingItem {
    fn resolve(self, continuation_of: impl FnOnce(u32) -> u32) -> EarleyItem {
        EarleyItem {
            symbol: self.symbol,
            dot: self.dot,
            continuation: self.continuation.unwrap_or_else(|| continuation_of(self.symbol)),
        }
    }
}

/// The symbols that may begin after a kernel, and the callers of each.
#[derive(Default)]
struct Prediction {
    leaves: Vec<(u32, CallingItem)>,
    callers: HashMap<u32, Vec<CallingItem>>,
    /// The predicted nonterminals, each after its callers unless it is left-recursive.
    order: Vec<u32>,
}

impl Prediction {
    fn new(grammar: &ByteGrammar, kernel: &[EarleyItem]) -> Self {
        let mut found = Self::default();
        let mut pending = Vec::from_iter(
            kernel.iter().map(|item| (item.symbol, item.dot, Some(item.continuation))),
        );
        let mut symbols = Vec::new();
        while let Some((symbol, dot, continuation)) = pending.pop() {
            let (children, next) = grammar.next(symbol, dot);
            let caller = CallingItem { symbol, dot: next, continuation };
            pending.extend(
                (continuation.is_none() && grammar.may_skip(symbol, dot))
                    .then_some((symbol, next, None)),
            );
            for &child in children {
                if grammar.is_leaf(child) {
                    found.leaves.push((child, caller));
                    continue;
                }
                let callers = found.callers.entry(child).or_default();
                if callers.is_empty() {
                    pending.push((child, 0, None));
                    symbols.push((child, false));
                }
                callers.push(caller);
            }
        }
        let mut seen = HashSet::default();
        while let Some((symbol, is_ready)) = symbols.pop() {
            if is_ready {
                found.order.push(symbol);
            } else if seen.insert(symbol) {
                symbols.push((symbol, true));
                let fresh =
                    found.callers[&symbol].iter().filter(|caller| caller.continuation.is_none());
                symbols.extend(fresh.map(|caller| (caller.symbol, false)));
            }
        }
        found
    }
}

/// Lets llguidance walk its trie of the vocabulary, and prunes each branch that the grammar
/// forbids.
struct TrieWalk<'a> {
    chart: &'a mut Chart,
    path: Vec<StateId>,
}

impl Recognizer for TrieWalk<'_> {
    #[inline]
    fn try_push_byte(&mut self, byte: u8) -> bool {
        let next = self.chart.after(self.path[self.path.len() - 1], byte);
        if next != DEAD {
            self.path.push(next);
        }
        next != DEAD
    }

    #[inline]
    fn pop_bytes(&mut self, count: usize) {
        self.path.truncate(self.path.len() - count);
    }

    fn collapse(&mut self) {}

    fn trie_finished(&mut self) {}
}
