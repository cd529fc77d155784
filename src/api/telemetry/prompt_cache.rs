//! The metrics of the prompt cache on disk.

use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::{
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::prompt_cache::Counters;

pub fn register(registry: &mut Registry, counters: &Counters) {
    let registry = registry.sub_registry_with_prefix("xingserve_prompt_cache");
    registry.register(
        "bytes",
        "Bytes in the folder",
        ConstGauge::new(counters.bytes.load(Relaxed) as i64),
    );
    for (name, help, count) in [
        ("hits", "Pages and rings restored", &counters.hits),
        ("read_bytes", "Bytes read", &counters.read_bytes),
        ("written_bytes", "Bytes written", &counters.written_bytes),
        ("evictions", "Files removed to make room", &counters.evictions),
        ("write_errors", "Files that could not be written", &counters.write_errors),
    ] {
        registry.register(name, help, ConstCounter::new(count.load(Relaxed)));
    }
}
