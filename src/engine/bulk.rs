//! Decides which of a prompt's tokens are *bulk rows*.
//!
//! A back end may compute bulk rows with arithmetic that pays only for many rows at once, and that
//! rounds differently. So that no answer depends on load or on the cache, the choice follows from the
//! request's text alone: the body of a long message is bulk, and nothing else is. Generated tokens
//! never are, so a conversation's pages stay valid from turn to turn.

use std::{ops::Range, sync::Arc};

use crate::backend::PAGE_TOKENS;

/// Below about 170 rows, MLA's expanded form costs more than its absorbed form.
const LONG_MESSAGE_TOKENS: usize = 256;
/// A message's last tokens are left out, since a prefix hit often has only those to compute.
const TAIL_TOKENS: usize = 32;

/// Says for each page of a sequence whether its tokens are bulk rows.
#[derive(Clone, Default)]
pub struct BulkPages(Arc<[bool]>);

impl BulkPages {
    /// `messages` are ranges of positions.
    pub fn in_messages(messages: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut pages = Vec::new();
        for message in messages.into_iter().filter(|message| message.len() >= LONG_MESSAGE_TOKENS) {
            let end = (message.end - TAIL_TOKENS) / PAGE_TOKENS;
            pages.resize(end.max(pages.len()), false);
            pages[message.start.div_ceil(PAGE_TOKENS)..end].fill(true);
        }
        Self(pages.into())
    }

    #[cfg(test)]
    pub fn from_pages(pages: impl IntoIterator<Item = bool>) -> Self {
        Self(pages.into_iter().collect())
    }

    pub fn has_page(&self, page: usize) -> bool {
        self.0.get(page) == Some(&true)
    }

    pub fn pages(&self) -> &[bool] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_of_long_messages_are_bulk_and_not_their_last_32_tokens() {
        let bulk = BulkPages::in_messages([3..300, 300..555, 600..900]);
        let pages = Vec::from_iter((0..99).filter(|&page| bulk.has_page(page)));
        assert_eq!(pages, Vec::from_iter((1..16).chain(38..54)));
    }
}
