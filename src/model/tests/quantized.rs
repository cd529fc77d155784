//! One flipped expert moves a row by whole units, so quantised paths are judged by the median
//! error, against the reference on the same weights.

use super::{PAGES, cpus};
use crate::{
    backend::{
        cpu::{Cpu, InstructionSet},
        reference::Reference,
    },
    fixtures::Golden,
    model::testing::{Saved, load, quantized_fixture, wide_model},
    quant::Format,
    sampling::{Candidates, Logprobs},
    token::TokenId,
};

const VOCABULARY: usize = 768;

/// Over the five best log-probabilities of each expected row.
pub fn median_error(actual: &[f32], expected: &[f32]) -> f32 {
    let (mut errors, mut candidates) = (Vec::new(), Candidates::default());
    for (actual, expected) in actual.chunks(VOCABULARY).zip(expected.chunks(VOCABULARY)) {
        candidates.reset(expected);
        let best = Logprobs::of(TokenId(0), &mut candidates, 5).top;
        candidates.reset(actual);
        errors.extend(best.into_iter().map(|(token, logprob)| {
            (Logprobs::of(token, &mut candidates, 0).chosen - logprob).abs()
        }));
    }
    errors.sort_by(f32::total_cmp);
    errors[errors.len() / 2]
}

fn check(model: &Saved, format: Format) {
    let tokens = Golden::xing().tokens("a.input_ids");
    let expected = load(Reference, &[model.path()], PAGES).unwrap().run_sequence(&tokens, 100);
    for cpu in cpus() {
        let kernels = cpu.describe();
        let actual = load(cpu, &[model.path()], PAGES).unwrap().run_sequence(&tokens, 100);
        let errors = [
            median_error(&actual.trunk, &expected.trunk),
            median_error(&actual.draft, &expected.draft),
        ];
        println!("{format:?}, {kernels}: {errors:?}");
        assert!(errors.iter().all(|&error| error < 0.25), "{format:?}, {kernels}: {errors:?}");
    }
}

#[test]
fn the_quantized_fixture_follows_the_reference() {
    for format in [Format::Q8_0, Format::Q4_0, Format::Q5_0, Format::Iq4Nl] {
        check(&quantized_fixture(format), format);
    }
}

#[test]
fn k_quants_follow_the_reference() {
    for format in [Format::Q4K, Format::Q6K] {
        check(&wide_model(&[format]), format);
    }
}

#[test]
fn logits_do_not_depend_on_chunks_or_threads() {
    let model = wide_model(&Format::ALL.map(|(format, ..)| format));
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
