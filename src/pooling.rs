//! From the hidden states of an input's tokens to its embedding.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Pooling {
    /// A vector for each token
    None,
    Mean,
    /// The first token's vector
    Cls,
    Last,
    Max,
    /// A reranker's score
    Rank,
}

impl Pooling {
    /// The positions whose hidden states are needed, in an input of `len` tokens.
    pub fn positions(self, len: usize) -> Range<usize> {
        match self {
            Self::None | Self::Mean | Self::Max => 0..len,
            Self::Cls | Self::Rank => 0..1,
            Self::Last => len - 1..len,
        }
    }
}

/// Takes the states of `Pooling::positions` in order. How they are cut into pieces changes no bit.
pub struct Pooler {
    pooling: Pooling,
    width: usize,
    count: usize,
    values: Vec<f32>,
}

impl Pooler {
    pub fn new(pooling: Pooling, width: usize) -> Self {
        Self { pooling, width, count: 0, values: Vec::new() }
    }

    pub fn push(&mut self, states: &[f32]) {
        for state in states.chunks_exact(self.width) {
            let pairs = self.values.iter_mut().zip(state);
            match self.pooling {
                Pooling::Mean if self.count > 0 => pairs.for_each(|(sum, x)| *sum += x),
                Pooling::Max if self.count > 0 => pairs.for_each(|(most, x)| *most = most.max(*x)),
                _ => self.values.extend(state),
            }
            self.count += 1;
        }
    }

    /// With `Pooling::None`, the tokens' vectors follow each other.
    pub fn finish(mut self) -> Vec<f32> {
        if self.pooling == Pooling::Mean {
            self.values.iter_mut().for_each(|sum| *sum /= self.count as f32);
        }
        self.values
    }
}

/// llama-server's `embd_normalize` for unit length.
pub const EUCLIDEAN: i32 = 2;
pub const UNNORMALIZED: i32 = -1;

/// Divides by the `p`-norm. As in llama-server, 0 scales the largest value to 16 bits, and a negative
/// `p` changes nothing.
pub fn normalize(vector: &mut [f32], p: i32) {
    let sizes = vector.iter().map(|&x| f64::from(x).abs());
    let norm = match p {
        ..0 => return,
        0 => sizes.fold(0.0, f64::max) / 32760.0,
        _ => sizes.map(|size| size.powi(p)).sum::<f64>().powf(f64::from(p).recip()),
    };
    if norm > 0.0 {
        vector.iter_mut().for_each(|x| *x = (f64::from(*x) / norm) as f32);
    }
}
