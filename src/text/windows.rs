//! Tokenises a long text one window at a time. The `tokenizers` crate takes up to 400 bytes of
//! memory for each byte of its input, and cannot be stopped early.
//!
//! The tokens near a window's edges may be wrong, because they depend on the text beyond it. So
//! windows overlap, and two are joined only at a run of tokens on which both agree. The earlier one
//! has seen what comes before that run, and the later one what follows it, so the result is that of
//! tokenising the whole text. If there is no such run, the earlier window is widened.

use std::ops::Range;

use anyhow::Result;

use crate::token::TokenId;

const WINDOW_BYTES: usize = 8 << 10;
const OVERLAP_TOKENS: usize = 64;
const AGREEING_TOKENS: usize = 8;
/// How a run of whitespace is split can depend on its far end, so windows are joined inside one
/// only if it would otherwise make a window wider than this.
const WIDEST_BLANK_BYTES: usize = 256 << 10;

/// A token, and the offset in the whole text of its first byte.
pub type PlacedToken = (TokenId, usize);

/// `encode` tokenises a range of `text`. Once there are more than `most` tokens, the rest of the
/// text may be left out. `note_offset` is given the offset of each token that is returned.
pub fn encode_in_windows(
    text: &str,
    most: usize,
    encode: impl Fn(Range<usize>) -> Result<Vec<PlacedToken>>,
    mut note_offset: impl FnMut(usize),
) -> Result<Vec<TokenId>> {
    let mut settle = |&(token, offset): &PlacedToken| {
        note_offset(offset);
        token
    };
    let window_at = |start: usize, bytes: usize| start..text.ceil_char_boundary(start + bytes);
    let (mut settled, mut window) = (Vec::new(), window_at(0, WINDOW_BYTES));
    // The window's first `skipped` tokens lie before its joint with the previous window.
    let (mut tokens, mut skipped) = (encode(window.clone())?, 0);
    while window.end < text.len() {
        if let Some(overlap) = tokens.len().checked_sub(OVERLAP_TOKENS).filter(|&at| at > skipped) {
            let start = text.floor_char_boundary(tokens[overlap].1);
            let next_window = window_at(start, window.end.saturating_sub(start) + WINDOW_BYTES);
            let next = encode(next_window.clone())?;
            let may_be_blank = window.len() >= WIDEST_BLANK_BYTES;
            if let Some((here, there)) = joint(text, &tokens[overlap..], &next, may_be_blank) {
                settled.extend(tokens[skipped..overlap + here].iter().map(&mut settle));
                if settled.len() > most {
                    return Ok(settled);
                }
                (window, tokens, skipped) = (next_window, next, there);
                continue;
            }
        }
        window = window_at(window.start, 2 * window.len());
        tokens = encode(window.clone())?;
    }
    settled.extend(tokens.iter().skip(skipped).map(settle));
    Ok(settled)
}

/// The first run of tokens that two windows share, as its index in each.
fn joint(
    text: &str,
    earlier: &[PlacedToken],
    later: &[PlacedToken],
    may_be_blank: bool,
) -> Option<(usize, usize)> {
    let has_text = |run: &[PlacedToken]| {
        text.get(run[0].1..run[AGREEING_TOKENS - 1].1).is_some_and(|text| !text.trim().is_empty())
    };
    let runs = earlier.windows(AGREEING_TOKENS).enumerate();
    runs.filter(|(_, run)| may_be_blank || has_text(run)).find_map(|(here, run)| {
        let mut others = later.windows(AGREEING_TOKENS).take(2 * OVERLAP_TOKENS);
        Some((here, others.position(|other| other == run)?))
    })
}
