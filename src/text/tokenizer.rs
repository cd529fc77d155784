//! The model's tokenizer, and a table of the bytes that each token stands for.

use std::{collections::HashMap, sync::OnceLock};

use aho_corasick::AhoCorasick;
use anyhow::{Context, Error, Result, ensure};
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::{
    calls,
    pipeline::{self, SPACE_MARK},
    quoting::{MARK, without_marks},
};
use crate::{
    token::TokenId,
    weights::vocabulary::{Piece, PieceKind, TextAssets, Vocabulary},
};

#[derive(Clone, Copy)]
pub struct Encoding {
    /// Begin as the model expects a raw prompt to, usually with BOS.
    pub add_special: bool,
    /// Read a special token that is spelled out as that token, rather than as text.
    pub parse_special: bool,
    /// The text was rendered from a quoted conversation.
    pub is_quoted: bool,
}

impl Encoding {
    /// For text that already has its special tokens.
    pub const VERBATIM: Self = Self { add_special: false, parse_special: true, is_quoted: false };
    pub const RAW_PROMPT: Self = Self { add_special: true, ..Self::VERBATIM };
}

pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    /// The same, but blind to special tokens. Made when first needed.
    plain_pipeline: OnceLock<tokenizers::Tokenizer>,
    /// By id, for the model's whole vocabulary.
    table: Vec<(Box<[u8]>, PieceKind)>,
    /// Put before a raw prompt, unless the pipeline does that itself.
    prefix: Option<TokenId>,
    end_tokens: Vec<TokenId>,
    control_spellings: AhoCorasick,
    newline: Option<TokenId>,
    dummy_prefix: bool,
}

impl Tokenizer {
    pub fn new(assets: &TextAssets, vocabulary: usize) -> Result<Self> {
        let (pipeline, mut table) = match &assets.vocabulary {
            Vocabulary::Json(json) => from_json(json, vocabulary).context("tokenizer.json")?,
            Vocabulary::SentencePiece { pieces, dummy_prefix } => {
                (pipeline::sentencepiece(pieces, *dummy_prefix)?, byte_table(pieces, false))
            }
            Vocabulary::ByteLevel { pieces, merges, pre_tokenizer } => {
                (pipeline::byte_level(pieces, merges, pre_tokenizer)?, byte_table(pieces, true))
            }
        };
        ensure!(
            table.iter().skip(vocabulary).all(|(_, kind)| *kind != PieceKind::Normal),
            "the tokenizer has {} tokens, but the model only {vocabulary}",
            table.len()
        );
        table.resize(vocabulary, (Box::default(), PieceKind::Control));

        let id_of = |text: &Option<String>| pipeline.token_to_id(text.as_ref()?).map(TokenId);
        let adds_bos =
            assets.add_bos && pipeline.encode_fast("", true).map_err(Error::from_boxed)?.is_empty();
        // Some files call these special, but they are read as part of a call's text.
        for id in calls::inner_tags().filter_map(|tag| pipeline.token_to_id(tag)) {
            if let Some((_, kind @ PieceKind::Special)) = table.get_mut(id as usize) {
                *kind = PieceKind::UserDefined;
            }
        }
        let added = pipeline.get_added_tokens_decoder();
        let controls =
            added.values().filter(|token| token.special || looks_like_tag(&token.content));

        let mut tokenizer = Self {
            control_spellings: AhoCorasick::new(controls.map(|token| &token.content))?,
            newline: None,
            prefix: id_of(&assets.bos_token).filter(|_| adds_bos),
            end_tokens: assets.end_tokens.iter().copied().chain(id_of(&assets.eos_token)).collect(),
            plain_pipeline: OnceLock::new(),
            dummy_prefix: false,
            pipeline,
            table,
        };
        let probe = tokenizer.encode("a", Encoding::VERBATIM)?;
        tokenizer.dummy_prefix =
            probe.first().is_some_and(|&first| tokenizer.bytes(first).starts_with(b" "));
        let newline = tokenizer.encode("\n", Encoding::VERBATIM)?.pop();
        tokenizer.newline = newline.filter(|&last| tokenizer.bytes(last) == b"\n");
        Ok(tokenizer)
    }

    pub fn encode(&self, text: &str, how: Encoding) -> Result<Vec<TokenId>> {
        let blind = || {
            let mut pipeline = self.pipeline.clone();
            pipeline.set_encode_special_tokens(true);
            pipeline
        };
        let pipeline =
            if how.parse_special { &self.pipeline } else { self.plain_pipeline.get_or_init(blind) };
        let encoded = if how.is_quoted {
            encode_quoted(pipeline, text, how.add_special)
        } else {
            pipeline.encode_fast(text, how.add_special)
        };
        let encoded = encoded.map_err(Error::from_boxed)?;
        let prefix = self.prefix.filter(|_| how.add_special);
        Ok(prefix.into_iter().chain(encoded.get_ids().iter().copied().map(TokenId)).collect())
    }

    /// Whether text gains a space in front when it is encoded.
    pub fn adds_space(&self) -> bool {
        self.dummy_prefix
    }

    pub fn vocabulary(&self) -> usize {
        self.table.len()
    }

    /// The token that is spelled exactly so.
    pub fn find(&self, piece: &str) -> Option<TokenId> {
        self.pipeline.token_to_id(piece).map(TokenId)
    }

    /// The token for a tag, unless the vocabulary has to spell it.
    pub(super) fn tag(&self, tag: &str) -> Option<TokenId> {
        let is_whole = |&token: &TokenId| {
            matches!(self.kind(token), PieceKind::Special | PieceKind::UserDefined)
        };
        self.find(tag).filter(is_whole)
    }

    pub(super) fn tags(&self, [open, close]: [&str; 2]) -> Option<[TokenId; 2]> {
        Some([self.tag(open)?, self.tag(close)?])
    }

    /// Finds the tokens that give a conversation its structure.
    pub(super) fn control_spellings(&self) -> &AhoCorasick {
        &self.control_spellings
    }

    pub(super) fn newline(&self) -> Option<TokenId> {
        self.newline
    }

    /// Tokens that end a generation.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// Empty for an id outside the vocabulary.
    pub fn bytes(&self, token: TokenId) -> &[u8] {
        self.table.get(token.index()).map_or(&[], |(bytes, _)| bytes)
    }

    pub(super) fn kind(&self, token: TokenId) -> PieceKind {
        self.table.get(token.index()).map_or(PieceKind::Control, |(_, kind)| *kind)
    }
}

/// Some vocabularies do not call their role markers special.
fn looks_like_tag(piece: &str) -> bool {
    piece.starts_with('<') && piece.ends_with('>')
}

/// The pipeline's own steps, with the marks taken out once the control tokens have been found.
fn encode_quoted(
    pipeline: &tokenizers::Tokenizer,
    text: &str,
    add_special: bool,
) -> tokenizers::Result<tokenizers::Encoding> {
    let mut parts =
        pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text);
    parts.normalize(|part| {
        if part.get().contains(MARK) {
            part.filter(without_marks());
        }
        Ok(())
    })?;
    if let Some(pre_tokenizer) = pipeline.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut parts)?;
    }
    parts.tokenize(|part| pipeline.get_model().tokenize(part.get()))?;
    pipeline.post_process(parts.into_encoding(None, 0, OffsetType::None)?, None, add_special)
}

type ByteTable = Vec<(Box<[u8]>, PieceKind)>;

fn from_json(json: &str, vocabulary: usize) -> Result<(tokenizers::Tokenizer, ByteTable)> {
    let mut pipeline = tokenizers::Tokenizer::from_bytes(json).map_err(Error::from_boxed)?;
    pipeline.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    let mut model = pipeline.get_model().clone();
    model.resize_cache(pipeline::CACHED_WORDS);
    pipeline.with_model(model);
    let is_byte_level = serde_json::to_string(&pipeline.get_decoder())?.contains("\"ByteLevel\"");
    let added = pipeline.get_added_tokens_decoder();
    let piece = |id: u32| {
        let text = pipeline.id_to_token(id).unwrap_or_default();
        let kind = match added.get(&id) {
            Some(token) if token.special => PieceKind::Special,
            Some(_) => PieceKind::UserDefined,
            None if text.is_empty() => PieceKind::Control,
            None if !is_byte_level && byte_value(&text).is_some() => PieceKind::Byte,
            None => PieceKind::Normal,
        };
        Piece { text, score: 0.0, kind }
    };
    let pieces: Vec<Piece> =
        (0..pipeline.get_vocab_size(true).max(vocabulary) as u32).map(piece).collect();
    let table = byte_table(&pieces, is_byte_level);
    Ok((pipeline, table))
}

fn byte_value(piece: &str) -> Option<u8> {
    u8::from_str_radix(piece.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

fn byte_table(pieces: &[Piece], is_byte_level: bool) -> ByteTable {
    // Byte-level vocabularies spell visible bytes as themselves, and the rest from U+0100 on.
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    let visible = (0..=255).filter(is_visible).map(|byte| (char::from(byte), byte));
    let spelled: HashMap<char, u8> =
        ('\u{100}'..).zip((0..=255).filter(|byte| !is_visible(byte))).chain(visible).collect();

    let bytes = |Piece { text, kind, .. }: &Piece| match kind {
        PieceKind::Control => Vec::new(),
        PieceKind::Unknown => " ⁇ ".into(),
        PieceKind::Byte => Vec::from_iter(byte_value(text)),
        PieceKind::Normal if is_byte_level => {
            text.chars().filter_map(|c| spelled.get(&c).copied()).collect()
        }
        PieceKind::Normal | PieceKind::UserDefined if !is_byte_level => {
            text.replace(SPACE_MARK, " ").into()
        }
        _ => text.clone().into(),
    };
    pieces.iter().map(|piece| (bytes(piece).into(), piece.kind)).collect()
}
