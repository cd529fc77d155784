//! Compares quantised kernels with the reference back end on the same weights. Rounding can make the
//! MoE router choose another expert, which moves that row's logits by 1 or more. So the tests limit
//! percentiles of the error, and not its maximum.

use super::{PAGES, cpus};
use crate::{
    backend::{
        cpu::{Cpu, InstructionSet},
        reference::Reference,
    },
    fixtures::{Golden, XING, XING_GGUF, fixture},
    model::{
        Placement, Weights, open_checkpoint, read_config,
        testing::{Saved, cache_size, load, quantized_fixture, wide_model},
    },
    quant::{Format, testing::gguf_formats},
    sampling::{Candidates, Logprobs},
    token::TokenId,
    weights::Checkpoint,
};

const VOCABULARY: usize = 768;
/// Limits on the median and the 90th percentile. The worst format measures 0.21 and 1.02.
pub const QUANTIZED: [f32; 2] = [0.25, 1.5];

/// Absolute errors in the log-probabilities of each expected row's five likeliest tokens.
#[derive(Debug)]
pub struct Errors {
    pub median: f32,
    pub percentile_90: f32,
}

impl Errors {
    pub fn are_within(&self, [median, percentile_90]: [f32; 2]) -> bool {
        self.median < median && self.percentile_90 < percentile_90
    }
}

pub fn errors(actual: &[f32], expected: &[f32]) -> Errors {
    errors_over(VOCABULARY, actual, expected)
}

pub fn errors_over(vocabulary: usize, actual: &[f32], expected: &[f32]) -> Errors {
    assert!(actual.len() == expected.len() && actual.iter().all(|logit| logit.is_finite()));
    let (mut errors, mut candidates) = (Vec::new(), Candidates::default());
    for (actual, expected) in actual.chunks(vocabulary).zip(expected.chunks(vocabulary)) {
        candidates.reset(expected);
        let best = Logprobs::of(TokenId(0), &mut candidates, 5).top;
        candidates.reset(actual);
        errors.extend(best.into_iter().map(|(token, logprob)| {
            (Logprobs::of(token, &mut candidates, 0).chosen - logprob).abs()
        }));
    }
    errors.sort_by(f32::total_cmp);
    Errors { median: errors[errors.len() / 2], percentile_90: errors[errors.len() * 9 / 10] }
}

fn check(model: &Saved, format: Format) {
    let tokens = Golden::xing().tokens("a.input_ids");
    let expected = load(Reference, &[model.path()], PAGES).unwrap().run_sequence(&tokens, 100);
    for cpu in cpus() {
        let kernels = cpu.describe();
        let actual = load(cpu, &[model.path()], PAGES).unwrap().run_sequence(&tokens, 100);
        let errors =
            [errors(&actual.trunk, &expected.trunk), errors(&actual.draft, &expected.draft)];
        println!("{format:?}, {kernels}: {errors:?}");
        assert!(
            errors.iter().all(|errors| errors.are_within(QUANTIZED)),
            "{format:?}, {kernels}: {errors:?}"
        );
    }
}

#[test]
fn the_quantized_fixture_follows_the_reference() {
    for format in [Format::Q8_0, Format::Q4_0, Format::Q5_0, Format::Iq4Nl] {
        check(&quantized_fixture(format), format);
    }
}

#[test]
fn a_random_model_in_every_quantised_format_follows_the_reference() {
    for format in Format::all().filter(|format| format.is_quantized()) {
        check(&wide_model(&[format]), format);
    }
}

#[test]
fn sixteen_bit_weights_rounded_at_load_follow_the_reference() {
    let tokens = Golden::xing().tokens("a.input_ids");
    for file in [XING, XING_GGUF] {
        let expected = load(Reference, &[file], PAGES).unwrap().run_sequence(&tokens, 100).trunk;
        let mut checkpoint = open_checkpoint(&fixture(file), &[]).unwrap();
        let size = |checkpoint: &Checkpoint| {
            checkpoint.sizes().map(|t| t.format.bytes_for(t.weights)).sum::<usize>()
        };
        let before = size(&checkpoint);
        checkpoint.quantize_on_load = true;
        assert!(size(&checkpoint) < before * 3 / 5, "{file}");
        let weights = Weights::load(
            Placement::on(super::cpu()),
            &read_config(&checkpoint).unwrap(),
            &checkpoint,
            || (),
        );
        let actual = weights
            .unwrap()
            .with_kv_cache(cache_size(PAGES))
            .unwrap()
            .run_sequence(&tokens, 100)
            .trunk;
        let errors = errors(&actual, &expected);
        assert!(errors.median >= 0.005 && errors.are_within(QUANTIZED), "{file}: {errors:?}");
    }
}

#[test]
fn logits_do_not_depend_on_chunks_or_threads() {
    let model = wide_model(&gguf_formats());
    let tokens = &Golden::xing().tokens("a.input_ids")[..40];
    for (file, set) in [model.path(), "llama-tiny"]
        .into_iter()
        .flat_map(|file| InstructionSet::available().map(move |set| (file, set)))
    {
        let run = |threads, chunk| {
            let logits = load(Cpu::new(threads, Some(set)).unwrap(), &[file], PAGES)
                .unwrap()
                .run_sequence(tokens, chunk);
            (logits.trunk, logits.draft)
        };
        let whole = run(1, 40);
        for (threads, chunk) in [(2, 1), (3, 2), (1, 7), (5, 13)] {
            assert!(run(threads, chunk) == whole, "{set:?}, {threads} threads, chunks of {chunk}");
        }
    }
}
