//! The order in which a core reads weights fastest. It changes no result.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Walk {
    /// Several distant panels at once, each prefetched a little. Zen 3 reads those half again as
    /// fast as one stream.
    Abreast,
    /// One panel after another, prefetched far ahead. Zen 5 loses a third with more than two streams.
    Straight,
}

impl Walk {
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if *IS_ZEN_5_OR_LATER {
            return Self::Straight;
        }
        Self::Abreast
    }

    pub fn prefetch_bytes(self) -> usize {
        match self {
            Self::Abreast => 512,
            Self::Straight => 6 << 10,
        }
    }
}

/// Asked once, since a virtual machine traps the question.
#[cfg(target_arch = "x86_64")]
static IS_ZEN_5_OR_LATER: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
    use std::arch::x86_64::__cpuid;
    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    __cpuid(0).ebx.to_le_bytes() == *b"Auth" && family >= 0x1a
});
