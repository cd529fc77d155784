//! Llama's relatives, against the logits of Transformers. Tolerances are those of `llama-tiny`.

use super::{
    PAGES, cpu, cpus,
    golden::{F16_CACHE, F32},
};
use crate::{
    backend::{Backend, reference::Reference},
    fixtures::{Golden, LLAMAS_RELATIVES, assert_close, both_forms},
    model::testing::load,
};

/// The logits must also be the same to the bit in any of the `chunks`.
pub fn check<B: Backend>(backend: impl Fn() -> B, file: &str, chunks: &[usize], tolerance: f32) {
    let (name, gguf) = file.split_once('/').unwrap_or((file, ""));
    let golden = Golden::open(&format!("{name}/expected.safetensors"));
    let run = |&chunk: &usize| {
        let mut decoder = load(backend(), &[file], PAGES).unwrap();
        let logits = decoder.run_sequence(&golden.tokens("input_ids"), chunk);
        [logits.trunk, logits.draft]
    };
    let results = Vec::from_iter(chunks.iter().map(run));
    assert!(results.iter().all(|result| *result == results[0]), "{file} depends on the chunks");
    let compare = |logits: &[f32], key| {
        let tail = golden.floats(key);
        assert_close(&logits[logits.len() - tail.len()..], &tail, tolerance, (file, key));
    };
    // llama.cpp's converter drops Mistral's window.
    let lost_its_window = name == "mistral-tiny" && !gguf.is_empty();
    compare(&results[0][0], if lost_its_window { "unwindowed.logits_tail" } else { "logits_tail" });
    if name == "glm4_moe-tiny" {
        compare(&results[0][1], "mtp_logits_tail");
    }
}

#[test]
fn each_gives_the_logits_of_transformers_from_its_folder_and_its_gguf() {
    for file in LLAMAS_RELATIVES.into_iter().flat_map(both_forms) {
        check(|| Reference, &file, &[128], F32);
        check(cpu, &file, &[128, 1, 23], F16_CACHE);
    }
}

#[test]
fn so_it_does_with_every_instruction_set() {
    for (name, set) in LLAMAS_RELATIVES
        .into_iter()
        .flat_map(|name| (0..cpus().count()).map(move |set| (name, set)))
    {
        check(|| cpus().nth(set).unwrap(), name, &[128, 37], F16_CACHE);
    }
}
