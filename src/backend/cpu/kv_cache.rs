//! One layer's paged KV cache in host memory, as f16 or Q8_0. A convolution's inputs are kept in
//! the same type, as F32.

use std::{collections::BTreeSet, ops::Range};

use anyhow::{Context, Result, ensure};
use half::{f16, slice::HalfFloatSliceExt};
use memmap2::{MmapMut, MmapOptions};

use super::{kernels::KvHead, pool::Pool, view::MatrixView};
use crate::{
    backend::{
        host::{KvSpan, Rows},
        memory::Memory,
        operands::{Batch, PAGE_TOKENS},
        scratch::prefer_huge_pages,
    },
    quant::{Format, to_q8_0},
};

/// About how many values one task of a convolution takes.
const TASK_VALUES: usize = 1 << 13;
const MIN_TASK_CHANNELS: usize = 32;

/// `[pages, PAGE_TOKENS, width]`. Memory is committed only as pages are first written.
pub struct KvCache {
    bytes: MmapMut,
    pub width: usize,
    format: Format,
}

impl KvCache {
    pub fn new(pages: usize, width: usize, format: Format) -> Result<Self> {
        let size = pages.saturating_mul(PAGE_TOKENS * format.bytes_for(width));
        ensure!(size > 0, "the KV cache is empty");
        let bytes = MmapOptions::new().len(size).no_reserve_swap().map_anon();
        let bytes = bytes.context("no memory is left for the KV cache")?;
        prefer_huge_pages(&bytes);
        Ok(Self { bytes, width, format })
    }

    pub fn is_q8_0(&self) -> bool {
        self.format == Format::Q8_0
    }

    /// Concatenates each row of `parts`, and writes it to the cache row of the row's position.
    pub fn store(
        &mut self,
        pool: &mut Pool,
        parts: &[&Rows],
        batch: &Batch<impl Memory<Index = Vec<u32>>>,
    ) {
        let (format, row_bytes) = (self.format, self.format.bytes_for(self.width));
        let histories = (0..parts[0].rows()).map(|row| batch.history(row));
        let cache_rows =
            Vec::from_iter(histories.map(|history| history.cache_row(history.position())));
        assert!(
            cache_rows.len() == 1 || BTreeSet::from_iter(&cache_rows).len() == cache_rows.len()
        );
        let cache = MatrixView::new(&mut self.bytes, row_bytes);
        pool.run(cache_rows.len(), |row| {
            let cache_row = cache_rows[row];
            // SAFETY: just checked: each row has its own cache row.
            let mut cache_row = unsafe { cache.part(cache_row..cache_row + 1, 0..row_bytes) };
            let mut rest = cache_row.row_mut(0);
            for part in parts {
                let out = rest
                    .split_off_mut(..format.bytes_for(part.width()))
                    .expect("the parts make up a cache row");
                match format {
                    Format::Q8_0 => to_q8_0(part.row(row), out),
                    _ => bytemuck::cast_slice_mut::<_, f16>(out)
                        .convert_from_f32_slice(part.row(row)),
                }
            }
        });
    }

    /// `Backend::convolve`, with this cache as its inputs. A row reads what the rows before it have
    /// stored, so the threads share out the channels.
    pub fn convolve(
        &mut self,
        pool: &mut Pool,
        x: &mut Rows,
        taps: &[f32],
        batch: &Batch<impl Memory<Index = Vec<u32>>>,
    ) {
        assert_eq!(self.format, Format::F32);
        let (width, cache_rows) =
            (self.width, self.bytes.len() / self.format.bytes_for(self.width));
        let task_channels = (TASK_VALUES / x.rows())
            .clamp(MIN_TASK_CHANNELS, width.max(MIN_TASK_CHANNELS))
            .next_multiple_of(MIN_TASK_CHANNELS);
        let (x, inputs) = (
            MatrixView::from(x),
            MatrixView::new(bytemuck::cast_slice_mut(&mut self.bytes), width),
        );
        pool.run(width.div_ceil(task_channels), |task| {
            let channels = task * task_channels..width.min((task + 1) * task_channels);
            // SAFETY: each task has its own channels.
            let (mut x, mut inputs) = unsafe {
                (
                    x.part(0..x.rows(), channels.clone()),
                    inputs.part(0..cache_rows, channels.clone()),
                )
            };
            for row in 0..x.rows() {
                let (x, (earlier, own)) = (x.row_mut(row), batch.taps(row));
                inputs.row_mut(own).copy_from_slice(x);
                let Some([first, second]) = earlier else { continue };
                for (taps, row) in taps.chunks_exact(width).zip([first, second, own]) {
                    for ((x, tap), input) in
                        x.iter_mut().zip(&taps[channels.clone()]).zip(&*inputs.row_mut(row))
                    {
                        *x += tap * input;
                    }
                }
            }
        });
    }

    pub fn pages_mut(&mut self, pages: Range<usize>) -> &mut [u8] {
        let page = PAGE_TOKENS * self.format.bytes_for(self.width);
        &mut self.bytes[pages.start * page..pages.end * page]
    }

    pub fn copy_pages(&mut self, from: Range<usize>, to: usize) {
        let page = PAGE_TOKENS * self.format.bytes_for(self.width);
        self.bytes.copy_within(from.start * page..from.end * page, to * page);
    }

    /// What the attention kernel needs to read one KV head over `history`.
    pub fn head<'a>(
        &'a self,
        (key, value): (Range<usize>, Range<usize>),
        history: KvSpan<'a>,
        scale: f32,
    ) -> KvHead<'a> {
        let (is_q8_0, row_bytes) = (self.is_q8_0(), self.format.bytes_for(self.width));
        KvHead { cache: &self.bytes, is_q8_0, row_bytes, key, value, history, scale }
    }
}
