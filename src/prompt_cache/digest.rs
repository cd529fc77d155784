//! The keys of entries: SHA-256 digests, each chained from the one before.

use std::fmt;

use sha2::{Digest as _, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The SHA-256 of this digest followed by `bytes`.
    pub fn chain(self, bytes: &[u8]) -> Self {
        Self(Sha256::new_with_prefix(self.0).chain_update(bytes).finalize().into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

/// The key of the ring that was saved at the end of `page`.
pub fn ring_key(page: Digest) -> Digest {
    page.chain(b"ring")
}
