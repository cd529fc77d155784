//! The state of a grammar after some text, and the tokens that may come next.
//!
//! llguidance's matcher follows the grammar, except for recursive parts that need a [`Chart`], our
//! Earley parser. In the matcher's grammar each such part is a placeholder token, with an id past
//! the model's vocabulary. Where the matcher allows a placeholder, it consumes that token and
//! pauses, and a chart takes over. The matcher resumes where the chart's text may end.

use std::sync::Arc;

use anyhow::{Result, ensure};
use llguidance::{Matcher, toktrie::SimpleVob};

use super::{byte_grammar::ByteGrammar, chart::Chart, matcher::ReplayingMatcher};
use crate::token::TokenId;

#[derive(Clone)]
pub struct Grammar {
    /// The ways in which the text so far can be parsed. There are several only where it is unclear
    /// whether a chart's part has begun or ended.
    parses: Vec<Parse>,
    /// The grammar behind each placeholder token.
    byte_grammars: Arc<[Arc<ByteGrammar>]>,
    allowed: SimpleVob,
}

#[derive(Clone)]
struct Parse {
    /// While `chart` runs, `matcher` and its mask `allowed` are already past the placeholder.
    matcher: ReplayingMatcher,
    allowed: SimpleVob,
    chart: Option<Chart>,
}

impl Grammar {
    /// The count of placeholder tokens at the end of the matcher's vocabulary.
    pub const MAX_CHARTS: usize = 64;

    /// `stand_in` is a cheaper matcher, which agrees with `matcher` on texts of up to so many bytes.
    pub fn new(
        matcher: Matcher,
        stand_in: Option<(Matcher, usize)>,
        byte_grammars: Vec<ByteGrammar>,
    ) -> Result<Self> {
        let byte_grammars = byte_grammars.into_iter().map(Arc::new).collect();
        let mut grammar = Self { parses: Vec::new(), byte_grammars, allowed: SimpleVob::new() };
        grammar.add(ReplayingMatcher::new(matcher, stand_in), None)?;
        grammar.update_allowed().map(|()| grammar)
    }

    pub fn next_tokens(&self) -> impl Iterator<Item = TokenId> {
        self.allowed.iter().map(TokenId)
    }

    pub(super) fn allows(&self, token: TokenId) -> bool {
        self.allowed.is_allowed(token.0)
    }

    pub fn advance(&mut self, TokenId(token): TokenId) -> Result<()> {
        for mut parse in std::mem::take(&mut self.parses) {
            let is_matched =
                parse.allowed.is_allowed(token) && parse.chart.as_ref().is_none_or(Chart::is_whole);
            if let Some(chart) = &mut parse.chart
                && chart.mask()?.is_allowed(token)
            {
                chart.advance(token);
                let matcher = is_matched.then(|| parse.matcher.clone());
                self.parses.push(parse);
                matcher.map(|matcher| self.add_after(matcher, token, None)).transpose()?;
            } else if is_matched {
                self.add_after(parse.matcher, token, None)?;
            }
        }
        self.update_allowed()
    }

    fn add_after(
        &mut self,
        mut matcher: ReplayingMatcher,
        token: u32,
        chart: Option<Chart>,
    ) -> Result<()> {
        matcher.advance(token)?;
        self.add(matcher, chart)
    }

    /// Adds a parse, and one more for each chart that may start at this point.
    fn add(&mut self, mut matcher: ReplayingMatcher, chart: Option<Chart>) -> Result<()> {
        let mut allowed = matcher.mask()?;
        let vocabulary = matcher.vocabulary()?;
        let first = vocabulary.tok_trie().vocab_size() - Self::MAX_CHARTS;
        for (index, token) in (first as u32..).take(Self::MAX_CHARTS).enumerate() {
            if chart.is_none() && index < self.byte_grammars.len() && allowed.is_allowed(token) {
                let chart =
                    Chart::new(Arc::clone(&self.byte_grammars[index]), Arc::clone(&vocabulary));
                self.add_after(matcher.clone(), token, Some(chart))?;
            }
            allowed.disallow_token(token);
        }
        self.parses.push(Parse { matcher, allowed, chart });
        Ok(())
    }

    fn update_allowed(&mut self) -> Result<()> {
        self.allowed.set_all(false);
        for Parse { allowed, chart, .. } in &mut self.parses {
            if self.allowed.is_empty() {
                self.allowed = SimpleVob::alloc_with_capacity(allowed.len(), allowed.len() + 1);
            }
            if chart.as_ref().is_none_or(Chart::is_whole) {
                self.allowed.or(allowed);
            }
            if let Some(chart) = chart {
                self.allowed.or(&*chart.mask()?);
            }
        }
        ensure!(!self.allowed.is_zero(), "no text can go on from here");
        Ok(())
    }
}
