//! DeepSeek-V2, V3 and R1: multi-head latent attention (MLA), and after a few dense layers, routed
//! experts beside a shared one. GLM-4.7-Flash has the same layers. Xing4.0 and openPangu build on them.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    backend::{Groups, MAX_CHOSEN_EXPERTS, MAX_EXPERT_GROUPS, Pairing, Routing},
    model::{
        config::{CommonSettings, ModelConfig},
        family::Family,
        rope::RopeSpec,
        setting::{Count, Width, size},
        spec::{AttentionSpec, FeedForwardSpec, LayerSpec, MlaSpec, MoeSpec, Scope},
    },
    weights::{Checkpoint, Dialect},
};

pub const FAMILY: Family = Family {
    name: "deepseek2",
    architectures: &["deepseek2", "deepseek_v2", "deepseek_v3", "glm4_moe_lite"],
    configure,
    dialect: Dialect { config_defaults, ..Dialect::USUAL },
    sampling: None,
    chat_template: None,
};

fn config_defaults(model_type: &str) -> Value {
    match model_type {
        "deepseek_v2" => json!({
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "kv_lora_rank": 512, "q_lora_rank": 1536,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "n_routed_experts": 64, "n_shared_experts": 2, "scoring_func": "softmax", "topk_method": "greedy",
        }),
        "deepseek_v3" => json!({
            "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "kv_lora_rank": 512, "q_lora_rank": 1536,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
            "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
        }),
        "glm4_moe_lite" => json!({
            "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "kv_lora_rank": 512, "q_lora_rank": 768,
            "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
            "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4,
            "first_k_dense_replace": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.8,
        }),
        _ => Value::Null,
    }
}

/// The publishers' code fixes this for the norms inside attention, whatever the settings say.
const INNER_NORM_EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
struct Settings {
    num_attention_heads: Count,
    q_lora_rank: Option<u16>,
    kv_lora_rank: Count,
    qk_nope_head_dim: Count,
    qk_rope_head_dim: Count,
    v_head_dim: Count,
    rope_interleave: Option<bool>,
}

#[derive(Deserialize)]
struct MoeSettings {
    model_type: String,
    first_k_dense_replace: Option<usize>,
    /// GLM lists each layer's kind, in place of `first_k_dense_replace`.
    mlp_layer_types: Option<Vec<String>>,
    moe_layer_freq: Option<usize>,
    moe_intermediate_size: Width,
    n_routed_experts: Count,
    num_experts_per_tok: Count,
    n_shared_experts: Count,
    scoring_func: Option<String>,
    topk_method: Option<String>,
    n_group: Option<usize>,
    topk_group: Option<usize>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: Option<f32>,
}

pub fn configure(checkpoint: &Checkpoint) -> Result<ModelConfig> {
    configure_rotating(checkpoint, Pairing::Adjacent)
}

/// `usual_pairing` is for a checkpoint that does not say how RoPE pairs its values.
pub fn configure_rotating(checkpoint: &Checkpoint, usual_pairing: Pairing) -> Result<ModelConfig> {
    let (common, s): (CommonSettings, Settings) = (checkpoint.config()?, checkpoint.config()?);
    let (nope_dim, rope_dim, latent) =
        (size(s.qk_nope_head_dim), size(s.qk_rope_head_dim), size(s.kv_lora_rank));
    ensure!(
        [nope_dim, rope_dim, latent].iter().all(|width| width % 32 == 0),
        "attention widths that are not multiples of 32 are not supported"
    );
    let pairing = match s.rope_interleave {
        Some(true) => Pairing::Adjacent,
        Some(false) => Pairing::Halves,
        None => usual_pairing,
    };
    let rope = RopeSpec::of(checkpoint, rope_dim, pairing)?;
    let attention = AttentionSpec::Mla(MlaSpec {
        heads: size(s.num_attention_heads),
        query_rank: s.q_lora_rank.map(usize::from).filter(|&rank| rank > 0),
        latent,
        norm_epsilon: INNER_NORM_EPSILON,
        nope_dim,
        rope_dim,
        value_dim: size(s.v_head_dim),
        scale: rope.score_gain / ((nope_dim + rope_dim) as f32).sqrt(),
        scope: Scope::Full,
        has_convolutions: false,
    });
    let dense = ModelConfig::new(&common, |_| LayerSpec::new(attention, &rope, common.dense()));
    with_moe(dense, checkpoint)
}

/// Gives experts to all of a dense model's layers but the first few.
pub fn with_moe(mut config: ModelConfig, checkpoint: &Checkpoint) -> Result<ModelConfig> {
    let s: MoeSettings = checkpoint.config()?;
    ensure!(
        s.moe_layer_freq.is_none_or(|n| n == 1),
        "a moe_layer_freq other than 1 is not supported"
    );
    let (mut first_layer, count) = (s.first_k_dense_replace.unwrap_or(0), size(s.n_routed_experts));
    if let Some(kinds) = &s.mlp_layer_types {
        first_layer = kinds.iter().take_while(|kind| *kind != "sparse").count();
        ensure!(
            kinds[first_layer..].iter().all(|kind| kind == "sparse"),
            "mlp_layer_types: a dense layer after a sparse one is not supported"
        );
    }
    let is_softmax = match s.scoring_func.as_deref() {
        Some("softmax") => true,
        Some("sigmoid") => false,
        Some(other) => bail!("the scoring function {other:?} is not supported"),
        // V3 brought both the sigmoid and the router's bias, so a DeepSeek without that bias is older.
        None => {
            s.model_type.starts_with("deepseek")
                && !checkpoint.has(&format!("blk.{first_layer}.exp_probs_b.bias"))
        }
    };
    let counts_two = match s.topk_method.as_deref() {
        Some("greedy") => None,
        Some("group_limited_greedy") => Some(false),
        Some("noaux_tc") => Some(true),
        Some(other) => bail!("the topk_method {other:?} is not supported"),
        None => Some(!is_softmax),
    };
    let groups = counts_two.zip(s.n_group.filter(|&count| count > 1)).map(|(counts_two, count)| {
        Groups { count, kept: s.topk_group.unwrap_or(count).min(count), counts_two }
    });
    ensure!(
        groups.is_none_or(|groups| groups.count <= MAX_EXPERT_GROUPS.min(count / 2)
            && count.is_multiple_of(groups.count)),
        "n_group does not divide {count} experts into at most {MAX_EXPERT_GROUPS} groups"
    );
    let (chosen, open) =
        (size(s.num_experts_per_tok), groups.map_or(count, |g| count / g.count * g.kept));
    ensure!(chosen <= open.min(MAX_CHOSEN_EXPERTS), "cannot route to {chosen} of {open} experts");
    let normalize = s.norm_topk_prob.unwrap_or(false);
    // The publisher's code before V3 either normalises or scales. llama.cpp's does both.
    let never_both = ["deepseek", "deepseek_v2"].contains(&&*s.model_type);
    let scale = s.routed_scaling_factor.filter(|_| !(never_both && normalize)).unwrap_or(1.0);
    let width = size(s.moe_intermediate_size);
    let routing = Routing { chosen, is_softmax, groups, normalize, scale };
    let moe =
        MoeSpec { experts: count, width, shared_width: width * size(s.n_shared_experts), routing };
    for layer in config.layers.iter_mut().chain(&mut config.mtp_heads).skip(first_layer) {
        layer.feed_forward = FeedForwardSpec::Moe(moe);
    }
    Ok(config)
}
