//! Plays a model that wants to say a given text, and says what it can where a grammar forbids that.

use fastrand::Rng;

use super::*;
use crate::text::{Output, calls::CallFormat};

/// What the model picks from when the grammar forbids its text: mostly ways to close what is open.
const FILLERS: [&str; 16] = [
    "\"",
    "]",
    "}",
    "</param_value>",
    "</arg_value>",
    "\n</parameter>",
    "</function>",
    "</tool_call>",
    "[",
    ",",
    "0",
    "1",
    "9",
    ".",
    "a",
    "b",
];

/// The count of rounds for a property, which `ROUNDS_TIMES` multiplies for a longer search.
pub fn rounds(usual: usize) -> usize {
    usual * std::env::var("ROUNDS_TIMES").map_or(1, |times| times.parse().unwrap())
}

/// `None` for a number that is too large for a float.
pub fn parse(json: &str) -> Option<Json> {
    let parsed = serde_json::from_str(json);
    parsed.inspect_err(|error| assert!(error.to_string().contains("out of range"), "{json}")).ok()
}

impl GrammarRig {
    pub fn toolbox(&self, format: &'static dyn CallFormat, tools: Vec<Tool>) -> Toolbox {
        Toolbox::new(format, tools, false, |tags| self.tokenizer.tags(tags))
    }

    pub fn forced(&self, toolbox: &Toolbox) -> Result<Grammar> {
        let calling = Some(Calling { toolbox, among: &[], is_required: true });
        self.grammars.compile(Answer { calling, ..Answer::default() })
    }

    pub fn ends(&self, token: TokenId) -> bool {
        self.tokenizer.end_tokens().contains(&token)
    }

    /// The longest token that is allowed next, and with which `text` starts.
    fn towards(&self, grammar: &Grammar, text: &[u8]) -> Option<TokenId> {
        // Stop before `</tool_call>`. If an ordinary token took the tag's first bytes, the tag
        // could no longer be written as its special token.
        let may_be_tag = |&at: &usize| text[at..].starts_with(b"</tool_call>");
        let tag = (1..text.len().min(32)).find(may_be_tag);
        let text = &text[..tag.unwrap_or(text.len())];
        let bytes = |token: &TokenId| self.tokenizer.bytes(*token);
        let fits = |token: &TokenId| !bytes(token).is_empty() && text.starts_with(bytes(token));
        grammar.next_tokens().filter(fits).max_by_key(|token| bytes(token).len())
    }

    /// The grammar after `text`, if it allows that.
    pub fn after(&self, grammar: &Grammar, text: &str) -> Option<Grammar> {
        let (mut grammar, mut rest) = (std::borrow::Cow::Borrowed(grammar), text.as_bytes());
        while !rest.is_empty() {
            let token = self.towards(&grammar, rest)?;
            grammar.to_mut().advance(token).unwrap();
            rest = &rest[self.tokenizer.bytes(token).len()..];
        }
        Some(grammar.into_owned())
    }

    /// Says as much of `wish` as `grammar` allows, and then fillers. Returns the tokens before the
    /// end token, or `None` if that does not come in time.
    pub fn say(&self, grammar: &Grammar, wish: &str, rng: &mut Rng) -> Option<Vec<TokenId>> {
        let (mut grammar, mut rest, mut tokens) = (grammar.clone(), wish.as_bytes(), Vec::new());
        for _ in 0..wish.len() + 300 {
            let mut token = self.towards(&grammar, rest);
            if token.is_none() && grammar.next_tokens().any(|token| self.ends(token)) {
                return Some(tokens);
            }
            // A free string may go on past its closing tag, but a model mostly means it as the end.
            let is_after_value = || self.tokenizer.decode(&tokens).ends_with("_value>");
            if token.is_none() && is_after_value() && rng.u8(..8) > 0 {
                rest = b"</tool_call>";
                token = self.towards(&grammar, rest);
            }
            let is_after_parameter = || self.tokenizer.decode(&tokens).ends_with("</parameter>");
            if token.is_none() && is_after_parameter() && rng.u8(..8) > 0 {
                rest = b"</function></tool_call>";
                token = self.towards(&grammar, rest);
            }
            if token.is_none() {
                let is_open = |filler: &&str| self.towards(&grammar, filler.as_bytes()).is_some();
                rest = rng
                    .choice(Vec::from_iter(FILLERS.into_iter().filter(is_open)))
                    .unwrap_or("")
                    .as_bytes();
                token = self.towards(&grammar, rest).filter(|_| rng.u8(..8) > 0);
            }
            rest = token.map_or(&[], |token| &rest[self.tokenizer.bytes(token).len()..]);
            let token =
                token.or_else(|| rng.choice(Vec::from_iter(grammar.next_tokens()))).unwrap();
            let said = || self.tokenizer.decode(&tokens);
            grammar.advance(token).unwrap_or_else(|error| panic!("{error} after {:?}", said()));
            tokens.push(token);
        }
        None
    }

    /// The arguments that a client gets, where the model wants to call the first tool with `wish`.
    pub fn call(
        &self,
        toolbox: &Toolbox,
        grammar: &Grammar,
        wish: &Json,
        rng: &mut Rng,
    ) -> Option<Json> {
        let wish = calls::example(toolbox.format, &toolbox.tools[0].name, wish);
        let tokens = self.say(grammar, &wish, rng)?;
        let reading = Reading { tools: Some(toolbox.clone()), ..Reading::default() };
        let mut reader =
            OutputReader::new(Arc::clone(&self.tokenizer), &[], StopStrings::default(), reading);
        let mut output = Output::default();
        tokens.iter().for_each(|&token| reader.push(token, &mut output));
        reader.finish(false, &mut output);
        let [Segment::Call { .. }, Segment::Arguments { json, .. }, Segment::CallEnd] =
            output.segments()
        else {
            panic!("{:?} reads as {output:?}", self.tokenizer.decode(&tokens))
        };
        parse(json)
    }
}
