//! The further ops of a BERT encoder. Encoders are small, so only the back ends on the host have them.

use std::ops::Range;

use super::{memory::Memory, ops::Backend};

pub struct LayerNorm<M: Memory> {
    pub weight: M::Vector,
    pub bias: M::Vector,
    pub epsilon: f32,
}

/// A product, and the bias that has yet to be added to each of its rows.
pub type Biased<'a, M> = (&'a <M as Memory>::Buffer, &'a <M as Memory>::Vector);

pub trait EncoderOps: Backend {
    /// `x = norm(x + update)`
    fn add_and_norm(
        &mut self,
        x: &mut Self::Buffer,
        update: Option<Biased<Self>>,
        norm: &LayerNorm<Self>,
    );

    /// `x = gelu(x + bias)`, in the form with the error function.
    fn gelu(&mut self, x: &mut Self::Buffer, bias: &Self::Vector);

    /// Each row attends to all rows of its span. The queries, keys and values are `[rows, heads, width]`,
    /// and so is `out`. The spans must follow each other.
    fn attend_both_ways(
        &mut self,
        queries_keys_values: [Biased<Self>; 3],
        heads: usize,
        spans: &[Range<usize>],
        out: &mut Self::Buffer,
    );
}
