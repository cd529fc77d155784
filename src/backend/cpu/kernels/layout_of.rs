//! Which panel layout each quantised format gets.

use super::{
    lattice_layouts::PackedLattice,
    quantized_layouts::{BlockLayout, EXPONENT, HALF, PackedQuant, SINGLE, TABLE},
};
use crate::quant::Format;

/// A closure that is generic over the layout's type, for `with_layout`.
pub trait LayoutVisitor {
    type Output;
    fn with<L: BlockLayout>(self, layout: L) -> Self::Output;
}

/// Calls `visitor` with the layout of a quantised `format`.
pub fn with_layout<U: LayoutVisitor>(format: Format, visitor: U) -> U::Output {
    match format {
        Format::Q8_0 => visitor.with(PackedQuant::<8, 0, 0, false, HALF>),
        Format::Q4_0 => visitor.with(PackedQuant::<4, 8, 0, false, HALF>),
        Format::Q4_1 => visitor.with(PackedQuant::<4, 0, 0, true, HALF>),
        Format::Q5_0 => visitor.with(PackedQuant::<5, 16, 0, false, HALF>),
        Format::Q5_1 => visitor.with(PackedQuant::<5, 0, 0, true, HALF>),
        Format::Iq4Nl => visitor.with(PackedQuant::<4, TABLE, 0, false, HALF>),
        Format::Mxfp4 => visitor.with(PackedQuant::<4, { TABLE + 16 }, 0, false, EXPONENT>),
        Format::Q2K => visitor.with(PackedQuant::<2, 0, 16, true, HALF>),
        Format::Q3K => visitor.with(PackedQuant::<3, 4, 16, false, HALF>),
        Format::Q4K => visitor.with(PackedQuant::<4, 0, 8, true, HALF>),
        Format::Q5K => visitor.with(PackedQuant::<5, 0, 8, true, HALF>),
        Format::Q6K => visitor.with(PackedQuant::<6, 32, 16, false, HALF>),
        Format::Iq4Xs => visitor.with(PackedQuant::<4, TABLE, 8, false, SINGLE>),
        Format::Iq1S => visitor.with(PackedLattice::<{ Format::Iq1S as usize }>),
        Format::Iq1M => visitor.with(PackedLattice::<{ Format::Iq1M as usize }>),
        Format::Iq2Xxs => visitor.with(PackedLattice::<{ Format::Iq2Xxs as usize }>),
        Format::Iq2Xs => visitor.with(PackedLattice::<{ Format::Iq2Xs as usize }>),
        Format::Iq2S => visitor.with(PackedLattice::<{ Format::Iq2S as usize }>),
        Format::Iq3Xxs => visitor.with(PackedLattice::<{ Format::Iq3Xxs as usize }>),
        Format::Iq3S => visitor.with(PackedLattice::<{ Format::Iq3S as usize }>),
        Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8 => unreachable!("not quantised"),
    }
}

/// The most memory that so many `weights` take once loaded, on the CPU or on a GPU.
pub fn packed_bytes(format: Format, weights: usize) -> usize {
    struct PackedSize(usize);
    impl LayoutVisitor for PackedSize {
        type Output = usize;

        fn with<L: BlockLayout>(self, _: L) -> usize {
            self.0 / L::COLUMNS * L::BYTES
        }
    }
    if format.is_quantized() {
        with_layout(format, PackedSize(weights))
    } else {
        format.bytes_for(weights)
    }
}
