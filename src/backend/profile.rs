//! Where the time of some passes went.

use std::collections::BTreeMap;

/// Totals for one kind of work.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub calls: usize,
    pub seconds: f64,
    pub weight_bytes: usize,
}

/// By the name of the work.
pub type Profile = BTreeMap<String, Spent>;
