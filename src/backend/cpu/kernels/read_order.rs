//! The order in which a core reads weights fastest, which depends on the processor. It changes no
//! result.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadOrder {
    /// Several distant panels at once, each prefetched a little ahead. Zen 3 reads such streams 1.5
    /// times as fast as a single one.
    MultiStream,
    /// One panel after another, prefetched far ahead. Zen 4 and 5 lose a third of their bandwidth
    /// with more than two streams. For a GEMV of one row, Zen 4 is faster with no software
    /// prefetch.
    #[cfg_attr(not(any(test, target_arch = "x86_64")), expect(dead_code, reason = "only for Zen"))]
    Sequential { prefetches_lone_rows: bool },
}

impl ReadOrder {
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(family) = *AMD_FAMILY
            && is_x86_feature_detected!("avx512f")
        {
            const ZEN_5: u32 = 0x1a;
            return Self::Sequential { prefetches_lone_rows: family >= ZEN_5 };
        }
        Self::MultiStream
    }

    /// How far ahead to prefetch in each of the `streams`, for a tile of so many `rows`.
    pub fn prefetch_bytes(self, streams: usize, rows: usize) -> usize {
        match self {
            // On Skylake, hiding the memory's latency takes about this much under way, over all streams.
            Self::MultiStream => (4 << 10) / streams,
            Self::Sequential { prefetches_lone_rows: false } if rows == 1 => 0,
            Self::Sequential { .. } => 6 << 10,
        }
    }
}

/// The CPUID family, if the processor is AMD's. Read once, since CPUID traps in a virtual machine.
#[cfg(target_arch = "x86_64")]
pub static AMD_FAMILY: std::sync::LazyLock<Option<u32>> = std::sync::LazyLock::new(|| {
    use std::arch::x86_64::__cpuid;
    let signature = __cpuid(1).eax;
    (__cpuid(0).ebx.to_le_bytes() == *b"Auth")
        .then_some((signature >> 8 & 0xf) + (signature >> 20 & 0xff))
});
