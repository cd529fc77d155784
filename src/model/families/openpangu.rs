//! openPangu-2.0: DeepSeek-V3's layers with sandwich norms and hyper-connections, and a chain of
//! MTP heads. Its attention has short convolutions and sinks, and each layer sees either a sliding
//! window or the positions that its indexer picks. Where ports differ, this follows Huawei's code.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::deepseek2;
use crate::{
    backend::{HyperRule, Pairing, TAPS},
    model::{
        config::ModelConfig,
        family::Family,
        setting::{Count, size},
        spec::{AttentionSpec, HyperSpec, IndexerSpec, MlaSpec, Scope, checked_streams},
    },
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "openpangu",
    architectures: &["openpangu", "openpangu_v2"],
    configure,
    dialect: Dialect {
        tensor_names: TENSOR_NAMES,
        gguf_keys: GGUF_KEYS,
        gguf_lists: &["swa_layers", "sliding_window_list"],
        gguf_rope_interleave: false,
        ..Dialect::USUAL
    },
    sampling: None,
    chat_template: None,
};

/// In other families, `post_attention_layernorm` is the norm before feed-forward.
const TENSOR_NAMES: &[(&str, &str)] = &[
    ("post_attention_norm.weight", "post_attention_layernorm.weight"),
    ("ffn_norm.weight", "pre_mlp_layernorm.weight"),
    ("post_ffw_norm.weight", "post_mlp_layernorm.weight"),
    ("block_post_norm.weight", "block_post_layernorm.weight"),
    ("exp_probs_b.bias", "mlp.e_score_correction_bias"),
    ("attn_qa_conv.weight", "self_attn.qa_conv.weight"),
    ("attn_compresskv_conv.weight", "self_attn.compresskv_conv.weight"),
    ("attn_o_conv.weight", "self_attn.o_conv.weight"),
    ("attn_param_sink_kv.weight", "self_attn.param_sink_compressed_kv"),
    ("attn_param_sink_k_pe.weight", "self_attn.param_sink_k_pe"),
    ("attn_indexer_q_b.weight", "self_attn.indexer.wq_b.weight"),
    ("attn_indexer_k.weight", "self_attn.indexer.wk.weight"),
    ("attn_indexer_k_norm.weight", "self_attn.indexer.k_norm.weight"),
    ("attn_indexer_weights_proj.weight", "self_attn.indexer.weights_proj.weight"),
    ("attn_mhc_phi.weight", "attn_mhc_module.phi.weight"),
    ("attn_mhc_gamma.weight", "attn_mhc_module.norm_gamma"),
    ("attn_mhc_alpha.weight", "attn_mhc_module.branch_alpha"),
    ("attn_mhc_beta.weight", "attn_mhc_module.branch_beta"),
    ("mlp_mhc_phi.weight", "mlp_mhc_module.phi.weight"),
    ("mlp_mhc_gamma.weight", "mlp_mhc_module.norm_gamma"),
    ("mlp_mhc_alpha.weight", "mlp_mhc_module.branch_alpha"),
    ("mlp_mhc_beta.weight", "mlp_mhc_module.branch_beta"),
    ("merge_mhc_phi.weight", "model.merge_mhc_module.phi.weight"),
    ("merge_mhc_gamma.weight", "model.merge_mhc_module.norm_gamma"),
    ("merge_mhc_alpha.weight", "model.merge_mhc_module.branch_alpha_pre"),
    ("merge_mhc_beta.weight", "model.merge_mhc_module.branch_beta_pre"),
];

const GGUF_KEYS: &[(&str, &str)] = &[
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk"),
    ("param_sink_number", "param_sink_number"),
    ("mhc_num_stream", "mhc_num_stream"),
    ("mhc_recur_norm", "mhc_recur_norm"),
];

const GATE_EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
struct Settings {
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
    /// Unused, since `sliding_window_list` replaces it. It is read only so that `unread.rs` does not
    /// refuse it.
    #[serde(rename = "sliding_window")]
    _sliding_window: Option<usize>,
    /// These two repeat what `swa_layers` and the tensors say.
    dsa_layers: Option<Vec<usize>>,
    block_post_layernorm_idx: Option<Vec<usize>>,
    /// Despite its name, the width of the convolutions.
    router_sliding_window: Option<usize>,
    use_mhc: Option<bool>,
    mhc_use_gamma: Option<bool>,
    use_mome: Option<bool>,
    sandwich_norm: Option<bool>,
    router_enable_expert_bias: Option<bool>,
}

fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let s: Settings = checkpoint.config()?;
    let mut config = deepseek2::configure_rotating(checkpoint, Pairing::Halves)?;
    let (layers, heads) =
        (config.layers.len(), usize::from(s.num_nextn_predict_layers.unwrap_or(0)));
    let mla = match config.layers[0].attention {
        AttentionSpec::Mla(mla) if mla.query_rank.is_some() => {
            MlaSpec { norm_epsilon: config.norm_epsilon, has_convolutions: true, ..mla }
        }
        _ => bail!("q_lora_rank is missing"),
    };
    let indexer = IndexerSpec {
        heads: size(s.index_n_heads),
        width: size(s.index_head_dim),
        top_k: size(s.index_topk),
    };
    ensure!(
        indexer.width >= mla.rope_dim && indexer.width.is_multiple_of(32),
        "an index_head_dim of {} is not supported",
        indexer.width
    );
    s.check_windows(layers, heads)?;
    s.check_switches(checkpoint, layers)?;

    config.mtp_heads = vec![config.mtp_heads[0].clone(); heads];
    config.is_mtp_chained = true;
    let sinks = size(s.param_sink_number);
    for (number, layer) in config.layers.iter_mut().chain(&mut config.mtp_heads).enumerate() {
        let scope = match s.windows().find(|&(listed, _)| listed == number) {
            Some((_, positions)) => Scope::Window { positions, sinks },
            None => Scope::Indexed { indexer, sinks },
        };
        layer.attention = AttentionSpec::Mla(MlaSpec { scope, ..mla });
        layer.has_output_norms = true;
    }

    let rule = HyperRule {
        streams: checked_streams(s.mhc_num_stream)?,
        sinkhorn_rounds: size(s.mhc_recur_norm),
        sinkhorn_epsilon: GATE_EPSILON,
        clamp: (f32::MIN, f32::MAX),
        floor: GATE_EPSILON,
        is_transposed: true,
    };
    let hyper = |projection, base, scale, norm| HyperSpec {
        rule,
        projection,
        base,
        scale,
        input_norm: Some(norm),
    };
    // The MTP heads keep a single stream.
    for (number, layer) in config.layers.iter_mut().enumerate() {
        layer.hyper_connections = Some([
            hyper("attn_mhc_phi", "attn_mhc_beta", "attn_mhc_alpha", "attn_mhc_gamma"),
            hyper("mlp_mhc_phi", "mlp_mhc_beta", "mlp_mhc_alpha", "mlp_mhc_gamma"),
        ]);
        layer.has_streams_norm = checkpoint.has(&format!("blk.{number}.block_post_norm.weight"));
    }
    config.final_hyper_connection =
        Some(hyper("merge_mhc_phi", "merge_mhc_beta", "merge_mhc_alpha", "merge_mhc_gamma"));
    Ok(config)
}

impl Settings {
    /// Each layer that has a sliding window, with that window.
    fn windows(&self) -> impl Iterator<Item = (usize, usize)> {
        self.swa_layers.iter().copied().zip(self.sliding_window_list.iter().copied().map(size))
    }

    /// The published model has one window for the trunk and one for the MTP heads. Other arrangements
    /// are refused, because there is no reference output to test them against.
    fn check_windows(&self, layers: usize, heads: usize) -> Result<()> {
        ensure!(
            self.swa_layers.len() == self.sliding_window_list.len(),
            "swa_layers and sliding_window_list differ in length"
        );
        ensure!(
            (layers..layers + heads).all(|head| self.swa_layers.contains(&head)),
            "MTP heads without a window are not supported"
        );
        for in_trunk in [true, false] {
            let part = self.windows().filter(|&(layer, _)| (layer < layers) == in_trunk);
            let windows = BTreeSet::from_iter(part.map(|(_, window)| window));
            ensure!(windows.len() <= 1, "layers with different windows are not supported");
        }
        Ok(())
    }

    /// Huawei's code has a switch for each part of the model. Only the published choices are built here.
    fn check_switches(&self, checkpoint: &Checkpoint, layers: usize) -> Result<()> {
        let has = |layer: usize, name| checkpoint.has(&format!("blk.{layer}.{name}"));
        let lists = |listed: &Option<Vec<usize>>, is_so: &dyn Fn(usize) -> bool| {
            listed.as_ref().is_none_or(|listed| {
                (0..layers).all(|layer| listed.contains(&layer) == is_so(layer))
            })
        };
        let has_bias = has(layers - 1, "exp_probs_b.bias");
        for (key, is_as_built) in [
            ("use_mhc", self.use_mhc != Some(false)),
            ("mhc_use_gamma", self.mhc_use_gamma != Some(false)),
            ("use_mome", self.use_mome != Some(false)),
            ("sandwich_norm", self.sandwich_norm != Some(false)),
            (
                "router_enable_expert_bias",
                self.router_enable_expert_bias != Some(false) || !has_bias,
            ),
            ("router_sliding_window", self.router_sliding_window.is_none_or(|taps| taps == TAPS)),
            ("dsa_layers", lists(&self.dsa_layers, &|layer| !self.swa_layers.contains(&layer))),
            (
                "block_post_layernorm_idx",
                !has(0, "attn_norm.weight")
                    || lists(&self.block_post_layernorm_idx, &|layer| {
                        has(layer, "block_post_norm.weight")
                    }),
            ),
        ] {
            ensure!(
                is_as_built,
                "this value of {key} is not supported, or the model's other settings and tensors contradict it"
            );
        }
        Ok(())
    }
}
