//! Which sequence holds which part of the KV cache. The storage itself is the model's.

mod content;
mod manager;
mod pages;
mod prefix_index;
mod rings;
mod unsaved;

pub use self::{
    content::Content,
    manager::{Allocation, KvCacheCapacity, KvCacheManager, PrefixReuse},
};
