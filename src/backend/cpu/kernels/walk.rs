//! The order in which a core reads weights fastest. It changes no result.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Walk {
    /// Several distant panels at once, each prefetched a little. Zen 3 reads those half again as
    /// fast as one stream.
    Abreast,
    /// One panel after another, prefetched far ahead. Zen 4 and 5 lose a third with more than two
    /// streams. For a lone row, Zen 4 is faster with only its own prefetching.
    Straight { prefetches_lone_rows: bool },
}

impl Walk {
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(family) = *AMD_FAMILY
            && is_x86_feature_detected!("avx512f")
        {
            const ZEN_5: u32 = 0x1a;
            return Self::Straight { prefetches_lone_rows: family >= ZEN_5 };
        }
        Self::Abreast
    }

    pub fn prefetch_bytes(self, rows: usize) -> usize {
        match self {
            Self::Abreast => 512,
            Self::Straight { prefetches_lone_rows: false } if rows == 1 => 0,
            Self::Straight { .. } => 6 << 10,
        }
    }
}

/// Asked once, since a virtual machine traps the question.
#[cfg(target_arch = "x86_64")]
static AMD_FAMILY: std::sync::LazyLock<Option<u32>> = std::sync::LazyLock::new(|| {
    use std::arch::x86_64::__cpuid;
    let signature = __cpuid(1).eax;
    (__cpuid(0).ebx.to_le_bytes() == *b"Auth")
        .then_some((signature >> 8 & 0xf) + (signature >> 20 & 0xff))
});
