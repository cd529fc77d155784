//! What is the same for every route: access, limits on bodies, errors and server-sent events.

pub mod api_keys;
pub mod blocking;
pub mod body_limits;
pub mod cutoff;
pub mod error;
pub mod origins;
pub mod sse;
