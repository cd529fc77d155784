//! DeepSeek and openPangu. Tolerances are those of the fixtures' READMEs.

use super::{
    PAGES, cpu, cpus,
    quantized::{QUANTIZED, errors_over},
};
use crate::{
    backend::{Backend, reference::Reference},
    fixtures::{DEEPSEEKS, Golden, OPENPANGU, XING, assert_close, both_forms, fixture},
    model::{
        KvCacheSize, Placement,
        kv_cache::KvCacheBytes,
        open_checkpoint, read_config,
        testing::{Saved, cache_size, load, load_sized, quantized},
    },
    quant::Format,
    weights::GgufFile,
};

pub const F16_CACHE: f32 = 0.05;

fn golden(name: &str) -> Golden {
    Golden::open(&format!("{}/expected.safetensors", name.split('/').next().unwrap()))
}

/// Steps have few rows, which makes the rings short enough to wrap around.
pub fn check_logits<B: Backend>(
    backend: impl Fn() -> B,
    file: &str,
    chunks: &[usize],
    tolerance: f32,
) {
    let golden = golden(file);
    let run = |&step_rows: &usize| {
        let mut decoder = load_sized(
            Placement::on(backend()),
            &[file],
            KvCacheSize { step_rows, ..cache_size(PAGES) },
        )
        .unwrap();
        let logits = decoder.run_sequence(&golden.tokens("input_ids"), step_rows);
        (logits.trunk, logits.draft)
    };
    let results = Vec::from_iter(chunks.iter().map(run));
    assert_close(&results[0].0, &golden.floats("logits"), tolerance, file);
    assert!(results.iter().all(|result| *result == results[0]), "{file} depends on the chunks");
}

pub fn check_chain<B: Backend>(backend: B, file: &str, tolerance: f32) {
    let golden = golden(file);
    let heads = load(backend, &[file], PAGES).unwrap().run_chain(&golden.tokens("input_ids"));
    assert_eq!(heads.len(), 3);
    for (number, logits) in (1..).zip(heads) {
        assert_close(
            &logits,
            &golden.floats(&format!("mtp{number}_logits")),
            tolerance,
            (file, number),
        );
    }
}

#[test]
fn every_deepseek_gives_the_golden_logits() {
    for file in DEEPSEEKS.into_iter().flat_map(both_forms) {
        check_logits(|| Reference, &file, &[128, 7], 2e-4);
        check_logits(cpu, &file, &[128, 1, 23], F16_CACHE);
    }
}

#[test]
fn openpangu_and_its_three_heads_give_the_golden_logits() {
    for file in both_forms(OPENPANGU) {
        check_logits(|| Reference, &file, &[96, 7], 5e-4);
        check_logits(cpu, &file, &[96, 1, 2, 45], F16_CACHE);
        check_chain(Reference, &file, 5e-4);
        cpus().for_each(|cpu| check_chain(cpu, &file, F16_CACHE));
    }
}

#[test]
fn window_layers_take_no_room_in_the_pages() {
    let config = read_config(&open_checkpoint(&fixture(OPENPANGU), &[]).unwrap()).unwrap();
    let size = KvCacheSize { step_rows: 32, ..cache_size(PAGES) };
    let KvCacheBytes { page, ring } = size.bytes(&config, 0..config.layers.len(), Format::F16);
    // Two layers with an index, two with a window of 16, and four with three convolutions.
    assert_eq!(page, 2 * 16 * (96 + 64) * 2);
    assert_eq!(ring, 2 * (16 + 32) * 96 * 2 + 4 * 32 * (32 + 64 + 64) * 4);
}

#[test]
fn a_gguf_without_a_gating_function_is_told_by_its_bias() {
    let mut file = GgufFile::read("deepseek3-tiny/model-f16.gguf");
    file.metadata.remove("deepseek2.expert_gating_func");
    let (golden, saved) = (golden("deepseek3-tiny"), Saved::new(&file));
    let logits = load(Reference, &[saved.path()], PAGES)
        .unwrap()
        .run_sequence(&golden.tokens("input_ids"), 128);
    assert_close(&logits.trunk, &golden.floats("logits"), 2e-4, "sigmoid");
}

#[test]
fn quantised_files_of_each_layout_follow_the_golden_logits() {
    for name in DEEPSEEKS.into_iter().chain([OPENPANGU]) {
        let (golden, file) = (golden(name), quantized(&both_forms(name)[1], Format::Q8_0));
        let (tokens, expected) = (golden.tokens("input_ids"), golden.floats("logits"));
        let logits = load(cpu(), &[file.path()], PAGES).unwrap().run_sequence(&tokens, 50).trunk;
        let errors = errors_over(expected.len() / tokens.len(), &logits, &expected);
        assert!(errors.are_within(QUANTIZED), "{name}: {errors:?}");
    }
}

/// The error of a Q8_0 cache is real but small, and the same in any chunks.
pub fn check_q8_0_cache<B: Backend>(backend: impl Fn() -> B, name: &str) {
    let tokens = &golden(OPENPANGU).tokens("input_ids")[..48];
    let expected = load(Reference, &[name], PAGES).unwrap().run_sequence(tokens, 48).trunk;
    let [whole, chunked] = [48, 11].map(|chunk| {
        let size = KvCacheSize { is_q8_0: true, ..cache_size(PAGES) };
        load_sized(Placement::on(backend()), &[name], size)
            .unwrap()
            .run_sequence(tokens, chunk)
            .trunk
    });
    let errors = errors_over(expected.len() / tokens.len(), &whole, &expected);
    assert!(whole == chunked, "{name} depends on the chunks");
    assert!(errors.median >= 0.002 && errors.are_within([0.1, 0.2]), "{name}: {errors:?}");
}

#[test]
fn a_q8_0_cache_follows_the_exact_one() {
    for name in [XING, DEEPSEEKS[0], OPENPANGU] {
        check_q8_0_cache(|| Reference, name);
        check_q8_0_cache(cpu, name);
    }
}
