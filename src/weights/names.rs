//! Tensor names. The program asks by GGUF's names; this finds them in a Hugging Face checkpoint.

#[derive(Clone, Copy)]
pub enum TensorKind {
    Embedding,
    RoutedExperts,
    Other,
}

/// Stands for the expert's number: Hugging Face stores each apart, GGUF stacks them.
pub const EXPERT: &str = "{expert}";

const TOP_LEVEL: &[(&str, &str)] = &[
    ("token_embd.weight", "model.embed_tokens.weight"),
    ("output_norm.weight", "model.norm.weight"),
    ("output.weight", "lm_head.weight"),
];

/// The GGUF name follows `blk.N.`, and the Hugging Face name follows `model.layers.N.`.
const IN_LAYER: &[(&str, &str)] = &[
    ("attn_norm.weight", "input_layernorm.weight"),
    ("attn_q.weight", "self_attn.q_proj.weight"),
    ("attn_k.weight", "self_attn.k_proj.weight"),
    ("attn_v.weight", "self_attn.v_proj.weight"),
    ("attn_q.bias", "self_attn.q_proj.bias"),
    ("attn_k.bias", "self_attn.k_proj.bias"),
    ("attn_v.bias", "self_attn.v_proj.bias"),
    ("attn_q_norm.weight", "self_attn.q_norm.weight"),
    ("attn_k_norm.weight", "self_attn.k_norm.weight"),
    ("attn_q_a.weight", "self_attn.q_a_proj.weight"),
    ("attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight"),
    ("attn_q_b.weight", "self_attn.q_b_proj.weight"),
    ("attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight"),
    ("attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight"),
    ("attn_kv_b.weight", "self_attn.kv_b_proj.weight"),
    ("attn_output.weight", "self_attn.o_proj.weight"),
    ("ffn_norm.weight", "post_attention_layernorm.weight"),
    ("ffn_gate.weight", "mlp.gate_proj.weight"),
    ("ffn_up.weight", "mlp.up_proj.weight"),
    ("ffn_down.weight", "mlp.down_proj.weight"),
    ("ffn_gate_inp.weight", "mlp.gate.weight"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_gate_exps.weight", "mlp.experts.{expert}.gate_proj.weight"),
    ("ffn_up_exps.weight", "mlp.experts.{expert}.up_proj.weight"),
    ("ffn_down_exps.weight", "mlp.experts.{expert}.down_proj.weight"),
    ("ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight"),
    ("ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight"),
    ("ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight"),
    ("nextn.enorm.weight", "enorm.weight"),
    ("nextn.hnorm.weight", "hnorm.weight"),
    ("nextn.eh_proj.weight", "eh_proj.weight"),
    ("nextn.embed_tokens.weight", "embed_tokens.weight"),
    ("nextn.shared_head_head.weight", "shared_head.head.weight"),
    ("nextn.shared_head_norm.weight", "shared_head.norm.weight"),
];

/// `own` are the family's pairs of names, which take precedence.
pub fn hugging_face(gguf_name: &str, own: &[(&str, &str)]) -> Option<String> {
    let find = |usual: &[(&str, &str)], name: &str| {
        own.iter()
            .chain(usual)
            .find(|(gguf, _)| *gguf == name)
            .map(|(_, theirs)| theirs.to_string())
    };
    let Some(in_layer) = gguf_name.strip_prefix("blk.") else { return find(TOP_LEVEL, gguf_name) };
    let (layer, name) = in_layer.split_once('.')?;
    Some(format!("model.layers.{layer}.{}", find(IN_LAYER, name)?))
}

/// The layer that a tensor belongs to, by its GGUF or its Hugging Face name.
pub fn layer_of(name: &str) -> Option<usize> {
    let in_layer = name.strip_prefix("blk.").or(name.strip_prefix("model.layers."))?;
    in_layer.split_once('.')?.0.parse().ok()
}

/// By the GGUF or the Hugging Face name.
pub fn kind_of(name: &str) -> TensorKind {
    if name.contains("token_embd") || name.contains("embed_tokens") {
        TensorKind::Embedding
    } else if name.contains("_exps.") || name.contains(".experts.") {
        TensorKind::RoutedExperts
    } else {
        TensorKind::Other
    }
}
