//! FP8 checkpoints. A matrix `X.weight` has a byte for each weight, and `X.weight_scale_inv` has a
//! scale for each tile of it. Back ends get each block of a row with its scale beside it, as in GGUF.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde::Deserialize;

use super::{
    config::RawConfig,
    tensor::{Bytes, HostMatrix},
};
use crate::quant::Format;

const BLOCK: usize = Format::Fp8.block_len();

#[derive(Deserialize)]
struct Settings {
    quantization_config: Option<Quantization>,
}

#[derive(Deserialize)]
struct Quantization {
    quant_method: Option<String>,
    weight_block_size: Option<[usize; 2]>,
}

/// FP8 is the only quantisation that a folder may have.
pub fn check_method(config: &RawConfig) -> Result<()> {
    let method = config.read::<Settings>()?.quantization_config.and_then(|q| q.quant_method);
    let method = method.unwrap_or("fp8".to_owned());
    ensure!(
        method == "fp8",
        "quantization_config: the quant_method {method:?} is not supported; use the model's BF16, FP8 or GGUF files"
    );
    Ok(())
}

/// How a matrix of `rows` by `columns` is cut into tiles of `height` by `width` that share a scale.
#[derive(Clone, Copy)]
pub struct ScaleGrid {
    rows: usize,
    columns: usize,
    height: usize,
    width: usize,
}

impl ScaleGrid {
    /// With `has_one_scale` and no size of a tile in the settings, the matrix is a single tile.
    pub fn of(
        config: &RawConfig,
        name: &str,
        [rows, columns]: [usize; 2],
        has_one_scale: bool,
    ) -> Result<Self> {
        let given =
            config.read::<Settings>()?.quantization_config.and_then(|q| q.weight_block_size);
        let [height, width] =
            given.unwrap_or(if has_one_scale { [rows, columns] } else { [128; 2] });
        ensure!(
            height > 0 && width > 0 && width.is_multiple_of(BLOCK) && columns.is_multiple_of(BLOCK),
            "tensor {name}: FP8 rows and their scaled parts must be multiples of {BLOCK} wide"
        );
        Ok(Self { rows, columns, height, width })
    }

    /// The shape of the tensor of scales.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows.div_ceil(self.height), self.columns.div_ceil(self.width)]
    }

    /// Interleaves the FP8 bytes (`codes`) with their scales: each block becomes an f32 scale and then
    /// its bytes. A dry run gives no codes, and gets zeros.
    pub fn join(&self, codes: Option<&Bytes>, scales: &[f32]) -> HostMatrix {
        let (Self { rows, columns, height, width }, [_, across]) = (*self, self.shape());
        let mut bytes = vec![0; Format::Fp8.bytes_for(rows * columns)];
        if let Some(codes) = codes {
            let out_rows = bytes.par_chunks_mut(Format::Fp8.bytes_for(columns));
            out_rows.zip(codes.par_chunks(columns)).enumerate().for_each(|(row, (out, codes))| {
                let blocks =
                    out.chunks_exact_mut(Format::Fp8.block_bytes()).zip(codes.chunks(BLOCK));
                for (block, (out, codes)) in blocks.enumerate() {
                    let scale = scales[row / height * across + block * BLOCK / width];
                    out[..4].copy_from_slice(&scale.to_le_bytes());
                    out[4..].copy_from_slice(codes);
                }
            });
            codes.release();
        }
        HostMatrix { format: Format::Fp8, rows, columns, bytes: bytes.into() }
    }
}
