//! The settings of `--cuda-tuning`: tile sizes and thresholds that can be changed without a
//! rebuild.

use std::{ops::RangeInclusive, str::FromStr};

use anyhow::{Context, Result, bail, ensure};

use super::arguments::{ATTEND_TOKENS, GEMM_MAX_ITEMS, GEMM_MAX_WARPS, MATVEC_MAX_WARPS};

/// Only `attention_chunk` and `attention_chains` change results, in their last bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// Passes of up to this many rows may become CUDA graphs.
    pub graph_rows: usize,
    /// Products of up to this many rows use the GEMV kernel, `matvec`; larger ones use `gemm`.
    pub matvec_rows: usize,
    /// Most warps in a block of `matvec`. They split K among them.
    pub matvec_warps: usize,
    /// Most items in a block of `gemm`. An item is a row, or one head or chosen expert of a row.
    pub gemm_items: usize,
    /// Warps in a block of `gemm`, each with 16 outputs.
    pub gemm_warps: usize,
    /// Most rows in a block of `boundary`.
    pub boundary_rows: usize,
    /// Passes of up to this many rows use split-KV: each chain of a context gets its own block.
    pub attention_split_rows: usize,
    /// A context is cut into chunks of this many positions.
    pub attention_chunk: usize,
    /// The chunks are dealt in turn to this many chains, each with its own softmax.
    pub attention_chains: usize,
    /// After this long without an answer, the GPU counts as failed.
    pub timeout_seconds: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            graph_rows: 128,
            matvec_rows: 32,
            matvec_warps: MATVEC_MAX_WARPS,
            gemm_items: GEMM_MAX_ITEMS,
            gemm_warps: GEMM_MAX_WARPS,
            boundary_rows: 8,
            attention_split_rows: 128,
            attention_chunk: 128,
            attention_chains: 64,
            timeout_seconds: 120,
        }
    }
}

/// Parses `name=value,name=value`.
impl FromStr for Tuning {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut t = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let (name, value) =
                pair.split_once('=').with_context(|| format!("{pair} is not name=value"))?;
            let (setting, range, step): (_, RangeInclusive<usize>, _) = match name {
                "graph_rows" => (&mut t.graph_rows, 0..=4096, 1),
                "matvec_rows" => (&mut t.matvec_rows, 0..=4096, 1),
                "matvec_warps" => (&mut t.matvec_warps, 1..=MATVEC_MAX_WARPS, 1),
                "gemm_items" => (&mut t.gemm_items, 8..=GEMM_MAX_ITEMS, 8),
                "gemm_warps" => (&mut t.gemm_warps, 1..=GEMM_MAX_WARPS, 1),
                "boundary_rows" => (&mut t.boundary_rows, 1..=64, 1),
                "attention_split_rows" => (&mut t.attention_split_rows, 0..=4096, 1),
                "attention_chunk" => (&mut t.attention_chunk, ATTEND_TOKENS..=4096, ATTEND_TOKENS),
                "attention_chains" => (&mut t.attention_chains, 1..=256, 1),
                "timeout_seconds" => (&mut t.timeout_seconds, 1..=86_400, 1),
                _ => bail!("{name} is unknown; the settings are {t:?}"),
            };
            *setting = value.parse().with_context(|| format!("{name} needs a number"))?;
            ensure!(
                range.contains(setting) && setting.is_multiple_of(step),
                "{name} must be a multiple of {step} in {range:?}"
            );
        }
        Ok(t)
    }
}
