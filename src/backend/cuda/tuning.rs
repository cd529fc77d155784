//! The settings of `--cuda-tuning`: tile sizes and thresholds that can be changed without a
//! rebuild.

use std::{ops::RangeInclusive, str::FromStr};

use anyhow::{Context, Result, bail, ensure};

use super::arguments::{MATVEC_ITEMS, MATVEC_MAX_WARPS, SHAPE_128};

pub const MOST_MIN_BLOCKS: usize = 4096;

/// Only the `attention_` settings change results, in their last bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// Passes of up to this many rows may become CUDA graphs.
    pub graph_rows: usize,
    /// Products of up to this many rows use the GEMV kernel, `matvec`; larger ones use `gemm`.
    pub matvec_rows: usize,
    /// Most warps in a block of `matvec`. They split K among them.
    pub matvec_warps: usize,
    /// Up to this many rows, each block of `matvec` converts its own input.
    pub convert_rows: usize,
    /// A product that would have fewer blocks is cut finer.
    pub min_blocks: usize,
    /// Most rows in a block of `mix_streams`.
    pub boundary_rows: usize,
    /// A context is cut into chunks of this many positions.
    pub attention_chunk: usize,
    /// The chunks are dealt in turn to this many chains, each with its own softmax.
    pub attention_chains: usize,
    /// MLA's expanded form makes the keys and values of this many positions at a time.
    pub attention_stretch: usize,
    /// After this long without an answer, the GPU counts as failed.
    pub timeout_seconds: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            graph_rows: 128,
            matvec_rows: MATVEC_ITEMS,
            matvec_warps: MATVEC_MAX_WARPS,
            convert_rows: 4,
            min_blocks: 132,
            boundary_rows: 8,
            attention_chunk: 256,
            attention_chains: 64,
            attention_stretch: 4096,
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
            let tile = SHAPE_128.tokens as usize;
            let (setting, range): (_, RangeInclusive<usize>) = match name {
                "graph_rows" => (&mut t.graph_rows, 0..=4096),
                "matvec_rows" => (&mut t.matvec_rows, 0..=4096),
                "matvec_warps" => (&mut t.matvec_warps, 1..=MATVEC_MAX_WARPS),
                "convert_rows" => (&mut t.convert_rows, 0..=4096),
                "min_blocks" => (&mut t.min_blocks, 0..=MOST_MIN_BLOCKS),
                "boundary_rows" => (&mut t.boundary_rows, 1..=64),
                "attention_chunk" => (&mut t.attention_chunk, tile..=4096),
                "attention_chains" => (&mut t.attention_chains, 1..=256),
                "attention_stretch" => (&mut t.attention_stretch, tile..=8192),
                "timeout_seconds" => (&mut t.timeout_seconds, 1..=86_400),
                _ => bail!("{name} is unknown; the settings are {t:?}"),
            };
            *setting = value.parse().with_context(|| format!("{name} needs a number"))?;
            ensure!(range.contains(setting), "{name} must be in {range:?}");
            let counts_positions = matches!(name, "attention_chunk" | "attention_stretch");
            ensure!(
                !counts_positions || setting.is_power_of_two(),
                "{name} must be a power of two"
            );
        }
        Ok(t)
    }
}
