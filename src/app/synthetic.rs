//! Xing4.0's real shapes and published quantisation, with random weights, made in memory.
//!
//! Speed depends on shapes and formats, not on what the weights have learned. As in
//! `benches/synth_gguf.py`, the next token depends mostly on the current one, so most drafts are
//! accepted. All layers share one set of bytes here, but each gets its own copy on the device.

use std::collections::HashMap;

use fastrand::Rng;
use serde_json::json;

use crate::{
    quant::Format::{self, Bf16, F32, Iq4Nl, Q6K, Q8_0},
    weights::{Checkpoint, Tensor},
};

const VOCABULARY: usize = 131_072;
const HIDDEN: usize = 3584;
const DENSE_LAYERS: usize = 2;
/// How large the sum of all attention and feed-forward outputs is, relative to the embedding.
const BRANCH_GAIN: f32 = 0.03;

type Tensors = Vec<(String, Tensor)>;

struct Maker(Rng);

impl Maker {
    fn random(
        &mut self,
        role: &str,
        format: Format,
        shape: &[usize],
        deviation: f32,
    ) -> (String, Tensor) {
        let bytes = format.random(&mut self.0, shape.iter().product(), deviation).into();
        (role.to_owned(), Tensor { format, shape: shape.to_vec(), bytes })
    }

    /// Scaled so that its output has the same standard deviation as its input.
    fn matrix(&mut self, role: &str, format: Format, shape: &[usize]) -> (String, Tensor) {
        self.random(role, format, shape, (shape[shape.len() - 1] as f32).sqrt().recip())
    }

    fn attention(&mut self, format: Format) -> Tensors {
        vec![
            constant("attn_norm", HIDDEN, 1.0),
            self.matrix("attn_q_a", format, &[768, HIDDEN]),
            constant("attn_q_a_norm", 768, 1.0),
            self.matrix("attn_q_b", format, &[32 * 192, 768]),
            self.matrix("attn_kv_a_mqa", format, &[576, HIDDEN]),
            constant("attn_kv_a_norm", 512, 1.0),
            self.random("attn_k_b", format, &[32, 512, 128], 512f32.sqrt().recip()),
            self.matrix("attn_v_b", format, &[32, 128, 512]),
            self.matrix("attn_output", format, &[HIDDEN, 32 * 128]),
            constant("ffn_norm", HIDDEN, 1.0),
        ]
    }

    fn glu(&mut self, suffix: &str, count: usize, width: usize) -> Tensors {
        let shapes = [
            ("gate", [count, width, HIDDEN]),
            ("up", [count, width, HIDDEN]),
            ("down", [count, HIDDEN, width]),
        ];
        shapes
            .map(|(role, shape)| self.matrix(&format!("ffn_{role}{suffix}"), Iq4Nl, &shape))
            .into()
    }

    fn hyper_connection(&mut self, site: &str) -> Tensors {
        vec![
            self.matrix(&format!("hc_{site}_fn"), Bf16, &[24, 4 * HIDDEN]),
            self.random(&format!("hc_{site}_base"), F32, &[24], 0.5),
            constant(&format!("hc_{site}_scale"), 3, 0.5),
        ]
    }
}

fn constant(role: &str, len: usize, value: f32) -> (String, Tensor) {
    (
        role.to_owned(),
        Tensor { format: F32, shape: vec![len], bytes: value.to_le_bytes().repeat(len).into() },
    )
}

/// The MTP head's input weights. They pass the token's embedding through, and ignore the hidden state.
fn draft_inputs(embedding_deviation: f32) -> Tensors {
    let row_bytes = Q8_0.bytes_for(2 * HIDDEN);
    let mut identity = vec![0; HIDDEN * row_bytes];
    for (i, row) in identity.chunks_exact_mut(row_bytes).enumerate() {
        let block = &mut row[Q8_0.bytes_for(i)..];
        block[..2].copy_from_slice(&half::f16::ONE.to_le_bytes());
        block[2 + i % Q8_0.block_len()] = 1;
    }
    let fuse = Tensor { format: Q8_0, shape: vec![HIDDEN, 2 * HIDDEN], bytes: identity.into() };
    vec![
        ("nextn.eh_proj".to_owned(), fuse),
        constant("nextn.enorm", HIDDEN, embedding_deviation),
        constant("nextn.hnorm", HIDDEN, 1.0),
    ]
}

/// With an MTP head after the `layers`, and no tokenizer.
pub fn checkpoint(layers: usize) -> Checkpoint {
    let (mut make, mut tensors) = (Maker(Rng::with_seed(0)), HashMap::new());
    let mut add = |prefix: &str, parts: &[&Tensors]| {
        let named =
            |(role, tensor): &(String, Tensor)| (format!("{prefix}{role}.weight"), tensor.clone());
        tensors.extend(parts.iter().copied().flatten().map(named));
    };
    // The layers have the same weights, so their outputs are correlated, and the sum grows linearly
    // with their number.
    let embedding = layers as f32 / (4.0 * BRANCH_GAIN);
    let ends = vec![
        make.random("token_embd", Iq4Nl, &[VOCABULARY, HIDDEN], embedding),
        constant("output_norm", HIDDEN, 8.0),
        make.matrix("output", Q6K, &[VOCABULARY, HIDDEN]),
    ];
    add("", &[&ends]);
    let body = [make.attention(Bf16), make.hyper_connection("attn"), make.hyper_connection("ffn")]
        .concat();
    let (dense, experts) = (
        make.glu("", 1, 9216),
        [make.glu("_exps", 64, 1024), make.glu("_shexp", 1, 1024)].concat(),
    );
    for layer in 0..=layers {
        let (prefix, router) =
            (format!("blk.{layer}."), vec![make.matrix("ffn_gate_inp", F32, &[64, HIDDEN])]);
        if layer == layers {
            add(&prefix, &[&make.attention(Iq4Nl), &router, &experts, &draft_inputs(embedding)]);
        } else if layer < DENSE_LAYERS {
            add(&prefix, &[&body, &dense]);
        } else {
            add(&prefix, &[&body, &router, &experts]);
        }
    }
    let config = json!({
        "model_type": "xing4_0", "vocab_size": VOCABULARY, "hidden_size": HIDDEN,
        "num_hidden_layers": layers, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "rope_scaling": {"type": "yarn", "factor": 64, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1},
        "intermediate_size": 9216, "first_k_dense_replace": DENSE_LAYERS.min(layers),
        "moe_intermediate_size": 1024, "n_routed_experts": 64, "num_experts_per_tok": 4,
        "n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 2,
        "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
    });
    Checkpoint::in_memory(config, tensors)
}
