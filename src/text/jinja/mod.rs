//! Jinja as Transformers runs it, so that a chat template renders the prompt that its model was
//! trained on. The engine is minijinja; the files here replace the filters, methods, operators and
//! printing in which it differs from Jinja2 and Python.

mod arguments;
mod filters;
mod formats;
mod json;
mod markup;
mod methods;
mod operators;
mod python;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use minijinja::{Environment, Error, Value, syntax::SyntaxConfig, value::Serde};
use regex::Regex;
use serde_json::{Map, Value as Json};

use self::arguments::invalid;
pub use self::{json::dumps, methods::is_space};

const NAME: &str = "chat";
/// The most instructions that one rendering may take: far more than any real conversation needs.
const FUEL: u64 = 50_000_000;

pub struct Jinja(Environment<'static>);

impl Jinja {
    /// `tokens` are the special tokens, under names such as `bos_token`.
    pub fn new(source: &str, tokens: &BTreeMap<String, String>) -> Result<Self> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let mut environment = Environment::new();
        environment.set_syntax(syntax.clone());
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(|state, value, method, arguments| match method {
            "collect_slice" => operators::collect_slice(value),
            _ => methods::call(state, value, method, arguments),
        });
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
        filters::add_to(&mut environment);
        environment.add_function("raise_exception", |message: &Value| -> Result<(), Error> {
            Err(invalid(python::string(message)))
        });
        environment.add_function("strftime_now", strftime_now);
        environment.add_global("documents", ());
        tokens.iter().for_each(|(name, text)| environment.add_global(name.clone(), text.clone()));
        // Transformers' `generation` block only marks text for training, so it becomes a plain
        // `with` block.
        let source =
            Regex::new(r"(\{%[-+]?\s*(?:end)?)generation\b")?.replace_all(source, "${1}with");
        let source = markup::mend_sums(&source, &mut environment)?;
        // Jinja2 reads every line end in a template as a newline.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment
            .add_template_owned(NAME, operators::spell_as_filters(&source, NAME, syntax)?)?;
        Ok(Self(environment))
    }

    /// Also sets `date_string` and `datetime` to today's date, as llama-server does.
    pub fn render(&self, variables: &Map<String, Json>) -> Result<String> {
        let (date_string, datetime) = (strftime_now("%d %b %Y")?, strftime_now("%b %d %Y")?);
        let today = minijinja::context! { date_string, datetime };
        let context = minijinja::value::merge_maps([today, Value::from(Serde(variables))]);
        let rendered = self.0.get_template(NAME)?.render(context);
        rendered.map_err(|error| anyhow!("the chat template failed: {error}"))
    }
}

/// Formats the current time as Python's `datetime.now()` does: local, with no zone, and with
/// microseconds for `%f`.
fn strftime_now(format: &str) -> Result<String, Error> {
    let as_in_python = |part: &str| part.replace("%z", "").replace("%Z", "").replace("%f", "%6f");
    let format = Vec::from_iter(format.split("%%").map(as_in_python)).join("%%");
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
}
