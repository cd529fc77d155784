//! Builds the whole grammar of an answer, and has llguidance compile it against the model's
//! vocabulary.

use std::{
    cell::Cell,
    slice,
    sync::{Arc, OnceLock},
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::Value as Json;

use super::{
    calling::{self, Calling},
    emit, gbnf,
    lark::{self, Lark, SPACE_PATTERN},
    loosen, own_lark,
};
use crate::{
    sampling::{ByteGrammar, Grammar},
    text::{
        calls::{self, Constraint, Tool, lark_terms::SPACE},
        schema::{MAX_WORK, Rigor, Schema, SchemaWriter, pattern},
        segments::MARKUP,
        tokenizer::Tokenizer,
    },
    token::TokenId,
    weights::vocabulary::PieceKind,
};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// Compiling recurses, to a depth that the readers of schemas and grammars limit, so it gets a thread
/// with a large stack. A client's Lark gets more for each level that it may have.
const STACK_BYTES: usize = 16 << 20;
const STACK_BYTES_PER_LEVEL: usize = 8 << 10;
/// The work after which no more weakened schemas are tried, and what a trial counts as at least if
/// it fails, since llguidance may have used up its budget.
const MAX_TRIAL_WORK: usize = 4 * MAX_WORK;
const FAILED_TRIAL_WORK: usize = MAX_WORK / 8;
/// llguidance's limits on the work for one mask, and on its lexer's states. Its defaults are too low
/// for a `multipleOf` within bounds, and for a string of some 100,000 characters.
const MASK_FUEL: u64 = 2_000_000;
const MAX_LEXER_STATES: usize = 500_000;
/// The name under which a client's Lark grammar is passed to llguidance.
const OWN_GRAMMAR: &str = "own";

/// What an answer may consist of.
#[derive(Clone, Copy, Default)]
pub struct Answer<'a> {
    pub constraint: Option<&'a Constraint>,
    pub calling: Option<Calling<'a>>,
    /// Whether whitespace may come first, as it does after a think tag.
    pub allows_lead: bool,
}

pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    /// Made when first needed, since it indexes the whole vocabulary.
    factory: OnceLock<Result<ParserFactory>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self { tokenizer, factory: OnceLock::new() }
    }

    /// The schema of a tool that is not strict is enforced only if the call is forced, and then
    /// only as far as it compiles.
    ///
    /// The error is an `io::Error` if the server is short of threads or memory, and otherwise the
    /// request's fault.
    pub fn compile(&self, answer: Answer) -> Result<Grammar> {
        let levels = match answer.constraint {
            Some(Constraint::Grammar(source)) if !gbnf::is_gbnf(without_bom(source)) => {
                own_lark::levels(source)
            }
            _ => 0,
        };
        let compiler =
            thread::Builder::new().stack_size(STACK_BYTES + levels * STACK_BYTES_PER_LEVEL);
        thread::scope(|scope| {
            let compiler = compiler.spawn_scoped(scope, || self.compile_loosening(answer));
            let result = compiler.context("no thread can be started to compile a grammar")?.join();
            result.map_err(|_| anyhow!("it is not valid"))?
        })
    }

    fn compile_loosening(&self, answer: Answer) -> Result<Grammar> {
        let work = &Cell::new(0);
        self.compile_loosening_tools(answer, work).or_else(|error| {
            let Some(Constraint::LooseSchema(schema)) = answer.constraint else {
                return Err(error);
            };
            // A fault that the conversion finds is the schema's own, and no limit of llguidance's.
            let converted = Schema::new(schema, Rigor::Loose);
            if SchemaWriter::new(&converted).value().is_err() && converted.work() <= MAX_WORK {
                return Err(error);
            }
            let compiles = |less: &_| {
                let constraint = Some(&Constraint::LooseSchema(Json::clone(less)));
                self.compiles(Answer { constraint, calling: None, ..answer }, &[], work)
            };
            let less = Constraint::LooseSchema(loosen::loosened(schema, compiles).ok_or(error)?);
            self.compile_loosening_tools(Answer { constraint: Some(&less), ..answer }, work)
        })
    }

    fn compile_loosening_tools(&self, answer: Answer, work: &Cell<usize>) -> Result<Grammar> {
        let Some(calling) = answer.calling else { return self.try_compile(answer, &[], work) };
        let is_offered =
            |tool: &&Tool| calling.among.is_empty() || calling.among.contains(&tool.name);
        let with = |loosen: &dyn Fn(&Tool) -> Tool| {
            let offered = calling.toolbox.tools.iter().filter(is_offered);
            let tools =
                offered.map(|tool| if tool.is_bound() { tool.clone() } else { loosen(tool) });
            self.try_compile(answer, &Vec::from_iter(tools), work)
        };
        if !calling.is_required {
            return with(&loosen::with_any_arguments);
        }
        with(&Tool::clone).or_else(|_| {
            let unbound = with(&loosen::with_any_arguments)?;
            let compiles = |tool: &Tool| self.compiles(answer, slice::from_ref(tool), work);
            Ok(with(&|tool| loosen::loosened_tool(tool, compiles)).unwrap_or(unbound))
        })
    }

    /// A trial of weakened schemas. All trials of a request share one limit on their `work`.
    fn compiles(&self, answer: Answer, tools: &[Tool], work: &Cell<usize>) -> bool {
        let compiles =
            work.get() <= MAX_TRIAL_WORK && self.try_compile(answer, tools, work).is_ok();
        work.update(|work| work + if compiles { 0 } else { FAILED_TRIAL_WORK });
        compiles
    }

    /// Compiles `answer` with `tools` in place of the request's own, so that the caller can try
    /// them with weakened schemas. Adds what it takes to `work`.
    fn try_compile(&self, answer: Answer, tools: &[Tool], work: &Cell<usize>) -> Result<Grammar> {
        let (matcher, byte_grammars) = self.matcher(answer, tools, work)?;
        let stand_in = self.stand_in(answer, tools, work).filter(|_| !matcher.is_error());
        Grammar::new(matcher, stand_in, byte_grammars)
            .map_err(|error| anyhow!(lark::explain(&error)))
    }

    /// A matcher that ignores the schemas' long `maxLength`s, if they have any, and the least of those.
    fn stand_in(
        &self,
        answer: Answer,
        tools: &[Tool],
        work: &Cell<usize>,
    ) -> Option<(Matcher, usize)> {
        let (mut constraint, mut tools) = (answer.constraint.cloned(), tools.to_vec());
        let own = match &mut constraint {
            Some(Constraint::Schema(schema) | Constraint::LooseSchema(schema)) => Some(schema),
            _ => None,
        };
        let schemas = own.into_iter().chain(tools.iter_mut().map(|tool| &mut tool.parameters));
        let least = schemas.filter_map(loosen::lift_long_limits).min()?;
        let answer = Answer { constraint: constraint.as_ref(), ..answer };
        let (matcher, _) = self.matcher(answer, &tools, work).ok()?;
        (!matcher.is_error()).then_some((matcher, usize::try_from(least).ok()?))
    }

    fn matcher(
        &self,
        answer: Answer,
        tools: &[Tool],
        work: &Cell<usize>,
    ) -> Result<(Matcher, Vec<ByteGrammar>)> {
        let (mut lark, mut own) = (Lark::new(self.tokenizer.vocabulary()), None);
        let mut json = |schema, rigor| {
            let schema = Schema::new(schema, rigor);
            let written = SchemaWriter::new(&schema).value();
            work.update(|work| work + schema.work());
            written.map(|written| lark.json(&written))
        };
        let mut lead = if answer.allows_lead { format!("{SPACE}?") } else { String::new() };
        let constraint = match answer.constraint {
            None => None,
            Some(Constraint::Schema(schema)) => Some(json(schema, Rigor::Strict)?),
            Some(Constraint::LooseSchema(schema)) => Some(json(schema, Rigor::Loose)?),
            Some(Constraint::Regex(regex)) => {
                pattern::check_size(regex)?;
                Some(lark.regex(&pattern::print(&pattern::whole(regex)?)))
            }
            Some(Constraint::Choice(texts)) => Some(lark.choice(texts.iter().map(String::as_str))),
            Some(Constraint::Grammar(source)) => {
                ensure!(source.len() <= MAX_GRAMMAR_BYTES, "it is over {MAX_GRAMMAR_BYTES} bytes");
                let source = without_bom(source);
                Some(if gbnf::is_gbnf(source) {
                    let (mut rules, mut root) = gbnf::read(source, &self.tokenizer)?;
                    // The Earley parser can start only at a token boundary, but one token may hold
                    // both the leading whitespace and the first word. So the whitespace becomes
                    // part of the rules that it follows.
                    if !std::mem::take(&mut lead).is_empty() {
                        root = rules.between(&format!("({SPACE_PATTERN})?"), root, "")?;
                    }
                    emit::emit(rules, root, "", &mut lark)?
                } else {
                    own_lark::check(source)?;
                    let name = Some(OWN_GRAMMAR.to_owned());
                    own = Some(GrammarWithLexer {
                        name,
                        ..GrammarWithLexer::from_lark(source.into())
                    });
                    lark.rule(&format!("@{OWN_GRAMMAR}"))
                })
            }
        };
        let constraint = constraint.map(|constraint| format!("{lead} {constraint}"));
        let start = match (answer.calling, constraint) {
            (Some(calling), None) if !calling.is_required => {
                let text = calling::any_text(&self.tokenizer, &mut lark);
                let call = calling.any_call(tools, Some(&text), &mut lark);
                calling.among_text(&call, &text, &mut lark)
            }
            (Some(calling), constraint) => {
                let calls = calling.alone(&calling.any_call(tools, None, &mut lark), &mut lark);
                let calls = if answer.allows_lead { format!("{SPACE}? {calls}") } else { calls };
                let constraint = constraint.filter(|_| !calling.is_required);
                Vec::from_iter(constraint.into_iter().chain([calls])).join(" | ")
            }
            (None, constraint) => constraint.unwrap_or(lead),
        };
        work.update(|work| work + lark.work);
        let (source, byte_grammars) = lark.finish(&start)?;
        work.update(|work| work + source.len());
        let mut grammar = TopLevelGrammar::from_lark(source);
        grammar.grammars.extend(own);

        let factory = self.factory.get_or_init(|| factory(&self.tokenizer));
        let parser = factory.as_ref().map_err(|error| anyhow!("{error}"))?.create_parser(grammar);
        Ok((Matcher::new(parser), byte_grammars))
    }
}

fn without_bom(source: &str) -> &str {
    source.trim_start_matches('\u{feff}')
}

/// Describes the vocabulary to llguidance. A marker byte before special tokens, tags and end tokens
/// keeps them from matching as text. The charts' placeholder tokens follow the model's own.
fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory> {
    const MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
    let ends = Vec::from_iter(tokenizer.end_tokens().iter().map(|token| token.0));
    let vocabulary = tokenizer.vocabulary() as u32;
    ensure!(
        !ends.is_empty() && ends.iter().all(|&end| end < vocabulary),
        "the model has no end token"
    );
    let tags = Vec::from_iter(
        MARKUP.into_iter().chain(calls::all_tags()).filter_map(|tag| tokenizer.tag(tag)),
    );
    let word = |token: TokenId| match (tokenizer.kind(token), tokenizer.bytes(token)) {
        (kind, bytes)
            if kind == PieceKind::Special || tags.contains(&token) || ends.contains(&token.0) =>
        {
            [&[MARKER], bytes].concat()
        }
        (PieceKind::Unknown, _) | (_, [MARKER, ..]) => Vec::new(),
        (_, bytes) => bytes.to_vec(),
    };
    let charts = (0..Grammar::MAX_CHARTS)
        .map(|index| [&[MARKER], format!("<chart {index}>").as_bytes()].concat());
    let words = Vec::from_iter((0..vocabulary).map(TokenId).map(word).chain(charts));
    let trie =
        TokTrie::from(&TokRxInfo::new(words.len() as u32, ends[0]), &words).with_eos_tokens(&ends);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    (limits.step_lexer_fuel, limits.max_lexer_states) = (MASK_FUEL, MAX_LEXER_STATES);
    Ok(factory)
}
