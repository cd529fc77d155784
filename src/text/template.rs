//! Renders a conversation with the model's Jinja chat template.
//!
//! Many templates have no place for tools, names or late system messages. Each template is probed
//! once for what it can render (`abilities`), and a conversation is reworded to fit (`adapt`).

use anyhow::{Context, Result};
use serde_json::{Map, Value as Json, json};

use super::{
    abilities::{Abilities, probe},
    adapt::{self, content},
    calls::{CallFormat, JsonCalls, Tool, Toolbox},
    jinja::Jinja,
    quoting::{quote, quote_all},
    segments::{CLOSE_REASONING, MARKUP, OPEN_REASONING},
    tokenizer::Tokenizer,
};
use crate::{token::TokenId, weights::vocabulary::TextAssets};

const CUT_MARK: &str = "CONTINUE_FROM_HERE";

/// The fallback for a model that has no template, as in llama-server.
pub const CHATML: &str = "\
    {% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// How a rendered prompt ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// With the start of a new assistant turn (`add_generation_prompt`).
    Answer,
    /// Inside the last message, after its content, so that the model continues it.
    Continue,
    /// With the end of the last message's turn.
    Closed,
}

pub struct Conversation {
    /// Objects whose `content` is a string, and whose tool calls have objects as `arguments`.
    pub messages: Vec<Json>,
    pub tools: Option<Vec<Json>>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
    pub ending: Ending,
}

impl Conversation {
    /// Quotes the control tokens that the conversation's text spells out (see `quoting`).
    ///
    /// Think and call tags stay real tokens in system messages, which teach them, and in assistant
    /// messages, where the model wrote them. The exception is a think tag in an assistant's answer:
    /// templates cut the text at such a tag, so one that is only mentioned is quoted.
    pub fn quote(&mut self, tokenizer: &Tokenizer) {
        let controls = tokenizer.control_spellings();
        let mut in_answers = MARKUP.to_vec();
        in_answers.retain(|&tag| tag != OPEN_REASONING && tag != CLOSE_REASONING);
        for message in &mut self.messages {
            let (reasoning, answer) = content(message).split_at(reasoning_bytes(message));
            let text = match message["role"].as_str() {
                Some("system") => quote(content(message), controls, &MARKUP),
                Some("assistant") => {
                    quote(reasoning, controls, &MARKUP) + &quote(answer, controls, &in_answers)
                }
                _ => quote(content(message), controls, &[]),
            };
            message["content"] = Json::Null;
            quote_all(message, controls);
            message["content"] = text.into();
        }
        // Variables that are lists or objects, such as `documents`, hold clients' text. A plain
        // string may well be meant as a token, like `eos_token`.
        let documents = self.variables.values_mut().filter(|value| !value.is_string());
        for value in self.tools.iter_mut().flatten().chain(documents) {
            quote_all(value, controls);
        }
    }
}

/// The length of the reasoning at the start of a message's content, with its closing tag. It is 0
/// if there is none, or if the client sends it in `reasoning_content`.
fn reasoning_bytes(message: &Json) -> usize {
    let text = content(message);
    let is_opened = text.trim_start().starts_with(OPEN_REASONING);
    // The opening tag is missing if the prompt supplied it. Then `</think>` is taken for a mere
    // mention if it follows a space, a quote, a parenthesis or a mention of `<think>`.
    let is_mention = |at: usize| {
        let before = &text[..at];
        !is_opened
            && (before.contains(OPEN_REASONING) || before.ends_with([' ', '`', '"', '\'', '(']))
    };
    match text.find(CLOSE_REASONING) {
        _ if message["reasoning_content"].as_str().is_some_and(|apart| !apart.is_empty()) => 0,
        Some(at) if !is_mention(at) => at + CLOSE_REASONING.len(),
        None if is_opened => text.len(),
        _ => 0,
    }
}

pub struct ChatTemplate {
    pub source: String,
    pub abilities: Abilities,
    jinja: Jinja,
    /// The format in which the template writes tool calls, if it is a known one.
    format: Option<&'static dyn CallFormat>,
    /// Whether the template turns reasoning on only if `enable_thinking` is set. We then set it by
    /// default.
    needs_thinking_switch: bool,
    /// The model's `tool_use` template, which takes this one's place where there are tools.
    with_tools: Option<Box<Self>>,
}

/// ChatML's `<|im_end|>`, as the vocabulary has it.
#[derive(Clone, Copy)]
pub enum TurnEnd {
    Token(TokenId),
    /// The vocabulary has no token for it, so it has to be a stop string.
    Spelled(&'static str),
}

impl ChatTemplate {
    /// `source` takes the place of the model's own templates.
    pub fn new(assets: &TextAssets, source: Option<&str>) -> Result<Self> {
        let usual = source.or(assets.chat_template.as_deref()).unwrap_or(CHATML);
        let usual = Self::compile(assets, usual).context("the chat template")?;
        let with_tools = assets.tool_template.as_deref().filter(|_| source.is_none());
        let with_tools = with_tools.map(|source| Self::compile(assets, source)).transpose();
        Ok(match with_tools.context("the chat template tool_use")? {
            Some(other) => {
                Self { format: other.format, with_tools: Some(Box::new(other)), ..usual }
            }
            None => usual,
        })
    }

    fn compile(assets: &TextAssets, source: &str) -> Result<Self> {
        let jinja = Jinja::new(source, &assets.special_tokens)?;
        let ((abilities, format), needs_thinking_switch) =
            (probe(&jinja, source), probe_thinking(&jinja));
        Ok(Self {
            source: source.to_owned(),
            abilities,
            jinja,
            format,
            needs_thinking_switch,
            with_tools: None,
        })
    }

    /// The template that a conversation with tools is given to.
    pub fn for_tools(&self) -> &Self {
        self.with_tools.as_deref().unwrap_or(self)
    }

    /// The end of a turn, if the template is ChatML. Generation must stop there too: a model that
    /// was not trained on ChatML does not list it among its end tokens.
    pub fn turn_end(&self, tokenizer: &Tokenizer) -> Option<TurnEnd> {
        const END: &str = "<|im_end|>";
        self.source
            .contains(END)
            .then(|| tokenizer.tag(END).map_or(TurnEnd::Spelled(END), TurnEnd::Token))
    }

    pub fn toolbox(&self, tokenizer: &Tokenizer, tools: Vec<Tool>, is_parallel: bool) -> Toolbox {
        Toolbox::new(self.format.unwrap_or(&JsonCalls), tools, is_parallel, |tags| {
            tokenizer.tags(tags)
        })
    }

    pub fn render(&self, conversation: Conversation) -> Result<String> {
        if let Some(template) = self.with_tools.as_ref().filter(|_| conversation.tools.is_some()) {
            return template.render(conversation);
        }
        let Conversation { mut messages, mut tools, mut variables, ending } = conversation;
        if !self.abilities.user_names {
            messages.iter_mut().for_each(adapt::inline_name);
        }
        if !self.abilities.calls {
            messages = adapt::inline_calls(messages);
        }
        if tools.is_some() && (!self.abilities.tools || self.abilities.lacks_call_format) {
            let unlisted = tools.take_if(|_| !self.abilities.tools);
            adapt::teach_tools(&mut messages, unlisted, self.format.unwrap_or(&JsonCalls));
        }
        if !self.abilities.late_system_messages {
            messages = adapt::fold_system_messages(messages, self.abilities.first_system_message);
        }
        messages = self.abilities.call_style.apply(messages);
        // Some templates, such as DeepSeek's and openPangu's, call this variable `thinking`.
        if let Some(thinks) = variables.get("enable_thinking").cloned() {
            variables.entry("thinking").or_insert(thinks);
        }
        if self.needs_thinking_switch {
            variables.entry("enable_thinking").or_insert(json!(true));
        }
        if let (Ending::Continue, Some(last)) = (ending, messages.last_mut()) {
            // The template will close the turn, so a marker after the text shows where to cut the
            // rendering.
            let mut marked = "content";
            let may_think = variables.get("enable_thinking") != Some(&json!(false));
            if let Some(reasoning) = unfinished_reasoning(last).filter(|_| may_think) {
                (last["content"], last["reasoning_content"]) = (json!(""), json!(reasoning));
                marked = "reasoning_content";
            }
            last[marked] =
                json!(format!("{}{CUT_MARK}", last[marked].as_str().unwrap_or_default()));
        }
        variables.insert("add_generation_prompt".to_owned(), json!(ending == Ending::Answer));
        variables.insert("messages".to_owned(), messages.into());
        variables.insert("tools".to_owned(), json!(tools));

        // If rendering fails, try again with the tools' optional fields filled in.
        let mut text = self.jinja.render(&variables).or_else(|error| {
            variables["tools"] =
                tools.ok_or(error)?.into_iter().map(adapt::complete_tool).collect();
            self.jinja.render(&variables)
        })?;
        if ending == Ending::Continue {
            text.truncate(
                text.rfind(CUT_MARK).context("the chat template drops the last message")?,
            );
        }
        Ok(text)
    }
}

/// Whether leaving `enable_thinking` unset differs from setting it to true. llama-server always sets
/// that variable, so the templates in some GGUFs have no default for it.
fn probe_thinking(jinja: &Jinja) -> bool {
    let prompt = |switch: Option<bool>| {
        let mut variables =
            Map::from_iter(switch.map(|on| ("enable_thinking".to_owned(), json!(on))));
        variables.insert("messages".to_owned(), json!([{"role": "user", "content": "first"}]));
        variables.insert("add_generation_prompt".to_owned(), json!(true));
        jinja.render(&variables).unwrap_or_default()
    };
    prompt(None) != prompt(Some(true))
}

/// The reasoning of a message that breaks off before its answer.
fn unfinished_reasoning(message: &Json) -> Option<String> {
    let spelled_out =
        content(message).strip_prefix("<think>").filter(|rest| !rest.contains("</think>"));
    let apart = message["reasoning_content"]
        .as_str()
        .filter(|reasoning| !reasoning.is_empty() && content(message).is_empty());
    spelled_out.or(apart).map(str::to_owned)
}
