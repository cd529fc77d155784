//! What this process may use of the machine, and the cache that fits in it.

use std::thread;

use anyhow::{Result, ensure};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::backend::PAGE_TOKENS;

/// Left for activations, requests and other programs when the cache is sized to what is free.
const RESERVED_BYTES: usize = 256 << 20;
const RESERVED_SHARE: usize = 5;
pub const FEWEST_AUTOMATIC_TOKENS: usize = 1024;

/// Physical cores within the CPU quota. Threads that spin must not share a core.
pub fn default_threads() -> usize {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

pub fn gigabytes(bytes: usize) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}

/// In bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    /// Swap included.
    pub total: usize,
    pub free: usize,
    /// What a cache may take of that, if its size is not given.
    pub spare: usize,
}

impl Memory {
    /// The host's, within this process's control group.
    pub fn measure() -> Result<Self> {
        let mut system = System::new()?;
        system.refresh_memory();
        let (mut total, mut free) = (system.total_memory(), system.available_memory());
        let group = sysinfo::get_current_pid().ok().and_then(|pid| {
            system.refresh_processes_specifics(
                ProcessesToUpdate::Some(&[pid]),
                false,
                ProcessRefreshKind::nothing(),
            );
            system.process(pid)?.cgroup_limits()
        });
        if let Some(group) = group {
            // The group's own count of what is free leaves out the page cache, which gives way.
            total = total.min(group.total_memory);
            free = free.min(group.total_memory.saturating_sub(group.rss));
        }
        Ok(Self::of_host((total + system.total_swap()) as usize, free as usize))
    }

    fn of_host(total: usize, free: usize) -> Self {
        Self { total, free, spare: (free - free / RESERVED_SHARE).saturating_sub(RESERVED_BYTES) }
    }

    pub fn without(self, bytes: usize) -> Self {
        let [total, free, spare] =
            [self.total, self.free, self.spare].map(|n| n.saturating_sub(bytes));
        Self { total, free, spare }
    }

    /// The pool's size in tokens: those `asked` for, or else what fits, up to the most that is `useful`.
    pub fn cache_tokens(
        self,
        asked: Option<usize>,
        useful: usize,
        page_bytes: usize,
    ) -> Result<usize> {
        let Some(tokens) = asked else {
            return Ok((self.spare / page_bytes * PAGE_TOKENS)
                .max(FEWEST_AUTOMATIC_TOKENS)
                .min(useful));
        };
        let bytes = tokens.div_ceil(PAGE_TOKENS).saturating_mul(page_bytes);
        let needs = format!("-c {tokens} needs {} of cache", gigabytes(bytes));
        ensure!(
            bytes <= self.total,
            "{needs}, but there is only {} of memory",
            gigabytes(self.total)
        );
        if bytes > self.free {
            tracing::warn!("{needs} when full, but only {} is free", gigabytes(self.free));
        }
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_fits_the_free_memory_unless_its_size_is_given() {
        let (memory, page_bytes) = (Memory::of_host(16 << 30, 5 << 30), 1 << 20);
        assert_eq!(
            memory.cache_tokens(None, usize::MAX, page_bytes).unwrap(),
            (4096 - 256) * PAGE_TOKENS
        );
        assert_eq!(memory.cache_tokens(None, 2048, page_bytes).unwrap(), 2048);
        assert_eq!(memory.cache_tokens(Some(100_000), 2048, page_bytes).unwrap(), 100_000);
        assert!(memory.cache_tokens(Some(1 << 20), 2048, page_bytes).is_err());
    }
}
