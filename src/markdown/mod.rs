//! Renders an answer for the chat page: CommonMark with GitHub's tables, highlighted code and maths.
//!
//! The result is never HTML. It is a flat list of `Part`s, from which the page builds elements, so no
//! text can become markup on the way.

mod code;
mod links;
mod maths;
mod parts;
mod tables;

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use pulldown_cmark::{
    Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, TextMergeWithOffset,
};
use serde::Serialize;

use self::{
    maths::Formulas,
    parts::{Part, Parts},
};

const OPTIONS: Options = Options::ENABLE_TABLES
    .union(Options::ENABLE_STRIKETHROUGH)
    .union(Options::ENABLE_TASKLISTS)
    .union(Options::ENABLE_MATH);
/// After this, the rest of the code is left plain.
const HIGHLIGHT_TIME: Duration = Duration::from_secs(2);
/// A stream's open block of code comes again and again, so it is highlighted only while it is short.
const MOST_OPEN_CODE_BYTES: usize = 2000;

/// A paragraph, list or the like, at the top level.
#[derive(Serialize)]
pub struct Block {
    /// Where its first line starts in the text, in UTF-16 units as JavaScript counts.
    start: usize,
    parts: Vec<Part>,
}

struct Renderer<'a> {
    text: &'a str,
    formulas: &'a Formulas,
    is_partial: bool,
    deadline: Instant,
    out: Parts,
    /// The language and the text of the open block of code.
    code: Option<(String, String)>,
    columns: Vec<Alignment>,
    column: usize,
    is_in_head: bool,
    links: usize,
}

/// `is_partial` says that more of the text is to come. This recurses for nested formulas, and so needs a large stack.
pub fn render(text: &str, is_partial: bool) -> Vec<Block> {
    let formulas = &Formulas::find(&tables::mask_bars(text, OPTIONS), OPTIONS);
    let mut renderer = Renderer {
        text,
        formulas,
        is_partial,
        deadline: Instant::now() + HIGHLIGHT_TIME,
        out: Parts::default(),
        code: None,
        columns: Vec::new(),
        column: 0,
        is_in_head: false,
        links: 0,
    };
    let (mut blocks, mut counted, mut start) = (Vec::new(), 0, 0);
    for (event, range) in
        TextMergeWithOffset::new(Parser::new_ext(&formulas.masked, OPTIONS).into_offset_iter())
    {
        let first = range.start;
        renderer.take(event, range);
        if let Some(parts) = renderer.out.take_if_closed() {
            let line = text[..text.floor_char_boundary(first)]
                .rfind(['\n', '\r'])
                .map_or(0, |at| at + 1)
                .max(counted);
            (start, counted) = (start + text[counted..line].encode_utf16().count(), line);
            blocks.push(Block { start, parts });
        }
    }
    blocks
}

impl Renderer<'_> {
    fn take(&mut self, event: Event, range: Range<usize>) {
        match event {
            Event::Start(tag) => self.open(tag),
            Event::End(tag) => self.close(tag, range),
            Event::Text(text) => match &mut self.code {
                Some((_, code)) => *code += &text,
                None if self.links > 0 => {
                    self.out.text(&self.formulas.unmask(self.text, &text, range))
                }
                None => {
                    links::write_text(&mut self.out, &self.formulas.unmask(self.text, &text, range))
                }
            },
            Event::Code(code) => {
                self.out.leaf("code", [], &self.formulas.unmask(self.text, &code, range))
            }
            Event::InlineMath(latex) => {
                self.formulas.write(&mut self.out, self.text, &latex, range, false)
            }
            Event::DisplayMath(latex) => {
                self.formulas.write(&mut self.out, self.text, &latex, range, true)
            }
            // Models write this to break a line in a table's cell, where nothing else can.
            Event::InlineHtml(html) if ["<br>", "<br/>", "<br />"].contains(&&*html) => {
                self.out.leaf("br", [], "")
            }
            Event::Html(html) | Event::InlineHtml(html) => {
                self.out.text(&self.formulas.unmask(self.text, &html, range))
            }
            Event::SoftBreak | Event::HardBreak => self.out.text("\n"),
            Event::Rule => self.out.leaf("hr", [], ""),
            Event::TaskListMarker(is_done) => self.out.text(if is_done { "☑ " } else { "☐ " }),
            Event::FootnoteReference(_) => {}
        }
    }

    fn open(&mut self, tag: Tag) {
        let name = match tag {
            // The page's own title is the first level.
            Tag::Heading { level, .. } => ["h2", "h3", "h4", "h5", "h6", "h6"][level as usize - 1],
            Tag::BlockQuote(_) => "blockquote",
            Tag::CodeBlock(kind) => {
                let info = if let CodeBlockKind::Fenced(info) = &kind { &**info } else { "" };
                let language = info.split([' ', ',']).next().unwrap_or_default();
                self.code = Some((language.to_owned(), String::new()));
                return self.out.open("pre", [("data-language", language)]);
            }
            Tag::List(Some(first)) => return self.out.open("ol", [("start", &*first.to_string())]),
            Tag::List(None) => "ul",
            Tag::Item => "li",
            Tag::Table(columns) => {
                self.columns = columns;
                "table"
            }
            Tag::TableHead | Tag::TableRow => {
                (self.column, self.is_in_head) = (0, tag == Tag::TableHead);
                "tr"
            }
            Tag::TableCell => {
                let class = match self.columns.get(self.column) {
                    Some(Alignment::Center) => Some(("class", "center")),
                    Some(Alignment::Right) => Some(("class", "right")),
                    _ => None,
                };
                self.column += 1;
                return self.out.open(if self.is_in_head { "th" } else { "td" }, class);
            }
            Tag::Emphasis => "em",
            Tag::Strong => "strong",
            Tag::Strikethrough => "del",
            // An image would be a request to another site, so it becomes a link.
            Tag::Link { link_type, dest_url, .. } | Tag::Image { link_type, dest_url, .. } => {
                self.links += 1;
                let scheme = if link_type == LinkType::Email { "mailto:" } else { "" };
                return links::open(&mut self.out, &format!("{scheme}{dest_url}"));
            }
            _ => "p",
        };
        self.out.open(name, []);
    }

    fn close(&mut self, tag: TagEnd, range: Range<usize>) {
        if let Some((language, code)) = self.code.take() {
            let is_open = self.is_partial && range.end + 1 >= self.text.len();
            let language =
                if is_open && code.len() > MOST_OPEN_CODE_BYTES { "" } else { &language };
            code::write(
                &mut self.out,
                code.strip_suffix('\n').unwrap_or(&code),
                language,
                self.deadline,
            );
        }
        self.links -= usize::from(matches!(tag, TagEnd::Link | TagEnd::Image));
        self.out.close();
    }
}

#[cfg(test)]
mod tests;
