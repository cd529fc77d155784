//! Xing4.0: DeepSeek-V3's layers, with hyper-connections on a residual of four streams.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::deepseek2;
use crate::{
    backend::HyperRule,
    model::{
        config::ModelConfig,
        family::Family,
        setting::{Count, size},
        spec::{HyperSpec, checked_streams},
    },
    weights::{
        Checkpoint, Dialect,
        vocabulary::{Piece, PieceKind},
    },
};

pub const FAMILY: Family = Family {
    name: "xing4_0",
    architectures: &["xing4_0"],
    configure,
    dialect: Dialect {
        tensor_names: TENSOR_NAMES,
        gguf_keys: GGUF_KEYS,
        retype_gguf_pieces,
        gguf_ends_by_name: false,
        gguf_adds_bos: false,
        ..Dialect::USUAL
    },
    // A checkpoint can give values such as the temperature, but not how the publisher's engine applies
    // them. This TOML file says that too.
    sampling: Some(include_str!("../../../config/xing4_0.toml")),
    // Our own wording of the model's chat format.
    chat_template: Some(include_str!("../../../config/xing4_0.jinja")),
};

const TENSOR_NAMES: &[(&str, &str)] = &[
    ("hc_attn_fn.weight", "attn_hc.hc_fn"),
    ("hc_attn_base.weight", "attn_hc.hc_base"),
    ("hc_attn_scale.weight", "attn_hc.hc_scale"),
    ("hc_ffn_fn.weight", "ffn_hc.hc_fn"),
    ("hc_ffn_base.weight", "ffn_hc.hc_base"),
    ("hc_ffn_scale.weight", "ffn_hc.hc_scale"),
];

const GGUF_KEYS: &[(&str, &str)] = &[
    ("hyper_connection.count", "hc_mult"),
    ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    ("hyper_connection.epsilon", "hc_eps"),
];

#[derive(Deserialize)]
struct Settings {
    n_group: Option<usize>,
    hc_mult: Count,
    hc_sinkhorn_iters: Count,
    hc_eps: f32,
    mhc_h_res_clamp_min: Option<f32>,
    mhc_h_res_clamp_max: Option<f32>,
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let s: Settings = checkpoint.config()?;
    // The publisher's code ignores expert groups and the ports of it do not, so neither way is known to be right.
    ensure!(s.n_group.is_none_or(|groups| groups <= 1), "an n_group other than 1 is not supported");
    let rule = HyperRule {
        streams: checked_streams(s.hc_mult)?,
        sinkhorn_rounds: size(s.hc_sinkhorn_iters),
        sinkhorn_epsilon: s.hc_eps,
        // GGUF has no key for the clamp.
        clamp: (s.mhc_h_res_clamp_min.unwrap_or(-30.0), s.mhc_h_res_clamp_max.unwrap_or(30.0)),
        floor: 0.0,
        is_transposed: false,
    };
    let hyper =
        |projection, base, scale| HyperSpec { rule, projection, base, scale, input_norm: None };
    let mut config = deepseek2::configure(checkpoint)?;
    // The MTP head keeps a single stream.
    for layer in &mut config.layers {
        layer.hyper_connections = Some([
            hyper("hc_attn_fn", "hc_attn_base", "hc_attn_scale"),
            hyper("hc_ffn_fn", "hc_ffn_base", "hc_ffn_scale"),
        ]);
    }
    Ok(config)
}

/// Restores the token types of Xing4.0's own tokenizer. Its GGUFs give special and control tokens the
/// same type, and mark the user-defined tokens (which precede the byte tokens) as normal.
fn retype_gguf_pieces(pieces: &mut [Piece]) {
    for piece in pieces.iter_mut().take_while(|piece| piece.kind != PieceKind::Byte) {
        let text = piece.text.as_str();
        let is_control =
            matches!(text, "<_observation>" | "<_sep>") || text.starts_with("<_control");
        piece.kind = match piece.kind {
            PieceKind::Special if is_control => PieceKind::Control,
            PieceKind::Normal => PieceKind::UserDefined,
            kind => kind,
        };
    }
}
