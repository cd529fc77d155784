//! The state of a schema's conversion to variants: its caches, its rigor and its limits on work.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use anyhow::{Result, bail, ensure};
use llguidance::derivre::{RegexAst, RegexBuilder};
use serde_json::Value as Json;

use super::{
    place::ValuePlace,
    references::References,
    search::Patterns,
    strings::of_length,
    variant::{Gap, SizeBounds, Variant},
};

/// References can form cycles, and unions multiply, so both depth and work are bounded.
const MAX_DEPTH: usize = 128;
pub const MAX_WORK: usize = 2_000_000;
/// The effort to spend on finding whether a regex matches nothing. llguidance spends the same.
const EMPTINESS_FUEL: u64 = 10_000;
/// How `regex_syntax` prints a regex that matches nothing.
const NO_TEXT: &str = "[a&&b]";

/// What to do with a keyword that a grammar cannot enforce.
#[derive(Clone, Copy, PartialEq)]
pub enum Rigor {
    /// Refuse the schema.
    Strict,
    /// Ignore the keyword, but refuse a malformed one.
    Loose,
    /// Ignore the keyword, even if it is malformed or contradicts the others.
    Forgiving,
}

pub struct Schema<'a> {
    pub(super) root: &'a Json,
    pub(super) rigor: Rigor,
    pub(super) references: OnceCell<References<'a>>,
    pub(super) patterns: Patterns,
    pub(super) variants: RefCell<HashMap<ValuePlace<'a>, Rc<[Variant<'a>]>>>,
    depth: Cell<usize>,
    work: Cell<usize>,
    pub(super) max_work: usize,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Json, rigor: Rigor) -> Self {
        Self {
            root,
            rigor,
            references: OnceCell::new(),
            patterns: Patterns::new(MAX_WORK),
            variants: RefCell::default(),
            depth: Cell::new(0),
            work: Cell::new(0),
            max_work: MAX_WORK,
        }
    }

    /// The same schema with a twentieth of the usual limit on work.
    pub fn giving_up_early(self) -> Self {
        Self { max_work: MAX_WORK / 20, patterns: Patterns::new(MAX_WORK / 20), ..self }
    }

    /// The work done so far, in the units of `MAX_WORK`.
    pub fn work(&self) -> usize {
        self.work.get().saturating_add(self.patterns.work.get())
    }

    /// The place of the whole value. A null schema, as of a tool with no `parameters`, demands
    /// nothing.
    pub fn root(&self) -> ValuePlace<'a> {
        if self.root.is_null() { ValuePlace::default() } else { ValuePlace::of(self.root) }
    }

    pub(super) fn allow_gap(&self, gap: Option<&Gap>) -> Result<()> {
        match gap {
            Some(Gap::Unfollowed(cause) | Gap::Rest(cause)) => self.leave_out(cause),
            None => Ok(()),
        }
    }

    /// Ignores a condition that cannot be enforced, or fails with `cause` if the rigor is strict.
    pub fn leave_out(&self, cause: &str) -> Result<()> {
        if self.rigor == Rigor::Strict {
            bail!("{cause}; remove it, or set strict to false");
        }
        Ok(())
    }

    pub(super) fn spend(&self, work: usize) -> Result<()> {
        self.work.set(self.work.get().saturating_add(work));
        ensure!(self.work() <= self.max_work, "the schema is too complex");
        Ok(())
    }

    pub(super) fn nested<T>(&self, inner: impl FnOnce() -> Result<T>) -> Result<T> {
        ensure!(self.depth.get() < MAX_DEPTH, "the schema's references go round in a circle");
        self.depth.set(self.depth.get() + 1);
        let result = inner();
        self.depth.set(self.depth.get() - 1);
        result
    }

    /// Whether the conditions on a string contradict each other; `None` if that is too hard to tell.
    pub(super) fn has_no_string(&self, variant: &Variant) -> Result<Option<bool>> {
        if variant.patterns.iter().any(|pattern| **pattern == *NO_TEXT) {
            return Ok(Some(true));
        }
        let length = (variant.size != SizeBounds::default()).then(|| of_length(variant.size));
        let all = variant.patterns.iter().map(|pattern| pattern.to_string()).chain(length);
        let all = Vec::from_iter(all.map(RegexAst::Regex));
        if all.len() < 2 {
            return Ok(Some(false));
        }
        let bytes: usize = variant.patterns.iter().map(|pattern| pattern.len()).sum();
        self.spend((EMPTINESS_FUEL as usize + bytes) / 10)?;
        let mut builder = RegexBuilder::new();
        let both = builder.mk(&RegexAst::And(all));
        let regex = both.and_then(|both| builder.into_regex_limited(both, EMPTINESS_FUEL));
        Ok(regex.ok().map(|mut regex| regex.always_empty()))
    }
}
