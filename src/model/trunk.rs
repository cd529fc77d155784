//! Loads the trunk's weights: the layers and the LM head.

use std::ops::Range;

use anyhow::Result;

use super::{
    layers::{
        hyper::{load_exit, load_streams_norm_before},
        layer::Layer,
    },
    loader::Loader,
};
use crate::{
    backend::{Backend, ResidualEntry},
    weights::HostMatrix,
};

/// The embedding and the LM head. A tied model may store only the first, for both.
pub fn token_matrices<B: Backend>(top: &Loader<B>) -> Result<[HostMatrix; 2]> {
    let shape = [top.config.vocabulary, top.config.hidden];
    let head = if top.config.is_tied && !top.has("output") { "token_embd" } else { "output" };
    Ok([top.host_matrix("token_embd", shape)?, top.host_matrix(head, shape)?])
}

/// A range of the trunk's layers.
pub struct Layers<B: Backend> {
    pub first: usize,
    pub layers: Vec<Layer<B>>,
}

impl<B: Backend> Layers<B> {
    pub fn load(top: &Loader<B>, numbers: Range<usize>, after_layer: impl Fn()) -> Result<Self> {
        let load = |number| {
            let streams_norm = load_streams_norm_before(top, number)?;
            Layer::load(&top.in_layer(number), &top.config.layers[number], streams_norm)
                .inspect(|_| after_layer())
        };
        Ok(Self { first: numbers.start, layers: numbers.map(load).collect::<Result<_>>()? })
    }
}

pub struct LmHead<B: Backend> {
    /// From the residual to the final hidden state.
    pub exit: ResidualEntry<B>,
    pub matrix: B::Matrix,
}

impl<B: Backend> LmHead<B> {
    pub fn load(top: &Loader<B>) -> Result<Self> {
        let [_, matrix] = token_matrices(top)?;
        Ok(Self { exit: load_exit(top)?, matrix: top.upload("output", &[matrix])? })
    }
}
