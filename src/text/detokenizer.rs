//! Incremental detokenising. A token may end inside a UTF-8 character, so those bytes are held
//! until the character is complete. What comes out is always valid UTF-8 and is never taken back.

use std::mem;

use super::tokenizer::Tokenizer;
use crate::{token::TokenId, weights::vocabulary::PieceKind};

pub struct Detokenizer {
    /// The start of a character that is not complete yet.
    held: Vec<u8>,
    /// True at the start and after a special token. Encoding may add a space there (SentencePiece's
    /// dummy prefix), which decoding drops again.
    at_run_start: bool,
    is_verbatim: bool,
}

impl Detokenizer {
    /// A detokenizer for the tokens that follow `before`, such as a prompt.
    pub fn after(tokenizer: &Tokenizer, before: &[TokenId]) -> Self {
        let last = before
            .iter()
            .rev()
            .map(|&t| tokenizer.kind(t))
            .find(|&kind| kind != PieceKind::Control);
        Self {
            held: Vec::new(),
            at_run_start: last.is_none_or(|kind| kind == PieceKind::Special),
            is_verbatim: false,
        }
    }

    /// A detokenizer that keeps leading spaces, for a text whose bytes a grammar has chosen.
    pub fn verbatim() -> Self {
        Self { held: Vec::new(), at_run_start: false, is_verbatim: true }
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, token: TokenId) -> String {
        let (mut bytes, kind) = (tokenizer.bytes(token), tokenizer.kind(token));
        if self.at_run_start
            && !self.is_verbatim
            && tokenizer.adds_space()
            && kind == PieceKind::Normal
        {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.at_run_start =
            kind == PieceKind::Special || (kind == PieceKind::Control && self.at_run_start);
        self.held.extend_from_slice(bytes);

        let (mut text, pending) = (String::new(), mem::take(&mut self.held));
        let mut chunks = pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text += chunk.valid();
            self.held = chunk.invalid().to_vec();
            let may_complete =
                str::from_utf8(&self.held).is_err_and(|error| error.error_len().is_none());
            if chunks.peek().is_some() || !may_complete {
                text += &self.flush();
            }
        }
        text
    }

    pub fn is_inside_character(&self) -> bool {
        !self.held.is_empty()
    }

    /// Gives up on an incomplete character: each held byte becomes U+FFFD, as in SentencePiece.
    pub fn flush(&mut self) -> String {
        self.held.drain(..).map(|_| char::REPLACEMENT_CHARACTER).collect()
    }
}

impl Tokenizer {
    /// The whole text, special tokens included.
    pub fn decode(&self, tokens: &[TokenId]) -> String {
        let mut detokenizer = Detokenizer::after(self, &[]);
        let text: String = tokens.iter().map(|&token| detokenizer.push(self, token)).collect();
        text + &detokenizer.flush()
    }
}
