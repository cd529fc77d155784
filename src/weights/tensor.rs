//! Tensors as a file has them: a format, a shape and a view of mapped bytes.

use std::{
    fs::File,
    ops::Deref,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use half::f16;
use memmap2::Mmap;
use rayon::prelude::*;

use crate::quant::{Format, to_q8_0};

enum Storage {
    Mapped(Mmap, File, PathBuf),
    Owned(Vec<u8>),
}

/// A cheaply cloned view of a mapped file, or of bytes that were derived from one.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl Bytes {
    pub fn map(path: &Path) -> Result<Self> {
        ensure!(
            path.exists() || !path.is_symlink(),
            "this is a link to a file that is gone, or not yet downloaded"
        );
        ensure!(!path.with_added_extension("aria2").exists(), "the download is not finished");
        let file = File::open(path)?;
        // SAFETY: the mapping is read-only, and is read only while the model loads. Like every server
        // that maps its model, we rely on nobody rewriting the file during that time.
        let map = unsafe { Mmap::map(&file) }?;
        ensure!(!map.is_empty(), "the file is empty");
        refuse_lfs_pointer(&map)?;
        Ok(Self {
            range: 0..map.len(),
            storage: Arc::new(Storage::Mapped(map, file, path.to_owned())),
        })
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        let range = self.range.start + range.start..self.range.start + range.end;
        Self { storage: Arc::clone(&self.storage), range }
    }

    /// The file that these bytes are mapped from, its path, and their offset in it.
    pub fn place_in_file(&self) -> Option<(&File, &Path, usize)> {
        match &*self.storage {
            Storage::Mapped(_, file, path) => Some((file, path, self.range.start)),
            Storage::Owned(_) => None,
        }
    }

    /// Takes these bytes out of resident memory, once a back end has its own copy.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Storage::Mapped(map, ..) = &*self.storage {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: a dropped page of a read-only file mapping reads back unchanged.
            // If the call fails, the pages merely stay resident.
            let _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

pub fn refuse_lfs_pointer(file: &[u8]) -> Result<()> {
    ensure!(
        !file.starts_with(b"version https://git-lfs"),
        "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    Ok(())
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(map, ..) => &map[self.range.clone()],
            Storage::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}

#[derive(Clone)]
pub struct Tensor {
    /// An FP8 tensor has only its bytes here. Its scales are a separate tensor (see `fp8.rs`).
    pub format: Format,
    /// The outermost dimension comes first.
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Tensor {
    /// The tensor that starts at `offset` of `file`, if the file really holds all of it.
    pub fn locate(file: &Bytes, offset: usize, format: Format, shape: Vec<usize>) -> Result<Self> {
        let columns = shape.last().copied().unwrap_or(1);
        ensure!(
            columns % format.block_len() == 0,
            "rows of {columns} are not whole {format} blocks"
        );
        let weights = shape.iter().fold(1, |product: usize, &n| product.saturating_mul(n));
        let bytes = (weights / format.block_len()).saturating_mul(format.block_bytes());
        let end = offset.saturating_add(bytes);
        ensure!(
            end <= file.len(),
            "the file is cut off: it has {} bytes, and this tensor ends at byte {end}; is the download finished?",
            file.len()
        );
        Ok(Self { format, shape, bytes: file.slice(offset..end) })
    }
}

/// A row-major matrix `[outputs, inputs]` in host memory.
#[derive(Clone)]
pub struct HostMatrix {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub bytes: Bytes,
}

impl HostMatrix {
    pub fn from_f32(values: &[f32], columns: usize) -> Self {
        let bytes = bytemuck::cast_slice(values).to_vec().into();
        Self { format: Format::F32, rows: values.len() / columns, columns, bytes }
    }

    pub fn f16_from(values: &[f32], columns: usize) -> Self {
        let bytes = Vec::from_iter(values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()));
        Self { format: Format::F16, rows: values.len() / columns, columns, bytes: bytes.into() }
    }

    pub fn picked_rows(&self, rows: impl ExactSizeIterator<Item = usize>) -> Self {
        let rows = Vec::from_iter(rows.map(|row| self.row(row)));
        Self { rows: rows.len(), bytes: rows.concat().into(), ..*self }
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let row_bytes = self.format.bytes_for(self.columns);
        &self.bytes[row * row_bytes..][..row_bytes]
    }

    pub fn take_rows(&self, first: usize, rows: usize) -> Self {
        let row_bytes = self.format.bytes_for(self.columns);
        let bytes = self.bytes.slice(first * row_bytes..(first + rows) * row_bytes);
        Self { rows, bytes, ..*self }
    }

    /// Cuts the matrix into `parts` of equal height.
    pub fn split(&self, parts: usize) -> Vec<Self> {
        let rows = self.rows / parts;
        (0..parts).map(|part| self.take_rows(part * rows, rows)).collect()
    }

    /// Quantised blocks run along rows and cannot be transposed, so a quantised matrix comes out in F16.
    pub fn transposed(&self) -> Self {
        if self.format.block_len() > 1 {
            return Self::f16_from(&self.to_f32(), self.columns).transposed();
        }
        let size = self.format.block_bytes();
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for column in 0..self.columns {
            for row in 0..self.rows {
                bytes.extend_from_slice(&self.row(row)[column * size..][..size]);
            }
        }
        Self { rows: self.columns, columns: self.rows, bytes: bytes.into(), ..*self }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.format.dequantize(&self.bytes, &mut values);
        values
    }

    /// A 16-bit or FP8 matrix comes out in Q8_0, and any other as it is.
    pub(super) fn requantized(&self) -> Self {
        if !self.format.can_requantize(self.columns) {
            return self.clone();
        }
        let row_bytes = Format::Q8_0.bytes_for(self.columns);
        let mut bytes = vec![0; self.rows * row_bytes];
        let rows = bytes.par_chunks_mut(row_bytes).enumerate();
        rows.for_each_with(vec![0.0; self.columns], |weights, (row, out)| {
            self.format.dequantize(self.row(row), weights);
            to_q8_0(weights, out);
        });
        self.bytes.release();
        Self { format: Format::Q8_0, bytes: bytes.into(), ..*self }
    }

    pub fn is_copy_of(&self, other: &Self) -> bool {
        let (ours, theirs): (&[u8], &[u8]) = (&self.bytes, &other.bytes);
        let same = self.format == other.format && (std::ptr::eq(ours, theirs) || ours == theirs);
        self.bytes.release();
        other.bytes.release();
        same
    }
}
