//! The token embedding, which is the one tensor that stays in the model's file while serving.
//!
//! A step needs only a few of its rows, so they are read from the file as needed. They are not read
//! through the mapping, where a file that has been truncated would kill the process with SIGBUS. Each row
//! is checked against a checksum from the time of loading, so a file that has been overwritten gives an
//! error and never another answer.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::tensor::HostMatrix;
use crate::quant::Format;

pub struct Embedding(Source);

enum Source {
    /// For a matrix that was converted at load, or never had a file.
    Memory(HostMatrix),
    File(FileRows),
}

struct FileRows {
    file: File,
    path: PathBuf,
    offset: usize,
    format: Format,
    columns: usize,
    checksums: Vec<u32>,
}

impl Embedding {
    pub fn new(matrix: HostMatrix) -> Result<Self> {
        let Some((file, path, offset)) = matrix.bytes.place_in_file() else {
            return Ok(Self(Source::Memory(matrix)));
        };
        // By now, the path may lead to a newer file.
        let file = file.try_clone()?;
        let checksums =
            (0..matrix.rows).into_par_iter().map(|row| crc32fast::hash(matrix.row(row))).collect();
        matrix.bytes.release();
        let HostMatrix { format, columns, .. } = matrix;
        Ok(Self(Source::File(FileRows {
            file,
            path: path.to_owned(),
            offset,
            format,
            columns,
            checksums,
        })))
    }

    /// A matrix with one row for each of the tokens.
    pub fn rows(&self, tokens: &[u32]) -> Result<HostMatrix> {
        match &self.0 {
            Source::Memory(matrix) => Ok(matrix.picked_rows(tokens.iter().map(|&token| token as usize))),
            Source::File(rows) => rows.read(tokens).with_context(|| {
                format!("{} can no longer be read as it was loaded; to replace a model, move a new file over it", rows.path.display())
            }),
        }
    }
}

impl FileRows {
    fn read(&self, tokens: &[u32]) -> Result<HostMatrix> {
        let (format, columns, mut file) = (self.format, self.columns, &self.file);
        let row_bytes = format.bytes_for(columns);
        let mut bytes = vec![0; tokens.len() * row_bytes];
        for (&token, row) in tokens.iter().zip(bytes.chunks_mut(row_bytes)) {
            file.seek(SeekFrom::Start((self.offset + token as usize * row_bytes) as u64))?;
            file.read_exact(row)?;
            ensure!(
                crc32fast::hash(row) == self.checksums[token as usize],
                "its content has changed"
            );
        }
        Ok(HostMatrix { format, rows: tokens.len(), columns, bytes: bytes.into() })
    }
}
