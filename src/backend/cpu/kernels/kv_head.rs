//! Reads one head's columns of the paged KV cache.

use std::ops::Range;

use super::{panel::CACHE_LINE, values::CachedValues};
use crate::{
    backend::{cpu::simd::Simd, host::KvSpan},
    quant::Format,
};

/// The widths of one head's key and value.
#[derive(Clone, Copy)]
pub struct HeadShape {
    /// The parts of a key have separate scales. In MLA, the second is the part with RoPE, which can
    /// be a hundred times as large as the rest. Otherwise it is empty.
    pub key_parts: [usize; 2],
    pub value: usize,
}

/// One position's key, in its two parts, and its value.
#[derive(Clone, Copy)]
pub struct KeyValue<V, R> {
    pub key: (V, R),
    pub value: V,
}

/// The keys and values of one KV head, for some positions of one sequence.
pub struct KvHead<'a> {
    /// `[pages, PAGE_TOKENS, width]`
    pub cache: &'a [u8],
    /// Whether the KV cache is Q8_0. Otherwise it is f16.
    pub is_q8_0: bool,
    pub row_bytes: usize,
    /// The columns of a cache row that hold this head's key, and its value. In MLA, the value is
    /// the first part of the key.
    pub key: Range<usize>,
    pub value: Range<usize>,
    /// The positions to attend to.
    pub history: KvSpan<'a>,
    /// The softmax scale.
    pub scale: f32,
}

impl<'a> KvHead<'a> {
    #[inline(always)]
    pub(super) fn is_value_in_key(&self) -> bool {
        self.value.start == self.key.start
    }

    #[inline(always)]
    pub fn shape(&self) -> HeadShape {
        let first = if self.is_value_in_key() { self.value.len() } else { self.key.len() };
        HeadShape { key_parts: [first, self.key.len() - first], value: self.value.len() }
    }

    #[inline(always)]
    fn row(&self, position: usize) -> &'a [u8] {
        &self.cache[self.history.cache_row(position) * self.row_bytes..][..self.row_bytes]
    }

    /// One position's key and value. `V` must be the cache's format.
    #[inline(always)]
    pub(super) fn read<V: CachedValues<'a>>(&self, position: usize) -> KeyValue<V, V> {
        let (row, [first, second]) = (self.row(position), self.shape().key_parts);
        KeyValue {
            key: (V::of(row, self.key.start, first), V::of(row, self.key.start + first, second)),
            value: V::of(row, self.value.start, self.value.len()),
        }
    }

    /// A head may be a small part of each cache row, and pages lie anywhere, so the hardware
    /// prefetcher is of little help.
    #[inline(always)]
    pub(super) fn prefetch(&self, s: impl Simd, position: usize) {
        for columns in &[&self.key, &self.value][..2 - usize::from(self.is_value_in_key())] {
            self.bytes(position, columns)
                .chunks(CACHE_LINE)
                .for_each(|line| s.prefetch(line.as_ptr()));
        }
    }

    #[inline(always)]
    fn bytes(&self, position: usize, columns: &Range<usize>) -> &[u8] {
        let size =
            |n| if self.is_q8_0 { Format::Q8_0.bytes_for(n) } else { Format::F16.bytes_for(n) };
        &self.row(position)[size(columns.start)..size(columns.end)]
    }
}
