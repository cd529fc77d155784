//! A schema's `pattern`s, as plain regexes for whole strings.
//!
//! A pattern is searched for, is JavaScript's, and may have assertions. Look-arounds at its ends,
//! as in `^(?=.*\d)[a-z\d]{8,}$`, become regexes of their own, which llguidance intersects lazily.
//! Whatever assertions remain are resolved by `automaton`.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use anyhow::{Context, Result};
use llguidance::derivre::Regex;
use regex_syntax::{
    ast::{ErrorKind, parse::Parser},
    hir::{Hir, HirKind, Look},
};

use super::{
    automaton::{self, Condition, TOO_COMPLEX},
    javascript::{self, LookAround},
    pattern,
};

/// How many steps of an automaton, and how much of llguidance's fuel, make one unit of a schema's
/// work; and how many units it takes to parse a Unicode class.
const STEPS_PER_WORK: usize = 32;
const FUEL_PER_WORK: usize = 4;
const WORK_PER_CLASS: usize = 400;

/// Plain regexes that a string must all match.
type Regexes = Rc<[Rc<str>]>;
/// The error says why a pattern is not supported.
type Parsed = Result<Regexes, Rc<str>>;

/// The regexes of one schema, each parsed and compiled only once.
pub struct Patterns {
    searches: RefCell<HashMap<(String, bool), Parsed>>,
    merged: RefCell<HashMap<Regexes, Option<Rc<str>>>>,
    matchers: RefCell<HashMap<Rc<str>, Option<Regex>>>,
    /// Past `max_work`, results are wrong, and the schema must be refused.
    pub work: Cell<usize>,
    max_work: usize,
}

impl Patterns {
    pub fn new(max_work: usize) -> Self {
        let (searches, merged, matchers) = Default::default();
        Self { searches, merged, matchers, work: Cell::new(0), max_work }
    }

    fn spend(&self, work: usize) -> Result<()> {
        self.work.set(self.work.get().saturating_add(work));
        (self.work.get() <= self.max_work).then_some(()).context(TOO_COMPLEX)
    }

    /// The strings in which `regex` finds a match if `holds`, and otherwise those in which it finds
    /// none.
    pub fn search(&self, regex: &str, holds: bool) -> Parsed {
        let parse = || {
            self.plain_regexes(regex, holds)
                .map_err(|error| format!("the pattern {regex} cannot be followed: {error}").into())
        };
        self.searches.borrow_mut().entry((regex.to_owned(), holds)).or_insert_with(parse).clone()
    }

    /// Like `search`, as a single regex.
    pub fn search_as_one(&self, regex: &str) -> Result<Rc<str>, Rc<str>> {
        self.merge(&self.search(regex, true)?)
            .ok_or_else(|| format!("the pattern {regex} cannot be followed: {TOO_COMPLEX}").into())
    }

    fn plain_regexes(&self, regex: &str, holds: bool) -> Result<Regexes> {
        self.spend(WORK_PER_CLASS * pattern::check_size(regex)?)?;
        let regex = javascript::translate(regex)?;
        self.spend(regex.len())?;
        let regex = pattern::parse(&regex)?;
        let conditions = if holds { split(regex) } else { vec![Condition { regex, holds }] };
        let plain = |condition: Condition| {
            let is_simple =
                condition.holds && condition.regex.properties().explicit_captures_len() == 0;
            match is_simple.then(|| pattern::searched(&condition.regex)) {
                Some(Ok(plain)) => printed(&plain),
                _ => self.resolve(&[condition]),
            }
        };
        conditions.into_iter().map(plain).collect()
    }

    fn resolve(&self, conditions: &[Condition]) -> Result<Rc<str>> {
        self.spend(0)?;
        let mut steps = 0;
        let plain = automaton::plain_regex(conditions, &mut steps);
        self.spend(steps / STEPS_PER_WORK)?;
        printed(&plain?)
    }

    /// One regex for the strings that match all of the plain `regexes`, unless it is too large.
    pub fn merge(&self, regexes: &[Rc<str>]) -> Option<Rc<str>> {
        if let [only] = regexes {
            return Some(Rc::clone(only));
        }
        let condition = |regex: &Rc<str>| {
            self.spend(regex.len())?;
            Ok(Condition { regex: pattern::parse(&format!("^(?:{regex})$"))?, holds: true })
        };
        let merge =
            || self.resolve(&regexes.iter().map(condition).collect::<Result<Vec<_>>>().ok()?).ok();
        self.merged.borrow_mut().entry(regexes.into()).or_insert_with(merge).clone()
    }

    pub fn matches(&self, pattern: &Rc<str>, text: &str) -> bool {
        let mut matchers = self.matchers.borrow_mut();
        let compile = || self.spend(pattern.len() / 4).and_then(|()| Regex::new(pattern)).ok();
        let Some(matcher) = matchers.entry(Rc::clone(pattern)).or_insert_with(compile) else {
            return false;
        };
        let mut state = matcher.initial_state();
        for byte in text.bytes() {
            let fuel = matcher.cost();
            state = matcher.transition(state, byte);
            let work = (matcher.cost() - fuel) as usize / FUEL_PER_WORK;
            if self.spend(work).is_err() || state.is_dead() {
                return false;
            }
        }
        matcher.is_accepting(state)
    }
}

/// Whether a pattern's brackets do not pair up, so that no dialect reads it.
pub fn is_malformed(regex: &str) -> bool {
    if pattern::check_size(regex).is_err() {
        return false;
    }
    match javascript::translate(regex) {
        Ok(regex) => Parser::new().parse(&regex).is_err_and(|error| {
            matches!(error.kind(), ErrorKind::GroupUnclosed | ErrorKind::GroupUnopened)
        }),
        Err(error) => error.to_string() == javascript::UNCLOSED_CLASS,
    }
}

/// Fails if the regex is nested so deeply that it could not be parsed within a larger one.
fn printed(regex: &Hir) -> Result<Rc<str>> {
    const SPARE_LEVELS: usize = 8;
    let text = pattern::print(regex);
    let [open, close] = ["(", ")"].map(|bracket| bracket.repeat(SPARE_LEVELS));
    Parser::new().parse(&format!("{open}{text}{close}")).ok().context(TOO_COMPLEX)?;
    Ok(text.into())
}

/// Splits off the look-aheads that follow `^`, and the look-behinds that come before `$`.
fn split(regex: Hir) -> Vec<Condition> {
    let HirKind::Concat(parts) = regex.kind() else {
        return vec![Condition { regex, holds: true }];
    };
    let (mut parts, mut conditions) = (parts.clone(), Vec::new());
    for anchor in [Look::Start, Look::End].map(Hir::look) {
        let is_start = *anchor.kind() == HirKind::Look(Look::Start);
        while parts[0] == anchor
            && let Some(look) = parts.get(1).and_then(LookAround::of)
            && look.is_ahead == is_start
        {
            let mut both = vec![anchor.clone(), look.inner.clone()];
            both.rotate_left(usize::from(!is_start));
            conditions.push(Condition { regex: Hir::concat(both), holds: look.holds });
            parts.remove(1);
        }
        // The second round works from the end, and then restores the order.
        parts.reverse();
    }
    conditions.insert(0, Condition { regex: Hir::concat(parts), holds: true });
    conditions
}
