//! Finds the tokens behind DRY's sequence breakers, which are given as text.

use anyhow::Result;

use super::tokenizer::{Encoding, Tokenizer};
use crate::{sampling::Breakers, token::TokenId};

const MAX_BREAKER_BYTES: usize = 40;
const MAX_TAIL_TOKENS: usize = 20;

/// A token is a breaker if its text contains one of `texts`. A token that ends with the start of
/// one is a breaker too, but only when the tokens for the rest follow it.
pub fn dry_breakers(tokenizer: &Tokenizer, texts: &[String]) -> Result<Breakers> {
    let mut breakers = Breakers::default();
    for text in texts.iter().filter(|text| !text.is_empty()) {
        let text = &text[..text.floor_char_boundary(MAX_BREAKER_BYTES)];
        let mut cuts = Vec::new();
        for (head, rest) in text.char_indices().skip(1).map(|(at, _)| text.split_at(at)) {
            let mut tail = encode_mid_text(tokenizer, rest)?;
            tail.truncate(MAX_TAIL_TOKENS);
            cuts.push((head, tail));
        }
        for token in (0..tokenizer.vocabulary() as u32).map(TokenId) {
            let piece = tokenizer.bytes(token);
            if piece.windows(text.len()).any(|window| window == text.as_bytes()) {
                breakers.add(token, Vec::new());
                continue;
            }
            for (_, tail) in cuts.iter().filter(|(head, _)| piece.ends_with(head.as_bytes())) {
                breakers.add(token, tail.clone());
            }
        }
    }
    Ok(breakers)
}

/// Encodes `text` without the space that some tokenizers put at the start of a text. A newline is
/// put in front to take that space, and its tokens are then dropped.
fn encode_mid_text(tokenizer: &Tokenizer, text: &str) -> Result<Vec<TokenId>> {
    let lead = if tokenizer.adds_space() { "\n" } else { "" };
    let skipped = tokenizer.encode(lead, Encoding::VERBATIM)?.len();
    let tokens = tokenizer.encode(&format!("{lead}{text}"), Encoding::VERBATIM)?;
    Ok(tokens.into_iter().skip(skipped).collect())
}
