//! The f16 cache, and attention over it as one parallel region.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use half::{f16, slice::HalfFloatSliceExt};
use memmap2::{MmapMut, MmapOptions};

use super::{
    Cpu,
    kernels::{CachedHead, MAX_HEADS},
    matmul::Machine,
    window::Window,
};
use crate::backend::{Batch, PAGE_TOKENS, host::Rows};

/// `[pages, PAGE_TOKENS, width]`. Memory is committed only as pages are first written.
pub struct Cache {
    bytes: MmapMut,
    pub width: usize,
}

impl Cache {
    pub fn new(pages: usize, width: usize) -> Result<Self> {
        let size = pages.saturating_mul(PAGE_TOKENS * width * size_of::<f16>());
        ensure!(size > 0, "the cache is empty");
        let bytes = MmapOptions::new().len(size).no_reserve_swap().map_anon();
        Ok(Self { bytes: bytes.context("no memory is left for the cache")?, width })
    }

    /// Writes each row of `parts`, side by side, at its position.
    pub fn store(&mut self, parts: &[&Rows], batch: &Batch<Cpu>) {
        let values: &mut [f16] = bytemuck::cast_slice_mut(&mut self.bytes);
        for row in 0..parts[0].rows() {
            let history = batch.history(row);
            let mut at = history.cache_row(history.position()) * self.width;
            for part in parts {
                values[at..at + part.width()].convert_from_f32_slice(part.row(row));
                at += part.width();
            }
        }
    }
}

/// Which query heads read which columns of the cache.
pub struct Sharing<F> {
    pub cached_heads: usize,
    /// Query heads per cached head.
    pub group: usize,
    /// The key and value of a cached head.
    pub columns: F,
    pub scale: f32,
}

impl Machine {
    /// `queries` is `[rows, heads, key]`, and `out` becomes `[rows, heads, value]`.
    pub fn attend(
        &mut self,
        queries: &Rows,
        sharing: Sharing<impl Fn(usize) -> (Range<usize>, Range<usize>) + Sync>,
        batch: &Batch<Cpu>,
        cache: &Cache,
        out: &mut Rows,
    ) {
        let _lap = self.stopwatch.lap("attention");
        let Sharing { cached_heads, group, columns, scale } = sharing;
        let (key_len, value_len) = (columns(0).0.len(), columns(0).1.len());
        out.reshape(queries.rows(), cached_heads * group * value_len);
        let out = Window::from(out);

        // Many heads to a task share each page that is read; few keep every thread busy.
        let heads = queries.rows() * cached_heads * group;
        let task_heads = (heads / (2 * self.pool.threads())).clamp(1, MAX_HEADS);
        let parts = group.div_ceil(task_heads);
        let kernels = &self.kernels;
        self.pool.run(queries.rows() * cached_heads * parts, |task| {
            let (part, cached_head) = (task % parts, task / parts % cached_heads);
            let row = task / parts / cached_heads;
            let first = cached_head * group + part * task_heads;
            let end = (first + task_heads).min((cached_head + 1) * group);
            let (key, value) = columns(cached_head);
            let values = bytemuck::cast_slice(&cache.bytes);
            let head = CachedHead {
                cache: values,
                width: cache.width,
                key,
                value,
                history: batch.history(row),
            };
            // SAFETY: each task has its own heads of its own row.
            let mut out = unsafe { out.part(row..row + 1, first * value_len..end * value_len) };
            kernels.attend(
                &head,
                &queries.row(row)[first * key_len..end * key_len],
                scale,
                out.row_mut(0),
            );
        });
    }
}
