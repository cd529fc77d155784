//! The settings and file names of BERT, and of RoBERTa, which differs only in where positions start.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    model::setting::{Count, Width, size},
    weights::{Checkpoint, Dialect},
};

pub const ARCHITECTURES: [&str; 3] = ["bert", "roberta", "xlm-roberta"];

pub const DIALECT: Dialect = Dialect {
    tensor_names: TENSOR_NAMES,
    rename_folder_tensor,
    config_defaults,
    gguf_keys: &[("attention.layer_norm_epsilon", "layer_norm_eps")],
    gguf_ends_by_name: false,
    ..Dialect::USUAL
};

const TENSOR_NAMES: &[(&str, &str)] = &[
    ("token_embd.weight", "embeddings.word_embeddings.weight"),
    ("position_embd.weight", "embeddings.position_embeddings.weight"),
    ("token_types.weight", "embeddings.token_type_embeddings.weight"),
    ("token_embd_norm.weight", "embeddings.LayerNorm.weight"),
    ("token_embd_norm.bias", "embeddings.LayerNorm.bias"),
    ("attn_q.weight", "attention.self.query.weight"),
    ("attn_q.bias", "attention.self.query.bias"),
    ("attn_k.weight", "attention.self.key.weight"),
    ("attn_k.bias", "attention.self.key.bias"),
    ("attn_v.weight", "attention.self.value.weight"),
    ("attn_v.bias", "attention.self.value.bias"),
    ("attn_output.weight", "attention.output.dense.weight"),
    ("attn_output.bias", "attention.output.dense.bias"),
    ("attn_output_norm.weight", "attention.output.LayerNorm.weight"),
    ("attn_output_norm.bias", "attention.output.LayerNorm.bias"),
    ("ffn_up.weight", "intermediate.dense.weight"),
    ("ffn_up.bias", "intermediate.dense.bias"),
    ("ffn_down.weight", "output.dense.weight"),
    ("ffn_down.bias", "output.dense.bias"),
    ("layer_output_norm.weight", "output.LayerNorm.weight"),
    ("layer_output_norm.bias", "output.LayerNorm.bias"),
    ("cls.weight", "pooler.dense.weight"),
    ("cls.bias", "pooler.dense.bias"),
    ("cls.output.weight", "classifier.weight"),
    ("cls.output.bias", "classifier.bias"),
];

/// The names depend on the model's class and age. RoBERTa's classifier has BERT's pooler as its first layer.
fn rename_folder_tensor(name: &str) -> String {
    let name = name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name);
    name.replace("encoder.layer.", "model.layers.")
        .replace("Norm.gamma", "Norm.weight")
        .replace("Norm.beta", "Norm.bias")
        .replace("classifier.dense", "pooler.dense")
        .replace("classifier.out_proj", "classifier")
}

fn config_defaults(model_type: &str) -> Value {
    json!({"layer_norm_eps": 1e-12, "pad_token_id": usize::from(model_type != "bert")})
}

#[derive(Deserialize)]
struct Settings {
    model_type: String,
    vocab_size: Width,
    hidden_size: Count,
    intermediate_size: Width,
    num_hidden_layers: Count,
    num_attention_heads: Count,
    max_position_embeddings: Count,
    layer_norm_eps: f32,
    pad_token_id: Option<u16>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    #[serde(default)]
    is_decoder: bool,
    #[serde(default)]
    is_causal: bool,
    /// Only a folder has it.
    architectures: Option<Vec<String>>,
    /// These two name the function that sentence-transformers applies to a reranker's score.
    sbert_ce_default_activation_function: Option<String>,
    #[serde(default)]
    sentence_transformers: Value,
}

#[derive(Clone, Copy)]
pub struct EncoderConfig {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    /// The most tokens in one input.
    pub context: usize,
    /// The row of the position embedding for an input's first token.
    pub first_position: usize,
    pub norm_epsilon: f32,
    pub has_classifier: bool,
    /// Whether a reranker's score is its logit's sigmoid, and not the logit.
    pub has_sigmoid: bool,
}

impl EncoderConfig {
    /// `None` if the checkpoint is no encoder.
    pub fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Kind {
            model_type: String,
        }
        if !ARCHITECTURES.contains(&&*checkpoint.config::<Kind>()?.model_type) {
            return Ok(None);
        }
        let s: Settings = checkpoint.config()?;
        for (key, value, known) in [
            ("hidden_act", &s.hidden_act, "gelu"),
            ("position_embedding_type", &s.position_embedding_type, "absolute"),
        ] {
            let value = value.as_deref().unwrap_or(known);
            ensure!(value == known, "{key} = {value:.80} is not supported");
        }
        ensure!(!s.is_decoder && !s.is_causal, "a BERT with causal attention is not supported");
        let (hidden, heads) = (size(s.hidden_size), size(s.num_attention_heads));
        ensure!(hidden.is_multiple_of(heads), "{heads} heads cannot share a width of {hidden}");
        let after_padding = usize::from(s.pad_token_id.unwrap_or(1)) + 1;
        let first_position = if s.model_type == "bert" { 0 } else { after_padding };
        let positions = size(s.max_position_embeddings);
        ensure!(positions > first_position, "max_position_embeddings leaves no position");
        let activation = s.sentence_transformers["activation_fn"].as_str();
        let activation = activation.or(s.sbert_ce_default_activation_function.as_deref());
        let has_sigmoid = match activation.and_then(|path| path.rsplit('.').next()) {
            // That is sentence-transformers' default for a folder, and llama-server's for a GGUF.
            None => s.architectures.is_some(),
            Some("Sigmoid") => true,
            Some("Identity") => false,
            Some(other) => anyhow::bail!("the score's activation {other:.80} is not supported"),
        };
        Ok(Some(Self {
            vocabulary: size(s.vocab_size),
            hidden,
            intermediate: size(s.intermediate_size),
            layers: size(s.num_hidden_layers),
            heads,
            context: positions - first_position,
            first_position,
            norm_epsilon: s.layer_norm_eps,
            // Older converters write BERT's classifier under the pooler's name.
            has_classifier: checkpoint.has("cls.output.weight")
                || checkpoint.rows("cls.weight") == Some(1),
            has_sigmoid,
        }))
    }
}
