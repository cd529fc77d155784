//! How one model family's files differ from the usual.
//!
//! The readers here know what most models share. The rest is handed to them by `model/families`.

use serde_json::Value;

use super::vocabulary::Piece;

/// Finds the dialect for a GGUF's `general.architecture`, or for `config.json`'s `model_type`.
pub type FindDialect = fn(&str) -> &'static Dialect;

pub struct Dialect {
    /// Pairs of a tensor's GGUF name and its Hugging Face name, both without a layer's prefix. They
    /// take precedence over the usual pairs in `names.rs`.
    pub tensor_names: &'static [(&'static str, &'static str)],
    /// Brings the name of a tensor in a folder to the form that `tensor_names` has.
    pub rename_folder_tensor: fn(&str) -> String,
    /// For a `model_type`, the object of values that Transformers assumes for keys which
    /// `config.json` lacks. Sizes belong here too, since old folders leave out whatever equals its default.
    pub config_defaults: fn(&str) -> Value,
    /// Whether a folder may hold a vision tower too, with the text model's settings in `text_config`.
    pub is_multimodal: bool,
    /// Pairs of a GGUF key, without the architecture's prefix, and its name in `config.json`.
    pub gguf_keys: &'static [(&'static str, &'static str)],
    /// GGUF keys that hold a real list, and not one value for each layer. `config.json` has the same names.
    pub gguf_lists: &'static [&'static str],
    /// Whether RoPE pairs adjacent values in a GGUF. llama.cpp's converter usually reorders the rows
    /// of the query and key matrices to make that so.
    pub gguf_rope_interleave: bool,
    /// Corrects the types that a GGUF gives to the vocabulary's pieces.
    pub retype_gguf_pieces: fn(&mut [Piece]),
    /// Whether a GGUF's tokens such as `</s>` end a generation because of their text, even if no
    /// metadata key names them.
    pub gguf_ends_by_name: bool,
    /// Whether a prompt starts with BOS, if a GGUF's SentencePiece vocabulary does not say.
    pub gguf_adds_bos: bool,
}

impl Dialect {
    pub const USUAL: Self = Self {
        tensor_names: &[],
        rename_folder_tensor: str::to_owned,
        config_defaults: |_| Value::Null,
        is_multimodal: false,
        gguf_keys: &[],
        gguf_lists: &[],
        gguf_rope_interleave: true,
        retype_gguf_pieces: |_| (),
        gguf_ends_by_name: true,
        gguf_adds_bos: true,
    };
}
