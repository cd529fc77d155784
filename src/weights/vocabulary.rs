//! What a checkpoint says about text: its vocabulary, marker tokens and chat template.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use prost::Message;

use crate::token::TokenId;

pub struct TextAssets {
    pub vocabulary: Vocabulary,
    /// Under the names that a template knows them by, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub added_tokens: Vec<AddedToken>,
    /// Whether a raw prompt starts with the BOS token. A `tokenizer.json` may also add it by itself.
    pub add_bos: bool,
    /// Whether a chat prompt starts with BOS, even if its template writes none.
    pub add_bos_to_chats: bool,
    /// Whether a raw prompt ends with the EOS token.
    pub add_eos: bool,
    /// Tokens besides `eos_token` that end a generation.
    pub end_tokens: Vec<TokenId>,
    /// Tokens that are never sampled.
    pub banned_tokens: Vec<TokenId>,
    pub stop_strings: Vec<String>,
    pub chat_template: Option<String>,
    /// Takes the place of `chat_template` in a conversation with tools.
    pub tool_template: Option<String>,
}

impl TextAssets {
    pub fn new(vocabulary: Vocabulary) -> Self {
        Self {
            vocabulary,
            special_tokens: BTreeMap::new(),
            added_tokens: Vec::new(),
            add_bos: false,
            add_bos_to_chats: false,
            add_eos: false,
            end_tokens: Vec::new(),
            banned_tokens: Vec::new(),
            stop_strings: Vec::new(),
            chat_template: None,
            tool_template: None,
        }
    }
}

/// Text that a folder's settings say to match whole, before the vocabulary sees it.
pub struct AddedToken {
    pub id: Option<usize>,
    pub text: String,
    pub is_special: bool,
    /// Whether it swallows the white space before it, and after it.
    pub strips: [bool; 2],
    pub is_single_word: bool,
}

/// Where SentencePiece puts a space in front of text.
#[derive(Clone, Copy, PartialEq)]
pub enum SpacePrefix {
    Never,
    /// At the start and after each added token, as SentencePiece itself does.
    Always,
    /// Like `Always`, but only where there is no space yet.
    WhereMissing,
    /// Only at the very start of the text, and only if it has no space there.
    AtStart,
}

pub enum Vocabulary {
    /// The text of a `tokenizer.json`.
    Json(String),
    SentencePiece {
        pieces: Vec<Piece>,
        space_prefix: SpacePrefix,
    },
    ByteLevel {
        pieces: Vec<Piece>,
        merges: Vec<String>,
        pre_tokenizer: String,
        /// Whether text is first normalised to Unicode NFC.
        is_nfc: bool,
    },
    /// BERT's. The pieces are spelled as in a GGUF: see `Piece::of_word_piece`.
    WordPiece {
        pieces: Vec<Piece>,
        lowercases: bool,
        /// By default, as `lowercases`.
        strips_accents: Option<bool>,
    },
}

#[derive(Clone)]
pub struct Piece {
    pub text: String,
    pub score: f32,
    pub kind: PieceKind,
}

impl Piece {
    /// WordPiece puts `##` before a piece that continues a word. A GGUF marks those that start one
    /// instead, as SentencePiece does.
    pub fn of_word_piece(text: &str) -> Self {
        let (text, kind) = match text.strip_prefix("##").filter(|rest| !rest.is_empty()) {
            Some(rest) => (rest.to_owned(), PieceKind::Normal),
            None if ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].contains(&text) => {
                (text.to_owned(), PieceKind::Special)
            }
            None => (format!("▁{text}"), PieceKind::Normal),
        };
        Self { text, score: 0.0, kind }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceKind {
    Normal,
    Unknown,
    /// Never made from text, and decodes to nothing.
    Control,
    /// Matched wherever the text spells it out, before the rest is tokenised.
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

/// The byte that a piece such as `<0x41>` stands for.
pub fn byte_value(piece: &str) -> Option<u8> {
    u8::from_str_radix(piece.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// A `tokenizer.model`.
pub struct SentencePieceModel {
    pub pieces: Vec<Piece>,
    pub adds_space: bool,
    /// Such as `("bos_token", "<s>")`.
    pub named_pieces: Vec<(&'static str, String)>,
}

pub fn read_sentencepiece(bytes: &[u8]) -> Result<SentencePieceModel> {
    const BPE: i32 = 2;
    let model = ModelProto::decode(bytes)?;
    let normalizer = model.normalizer.unwrap_or_default();
    let trainer = model.trainer.unwrap_or_default();
    ensure!(trainer.model_type == BPE, "only SentencePiece models of type BPE are supported");
    ensure!(
        normalizer.character_map.is_empty() && normalizer.remove_extra_spaces == Some(false),
        "SentencePiece models that normalise text are not supported"
    );
    let piece = |proto: PieceProto| {
        let kind = proto.kind.map_or(PieceKind::Normal, PieceKind::from_code);
        Piece { text: proto.text, score: proto.score, kind }
    };
    let pieces = Vec::from_iter(model.pieces.into_iter().map(piece));
    let named =
        |(name, id): (_, i32)| Some((name, pieces.get(usize::try_from(id).ok()?)?.text.clone()));
    let ids = [
        ("unk_token", trainer.unk_id()),
        ("bos_token", trainer.bos_id()),
        ("eos_token", trainer.eos_id()),
    ];
    let named_pieces = ids.into_iter().filter_map(named).collect();
    Ok(SentencePieceModel {
        pieces,
        adds_space: normalizer.dummy_prefix.unwrap_or(true),
        named_pieces,
    })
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
    #[prost(int32, optional, tag = "40", default = "0")]
    unk_id: Option<i32>,
    #[prost(int32, optional, tag = "41", default = "1")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42", default = "2")]
    eos_id: Option<i32>,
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
