//! Jinja as Transformers runs it: minijinja, with its differences from Jinja2 and Python mended.

mod json;
mod markup;
mod python;
#[cfg(test)]
mod tests;

use anyhow::{Result, anyhow};
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Serde, ValueKind},
};
use regex::Regex;
use serde_json::{Map, Value as Json};

pub use self::json::dumps;

const NAME: &str = "chat";
/// Instructions that one rendering may take; far more than any real conversation needs.
const FUEL: u64 = 50_000_000;

pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(
        source: &str,
        globals: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value))?));
        environment.add_filter("string", python::string);
        environment.add_filter("indent", python::indent);
        environment.add_filter("tojson", json::tojson);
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
        globals.into_iter().for_each(|(name, value)| environment.add_global(name, value));
        // Transformers' `generation` block only marks text for training.
        let source =
            Regex::new(r"(\{%[-+]?\s*(?:end)?)generation\b")?.replace_all(source, "${1}with");
        let source = markup::mend_sums(&source, &mut environment)?;
        // Jinja2 reads every line end in a template as a newline.
        environment.add_template_owned(NAME, source.replace("\r\n", "\n"))?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Map<String, Json>) -> Result<String> {
        let rendered = self.0.get_template(NAME)?.render(Serde(variables));
        rendered.map_err(|error| anyhow!("the chat template failed: {error}"))
    }
}
