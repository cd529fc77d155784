//! Loads each `ResidualEntry`, which makes a sub-block's input from the residual: a norm, and perhaps a
//! hyper-connection before it.
//!
//! With hyper-connections the residual is several streams wide. Before each sub-block, a small
//! projection of all streams gives three sets of gates: `pre` mixes the streams into the sub-block's
//! input, `post` spreads its output over them, and `comb` mixes them with each other. The back
//! end's `boundary` op does that arithmetic.

use anyhow::Result;

use crate::{
    backend::{Backend, HyperConnection, Norm, ResidualEntry},
    model::{loader::Loader, spec::HyperSpec},
    weights::HostMatrix,
};

/// One scale for each of `pre`, `post` and `comb`.
const SCALES: usize = 3;

fn gates(spec: HyperSpec) -> usize {
    (2 + spec.rule.streams) * spec.rule.streams
}

/// How a sub-block reads the residual. `norm` names its input norm.
pub fn load_entry<B: Backend>(
    loader: &Loader<B>,
    norm: &str,
    hyper: Option<HyperSpec>,
) -> Result<ResidualEntry<B>> {
    let norm = loader.norm(norm)?;
    let hyper = hyper.map(|spec| load_hyper_connection(loader, spec, gates(spec), SCALES));
    Ok(ResidualEntry { streams_norm: None, hyper: hyper.transpose()?, norm })
}

/// How the LM head reads the residual. Nothing is written back, so the file has only `pre` gates.
pub fn load_exit<B: Backend>(top: &Loader<B>) -> Result<ResidualEntry<B>> {
    let load = |spec: HyperSpec| load_hyper_connection(top, spec, spec.rule.streams, 1);
    Ok(ResidualEntry {
        streams_norm: load_streams_norm_before(top, top.config.layers.len())?,
        hyper: top.config.final_hyper_connection.map(load).transpose()?,
        norm: top.norm("output_norm")?,
    })
}

/// The norm over all residual streams at the end of trunk layer `layer - 1`, if that layer has one.
pub fn load_streams_norm_before<B: Backend>(
    top: &Loader<B>,
    layer: usize,
) -> Result<Option<Norm<B>>> {
    let config = top.config;
    let owner = layer.checked_sub(1).filter(|&owner| config.layers[owner].has_streams_norm);
    let width = config.residual_streams() * config.hidden;
    owner
        .map(|owner| top.in_layer(owner).norm_over("block_post_norm", width, config.norm_epsilon))
        .transpose()
}

/// The kernels take a full set of gates and a norm without weights. So the gates that the file
/// lacks are zeros, and the norm's weights are multiplied into the projection.
fn load_hyper_connection<B: Backend>(
    loader: &Loader<B>,
    spec: HyperSpec,
    stored_gates: usize,
    stored_scales: usize,
) -> Result<HyperConnection<B>> {
    let inputs = spec.rule.streams * loader.config.hidden;
    let projection = if spec.input_norm.is_none() && stored_gates == gates(spec) {
        loader.gate(spec.projection, [stored_gates, inputs])?
    } else {
        let mut weights = loader.host_matrix(spec.projection, [stored_gates, inputs])?.to_f32();
        if let Some(norm) = spec.input_norm {
            let gains = loader.host_vector(norm, inputs)?;
            weights.iter_mut().zip(gains.iter().cycle()).for_each(|(weight, gain)| *weight *= gain);
        }
        weights.resize(gates(spec) * inputs, 0.0);
        loader.backend.load_gate(HostMatrix::from_f32(&weights, inputs))?
    };
    let padded = |role, stored, len| -> Result<_> {
        let mut values = loader.host_vector(role, stored)?;
        values.resize(len, 0.0);
        Ok(loader.backend.load_vector(values))
    };
    Ok(HyperConnection {
        projection,
        base: padded(spec.base, stored_gates, gates(spec))?,
        scale: padded(spec.scale, stored_scales, SCALES)?,
        rule: spec.rule,
    })
}
