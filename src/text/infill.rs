//! Prompts for filling in the middle (FIM) of a file, token for token as llama-server builds them.

use anyhow::Result;

use super::tokenizer::{Encoding, Tokenizer};
use crate::token::TokenId;

/// For each marker: its name among a GGUF's special tokens, and its spellings in known vocabularies.
type Marker = (&'static str, &'static [&'static str]);

const PREFIX: Marker = (
    "fim_pre",
    &[
        "<|fim_prefix|>",
        "<fim_prefix>",
        "<fim-prefix>",
        "<｜fim▁begin｜>",
        "▁<PRE>",
        "<PRE>",
        "<|code_prefix|>",
    ],
);
const SUFFIX: Marker = (
    "fim_suf",
    &[
        "<|fim_suffix|>",
        "<fim_suffix>",
        "<fim-suffix>",
        "<｜fim▁hole｜>",
        "▁<SUF>",
        "<SUF>",
        "<|code_suffix|>",
    ],
);
const MIDDLE: Marker = (
    "fim_mid",
    &[
        "<|fim_middle|>",
        "<fim_middle>",
        "<fim-middle>",
        "<｜fim▁end｜>",
        "▁<MID>",
        "<MID>",
        "<|code_middle|>",
    ],
);
const REPOSITORY: Marker =
    ("fim_rep", &["<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<REPO>"]);
const FILE: Marker = ("fim_sep", &["<|file_sep|>"]);
/// Besides the model's usual end tokens, these end the middle.
const ENDS: [Marker; 4] = [
    REPOSITORY,
    FILE,
    ("fim_pad", &["<|fim_pad|>", "<fim_pad>"]),
    ("", &["<|endoftext|>", "▁<EOT>"]),
];

/// A marker that the user's code spells out stays text.
const CODE: Encoding = Encoding { parse_special: false, ..Encoding::VERBATIM };

pub struct Infill<'a> {
    tokenizer: &'a Tokenizer,
    markers: [TokenId; 3],
}

/// The code around the cursor.
pub struct Gap<'a> {
    pub prefix: &'a str,
    /// The end of the prefix, which is tokenised by itself and never cut.
    pub line: &'a str,
    pub suffix: &'a str,
}

/// How many tokens llama-server keeps of each part.
#[derive(Clone, Copy)]
pub struct InfillBudget {
    /// For the prefix and the suffix, which share it three to one.
    pub batch: usize,
    pub other_files: usize,
}

fn find(tokenizer: &Tokenizer, (name, spellings): Marker) -> Option<TokenId> {
    let named = tokenizer.special_tokens().get(name).map(String::as_str);
    named.into_iter().chain(spellings.iter().copied()).find_map(|text| tokenizer.find(text))
}

impl<'a> Infill<'a> {
    /// `None` if the vocabulary lacks a marker.
    pub fn of(tokenizer: &'a Tokenizer) -> Option<Self> {
        let [prefix, suffix, middle] =
            [PREFIX, SUFFIX, MIDDLE].map(|marker| find(tokenizer, marker));
        Some(Self { tokenizer, markers: [prefix?, suffix?, middle?] })
    }

    pub fn end_tokens(&self) -> impl Iterator<Item = TokenId> {
        ENDS.into_iter().filter_map(|marker| find(self.tokenizer, marker))
    }

    /// Nothing is cut.
    pub fn whole(&self, prefix: &[TokenId], suffix: &[TokenId]) -> Vec<TokenId> {
        let ([before, after, middle], bos) = (self.markers, self.tokenizer.bos());
        [bos.as_slice(), &[before], prefix, &[after], suffix, &[middle]].concat()
    }

    /// `files` are the names and texts of snippets from elsewhere. What lies furthest from the cursor is cut.
    pub fn within(
        &self,
        budget: InfillBudget,
        gap: Gap,
        files: &[(&str, &str)],
    ) -> Result<Vec<TokenId>> {
        let encode = |text: &str| self.tokenizer.encode(text, CODE);
        let (mut extra, separator) = (Vec::new(), find(self.tokenizer, FILE));
        let mut append = |marker: Option<TokenId>, text: &str| {
            extra.extend(marker.into_iter().chain(encode(text)?));
            anyhow::Ok(())
        };
        if let marker @ Some(_) = find(self.tokenizer, REPOSITORY) {
            append(marker, "myproject\n")?;
        }
        for (name, text) in files {
            match separator {
                Some(_) => append(separator, &format!("{name}\n")),
                None => append(None, "\n\n--- snippet ---\n\n"),
            }?;
            append(None, text)?;
        }
        if separator.is_some() {
            append(separator, "filename\n")?;
        }
        let (line, mut suffix, quarter) =
            (encode(gap.line)?, encode(gap.suffix)?, budget.batch / 4);
        suffix.truncate(quarter.saturating_sub(2 + line.len()));
        let prefix = [last(&encode(gap.prefix)?, 3 * quarter), &line].concat();
        Ok([last(&extra, budget.other_files), &self.whole(&prefix, &suffix)].concat())
    }
}

fn last(tokens: &[TokenId], count: usize) -> &[TokenId] {
    &tokens[tokens.len().saturating_sub(count)..]
}
