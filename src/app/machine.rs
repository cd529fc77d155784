//! Measures what this process may use of the machine: cores and memory.

use std::{fs, iter, path::Path, thread};

use anyhow::Result;
use memmap2::MmapOptions;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Left for activations, requests and other programs when the KV cache is sized to what is free:
/// these bytes, and one part in `RESERVED_SHARE`.
const RESERVED_BYTES: usize = 256 << 20;
const RESERVED_SHARE: usize = 5;

/// Physical cores within the CPU quota. Threads that spin must not share a core.
pub fn default_threads() -> usize {
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// glibc reserves 64 MiB of address space for each thread's heap. Under `ulimit -v`, that goes on until
/// an allocation fails. glibc reads its setting only at start, so the program starts itself again.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn share_heaps_under_ulimit() {
    use std::{env, os::unix::process::CommandExt, process::Command};
    const HEAPS: &str = "MALLOC_ARENA_MAX";
    if rlimit::Resource::AS.get_soft().is_ok_and(|limit| limit != rlimit::INFINITY)
        && env::var_os(HEAPS).is_none()
        && let Ok(program) = env::current_exe()
    {
        // This returns only if it fails, and the server then does without.
        let _ = Command::new(program).args(env::args_os().skip(1)).env(HEAPS, "2").exec();
    }
}

pub fn gigabytes(bytes: usize) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}

/// In bytes.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    /// The most that the process could get, swap included.
    pub total: usize,
    /// The same without swap.
    pub resident: usize,
    pub free: usize,
    /// The address space that is left, if a limit on that is what bounds `total`.
    pub mappable: Option<usize>,
}

impl MemoryBudget {
    /// The host's, within this process's control group and its limits.
    pub fn measure() -> Result<Self> {
        let mut system = System::new()?;
        system.refresh_memory();
        let host = Host {
            total: system.total_memory(),
            available: system.available_memory(),
            used: system.used_memory(),
            swap: system.total_swap(),
        };
        let group = sysinfo::get_current_pid().ok().and_then(|pid| {
            system.refresh_processes_specifics(
                ProcessesToUpdate::Some(&[pid]),
                false,
                ProcessRefreshKind::nothing(),
            );
            let limits = system.process(pid)?.cgroup_limits()?;
            let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
            let swap = group_swap(Path::new("/sys/fs/cgroup"), &membership, limits.total_memory);
            Some(Group { limit: limits.total_memory, used: limits.rss, swap })
        });
        let memory = Self::of_host(host, group);
        Ok(memory.within(mappable(memory.total)))
    }

    fn of_host(host: Host, group: Option<Group>) -> Self {
        // On macOS, what programs have in use counts as available too, since it could be compressed.
        let mut free = host.available.min(host.total.saturating_sub(host.used));
        let (mut total, mut resident) = (host.total + host.swap, host.total);
        if let Some(group) = group {
            // The group's own figure for free memory counts the page cache as used, though the kernel
            // can reclaim it.
            let left = group.limit.saturating_sub(group.used);
            total = total.min(left + group.swap.min(host.swap));
            (resident, free) = (resident.min(left), free.min(left));
        }
        let [total, resident, free] = [total, resident, free].map(|bytes| bytes as usize);
        Self { total, resident, free, mappable: None }
    }

    fn within(self, mappable: usize) -> Self {
        let [total, resident, free] =
            [self.total, self.resident, self.free].map(|n| n.min(mappable));
        Self { total, resident, free, mappable: (mappable < self.total).then_some(mappable) }
    }

    /// What a KV cache whose size is not given may take, beside `weights`. Up to the `wanted` bytes, it
    /// leaves only the `working` memory of a step. Beyond those, it leaves the reserve.
    pub fn for_kv_cache(self, weights: usize, working: usize, wanted: usize) -> usize {
        let left = self.free.saturating_sub(weights);
        let spare = (left - left / RESERVED_SHARE).saturating_sub(RESERVED_BYTES.max(working));
        // The KV cache takes all of its address space at once, so half is left for threads and buffers.
        let most = self
            .mappable
            .map_or(usize::MAX, |all| all.saturating_sub(weights + RESERVED_BYTES) / 2);
        spare.max(wanted.min(left.saturating_sub(working))).min(most)
    }
}

/// As sysinfo reports it, in bytes.
#[derive(Clone, Copy)]
struct Host {
    total: u64,
    available: u64,
    used: u64,
    swap: u64,
}

/// A Linux control group, in bytes.
struct Group {
    limit: u64,
    used: u64,
    swap: u64,
}

/// The swap that a control group may use besides its `limit` of memory, which sysinfo does not read.
/// `membership` is the text of `/proc/self/cgroup`.
fn group_swap(root: &Path, membership: &str, limit: u64) -> u64 {
    let allowance = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        // Version 2 limits swap alone, and version 1 memory and swap together.
        let (root, file, memory) = match controllers {
            "" => (root.to_owned(), "memory.swap.max", 0),
            "memory" => (root.join("memory"), "memory.memsw.limit_in_bytes", limit),
            _ => return None,
        };
        // A container may see only its own group, as the root.
        let read =
            |group| fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
        let least: u64 = Path::new(group).ancestors().filter_map(read).min()?;
        Some(least.saturating_sub(memory))
    };
    membership.lines().filter_map(allowance).min().unwrap_or(u64::MAX)
}

/// How much of `most` can be mapped, to within a few percent. Trying finds every kind of limit:
/// `ulimit -v`, `ulimit -d`, and Linux without overcommit.
fn mappable(most: usize) -> usize {
    // Windows backs a mapping at once, so trying would make its page file grow.
    if cfg!(windows) {
        return most;
    }
    let sizes = iter::successors(Some(most), |size| Some(size - size.div_ceil(32)));
    let can_map = |&size: &usize| MmapOptions::new().len(size).no_reserve_swap().map_anon().is_ok();
    sizes.take_while(|&size| size > 0).find(can_map).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const HOST: Host = Host { total: 16 * GIB, available: 5 * GIB, used: 11 * GIB, swap: 0 };

    #[test]
    fn a_fifth_of_the_free_memory_and_a_little_more_is_spared_unless_the_wanted_context_needs_it() {
        let with = |wanted: usize| {
            MemoryBudget::of_host(HOST, None).for_kv_cache(0, 100 << 20, wanted << 20) >> 20
        };
        assert_eq!([0, 4000, 9000].map(with), [4096 - 256, 4000, 5120 - 100]);
    }

    #[test]
    fn weights_in_use_are_not_free_though_macos_calls_them_available() {
        assert_eq!(MemoryBudget::of_host(Host { available: 14 * GIB, ..HOST }, None).free, 5 << 30);
    }

    #[test]
    fn a_group_has_only_the_swap_that_it_is_allowed() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.swap.max", "0\n"),
            ("pod/server/memory.swap.max", "max\n"),
            ("memory/memory.memsw.limit_in_bytes", "5368709120\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        for (membership, total) in
            [("0::/pod/server", 3), ("5:cpu:/a\n4:memory:/docker/a\n0::/", 4), ("0::/other", 11)]
        {
            let swap = group_swap(root.path(), membership, 4 * GIB);
            let group = Group { limit: 4 * GIB, used: GIB, swap };
            let memory = MemoryBudget::of_host(Host { swap: 8 * GIB, ..HOST }, Some(group));
            assert_eq!(
                (memory.total, memory.resident, memory.free),
                (total << 30, 3 << 30, 3 << 30)
            );
        }
    }

    #[test]
    fn a_limit_on_address_space_is_a_limit_on_memory() {
        let memory = MemoryBudget::of_host(HOST, None).within(20 << 20);
        assert_eq!(
            (memory.total, memory.free, memory.for_kv_cache(0, 0, 1)),
            (20 << 20, 20 << 20, 0)
        );
    }
}
