//! The grammar around tool calls: their tags, how many there may be, and the text between them.

use super::{arguments, lark::Lark};
use crate::{
    text::{
        calls::{
            Tool, Toolbox,
            lark_terms::{SPACE, literal},
        },
        segments::{CALL_TAGS, MARKUP},
        tokenizer::Tokenizer,
    },
    token::TokenId,
};

const ANY_TEXT: &str = "(?s:.*)";

/// Which tools an answer may call, and whether it must call one.
#[derive(Clone, Copy)]
pub struct Calling<'a> {
    pub toolbox: &'a Toolbox,
    /// The names of the tools that may be called. Empty means all.
    pub among: &'a [String],
    pub is_required: bool,
}

impl Calling<'_> {
    /// An expression for the body of one call of any of the `tools`. `text` is an expression for
    /// free text. If it is given, the arguments of a tool that is not strict are unconstrained:
    /// after the name and the first `<arg_key>`, any `text` may follow.
    pub(super) fn any_call(self, tools: &[Tool], text: Option<&str>, lark: &mut Lark) -> String {
        let Toolbox { format, tag_tokens, .. } = self.toolbox;
        // Free text could run past a closing tag that is spelled out, so the tag must be a token.
        let text = text.filter(|_| tag_tokens.is_some());
        let body = |tool: &Tool| {
            let text = text.filter(|_| !tool.is_bound());
            text.and_then(|text| format.loose_grammar(&tool.name, text)).unwrap_or_else(|| {
                format.grammar(&tool.name, &arguments::expression(tool, format.pair_tags(), lark))
            })
        };
        let bodies = Vec::from_iter(tools.iter().map(body));
        lark.rule(&bodies.join(" | "))
    }

    /// An expression for an answer of only calls, at least one, given the expression for one
    /// `call`.
    pub(super) fn alone(self, call: &str, lark: &mut Lark) -> String {
        let Toolbox { format, tag_tokens, .. } = self.toolbox;
        let Some([open, _]) = format.tags() else { return lark.rule(&self.body(call)) };
        let open = tag(tag_tokens.map(|tags| tags[0]), open);
        let call = format!("{open} {}", self.after_opening_tag(call, lark));
        let may_repeat = self.toolbox.allows_parallel && format.list("", true).is_none();
        lark.rule(&if may_repeat { format!("{call} ({SPACE}? {call})*") } else { call })
    }

    /// An expression for an answer of free `text` with any number of calls in it.
    pub(super) fn among_text(self, call: &str, text: &str, lark: &mut Lark) -> String {
        let Toolbox { format, tag_tokens, .. } = self.toolbox;
        let Some([open, _]) = format.tags() else {
            // In a format without tags, the first character decides whether the answer is a call.
            let text = lark.regex(r"[^{,;\s\p{White_Space}](?s:.*)");
            return format!("{SPACE}? ({text} | {})?", self.body(call));
        };
        let rest = self.after_opening_tag(call, lark);
        match *tag_tokens {
            Some(tokens) => {
                // If punctuation follows the opening tag, as in "use `<tool_call>`", the text only
                // mentions the tag and no call has to follow.
                let [open, close] = tokens.map(|token| tag(Some(token), ""));
                let or_close = if close == open { String::new() } else { format!(" | {close}") };
                let mention = format!("{SPACE}? {}", lark.regex(r#"[`'",.;:)](?s:.*)"#));
                format!("({text} ({open} ({rest} | {mention}){or_close}))* {text}")
            }
            None => format!("({} {rest})* {}", lark.text_through(open), lark.regex(ANY_TEXT)),
        }
    }

    /// An expression for a body and its closing tag.
    fn after_opening_tag(self, call: &str, lark: &mut Lark) -> String {
        let Toolbox { format, tag_tokens, .. } = self.toolbox;
        let close = match format.tags().unwrap_or_default()[1] {
            "" => String::new(),
            close => format!("{SPACE}? {}", tag(tag_tokens.map(|tags| tags[1]), close)),
        };
        lark.rule(&format!("{SPACE}? ({}) {close}", self.body(call)))
    }

    fn body(self, call: &str) -> String {
        self.toolbox
            .format
            .list(call, self.toolbox.allows_parallel)
            .unwrap_or_else(|| call.to_owned())
    }
}

/// An expression for free text. It may mention markup such as `<think>`, which has to be listed
/// because a regex matches no special token.
pub(super) fn any_text(tokenizer: &Tokenizer, lark: &mut Lark) -> String {
    let mentioned = MARKUP.into_iter().filter(|spelling| !CALL_TAGS.contains(spelling));
    let tokens =
        mentioned.filter_map(|spelling| Some(tag(Some(tokenizer.tag(spelling)?), spelling)));
    let (tokens, text) = (Vec::from_iter(tokens).join(" | "), lark.regex(ANY_TEXT));
    if tokens.is_empty() { text } else { lark.rule(&format!("{text} (({tokens}) {text})*")) }
}

fn tag(token: Option<TokenId>, spelling: &str) -> String {
    token.map_or_else(|| literal(spelling), |token| format!("<[{}]>", token.0))
}
