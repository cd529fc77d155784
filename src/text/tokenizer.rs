//! The model's tokenizer. The `tokenizers` crate encodes; decoding uses a table of each token's
//! bytes. This module adds the model's rules for BOS and EOS, and the handling of quoted text (see
//! `quoting`).

use std::{
    collections::{BTreeMap, HashMap},
    iter,
    ops::Range,
    sync::{Arc, OnceLock},
};

use aho_corasick::AhoCorasick;
use anyhow::{Context, Error, Result, ensure};
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::{
    calls,
    pipeline::{self, SPACE_MARK},
    quoting::{MARK, without_marks},
    segments::{CLOSE_REASONING, MARKUP, MISTRAL_THINK_TAGS, OPEN_REASONING},
    windows::{PlacedToken, encode_in_windows},
};
use crate::{
    sampling::{Spelling, ThinkTag},
    token::{TokenId, TypedTokens},
    weights::vocabulary::{AddedToken, Piece, PieceKind, TextAssets, Vocabulary, byte_value},
};

/// The options of [`Tokenizer::encode`].
#[derive(Clone, Copy)]
pub struct Encoding {
    /// Adds the special tokens that the model expects around a raw prompt, usually BOS.
    pub add_special: bool,
    /// Reads a special token that is spelled out as that token, and not as text.
    pub parse_special: bool,
    /// The text has the marks of `Conversation::quote`, which must be removed.
    pub is_quoted: bool,
    /// The text is a rendered chat. Some models need it to start with BOS, even if their template
    /// writes none.
    pub is_chat: bool,
    /// Once there are more tokens than this, the rest of the text may be left out.
    pub most_tokens: usize,
}

impl Encoding {
    /// For text that already has its special tokens.
    pub const VERBATIM: Self = Self {
        add_special: false,
        parse_special: true,
        is_quoted: false,
        is_chat: false,
        most_tokens: usize::MAX,
    };
    pub const CHAT: Self = Self { is_chat: true, ..Self::VERBATIM };
    pub const RAW_PROMPT: Self = Self { add_special: true, ..Self::VERBATIM };
}

pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    /// A copy of `pipeline` that treats special tokens as text. It is made when first needed.
    plain_pipeline: OnceLock<tokenizers::Tokenizer>,
    /// The bytes and kind of each token, padded to the size of the model's vocabulary.
    table: Vec<(Box<[u8]>, PieceKind)>,
    /// The BOS to put before a raw prompt, unless the pipeline does that itself.
    prefix: Option<TokenId>,
    /// The EOS to put after a raw prompt.
    suffix: Option<TokenId>,
    /// The BOS to put before a chat that does not start with one.
    chat_prefix: Option<TokenId>,
    end_tokens: Vec<TokenId>,
    banned_tokens: Vec<TokenId>,
    stop_strings: Vec<String>,
    special_tokens: BTreeMap<String, String>,
    control_spellings: AhoCorasick,
    /// For the sampler. They are made when first needed, since spelled tags scan the vocabulary.
    think_matchers: OnceLock<[Arc<ThinkTag>; 2]>,
    newline: Option<TokenId>,
    /// Whether encoding puts a space before the text, as SentencePiece does.
    dummy_prefix: bool,
}

impl Tokenizer {
    pub fn new(assets: &TextAssets, vocabulary: usize) -> Result<Self> {
        let (pipeline, mut table) = match &assets.vocabulary {
            Vocabulary::Json(json) => {
                from_json(json, &assets.added_tokens, vocabulary).context("tokenizer.json")?
            }
            Vocabulary::SentencePiece { pieces, space_prefix } => {
                let mut pipeline = pipeline::sentencepiece(pieces, *space_prefix)?;
                let known = assets
                    .added_tokens
                    .iter()
                    .filter(|token| pipeline.token_to_id(&token.text).is_some());
                let known = Vec::from_iter(known.map(with_options));
                pipeline.add_tokens(known).map_err(Error::from_boxed)?;
                (pipeline, byte_table(pieces, false))
            }
            Vocabulary::ByteLevel { pieces, merges, pre_tokenizer, is_nfc } => {
                let pipeline = pipeline::byte_level(pieces, merges, pre_tokenizer, *is_nfc)?;
                (pipeline, byte_table(pieces, true))
            }
            Vocabulary::WordPiece { pieces, lowercases, strips_accents } => (
                pipeline::word_piece(pieces, *lowercases, *strips_accents)?,
                byte_table(pieces, false),
            ),
        };
        ensure!(
            table.iter().skip(vocabulary).all(|(_, kind)| *kind != PieceKind::Normal),
            "the tokenizer has {} tokens, but the model only {vocabulary}",
            table.len()
        );
        table.resize(vocabulary, (Box::default(), PieceKind::Control));

        let is_known = |token: &TokenId| token.index() < vocabulary;
        let [bos, eos] = ["bos_token", "eos_token"].map(|name| {
            let text = assets.special_tokens.get(name).filter(|text| !text.is_empty())?;
            pipeline.token_to_id(text).map(TokenId).filter(is_known)
        });
        let adds_bos =
            assets.add_bos && pipeline.encode_fast("", true).map_err(Error::from_boxed)?.is_empty();
        // Some files mark the tags inside a call, such as `<arg_key>`, as special. The readers of
        // calls need them as text, so they must not be hidden like control tokens.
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
            think_matchers: OnceLock::new(),
            newline: None,
            prefix: bos.filter(|_| adds_bos),
            suffix: eos.filter(|_| assets.add_eos),
            chat_prefix: bos.filter(|_| assets.add_bos_to_chats),
            end_tokens: eos
                .into_iter()
                .chain(assets.end_tokens.iter().copied())
                .filter(is_known)
                .collect(),
            banned_tokens: assets.banned_tokens.iter().copied().filter(is_known).collect(),
            stop_strings: assets.stop_strings.clone(),
            special_tokens: assets.special_tokens.clone(),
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
        self.encode_noting_offsets(text, how, |_| {})
    }

    /// Also returns the byte of `text` at which each token starts, which is 0 for a chat's added
    /// BOS. `how.add_special` is ignored.
    pub fn encode_with_offsets(
        &self,
        text: &str,
        how: Encoding,
    ) -> Result<(Vec<TokenId>, Vec<usize>)> {
        let (how, mut offsets) = (Encoding { add_special: false, ..how }, Vec::new());
        let tokens = self.encode_noting_offsets(text, how, |offset| offsets.push(offset))?;
        let offsets = iter::repeat_n(0, tokens.len() - offsets.len()).chain(offsets).collect();
        Ok((tokens, offsets))
    }

    fn encode_noting_offsets(
        &self,
        text: &str,
        how: Encoding,
        note_offset: impl FnMut(usize),
    ) -> Result<Vec<TokenId>> {
        let blind = || {
            let mut pipeline = self.pipeline.clone();
            pipeline.set_encode_special_tokens(true);
            pipeline
        };
        let pipeline =
            if how.parse_special { &self.pipeline } else { self.plain_pipeline.get_or_init(blind) };
        let encode = |window| self.encode_window(pipeline, text, window, how.is_quoted);
        let mut tokens = encode_in_windows(text, how.most_tokens, encode, note_offset)?;
        if how.add_special {
            tokens = post_process(pipeline, &tokens, None)?.tokens;
        }
        let mut tokens = tokens.into_iter().peekable();
        let prefix = match how.is_chat && self.chat_prefix.is_some() {
            true => self.chat_prefix.filter(|bos| tokens.peek() != Some(bos)),
            false => self.prefix.filter(|_| how.add_special),
        };
        Ok(prefix
            .into_iter()
            .chain(tokens)
            .chain(self.suffix.filter(|_| how.add_special))
            .collect())
    }

    fn encode_window(
        &self,
        pipeline: &tokenizers::Tokenizer,
        text: &str,
        window: Range<usize>,
        is_quoted: bool,
    ) -> Result<Vec<PlacedToken>> {
        // In mid-text, a newline takes the space that would otherwise join the window's first word.
        let lead = if self.dummy_prefix && window.start > 0 { "\n" } else { "" };
        let encoded = run_steps(pipeline, &[lead, &text[window.clone()]].concat(), is_quoted)
            .map_err(Error::from_boxed)?;
        let place = |(&id, &(offset, _)): (&u32, &(usize, usize))| {
            (TokenId(id), window.start + offset - lead.len())
        };
        Ok(encoded.get_ids().iter().zip(encoded.get_offsets()).map(place).collect())
    }

    /// A query and a document, with the special tokens and the token types that a reranker expects.
    pub fn pair(&self, query: &[TokenId], document: &[TokenId]) -> Result<TypedTokens> {
        post_process(&self.pipeline, query, Some(document))
    }

    /// The BOS token, if a raw prompt starts with it.
    pub fn bos(&self) -> Option<TokenId> {
        let bos = self.find(self.special_tokens.get("bos_token")?)?;
        (self.encode("", Encoding::RAW_PROMPT).ok()?.first() == Some(&bos)).then_some(bos)
    }

    /// Whether text gains a space in front when it is encoded.
    pub fn adds_space(&self) -> bool {
        self.dummy_prefix
    }

    pub fn vocabulary(&self) -> usize {
        self.table.len()
    }

    /// The first id that has another text in `other`. Padding is not compared, and neither are added
    /// tokens, which the models of one family often rename.
    pub fn first_difference(&self, other: &Self) -> Option<TokenId> {
        let is_text = |kind: &PieceKind| matches!(kind, PieceKind::Normal | PieceKind::Byte);
        let mut pairs = self.table.iter().zip(&other.table);
        let found =
            pairs.position(|((a, own), (b, theirs))| is_text(own) && is_text(theirs) && a != b);
        found.map(|id| TokenId(id as u32))
    }

    /// The token whose piece in the vocabulary is exactly `piece`.
    pub fn find(&self, piece: &str) -> Option<TokenId> {
        self.pipeline.token_to_id(piece).map(TokenId)
    }

    /// The special or user-defined token for a tag. `None` if the vocabulary has no such token.
    pub(super) fn tag(&self, tag: &str) -> Option<TokenId> {
        let is_whole = |&token: &TokenId| {
            matches!(self.kind(token), PieceKind::Special | PieceKind::UserDefined)
        };
        self.find(tag).filter(is_whole)
    }

    /// The control token or markup tag that `spelling` names. Such a token is no part of an answer's
    /// text, so a stop string can match it only by its id.
    pub fn marker(&self, spelling: &str) -> Option<TokenId> {
        let is_markup = MARKUP.contains(&spelling);
        self.tag(spelling).filter(|&token| is_markup || self.kind(token) == PieceKind::Special)
    }

    pub(super) fn tags(&self, [open, close]: [&str; 2]) -> Option<[TokenId; 2]> {
        Some([self.tag(open)?, self.tag(close)?])
    }

    pub(super) fn think_tags(&self) -> Option<[TokenId; 2]> {
        self.tags(self.think_spellings())
    }

    pub(super) fn think_spellings(&self) -> [&'static str; 2] {
        self.tags(MISTRAL_THINK_TAGS)
            .map_or([OPEN_REASONING, CLOSE_REASONING], |_| MISTRAL_THINK_TAGS)
    }

    /// Matchers for `<think>` and `</think>`, whether they are tokens or are spelled in several.
    pub(super) fn think_matchers(&self) -> [Arc<ThinkTag>; 2] {
        let spelled = || {
            let vocabulary = Vec::from_iter(self.table.iter().map(|(bytes, _)| &**bytes));
            [(OPEN_REASONING, true), (CLOSE_REASONING, false)]
                .map(|(tag, must_lead)| ThinkTag::spelled(tag, must_lead, &vocabulary))
        };
        let make = || {
            self.think_tags().map_or_else(spelled, |tags| tags.map(ThinkTag::token)).map(Arc::new)
        };
        self.think_matchers.get_or_init(make).clone()
    }

    /// A matcher for the spellings of all special tokens, and of added tokens that look like tags.
    pub(super) fn control_spellings(&self) -> &AhoCorasick {
        &self.control_spellings
    }

    pub(super) fn newline(&self) -> Option<TokenId> {
        self.newline
    }

    /// The spellings of the special tokens that have a role, under names such as `bos_token`.
    pub fn special_tokens(&self) -> &BTreeMap<String, String> {
        &self.special_tokens
    }

    /// Tokens that end a generation.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// Tokens that the model's settings say never to sample.
    pub fn banned_tokens(&self) -> &[TokenId] {
        &self.banned_tokens
    }

    /// Texts at which the model's settings say to stop.
    pub fn stop_strings(&self) -> &[String] {
        &self.stop_strings
    }

    /// Empty for an id outside the vocabulary.
    pub fn bytes(&self, token: TokenId) -> &[u8] {
        self.table.get(token.index()).map_or(&[], |(bytes, _)| bytes)
    }

    pub(super) fn kind(&self, token: TokenId) -> PieceKind {
        self.table.get(token.index()).map_or(PieceKind::Control, |(_, kind)| *kind)
    }
}

impl Spelling for Tokenizer {
    fn bytes(&self, token: TokenId) -> &[u8] {
        self.bytes(token)
    }
}

/// Some vocabularies do not mark their role markers as special, so they are known by their
/// brackets.
fn looks_like_tag(piece: &str) -> bool {
    piece.starts_with('<') && piece.ends_with('>')
}

/// Runs the pipeline's steps one by one, so that the quoting marks can be removed after the control
/// tokens have been matched and before the rest is tokenized.
fn run_steps(
    pipeline: &tokenizers::Tokenizer,
    text: &str,
    is_quoted: bool,
) -> tokenizers::Result<tokenizers::Encoding> {
    let mut parts =
        pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text);
    parts.normalize(|part| {
        if is_quoted && part.get().contains(MARK) {
            part.filter(without_marks());
        }
        Ok(())
    })?;
    if let Some(pre_tokenizer) = pipeline.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut parts)?;
    }
    parts.tokenize(|part| pipeline.get_model().tokenize(part.get()))?;
    parts.into_encoding(None, 0, OffsetType::Byte)
}

/// Adds the special tokens that the pipeline puts around a text, or a pair of them. It is shown one
/// placeholder for each text, because it keeps about a hundred bytes for each token that it sees.
fn post_process(
    pipeline: &tokenizers::Tokenizer,
    first: &[TokenId],
    second: Option<&[TokenId]>,
) -> Result<TypedTokens> {
    const FIRST: u32 = u32::MAX;
    const SECOND: u32 = u32::MAX - 1;
    let text = |id, kind| {
        tokenizers::Encoding::from_tokens(
            vec![tokenizers::Token::new(id, String::new(), (0, 0))],
            kind,
        )
    };
    let frame = pipeline.post_process(text(FIRST, 0), second.map(|_| text(SECOND, 1)), true);
    let (frame, mut framed) = (frame.map_err(Error::from_boxed)?, TypedTokens::from(Vec::new()));
    for (&id, &kind) in frame.get_ids().iter().zip(frame.get_type_ids()) {
        match id {
            FIRST => framed.tokens.extend(first),
            SECOND => framed.tokens.extend(second.unwrap_or_default()),
            special => framed.tokens.push(TokenId(special)),
        }
        if kind == 0 {
            framed.second_text = framed.tokens.len();
        }
    }
    Ok(framed)
}

type ByteTable = Vec<(Box<[u8]>, PieceKind)>;

fn with_options(token: &AddedToken) -> tokenizers::AddedToken {
    tokenizers::AddedToken::from(&token.text, token.is_special)
        .normalized(false)
        .lstrip(token.strips[0])
        .rstrip(token.strips[1])
        .single_word(token.is_single_word)
}

/// Loads `tokenizer.json`, and applies the added tokens that the model's other files have `listed`.
fn from_json(
    json: &str,
    listed: &[AddedToken],
    vocabulary: usize,
) -> Result<(tokenizers::Tokenizer, ByteTable)> {
    let mut pipeline = tokenizers::Tokenizer::from_bytes(json).map_err(Error::from_boxed)?;
    pipeline.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    let mut model = pipeline.get_model().clone();
    model.resize_cache(pipeline::CACHED_WORDS);
    pipeline.with_model(model);
    let known = pipeline.get_added_tokens_decoder();
    for token in listed {
        // The `tokenizers` crate gives a new token the next free id. So a new token that the files
        // list under any other id is not added.
        let id = pipeline.token_to_id(&token.text);
        let is_wanted = match id.map(|id| known.get(&id)) {
            Some(Some(known)) => {
                token.id.is_some()
                    && (known.special, [known.lstrip, known.rstrip])
                        != (token.is_special, token.strips)
            }
            Some(None) => true,
            None => token.id == Some(pipeline.get_vocab_size(true)),
        };
        if is_wanted {
            pipeline.add_tokens([with_options(token)]).map_err(Error::from_boxed)?;
        }
    }
    let decoder = serde_json::to_string(&pipeline.get_decoder())?;
    let is_byte_level = decoder.contains("\"ByteLevel\"");
    let added = pipeline.get_added_tokens_decoder();
    let piece = |id: u32| {
        let text = pipeline.id_to_token(id).unwrap_or_default();
        let kind = match added.get(&id) {
            Some(token) if token.special => PieceKind::Special,
            Some(_) => PieceKind::UserDefined,
            None if text.is_empty() => PieceKind::Control,
            None if decoder.contains("\"WordPiece\"") => return Piece::of_word_piece(&text),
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

fn byte_table(pieces: &[Piece], is_byte_level: bool) -> ByteTable {
    // GPT-2's byte alphabet: visible bytes stand for themselves, and the rest are numbered from
    // U+0100.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures::{DEEPSEEKS, OPENPANGU, XING},
        text::tests::open,
    };

    #[test]
    fn a_long_text_gets_the_tokens_that_the_crate_gives_it_in_one_piece() {
        let parts = [
            "the", " the", "a", " ", "\n", "\n ", "1", "42 ", "龘", "。", "🦀", "'s", "<_user>",
            "=",
        ];
        let mut rng = fastrand::Rng::with_seed(3);
        for file in [XING, "llama-tiny", OPENPANGU].into_iter().chain(DEEPSEEKS) {
            let (tokenizer, _) = open(file);
            for longest_run in [2, 40, 5000] {
                let mut text = String::new();
                while text.len() < 30_000 {
                    text += &parts[rng.usize(..parts.len())].repeat(rng.usize(1..longest_run));
                }
                let whole = tokenizer.pipeline.encode_fast(&*text, false).unwrap();
                let tokens = tokenizer.encode(&text, Encoding::VERBATIM).unwrap();
                assert!(tokens.iter().map(|token| &token.0).eq(whole.get_ids()), "{file}");
            }
        }
    }

    #[test]
    fn each_token_has_its_offset_across_windows_and_after_an_added_bos() {
        let (mut tokenizer, _) = open(OPENPANGU);
        tokenizer.chat_prefix = tokenizer.find("<|pangu_text_start|>");
        let text = "the 42 <think>\n".repeat(2000);
        let (tokens, offsets) = tokenizer.encode_with_offsets(&text, Encoding::CHAT).unwrap();
        assert_eq!(tokens, tokenizer.encode(&text, Encoding::CHAT).unwrap());
        assert_eq!((offsets.len(), offsets[0]), (tokens.len(), 0));
        let mut expected = 0;
        for (&token, &offset) in tokens.iter().zip(&offsets).skip(1) {
            assert_eq!(offset, expected);
            expected += tokenizer.bytes(token).len();
        }
    }

    #[test]
    fn tokenising_stops_soon_after_the_limit() {
        let how = Encoding { most_tokens: 100, ..Encoding::VERBATIM };
        for part in ["1 ", "a", "the"] {
            let tokens = open(XING).0.encode(&part.repeat(1 << 20), how).unwrap();
            assert!((101..10_000).contains(&tokens.len()), "{part}");
        }
    }
}
