//! A GGUF's vocabulary, special tokens and chat templates, with llama.cpp's defaults.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::metadata::Metadata;
use crate::{
    token::TokenId,
    weights::vocabulary::{Piece, PieceKind, SpacePrefix, TextAssets, Vocabulary, byte_value},
};

/// For each token: its name in `tokenizer.ggml.*_token_id`, its name in a chat template, and the id that a
/// SentencePiece vocabulary gives it by default.
const NAMED_TOKENS: [(&str, &str, Option<usize>); 16] = [
    ("bos", "bos_token", Some(1)),
    ("eos", "eos_token", Some(2)),
    ("unknown", "unk_token", Some(0)),
    ("padding", "pad_token", None),
    ("seperator", "sep_token", None),
    ("cls", "cls_token", None),
    ("mask", "mask_token", None),
    // The markers for infill. Older files have the first three under other keys.
    ("prefix", "fim_pre", None),
    ("suffix", "fim_suf", None),
    ("middle", "fim_mid", None),
    ("fim_pre", "fim_pre", None),
    ("fim_suf", "fim_suf", None),
    ("fim_mid", "fim_mid", None),
    ("fim_pad", "fim_pad", None),
    ("fim_rep", "fim_rep", None),
    ("fim_sep", "fim_sep", None),
];

/// Tokens that end a generation besides EOS, as in `tokenizer.ggml.*_token_id`.
const END_ROLES: [&str; 5] = ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// A GGUF has room for few end-of-generation ids, so the usual ones are also known by name.
const END_NAMES: &[&str] = &[
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<eos>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|im_end|>",
    "<|message_end|>",
    "<|repo_name|>",
    "<｜end▁of▁sentence｜>",
];
/// GLM has no token to end a turn, and stops where the next would begin.
const GLM_ROLES: &[&str] = &["<|user|>", "<|observation|>"];

/// Prefixes by which special tokens are recognised, if a GGUF gives no token types.
const SPECIAL_STARTS: [&str; 7] = ["<|", "<｜", "<_", "<think>", "</think>", "<tool_", "</tool_"];

impl Metadata {
    pub fn text(&self) -> Result<TextAssets> {
        let is_sentencepiece = match self.required::<String>("tokenizer.ggml.model")?.as_str() {
            "llama" => true,
            "gpt2" => false,
            "bert" => return self.word_pieces(),
            other => bail!("tokenizer model {other:?} is not supported"),
        };
        let is_nfc: Option<bool> = self.optional("tokenizer.ggml.normalizer.nfc")?;
        ensure!(
            !is_sentencepiece || is_nfc != Some(true),
            "key tokenizer.ggml.normalizer.nfc is not supported with SentencePiece"
        );
        for step in ["lowercase", "strip_accents"] {
            let key = format!("tokenizer.ggml.normalizer.{step}");
            ensure!(self.optional(&key)? != Some(true), "key {key} is not supported");
        }
        let mut pieces = self.pieces(is_sentencepiece)?;
        let count = pieces.len();
        let id = |role: &str| -> Result<Option<usize>> {
            Ok(self.optional(&format!("tokenizer.ggml.{role}_token_id"))?.filter(|&id| id < count))
        };
        let mut special_tokens = BTreeMap::new();
        for (role, name, usual) in NAMED_TOKENS {
            let Some(piece) =
                id(role)?.or(usual.filter(|_| is_sentencepiece)).and_then(|id| pieces.get_mut(id))
            else {
                continue;
            };
            special_tokens.insert(name.to_owned(), piece.text.clone());
            if !self.has("tokenizer.ggml.token_type") {
                piece.kind = if role == "unknown" && is_sentencepiece {
                    PieceKind::Unknown
                } else {
                    PieceKind::Special
                };
            }
        }
        // llama-server gives a template these two even where the vocabulary lacks them.
        for name in ["bos_token", "eos_token"] {
            special_tokens.entry(name.to_owned()).or_default();
        }

        let pre_tokenizer: Option<String> = self.optional("tokenizer.ggml.pre")?;
        let mut ends = Vec::new();
        for role in END_ROLES {
            ends.extend(id(role)?);
        }
        (self.dialect.retype_gguf_pieces)(&mut pieces);
        if self.dialect.gguf_ends_by_name {
            let roles = if pre_tokenizer.as_deref() == Some("glm4") { GLM_ROLES } else { &[] };
            for (id, piece) in pieces.iter_mut().enumerate() {
                // Some vocabularies have `</s>` as an ordinary piece of HTML.
                let is_markup = piece.kind != PieceKind::Normal || piece.text.contains('|');
                if is_markup && END_NAMES.iter().chain(roles).any(|name| *name == piece.text) {
                    piece.kind = PieceKind::Special;
                    ends.push(id);
                }
            }
        }

        let (vocabulary, adds_bos_by_default) = if is_sentencepiece {
            let adds_space = self.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
            let space_prefix = if adds_space { SpacePrefix::Always } else { SpacePrefix::Never };
            (Vocabulary::SentencePiece { pieces, space_prefix }, self.dialect.gguf_adds_bos)
        } else {
            let merges = self.required("tokenizer.ggml.merges")?;
            let pre_tokenizer: String = self.required("tokenizer.ggml.pre")?;
            let adds_bos = pre_tokenizer.starts_with("llama")
                || ["openpangu", "tekken"].contains(&&*pre_tokenizer);
            // Most of Qwen's files are older than the key.
            let is_nfc = is_nfc.unwrap_or(pre_tokenizer.contains("qwen"));
            (Vocabulary::ByteLevel { pieces, merges, pre_tokenizer, is_nfc }, adds_bos)
        };
        let add_bos = self.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos_by_default);
        let template =
            |key| anyhow::Ok(self.optional(key)?.filter(|source: &String| !source.is_empty()));
        let tool_template = template("tokenizer.chat_template.tool_use")?;
        let banned: Vec<i64> = self.optional("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
        Ok(TextAssets {
            special_tokens,
            add_bos,
            add_bos_to_chats: add_bos,
            add_eos: self.optional("tokenizer.ggml.add_eos_token")?.unwrap_or(false),
            end_tokens: ends.into_iter().map(|id| TokenId(id as u32)).collect(),
            banned_tokens: banned
                .into_iter()
                .filter_map(|id| id.try_into().ok().map(TokenId))
                .collect(),
            chat_template: template("tokenizer.chat_template")?.or(tool_template.clone()),
            tool_template,
            ..TextAssets::new(vocabulary)
        })
    }

    fn word_pieces(&self) -> Result<TextAssets> {
        let step = |name| self.optional(&format!("tokenizer.ggml.normalizer.{name}"));
        let (lowercases, strips_accents) =
            (step("lowercase")?.unwrap_or(true), step("strip_accents")?);
        let pieces = self.pieces(false)?;
        Ok(TextAssets::new(Vocabulary::WordPiece { pieces, lowercases, strips_accents }))
    }

    fn pieces(&self, is_sentencepiece: bool) -> Result<Vec<Piece>> {
        let texts: Vec<String> = self.required("tokenizer.ggml.tokens")?;
        let by_spelling = |text: &String| match text {
            _ if is_sentencepiece && byte_value(text).is_some() => PieceKind::Byte,
            _ if text.ends_with('>')
                && SPECIAL_STARTS.iter().any(|start| text.starts_with(start)) =>
            {
                PieceKind::Special
            }
            _ => PieceKind::Normal,
        };
        // GGUF has one type for control and special tokens; in most vocabularies all are special.
        let by_code =
            |code| if code == 3 { PieceKind::Special } else { PieceKind::from_code(code) };
        let kinds: Vec<PieceKind> = match self.optional::<Vec<i32>>("tokenizer.ggml.token_type")? {
            Some(codes) => codes.into_iter().map(by_code).collect(),
            None => texts.iter().map(by_spelling).collect(),
        };
        let scores = self.optional("tokenizer.ggml.scores")?;
        let scores: Vec<f32> = scores.unwrap_or_else(|| vec![0.0; texts.len()]);
        ensure!(
            kinds.len() >= texts.len() && scores.len() >= texts.len(),
            "the vocabulary has more tokens than types or scores"
        );
        let pieces = texts.into_iter().zip(kinds).zip(scores);
        Ok(pieces.map(|((text, kind), score)| Piece { text, score, kind }).collect())
    }
}
