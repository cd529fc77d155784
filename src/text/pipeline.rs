//! Builds a tokenizer of the `tokenizers` crate from a bare vocabulary, as GGUF and SentencePiece
//! files store it. Both SentencePiece and byte-level vocabularies become BPE models.

use std::collections::HashMap;

use anyhow::{Context, Error, Result};
use tokenizers::{
    AddedToken, Tokenizer,
    models::{
        bpe::{BPE, BpeBuilder, Merges, Vocab},
        wordpiece::WordPiece,
    },
    normalizers::{self, BertNormalizer, Prepend, Replace},
    pre_tokenizers::{
        bert::BertPreTokenizer,
        metaspace::{Metaspace, PrependScheme},
        sequence::Sequence,
    },
    processors::bert::BertProcessing,
};

use super::pre_tokenizer::{WordRule, isolate, word_rule};
use crate::weights::vocabulary::{Piece, PieceKind, SpacePrefix};

/// SentencePiece's stand-in for a space.
pub const SPACE_MARK: &str = "▁";
/// Turns off the crate's cache of encoded words, which would keep up to 80 MB of past text on each
/// thread. It would seldom hit, since to SentencePiece a whole line can be one word.
pub const CACHED_WORDS: usize = 0;

pub fn sentencepiece(pieces: &[Piece], space_prefix: SpacePrefix) -> Result<Tokenizer> {
    let of_kind = |kind| pieces.iter().filter(move |piece| piece.kind == kind);
    let mut whole: Vec<&str> = of_kind(PieceKind::UserDefined).map(|piece| &*piece.text).collect();
    whole.retain(|text| !text.is_empty());
    whole.sort_by_key(|text| std::cmp::Reverse(text.len()));

    // User-defined pieces must stay whole. The pre-tokenizer below isolates them, and
    // `ignore_merges` then looks each up directly.
    let model = BPE::builder()
        .vocab_and_merges(
            ids(pieces, |kind| {
                !matches!(kind, PieceKind::Special | PieceKind::Control | PieceKind::Unknown)
            }),
            merges_by_score(pieces),
        )
        .byte_fallback(true)
        .ignore_merges(!whole.is_empty());
    let mut tokenizer = assemble(model, pieces, |kind| kind == PieceKind::Special)?;
    let scheme = match space_prefix {
        SpacePrefix::WhereMissing => Some(PrependScheme::Always),
        SpacePrefix::AtStart => Some(PrependScheme::First),
        SpacePrefix::Always | SpacePrefix::Never => None,
    };
    let mut cuts = Vec::from_iter(scheme.map(|scheme| Metaspace::new('▁', scheme, false).into()));
    if !whole.is_empty() {
        let escape =
            |text: &&str| text.chars().map(|c| format!(r"\x{{{:x}}}", u32::from(c))).collect();
        let alternatives: Vec<String> = whole.iter().map(escape).collect();
        cuts.push(isolate(&alternatives.join("|"))?.into());
    }
    tokenizer.with_pre_tokenizer(Some(Sequence::new(cuts)));
    let mut steps = Vec::from_iter(
        (space_prefix == SpacePrefix::Always).then(|| Prepend::new(SPACE_MARK.to_owned()).into()),
    );
    steps.push(Replace::new(" ", SPACE_MARK).map_err(Error::from_boxed)?.into());
    tokenizer
        .with_normalizer(Some(normalizers::Sequence::new(steps)))
        .map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

/// SentencePiece has scores and no list of merges: it always joins the pair that makes the piece of
/// highest score. So every way of cutting a normal piece into two others is a merge, ranked by that
/// score.
fn merges_by_score(pieces: &[Piece]) -> Merges {
    let normal = || pieces.iter().filter(|piece| piece.kind == PieceKind::Normal);
    let scores: HashMap<&str, f32> = normal().map(|piece| (&*piece.text, piece.score)).collect();
    let mut merges = Vec::new();
    for piece in normal() {
        let cuts = piece.text.char_indices().skip(1).map(|(at, _)| piece.text.split_at(at));
        let known =
            cuts.filter(|(left, right)| scores.contains_key(left) && scores.contains_key(right));
        merges.extend(known.map(|(left, right)| (piece.score, left, right)));
    }
    merges.sort_by(|a, b| {
        b.0.total_cmp(&a.0).then((b.1.len(), b.2.len()).cmp(&(a.1.len(), a.2.len())))
    });
    merges.into_iter().map(|(_, left, right)| (left.to_owned(), right.to_owned())).collect()
}

pub fn byte_level(
    pieces: &[Piece],
    merges: &[String],
    pre_tokenizer: &str,
    is_nfc: bool,
) -> Result<Tokenizer> {
    let WordRule { steps, takes_whole_words } = word_rule(pre_tokenizer)?;
    let merges = merges.iter().filter_map(|merge| merge.split_once(' '));
    let merges = merges.map(|(left, right)| (left.to_owned(), right.to_owned())).collect();
    let model = BPE::builder()
        .vocab_and_merges(ids(pieces, |_| true), merges)
        .ignore_merges(takes_whole_words);
    let mut tokenizer = assemble(model, pieces, |kind| {
        matches!(kind, PieceKind::Special | PieceKind::UserDefined)
    })?;
    tokenizer
        .with_normalizer(is_nfc.then_some(tokenizers::normalizers::NFC))
        .map_err(Error::from_boxed)?;
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    Ok(tokenizer)
}

pub fn word_piece(
    pieces: &[Piece],
    lowercases: bool,
    strips_accents: Option<bool>,
) -> Result<Tokenizer> {
    let spell = |Piece { text, kind, .. }: &Piece| match text.strip_prefix(SPACE_MARK) {
        _ if *kind != PieceKind::Normal => text.clone(),
        Some(start) => start.to_owned(),
        None => format!("##{text}"),
    };
    let vocabulary = Vocab::from_iter(pieces.iter().map(spell).zip(0..));
    let [separator, first] = ["[SEP]", "[CLS]"].map(|text| {
        let id = vocabulary.get(text).with_context(|| format!("the vocabulary has no {text}"));
        id.map(|&id| (text.to_owned(), id))
    });
    let mut tokenizer =
        Tokenizer::new(WordPiece::builder().vocab(vocabulary).build().map_err(Error::from_boxed)?);
    let normalizer = BertNormalizer::new(true, true, strips_accents, lowercases);
    tokenizer.with_normalizer(Some(normalizer)).map_err(Error::from_boxed)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    tokenizer.with_post_processor(Some(BertProcessing::new(separator?, first?)));
    let special = pieces.iter().filter(|piece| piece.kind != PieceKind::Normal);
    let special = special.map(|piece| AddedToken::from(&piece.text, true).normalized(false));
    tokenizer.add_tokens(special).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

fn ids(pieces: &[Piece], wanted: impl Fn(PieceKind) -> bool) -> Vocab {
    let wanted = pieces.iter().zip(0..).filter(|(piece, _)| wanted(piece.kind));
    wanted.map(|(piece, id)| (piece.text.clone(), id)).collect()
}

/// A tokenizer that cuts text at the `added` pieces and gives the rest to `model`.
fn assemble(
    model: BpeBuilder,
    pieces: &[Piece],
    added: impl Fn(PieceKind) -> bool,
) -> Result<Tokenizer> {
    // An added token gets its id from the tokenizer's current model, and `model` may lack it. So
    // the tokens are added under a temporary model that has them all.
    let mut tokenizer = Tokenizer::new(BPE::new(ids(pieces, &added), Vec::new()));
    let token = |piece: &Piece| {
        AddedToken::from(&piece.text, piece.kind == PieceKind::Special).normalized(false)
    };
    let tokens = pieces.iter().filter(|piece| added(piece.kind)).map(token);
    tokenizer.add_tokens(tokens).map_err(Error::from_boxed)?;
    tokenizer.with_model(model.cache_capacity(CACHED_WORDS).build().map_err(Error::from_boxed)?);
    Ok(tokenizer)
}
