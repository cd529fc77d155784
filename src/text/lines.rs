//! llama-server's two ways to end a completion of code early, both at the start of a line.

use std::time::{Duration, Instant};

#[derive(Clone, Default)]
pub struct LineLimits {
    /// A later line with less indentation than this has left the block that is being completed.
    least_indent: usize,
    /// After so long, the text ends with its next line break, unless that is its first.
    most_time: Option<Duration>,
    start: Option<Instant>,
    has_break: bool,
    /// The indentation of a later line, until its first other character.
    indent: Option<usize>,
    has_stopped: bool,
}

impl LineLimits {
    pub fn new(least_indent: usize, most_time: Option<Duration>) -> Self {
        Self { least_indent, most_time, ..Self::default() }
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Returns the part of `text` that comes before the end.
    pub fn push<'a>(&mut self, text: &'a str) -> &'a str {
        if self.has_stopped {
            return "";
        }
        let is_late = self
            .most_time
            .is_some_and(|most| self.start.get_or_insert_with(Instant::now).elapsed() > most);
        for (at, c) in text.char_indices() {
            match (self.indent, c) {
                (Some(indent), ' ' | '\t') => self.indent = Some(indent + 1),
                (Some(indent), _) if indent < self.least_indent => return self.stop(&text[..at]),
                (_, '\n') if is_late && self.has_break => return self.stop(&text[..=at]),
                (_, '\n') => (self.indent, self.has_break) = (Some(0), true),
                _ => self.indent = None,
            }
        }
        text
    }

    fn stop<'a>(&mut self, kept: &'a str) -> &'a str {
        self.has_stopped = true;
        kept
    }
}
