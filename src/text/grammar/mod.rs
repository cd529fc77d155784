//! Compiles what an answer must look like, and the tool calls it may hold, for llguidance.

mod gbnf;
mod lark;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, OnceLock},
    thread,
};

use anyhow::{Result, anyhow, ensure};
use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::Value as Json;

pub use self::lark::{Lark, SPACE, literal};
use super::{Tokenizer, Tool, Toolbox, calls, output::MARKUP};
use crate::{sampling::Grammar, token::TokenId, weights::vocabulary::PieceKind};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// Compiling recurses along a chain of rules. Only what is used of a stack is committed.
const COMPILER_STACK_BYTES: usize = 1 << 30;
const OWN_GRAMMAR: &str = "own";

/// What the whole of an answer's text must be.
pub enum Shape {
    Schema(Json),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF, or llguidance's Lark.
    Grammar(String),
}

#[derive(Clone, Copy)]
pub struct Calling<'a> {
    pub toolbox: &'a Toolbox,
    /// The names of the tools that may be called; none for all.
    pub among: &'a [String],
    pub is_required: bool,
}

impl Calling<'_> {
    /// A client that names a function expects one call of it.
    fn may_repeat(self) -> bool {
        self.toolbox.allows_parallel && self.among.len() != 1
    }
}

#[derive(Clone, Copy, Default)]
pub struct Answer<'a> {
    pub shape: Option<&'a Shape>,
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

    /// The schema of a tool that is not strict is followed only if the call is forced, and then as
    /// far as it can be.
    pub fn compile(&self, answer: Answer) -> Result<Grammar> {
        let is_forced = answer.calling.is_some_and(|calling| calling.is_required);
        let compile = || match self.try_compile(answer, is_forced) {
            Err(_) if is_forced => self.try_compile(answer, false),
            result => result,
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            compiler.spawn_scoped(scope, compile)?.join().map_err(|_| anyhow!("it is not valid"))?
        })
    }

    fn try_compile(&self, answer: Answer, follows_all_tools: bool) -> Result<Grammar> {
        let (mut lark, mut own) = (Lark::default(), None);
        let shape = match answer.shape {
            None => None,
            Some(Shape::Schema(schema)) => Some(lark.json(schema.clone(), true)),
            Some(Shape::Regex(regex)) => Some(lark.regex(regex)),
            Some(Shape::Choice(texts)) => Some(lark.choice(texts.iter().map(String::as_str))),
            Some(Shape::Grammar(source)) => {
                ensure!(source.len() <= MAX_GRAMMAR_BYTES, "it is over {MAX_GRAMMAR_BYTES} bytes");
                let source = source.trim_start_matches('\u{feff}');
                Some(if gbnf::is_gbnf(source) {
                    gbnf::translate(source, &mut lark)?
                } else {
                    let name = Some(OWN_GRAMMAR.to_owned());
                    own = Some(GrammarWithLexer {
                        name,
                        ..GrammarWithLexer::from_lark(source.into())
                    });
                    lark.rule(&format!("@{OWN_GRAMMAR}"))
                })
            }
        };
        let lead = if answer.allows_lead { format!("{SPACE}?") } else { String::new() };
        let start = match (answer.calling, shape) {
            (Some(calling), None) if !calling.is_required => {
                calls_among_text(calling, follows_all_tools, &mut lark)
            }
            (Some(calling), shape) => {
                let calls = calls_alone(calling, follows_all_tools, &mut lark);
                let shape = shape.filter(|_| !calling.is_required);
                format!("{lead} ({})", Vec::from_iter(shape.into_iter().chain([calls])).join(" | "))
            }
            (None, shape) => format!("{lead} {}", shape.unwrap_or_default()),
        };
        let mut grammar = TopLevelGrammar::from_lark(lark.finish(&start)?);
        grammar.grammars.extend(own);

        let factory = self.factory.get_or_init(|| factory(&self.tokenizer));
        let parser = factory.as_ref().map_err(|error| anyhow!("{error}"))?.create_parser(grammar);
        Grammar::new(Matcher::new(parser)).map_err(|error| anyhow!(lark::explain(&error)))
    }
}

/// What follows an opening tag, up to and with the closing one.
fn rest_of_call(calling: Calling, follows_all_tools: bool, lark: &mut Lark) -> String {
    let Toolbox { tools, format, tag_tokens, .. } = calling.toolbox;
    let offered =
        tools.iter().filter(|tool| calling.among.is_empty() || calling.among.contains(&tool.name));
    let body = |tool: &Tool| {
        let any_arguments = || Tool { parameters: serde_json::json!({}), ..tool.clone() };
        let is_followed = tool.is_strict || follows_all_tools;
        format.grammar(&if is_followed { tool.clone() } else { any_arguments() }, lark)
    };
    let call = Vec::from_iter(offered.map(body)).join(" | ");
    let call = lark.rule(&call);
    let body = format.list(&call, calling.may_repeat()).unwrap_or(call);
    let close = tag(tag_tokens.map(|tags| tags[1]), format.tags()[1]);
    lark.rule(&format!("{SPACE}? ({body}) {SPACE}? {close}"))
}

fn calls_alone(calling: Calling, follows_all_tools: bool, lark: &mut Lark) -> String {
    let Toolbox { format, tag_tokens, .. } = calling.toolbox;
    let open = tag(tag_tokens.map(|tags| tags[0]), format.tags()[0]);
    let call = format!("{open} {}", rest_of_call(calling, follows_all_tools, lark));
    let may_repeat = calling.may_repeat() && format.list("", true).is_none();
    lark.rule(&if may_repeat { format!("{call} ({SPACE}? {call})*") } else { call })
}

fn calls_among_text(calling: Calling, follows_all_tools: bool, lark: &mut Lark) -> String {
    let (text, rest) = (lark.regex("(?s:.*)"), rest_of_call(calling, follows_all_tools, lark));
    match calling.toolbox.tag_tokens {
        Some([open, _]) => format!("({text} {} {rest})* {text}", tag(Some(open), "")),
        None => format!("({} {rest})* {text}", lark.text_through(calling.toolbox.format.tags()[0])),
    }
}

fn tag(token: Option<TokenId>, spelling: &str) -> String {
    token.map_or_else(|| literal(spelling), |token| format!("<[{}]>", token.0))
}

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
    let words = Vec::from_iter((0..vocabulary).map(TokenId).map(word));
    let trie = TokTrie::from(&TokRxInfo::new(vocabulary, ends[0]), &words).with_eos_tokens(&ends);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}
