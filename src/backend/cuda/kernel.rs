//! The entry points in `kernels/`, by the names that the driver looks up and the profile prints.

use super::arguments::*;
use crate::quant::Format;

/// The variants of `Kernel::Attend`, narrowest first.
pub const ATTEND_SHAPES: [AttendShape; 9] = [
    SHAPE_64,
    SHAPE_64_Q8_0,
    SHAPE_128,
    SHAPE_128_Q8_0,
    SHAPE_192,
    SHAPE_256,
    SHAPE_256_Q8_0,
    SHAPE_576,
    SHAPE_576_Q8_0,
];

#[derive(Clone, Copy)]
pub enum Kernel {
    Attend,
    BestTokens,
    BiasAndNorm,
    CollapseStreams,
    Combine,
    Convolve,
    CopyRows,
    Embed,
    /// Variant 1 is for a Q8_0 KV cache.
    Expand,
    FindPeaks,
    Gemm,
    IndexScores,
    Matvec,
    MergeChains,
    MixStreams,
    NormRows,
    PackQueries,
    PlaceSums,
    Prepare,
    Regroup,
    Route,
    SelectBest,
    Shortlist,
    StoreCache,
}

impl Kernel {
    /// In the enum's order.
    pub const ALL: [Self; 24] = [
        Self::Attend,
        Self::BestTokens,
        Self::BiasAndNorm,
        Self::CollapseStreams,
        Self::Combine,
        Self::Convolve,
        Self::CopyRows,
        Self::Embed,
        Self::Expand,
        Self::FindPeaks,
        Self::Gemm,
        Self::IndexScores,
        Self::Matvec,
        Self::MergeChains,
        Self::MixStreams,
        Self::NormRows,
        Self::PackQueries,
        Self::PlaceSums,
        Self::Prepare,
        Self::Regroup,
        Self::Route,
        Self::SelectBest,
        Self::Shortlist,
        Self::StoreCache,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Attend => "attend",
            Self::BestTokens => "best_tokens",
            Self::BiasAndNorm => "bias_and_norm",
            Self::CollapseStreams => "collapse_streams",
            Self::Combine => "combine",
            Self::Convolve => "convolve",
            Self::CopyRows => "copy_rows",
            Self::Embed => "embed",
            Self::Expand => "expand",
            Self::FindPeaks => "find_peaks",
            Self::Gemm => "gemm",
            Self::IndexScores => "index_scores",
            Self::Matvec => "matvec",
            Self::MergeChains => "merge_chains",
            Self::MixStreams => "mix_streams",
            Self::NormRows => "norm_rows",
            Self::PackQueries => "pack_queries",
            Self::PlaceSums => "place_sums",
            Self::Prepare => "prepare",
            Self::Regroup => "regroup",
            Self::Route => "route",
            Self::SelectBest => "select_best",
            Self::Shortlist => "shortlist",
            Self::StoreCache => "store_cache",
        }
    }

    /// The names of its entry points, such as `gemm_q4_k`. A kernel that reads weights has one for
    /// each `Format`.
    pub fn variants(self) -> Vec<String> {
        let (name, cache) = (self.name(), ["", "_q8_0"]);
        match self {
            Self::Attend => ATTEND_SHAPES
                .map(|shape| format!("{name}_{}{}", shape.key, cache[shape.is_q8_0 as usize]))
                .into(),
            Self::Expand => cache.map(|cache| format!("{name}{cache}")).into(),
            Self::Embed | Self::Gemm | Self::Matvec => {
                Format::all().map(|format| format!("{name}_{format}").to_lowercase()).collect()
            }
            _ => vec![name.to_owned()],
        }
    }
}
