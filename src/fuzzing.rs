//! What the fuzz targets in `.ci/fuzz` run. Each takes any bytes, and panics only on a bug.

use std::{fs::File, io::Write, path::Path};

use anyhow::{Result, ensure};

pub use crate::text::fuzz_calls as tool_calls;
use crate::{
    backend::reference::Reference,
    model::{Blueprint, CacheSize, Footprint, Weights},
    text::{Encoding, Tokenizer},
    weights::{
        Checkpoint,
        vocabulary::{TextAssets, Vocabulary, read_sentencepiece},
    },
};

/// Zeros stand in for the tensors, so that the fuzzer spends its time on the header.
const GGUF_BYTES: u64 = 3 << 20;

/// As far as the server goes before it allocates the cache. `scratch` is overwritten.
pub fn gguf(header: &[u8], scratch: &Path) -> Result<()> {
    let mut file = File::create(scratch)?;
    file.write_all(header)?;
    file.set_len(GGUF_BYTES)?;
    let checkpoint = Checkpoint::open(scratch)?;
    let blueprint = Blueprint::of(&checkpoint)?;
    let size = CacheSize { pages: 0, rings: 1, step_rows: 512, is_q8_0: false };
    Footprint::of(&blueprint, &checkpoint, None, size);
    let mut weights = Weights::load(Reference, &blueprint, &checkpoint, || ())?;
    if blueprint.has_draft_block(&checkpoint) {
        weights.load_draft(&checkpoint, &checkpoint)?;
    }
    use_tokenizer(checkpoint.text()?, blueprint.vocabulary)
}

pub fn sentencepiece(bytes: &[u8]) -> Result<()> {
    let (pieces, dummy_prefix) = read_sentencepiece(bytes)?;
    let vocabulary = pieces.len();
    let assets = TextAssets {
        vocabulary: Vocabulary::SentencePiece { pieces, dummy_prefix },
        bos_token: Some("<s>".to_owned()),
        eos_token: Some("</s>".to_owned()),
        add_bos: true,
        end_tokens: Vec::new(),
        chat_template: None,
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
