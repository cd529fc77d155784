//! A folder's vocabulary, special tokens and chat templates, from where Transformers reads them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::files::{one_or_many, read_if_present, read_json};
use crate::weights::{
    tensor::Bytes,
    vocabulary::{
        AddedToken, Piece, PieceKind, SpacePrefix, TextAssets, Vocabulary, read_sentencepiece,
    },
};

pub const TOKENIZER_JSON: &str = "tokenizer.json";
pub const TOKENIZER_MODEL: &str = "tokenizer.model";
pub const WORD_PIECES: &str = "vocab.txt";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const DEFAULT_TEMPLATE: &str = "additional_chat_templates/default.jinja";
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

const ADDED_BY_ID: &str = "added_tokens_decoder";
/// Each is a list of special tokens, or an object that also gives them names.
const TOKEN_LISTS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

/// Whether this is a key of `tokenizer_config.json` that we read.
pub fn is_key(key: &str) -> bool {
    key.ends_with("_token") || ["add_prefix_space", "legacy", "split_special_tokens"].contains(&key)
}

/// `tokenizer_config.json`, with the two older files that it has replaced.
pub fn read_settings(folder: &Path) -> Result<Map<String, Value>> {
    let mut settings = read_json(folder, TOKENIZER_CONFIG)?.unwrap_or_default();
    if !settings.contains_key(ADDED_BY_ID) {
        settings.extend(read_json(folder, SPECIAL_TOKENS_MAP)?.unwrap_or_default());
        let added = read_json(folder, ADDED_TOKENS)?.unwrap_or_default();
        let by_id = added.into_iter().map(|(text, id)| (id.to_string(), Value::from(text)));
        settings.insert(ADDED_BY_ID.to_owned(), by_id.collect());
    }
    Ok(settings)
}

pub fn read(folder: &Path, settings: &Value, forbids_bos: bool) -> Result<TextAssets> {
    let is_llama =
        settings["tokenizer_class"].as_str().is_some_and(|class| class.contains("Llama"));
    let mut special_tokens = named_tokens(settings);
    let mut by_default = |name: &str, text: &str| {
        if settings.get(name).is_none() {
            special_tokens.entry(name.to_owned()).or_insert(text.to_owned());
        }
    };
    if is_llama {
        [("unk_token", "<unk>"), ("bos_token", "<s>"), ("eos_token", "</s>")]
            .into_iter()
            .for_each(|(name, text)| by_default(name, text));
    }
    let mut vocabulary = if let Some(mut json) = read_if_present(folder, TOKENIZER_JSON)? {
        if forbids_bos {
            let mut steps: Map<String, Value> =
                serde_json::from_str(&json).context(TOKENIZER_JSON)?;
            steps.remove("post_processor");
            json = Value::from(steps).to_string();
        }
        Vocabulary::Json(json)
    } else if let Some(lines) = read_if_present(folder, WORD_PIECES)? {
        Vocabulary::WordPiece {
            pieces: lines.lines().map(Piece::of_word_piece).collect(),
            lowercases: settings["do_lower_case"] != false,
            strips_accents: settings["strip_accents"].as_bool(),
        }
    } else {
        let path = folder.join(TOKENIZER_MODEL);
        ensure!(path.exists(), "the folder has neither {TOKENIZER_JSON} nor {TOKENIZER_MODEL}");
        let model = Bytes::map(&path)
            .and_then(|file| read_sentencepiece(&file))
            .context(TOKENIZER_MODEL)?;
        model.named_pieces.iter().for_each(|(name, text)| by_default(name, text));
        let space_prefix = match is_llama {
            false if model.adds_space => SpacePrefix::Always,
            true if settings["add_prefix_space"] == false => SpacePrefix::Never,
            true if settings["legacy"] == true => SpacePrefix::WhereMissing,
            true => SpacePrefix::AtStart,
            false => SpacePrefix::Never,
        };
        Vocabulary::SentencePiece { pieces: model.pieces, space_prefix }
    };
    let mut added_tokens = added_tokens(settings, &special_tokens);
    if let Vocabulary::SentencePiece { pieces, .. } = &mut vocabulary {
        if is_llama {
            add_marked_pieces(pieces, &mut added_tokens);
        }
        mark_added_tokens(pieces, &added_tokens);
    }
    ensure!(
        settings["split_special_tokens"] != true,
        "{TOKENIZER_CONFIG}: split_special_tokens is not supported"
    );
    let [chat_template, tool_template] = templates(folder, &settings["chat_template"])?;
    Ok(TextAssets {
        special_tokens,
        added_tokens,
        add_bos: settings["add_bos_token"] == true,
        // A `tokenizer.json` has its own post-processor, which decides whether EOS is appended.
        add_eos: settings["add_eos_token"] == true && !matches!(vocabulary, Vocabulary::Json(_)),
        chat_template: chat_template.or(tool_template.clone()),
        tool_template,
        ..TextAssets::new(vocabulary)
    })
}

/// A token that is given either as its text or as an object with options.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn named_tokens(settings: &Value) -> BTreeMap<String, String> {
    let named = members(settings).filter(|(name, _)| name.ends_with("_token"));
    let listed = TOKEN_LISTS.iter().flat_map(|list| members(&settings[list]));
    let named = named.chain(listed).filter_map(|(name, token)| Some((name, token_text(token)?)));
    named.map(|(name, text)| (name.clone(), text.to_owned())).collect()
}

/// The tokens that have an id come first, in the order of their ids.
fn added_tokens(settings: &Value, named: &BTreeMap<String, String>) -> Vec<AddedToken> {
    let listed = TOKEN_LISTS.iter().flat_map(|list| one_or_many(&settings[list]));
    let special =
        Vec::from_iter(named.values().map(String::as_str).chain(listed.filter_map(token_text)));
    let with_options = |id, token: &Value| {
        let text = token_text(token)?;
        Some(AddedToken {
            id,
            text: text.to_owned(),
            is_special: token["special"] == true || special.contains(&text),
            strips: ["lstrip", "rstrip"].map(|side| token[side] == true),
            is_single_word: token["single_word"] == true,
        })
    };
    let numbered = members(&settings[ADDED_BY_ID]);
    let mut added =
        Vec::from_iter(numbered.filter_map(|(id, token)| with_options(id.parse().ok(), token)));
    added.sort_by_key(|token| token.id);
    for &text in &special {
        if added.iter().all(|token| token.text != text) {
            added.extend(with_options(None, &text.into()));
        }
    }
    added
}

/// Treats control and user-defined pieces as added tokens, as Transformers' `LlamaTokenizer` does.
fn add_marked_pieces(pieces: &[Piece], added: &mut Vec<AddedToken>) {
    let listed = BTreeSet::from_iter(added.iter().map(|token| token.text.clone()));
    for (id, Piece { text, kind, .. }) in pieces.iter().enumerate() {
        if matches!(kind, PieceKind::Control | PieceKind::UserDefined) && !listed.contains(text) {
            added.push(AddedToken {
                id: Some(id),
                text: text.clone(),
                is_special: *kind == PieceKind::Control,
                strips: [false; 2],
                is_single_word: false,
            });
        }
    }
}

/// A SentencePiece model knows nothing of added tokens. Some are its own pieces, and some follow them.
fn mark_added_tokens(pieces: &mut Vec<Piece>, added: &[AddedToken]) {
    let kind = |token: &AddedToken| {
        if token.is_special { PieceKind::Special } else { PieceKind::UserDefined }
    };
    for token in added {
        if token.id == Some(pieces.len()) {
            pieces.push(Piece { text: token.text.clone(), score: 0.0, kind: kind(token) });
        }
    }
    let by_text = BTreeMap::from_iter(added.iter().map(|token| (&token.text, token)));
    for piece in pieces {
        let token = by_text
            .get(&piece.text)
            .filter(|token| token.id.is_some() || piece.kind != PieceKind::Unknown);
        piece.kind = token.map_or(piece.kind, |token| kind(token));
    }
}

/// The templates named `default` and `tool_use`. If there is any template file, the `inline` templates of
/// `tokenizer_config.json` are ignored.
fn templates(folder: &Path, inline: &Value) -> Result<[Option<String>; 2]> {
    let default =
        read_if_present(folder, DEFAULT_TEMPLATE)?.or(read_if_present(folder, CHAT_TEMPLATE)?);
    let files = [default, read_if_present(folder, TOOL_TEMPLATE)?];
    if files.iter().any(Option::is_some) {
        return Ok(files);
    }
    let named = |name: &str| {
        let listed = one_or_many(inline).iter().find(|template| template["name"] == name);
        listed.map_or(&inline[name], |template| &template["template"]).as_str()
    };
    Ok([inline.as_str().or(named("default")), named("tool_use")]
        .map(|source| source.map(str::to_owned)))
}
