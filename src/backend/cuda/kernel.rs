//! The entry points in `kernels/`, by the names that the driver looks up and the profile prints.

#[derive(Clone, Copy)]
pub enum Kernel {
    Attend,
    Boundary,
    Convolve,
    CopyRows,
    Gemm,
    IndexScores,
    Matvec,
    MergeChains,
    NormRows,
    Prepare,
    Route,
    SelectBest,
    Shortlist,
    StoreCache,
}

impl Kernel {
    /// In the enum's order.
    pub const ALL: [Self; 14] = [
        Self::Attend,
        Self::Boundary,
        Self::Convolve,
        Self::CopyRows,
        Self::Gemm,
        Self::IndexScores,
        Self::Matvec,
        Self::MergeChains,
        Self::NormRows,
        Self::Prepare,
        Self::Route,
        Self::SelectBest,
        Self::Shortlist,
        Self::StoreCache,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Attend => "attend",
            Self::Boundary => "boundary",
            Self::Convolve => "convolve",
            Self::CopyRows => "copy_rows",
            Self::Gemm => "gemm",
            Self::IndexScores => "index_scores",
            Self::Matvec => "matvec",
            Self::MergeChains => "merge_chains",
            Self::NormRows => "norm_rows",
            Self::Prepare => "prepare",
            Self::Route => "route",
            Self::SelectBest => "select_best",
            Self::Shortlist => "shortlist",
            Self::StoreCache => "store_cache",
        }
    }
}
