//! DeepSeek's formats. One pair of outer tags holds all calls, and each call has its own inner
//! tags. V3.1 writes a name, a separator and the arguments. V3 and R1 write `function`, the
//! separator, the name, and the arguments in a Markdown code fence.

use serde_json::Value as Json;

use crate::text::{
    calls::{
        format::{CallBody, CallFormat, Closing},
        json_arguments::JsonArguments,
        lark_terms::literal,
        writer::{CallWriter, MAX_NAME_BYTES},
    },
    jinja::dumps,
};

const OPEN: &str = "<｜tool▁call▁begin｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const CLOSE: &str = "<｜tool▁call▁end｜>";

#[derive(Clone, Copy)]
pub struct DeepSeek {
    is_fenced: bool,
}

pub const V3: DeepSeek = DeepSeek { is_fenced: true };
pub const V3_1: DeepSeek = DeepSeek { is_fenced: false };

impl DeepSeek {
    /// The text of one call before its arguments, and after them.
    fn frame(self, name: &str) -> [String; 2] {
        if self.is_fenced {
            [format!("{OPEN}function{SEPARATOR}{name}\n```json\n"), format!("\n```{CLOSE}")]
        } else {
            [format!("{OPEN}{name}{SEPARATOR}"), CLOSE.to_owned()]
        }
    }

    fn name_in(self, text: &str) -> Option<&str> {
        let (before, after) = text.rsplit(OPEN).next()?.split_once(SEPARATOR)?;
        match after.split(['\n', '`']).next()?.trim() {
            "" => Some(before.trim()),
            name => self.is_fenced.then_some(name),
        }
    }
}

impl CallFormat for DeepSeek {
    fn tags(&self) -> Option<[&'static str; 2]> {
        Some(["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"])
    }

    fn inner_tags(&self) -> Vec<&'static str> {
        vec![OPEN, SEPARATOR, CLOSE]
    }

    fn body(&self) -> Box<dyn CallBody> {
        Box::new(DeepSeekBody { format: *self, text: String::new(), arguments: None })
    }

    fn write(&self, name: &str, arguments: &Json) -> String {
        self.frame(name).join(&dumps(arguments))
    }

    fn list(&self, call: &str, may_repeat: bool) -> Option<String> {
        let between = if self.is_fenced { literal("\n") } else { String::new() };
        Some(if may_repeat { format!("{call} ({between} {call})*") } else { call.to_owned() })
    }

    fn grammar(&self, name: &str, arguments: &str) -> String {
        self.frame(name).map(|text| literal(&text)).join(&format!(" {arguments} "))
    }
}

fn without_markup(text: &str) -> String {
    let markup = [&format!("{OPEN}function{SEPARATOR}"), OPEN, SEPARATOR, "```json", "```"];
    markup.into_iter().fold(text.to_owned(), |text, markup| text.replace(markup, ""))
}

struct DeepSeekBody {
    format: DeepSeek,
    /// The text since the previous call, which holds the next call's name.
    text: String,
    arguments: Option<JsonArguments>,
}

impl CallBody for DeepSeekBody {
    fn push(&mut self, c: char, writer: &mut CallWriter) -> bool {
        if let Some(arguments) = &mut self.arguments {
            if arguments.push(c, writer) {
                self.arguments = None;
            }
            return true;
        }
        let ends_call = c == '>' && self.text.ends_with(&CLOSE[..CLOSE.len() - 1]);
        if c != '{' && !ends_call {
            let fits = self.text.len() < 2 * MAX_NAME_BYTES;
            self.text.extend(fits.then_some(c));
            return fits;
        }
        let head = &self.text[..self.text.len() - if ends_call { CLOSE.len() - 1 } else { 0 }];
        let name = self.format.name_in(head).filter(|name| writer.begin(name));
        match (name, ends_call) {
            (Some(_), true) => writer.end(),
            (Some(_), false) => self.arguments = Some(JsonArguments::default()),
            (None, true) => {}
            (None, false) => return false,
        }
        writer.stray(without_markup(head).replacen(name.unwrap_or_default(), "", 1).trim());
        self.text.clear();
        true
    }

    fn close(&mut self, how: Closing, writer: &mut CallWriter) {
        if let Some(arguments) = &mut self.arguments {
            arguments.close(how, writer);
        }
        writer.stray(&without_markup(&self.text));
    }

    fn is_in_string(&self) -> bool {
        self.arguments.as_ref().is_some_and(JsonArguments::is_in_string)
    }
}
