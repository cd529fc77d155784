//! openPangu-2.0: DeepSeek-V3's blocks with sparse attention and norms on both sides, on a residual
//! of four streams, and a chain of draft heads. Where ports differ, this follows Huawei's code.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::{
    blueprint::{AttentionShape, Blueprint, Count, IndexerShape, SparseShape, size},
    deepseek,
    hyper::checked_streams,
};
use crate::{
    backend::{HyperRule, Pairing},
    weights::Checkpoint,
};

const GATE_EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
struct Settings {
    rope_interleave: Option<bool>,
    num_nextn_predict_layers: Option<u8>,
    mhc_num_stream: Count,
    mhc_recur_norm: Count,
    param_sink_number: Count,
    index_n_heads: Count,
    index_head_dim: Count,
    index_topk: Count,
    swa_layers: Vec<usize>,
    /// One for each of `swa_layers`.
    sliding_window_list: Vec<Count>,
}

pub fn blueprint(checkpoint: &Checkpoint) -> Result<Blueprint> {
    let (s, mut base): (Settings, _) = (checkpoint.config()?, deepseek::blueprint(checkpoint)?);
    let (layers, heads) = (base.layers, usize::from(s.num_nextn_predict_layers.unwrap_or(0)));
    let indexer = IndexerShape {
        heads: size(s.index_n_heads),
        width: size(s.index_head_dim),
        most_positions: size(s.index_topk),
    };
    match &mut base.attention {
        AttentionShape::Latent(shape) if shape.query_rank.is_some() => {
            ensure!(
                indexer.width >= shape.position && indexer.width.is_multiple_of(32),
                "an index_head_dim of {} is not supported",
                indexer.width
            );
            shape.norm_epsilon = base.norm_epsilon;
        }
        _ => bail!("q_lora_rank is missing"),
    }
    if s.rope_interleave.is_none() {
        base.rope.pairing = Pairing::Halves;
    }
    ensure!(
        s.swa_layers.len() == s.sliding_window_list.len(),
        "swa_layers and sliding_window_list differ in length"
    );
    ensure!(
        (layers..layers + heads).all(|head| s.swa_layers.contains(&head)),
        "draft heads without a window are not supported"
    );
    let window = |in_trunk: bool| {
        let pairs = s.swa_layers.iter().zip(&s.sliding_window_list);
        let mut windows =
            pairs.filter(|(layer, _)| (**layer < layers) == in_trunk).map(|(_, &w)| size(w));
        let first = windows.next().unwrap_or(1);
        ensure!(
            windows.all(|window| window == first),
            "layers with different windows are not supported"
        );
        Ok(first)
    };
    let sparse = SparseShape {
        sinks: size(s.param_sink_number),
        indexer,
        indexed_layers: (0..layers).filter(|layer| !s.swa_layers.contains(layer)).collect(),
        trunk_window: window(true)?,
        draft_window: window(false)?,
    };
    let hyper = HyperRule {
        streams: checked_streams(s.mhc_num_stream)?,
        sinkhorn_rounds: size(s.mhc_recur_norm),
        sinkhorn_epsilon: GATE_EPSILON,
        clamp: (f32::MIN, f32::MAX),
        floor: GATE_EPSILON,
        is_transposed: true,
    };
    Ok(Blueprint {
        family: "openpangu",
        chained_heads: Some(heads),
        sparse: Some(sparse),
        hyper: Some(hyper),
        has_outer_norms: true,
        ..base
    })
}
