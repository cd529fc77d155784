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

/// The variants of the kernels that read weights, with the formats that each serves. See
/// `kernels/formats.cuh`.
const WEIGHT_LAYOUTS: [(&str, &[Format]); 18] = [
    ("f32", &[Format::F32]),
    ("f16", &[Format::F16]),
    ("bf16", &[Format::Bf16]),
    ("fp8", &[Format::Fp8]),
    ("q8_0", &[Format::Q8_0]),
    ("q4_0", &[Format::Q4_0]),
    ("q4_1", &[Format::Q4_1]),
    ("q5_0", &[Format::Q5_0]),
    ("q5_1", &[Format::Q5_1]),
    ("iq4_nl", &[Format::Iq4Nl]),
    ("mxfp4", &[Format::Mxfp4]),
    ("q2_k", &[Format::Q2K]),
    ("q3_k", &[Format::Q3K]),
    ("q4_k", &[Format::Q4K]),
    ("q5_k", &[Format::Q5K]),
    ("q6_k", &[Format::Q6K]),
    ("table_4", &[Format::Iq4Xs, Format::Iq3Xxs, Format::Iq3S]),
    ("table_3", &[Format::Iq2Xxs, Format::Iq2Xs, Format::Iq2S]),
];

/// The variant of `Embed`, `Gemm` and `Matvec` for weights in this format.
pub fn variant_for(format: Format) -> Option<usize> {
    WEIGHT_LAYOUTS.iter().position(|(_, formats)| formats.contains(&format))
}

#[derive(Clone, Copy)]
pub enum Kernel {
    Attend,
    BestTokens,
    CollapseStreams,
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
    Prepare,
    Route,
    SelectBest,
    Shortlist,
    StoreCache,
}

impl Kernel {
    /// In the enum's order.
    pub const ALL: [Self; 20] = [
        Self::Attend,
        Self::BestTokens,
        Self::CollapseStreams,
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
        Self::Prepare,
        Self::Route,
        Self::SelectBest,
        Self::Shortlist,
        Self::StoreCache,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Attend => "attend",
            Self::BestTokens => "best_tokens",
            Self::CollapseStreams => "collapse_streams",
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
            Self::Prepare => "prepare",
            Self::Route => "route",
            Self::SelectBest => "select_best",
            Self::Shortlist => "shortlist",
            Self::StoreCache => "store_cache",
        }
    }

    /// The names of its entry points, such as `gemm_q4_k`.
    pub fn variants(self) -> Vec<String> {
        let (name, cache) = (self.name(), ["", "_q8_0"]);
        match self {
            Self::Attend => ATTEND_SHAPES
                .map(|shape| format!("{name}_{}{}", shape.key, cache[shape.is_q8_0 as usize]))
                .into(),
            Self::Expand => cache.map(|cache| format!("{name}{cache}")).into(),
            Self::Embed | Self::Gemm | Self::Matvec => {
                WEIGHT_LAYOUTS.map(|(layout, _)| format!("{name}_{layout}")).into()
            }
            _ => vec![name.to_owned()],
        }
    }
}
