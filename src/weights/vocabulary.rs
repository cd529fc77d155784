//! What a checkpoint says about text: its vocabulary, marker tokens and chat template.

use anyhow::{Result, ensure};
use prost::Message;

use crate::token::TokenId;

pub struct TextAssets {
    pub vocabulary: Vocabulary,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    /// Whether a raw prompt starts with the BOS token. A `tokenizer.json` may also add it by itself.
    pub add_bos: bool,
    /// Tokens besides `eos_token` that end a generation.
    pub end_tokens: Vec<TokenId>,
    pub chat_template: Option<String>,
}

pub enum Vocabulary {
    /// The text of a `tokenizer.json`.
    Json(String),
    SentencePiece {
        pieces: Vec<Piece>,
        dummy_prefix: bool,
    },
    ByteLevel {
        pieces: Vec<Piece>,
        merges: Vec<String>,
        pre_tokenizer: String,
    },
}

#[derive(Clone)]
pub struct Piece {
    pub text: String,
    pub score: f32,
    pub kind: PieceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceKind {
    Normal,
    Unknown,
    /// Never made from text, and decodes to nothing.
    Control,
    /// Cuts the text wherever it is spelled out.
    Special,
    /// Ordinary text that is matched whole and never merged.
    UserDefined,
    /// `<0x41>`: one byte of a character that has no piece.
    Byte,
}

impl PieceKind {
    /// SentencePiece's numbering, which GGUF shares.
    pub fn from_code(code: i32) -> Self {
        match code {
            1 => Self::Normal,
            2 => Self::Unknown,
            4 => Self::UserDefined,
            6 => Self::Byte,
            _ => Self::Control,
        }
    }
}

/// Restores the kinds that Xing4.0's own tokenizer uses. Its GGUFs type the special tokens like the
/// control pieces, and the user-defined pieces (which precede the bytes) like normal ones.
pub fn mark_xing4_0_pieces(pieces: &mut [Piece]) {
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

/// Reads a `tokenizer.model`: its pieces, and whether text gets a space in front.
pub fn read_sentencepiece(bytes: &[u8]) -> Result<(Vec<Piece>, bool)> {
    const BPE: i32 = 2;
    let model = ModelProto::decode(bytes)?;
    let normalizer = model.normalizer.unwrap_or_default();
    ensure!(
        model.trainer.is_some_and(|trainer| trainer.model_type == BPE),
        "only SentencePiece models of type BPE are supported"
    );
    ensure!(
        normalizer.character_map.is_empty() && normalizer.remove_extra_spaces == Some(false),
        "SentencePiece models that normalise text are not supported"
    );
    let piece = |proto: PieceProto| {
        let kind = proto.kind.map_or(PieceKind::Normal, PieceKind::from_code);
        Piece { text: proto.text, score: proto.score, kind }
    };
    Ok((model.pieces.into_iter().map(piece).collect(), normalizer.dummy_prefix.unwrap_or(true)))
}

#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<PieceProto>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<TrainerProto>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<NormalizerProto>,
}

#[derive(Message)]
struct PieceProto {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

#[derive(Message)]
struct TrainerProto {
    #[prost(int32, tag = "3")]
    model_type: i32,
}

#[derive(Message)]
struct NormalizerProto {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    remove_extra_spaces: Option<bool>,
}
