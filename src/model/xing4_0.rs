//! Xing4.0: latent attention and sigmoid-routed experts, on a residual of four streams.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{
    blueprint::{AttentionShape, Blueprint, Count, ExpertShape, LatentShape, Width, size},
    rope::RopeSettings,
};
use crate::{
    backend::{HyperRule, MAX_CHOSEN_EXPERTS, MAX_STREAMS, Pairing, Routing},
    weights::Checkpoint,
};

#[derive(Deserialize)]
struct Settings {
    vocab_size: Width,
    hidden_size: Count,
    num_hidden_layers: Count,
    max_position_embeddings: Width,
    rms_norm_eps: f32,

    num_attention_heads: Count,
    q_lora_rank: Count,
    kv_lora_rank: Count,
    qk_nope_head_dim: Count,
    qk_rope_head_dim: Count,
    v_head_dim: Count,
    rope_interleave: Option<bool>,

    intermediate_size: Width,
    first_k_dense_replace: usize,
    moe_intermediate_size: Width,
    n_routed_experts: Count,
    num_experts_per_tok: Count,
    n_shared_experts: Count,
    norm_topk_prob: bool,
    routed_scaling_factor: f32,
    scoring_func: Option<String>,
    n_group: Option<usize>,
    topk_group: Option<usize>,
    moe_layer_freq: Option<usize>,

    hc_mult: Count,
    hc_sinkhorn_iters: Count,
    hc_eps: f32,
    mhc_h_res_clamp_min: Option<f32>,
    mhc_h_res_clamp_max: Option<f32>,
}

pub fn blueprint(checkpoint: &Checkpoint) -> Result<Blueprint> {
    let s: Settings = checkpoint.config()?;
    let (content, position) = (size(s.qk_nope_head_dim), size(s.qk_rope_head_dim));
    let (latent, streams) = (size(s.kv_lora_rank), size(s.hc_mult));
    let (experts, chosen) = (size(s.n_routed_experts), size(s.num_experts_per_tok));
    ensure!(s.scoring_func.is_none_or(|f| f == "sigmoid"), "only sigmoid routing is supported");
    ensure!(
        [s.n_group, s.topk_group, s.moe_layer_freq].iter().flatten().all(|&n| n == 1),
        "n_group, topk_group and moe_layer_freq other than 1 are not supported"
    );
    ensure!(
        chosen <= experts.min(MAX_CHOSEN_EXPERTS),
        "cannot route to {chosen} of {experts} experts"
    );
    ensure!((2..=MAX_STREAMS).contains(&streams), "{streams} residual streams are not supported");
    ensure!(
        [content, position, latent].iter().all(|width| width % 32 == 0),
        "attention widths that are not multiples of 32 are not supported"
    );

    let pairing =
        if s.rope_interleave.unwrap_or(true) { Pairing::Adjacent } else { Pairing::Halves };
    let rope = checkpoint.config::<RopeSettings>()?.shape(position, pairing)?;
    Ok(Blueprint {
        family: "xing4_0",
        vocabulary: size(s.vocab_size),
        hidden: size(s.hidden_size),
        layers: size(s.num_hidden_layers),
        context: size(s.max_position_embeddings),
        norm_epsilon: s.rms_norm_eps,
        attention: AttentionShape::Latent(LatentShape {
            heads: size(s.num_attention_heads),
            query_rank: size(s.q_lora_rank),
            latent,
            content,
            position,
            value: size(s.v_head_dim),
            scale: rope.score_gain / ((content + position) as f32).sqrt(),
        }),
        rope,
        dense_width: size(s.intermediate_size),
        experts: Some(ExpertShape {
            first_layer: s.first_k_dense_replace,
            count: experts,
            width: size(s.moe_intermediate_size),
            shared_width: size(s.moe_intermediate_size) * size(s.n_shared_experts),
            routing: Routing {
                chosen,
                normalize: s.norm_topk_prob,
                scale: s.routed_scaling_factor,
            },
        }),
        hyper: Some(HyperRule {
            streams,
            sinkhorn_rounds: size(s.hc_sinkhorn_iters),
            sinkhorn_epsilon: s.hc_eps,
            // GGUF has no key for the clamp.
            clamp: (s.mhc_h_res_clamp_min.unwrap_or(-30.0), s.mhc_h_res_clamp_max.unwrap_or(30.0)),
        }),
    })
}
