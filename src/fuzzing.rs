//! What the fuzz targets in `.ci/fuzz` run. Each takes any bytes, and panics only on a bug.

use std::{fs::File, io::Write, path::Path};

use anyhow::{Result, ensure};

pub use crate::text::fuzz_calls as tool_calls;
use crate::{
    backend::reference::Reference,
    model::{Footprint, Placement, Weights, open_checkpoint, read_config},
    text::{Encoding, Tokenizer},
    weights::vocabulary::{SpacePrefix, TextAssets, Vocabulary, read_sentencepiece},
};

/// Zeros stand in for the tensors, so that the fuzzer spends its time on the header.
const GGUF_BYTES: u64 = 3 << 20;

/// Loads a GGUF file as far as the server does before it allocates the KV cache. The file at
/// `scratch` is overwritten.
pub fn gguf(header: &[u8], scratch: &Path) -> Result<()> {
    let mut file = File::create(scratch)?;
    file.write_all(header)?;
    file.set_len(GGUF_BYTES)?;
    let checkpoint = open_checkpoint(scratch, &[])?;
    let config = read_config(&checkpoint)?;
    Footprint::of(&config, &checkpoint, None);
    let mut weights = Weights::load(Placement::on(Reference), &config, &checkpoint, || ())?;
    if config.has_mtp(&checkpoint) {
        weights.load_mtp(&checkpoint, &checkpoint)?;
    }
    use_tokenizer(checkpoint.text()?, config.vocabulary)
}

pub fn sentencepiece(bytes: &[u8]) -> Result<()> {
    let model = read_sentencepiece(bytes)?;
    let vocabulary = model.pieces.len();
    let space_prefix = if model.adds_space { SpacePrefix::Always } else { SpacePrefix::Never };
    let assets = TextAssets {
        special_tokens: model
            .named_pieces
            .into_iter()
            .map(|(name, text)| (name.to_owned(), text))
            .collect(),
        add_bos: true,
        ..TextAssets::new(Vocabulary::SentencePiece { pieces: model.pieces, space_prefix })
    };
    use_tokenizer(&assets, vocabulary)
}

fn use_tokenizer(assets: &TextAssets, vocabulary: usize) -> Result<()> {
    let tokenizer = Tokenizer::new(assets, vocabulary)?;
    let tokens = tokenizer.encode("<s> the  café\n星 <tool_call>", Encoding::RAW_PROMPT)?;
    ensure!(tokens.iter().all(|token| token.index() < vocabulary), "a token is unknown");
    tokenizer.decode(&tokens);
    Ok(())
}
