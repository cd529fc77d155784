//! The model's own Jinja chat template, rendered as Transformers renders it.

use anyhow::{Context, Result, anyhow};
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Serde, ValueKind},
};
use serde_json::{Map, Value as Json, json};

use super::python_json::tojson;
use crate::weights::vocabulary::TextAssets;

const NAME: &str = "chat";
/// Instructions that one rendering may take; far more than any real conversation needs.
const FUEL: u64 = 200_000_000;

const CUT_MARK: &str = "CONTINUE_FROM_HERE";

/// For a model that has no template, as in llama-server.
const CHATML: &str = "\
    {% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// The Xing4.0 one is our own wording of that model's format.
pub fn built_in_template(name: &str) -> Option<&'static str> {
    match name {
        "chatml" => Some(CHATML),
        "xing4_0" => Some(include_str!("xing4_0.jinja")),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// With the start of a new assistant turn.
    Answer,
    /// Inside the last message, after its content.
    Continue,
    Closed,
}

pub struct Conversation {
    /// Objects whose `content` is a string, and whose tool calls have objects as `arguments`.
    pub messages: Vec<Json>,
    pub tools: Option<Vec<Json>>,
    pub variables: Map<String, Json>,
    pub ending: Ending,
}

pub struct ChatTemplate {
    pub source: String,
    environment: Environment<'static>,
    keeps_late_system_messages: bool,
}

impl ChatTemplate {
    /// `source` takes the place of the model's own template.
    pub fn new(assets: &TextAssets, source: Option<&str>) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // Jinja2 says no for `none`, which templates rely on.
        environment.add_test("iterable", |value: &Value| {
            value.kind() != ValueKind::None && value.try_iter().is_ok()
        });
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| {
            let now = jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now());
            now.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        for (name, token) in [("bos_token", &assets.bos_token), ("eos_token", &assets.eos_token)] {
            environment.add_global(name, token.clone().unwrap_or_default());
        }
        let source = source.or(assets.chat_template.as_deref()).unwrap_or(CHATML);
        // Jinja2 reads every line end in a template as a newline.
        environment
            .add_template_owned(NAME, source.replace("\r\n", "\n"))
            .context("the chat template")?;

        let mut template =
            Self { source: source.to_owned(), environment, keeps_late_system_messages: true };
        template.keeps_late_system_messages = template.shows_late_system_message();
        Ok(template)
    }

    fn shows_late_system_message(&self) -> bool {
        let turns =
            [("user", "first"), ("assistant", "reply"), ("system", "late-note"), ("user", "next")];
        let messages =
            turns.map(|(role, content)| json!({"role": role, "content": content})).into();
        let probe =
            Conversation { messages, tools: None, variables: Map::new(), ending: Ending::Answer };
        self.render(probe).is_ok_and(|text| {
            text.split_once("reply").is_some_and(|(_, rest)| rest.contains("late-note"))
        })
    }

    pub fn render(&self, conversation: Conversation) -> Result<String> {
        let Conversation { mut messages, tools, mut variables, ending } = conversation;
        if !self.keeps_late_system_messages {
            messages = fold_system_messages(messages);
        }
        if let (Ending::Continue, Some(last)) = (ending, messages.last_mut()) {
            // The template will close the turn, so a mark shows where to cut.
            let mut marked = "content";
            if let Some(thought) = unfinished_thought(last) {
                (last["content"], last["reasoning_content"]) = (json!(""), json!(thought));
                marked = "reasoning_content";
            }
            last[marked] =
                json!(format!("{}{CUT_MARK}", last[marked].as_str().unwrap_or_default()));
        }
        variables.insert("add_generation_prompt".to_owned(), json!(ending == Ending::Answer));
        variables.insert("messages".to_owned(), messages.into());
        variables.insert("tools".to_owned(), json!(tools));

        let rendered = self.environment.get_template(NAME)?.render(Serde(variables));
        let mut text = rendered.map_err(|error| anyhow!("the chat template failed: {error}"))?;
        if ending == Ending::Continue {
            text.truncate(
                text.rfind(CUT_MARK).context("the chat template drops the last message")?,
            );
        }
        Ok(text)
    }
}

fn content(message: &Json) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// The reasoning of a message that breaks off before its answer.
fn unfinished_thought(message: &Json) -> Option<String> {
    let spelled_out =
        content(message).strip_prefix("<think>").filter(|rest| !rest.contains("</think>"));
    let apart = message["reasoning_content"]
        .as_str()
        .filter(|thought| !thought.is_empty() && content(message).is_empty());
    spelled_out.or(apart).map(str::to_owned)
}

/// For templates that allow a system message only at the top. A later one stays in its place, so
/// that the cached prefix survives, but as user text. Such templates often insist that roles take
/// turns, so it joins a neighbour of the same role.
fn fold_system_messages(messages: Vec<Json>) -> Vec<Json> {
    let mut folded: Vec<Json> = Vec::new();
    let mut last_was_system = false;
    for mut message in messages {
        let is_system = message["role"] == "system";
        if is_system && folded.iter().any(|earlier| earlier["role"] != "system") {
            message["role"] = json!("user");
        }
        match folded.last_mut() {
            Some(last) if (is_system || last_was_system) && last["role"] == message["role"] => {
                last["content"] = json!(format!("{}\n\n{}", content(last), content(&message)));
            }
            _ => folded.push(message),
        }
        last_was_system = is_system;
    }
    folded
}
