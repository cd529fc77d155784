//! Whole models on CUDA, to the same tolerances as on the CPU.

use super::{
    PAGES, cpu, families,
    fp8::check_fp8,
    golden::*,
    quantized::{QUANTIZED, errors},
    relatives, stages,
};
use crate::{
    backend::{cuda::Cuda, reference::Reference},
    fixtures::{DEEPSEEKS, Golden, LLAMAS_RELATIVES, OPENPANGU, XING, XING_GGUF},
    model::{
        Placement,
        testing::{load, quantized_fixture, wide_model},
    },
    quant::{Format, testing::gguf_formats},
};

fn cuda() -> Cuda {
    Cuda::for_test("")
}

#[test]
fn cuda_gives_the_publishers_logits() {
    check_xing(Placement::on(cuda()), &[XING], F16_CACHE);
    check_hyper_connection(cuda(), XING);
}

#[test]
fn stages_stops_and_skipped_rows_change_no_logit() {
    stages::check_a_stage_for_each_layer(cuda, XING);
    stages::check_stops(cuda, OPENPANGU);
    stages::check_skipped_rows(cuda);
}

#[test]
fn so_it_does_with_stages_on_the_cpu_before_and_between_gpus() {
    check_xing(Placement::on(cuda()).with_stage(cpu(), 2), &[XING], F16_CACHE);
    check_xing(
        Placement::on(cuda()).with_stage(cuda(), 1).with_stage(cpu(), 1),
        &[XING],
        F16_CACHE,
    );
}

#[test]
fn so_it_does_with_some_experts_on_the_host() {
    check_xing(
        Placement { host_expert_layers: 2, ..Placement::on(cuda()) },
        &[XING_GGUF],
        F16_CACHE,
    );
}

#[test]
fn so_it_does_on_the_long_prompt() {
    check_tail(cuda(), "xing4_0-tiny-gguf/trunk-bf16.gguf", &Golden::xing(), "long.", F16_CACHE);
}

#[test]
fn llama_gives_the_logits_of_transformers() {
    for file in ["llama-tiny", "llama-tiny/model-f16.gguf"] {
        check_tail(cuda(), file, &Golden::open("llama-tiny/expected.safetensors"), "", F16_CACHE);
    }
}

#[test]
fn so_do_its_relatives() {
    for name in LLAMAS_RELATIVES {
        relatives::check(cuda, name, &[128, 37], F16_CACHE);
    }
}

#[test]
fn adapters_give_the_logits_of_peft() {
    super::lora::check(cuda, F16_CACHE);
}

#[test]
fn every_deepseek_gives_the_golden_logits() {
    DEEPSEEKS
        .into_iter()
        .for_each(|name| families::check_logits(cuda, name, &[100], families::F16_CACHE));
}

#[test]
fn openpangu_and_its_three_heads_give_the_golden_logits() {
    families::check_logits(cuda, OPENPANGU, &[96, 13], families::F16_CACHE);
    families::check_chain(cuda(), OPENPANGU, families::F16_CACHE);
}

#[test]
fn a_q8_0_cache_follows_the_exact_one() {
    [DEEPSEEKS[0], OPENPANGU].into_iter().for_each(|name| families::check_q8_0_cache(cuda, name));
}

#[test]
fn fp8_gives_the_logits_of_its_weights_in_f32() {
    check_fp8([cuda()].into_iter());
}

#[test]
fn quantized_models_follow_the_reference_whatever_the_chunks() {
    let tokens = &Golden::xing().tokens("a.input_ids")[..40];
    for model in [quantized_fixture(Format::Iq4Nl), wide_model(&gguf_formats())] {
        let expected = load(Reference, &[model.path()], PAGES).unwrap().run_sequence(tokens, 40);
        let [whole, chunked] = [40, 7]
            .map(|chunk| load(cuda(), &[model.path()], PAGES).unwrap().run_sequence(tokens, chunk));
        let errors = [errors(&whole.trunk, &expected.trunk), errors(&whole.draft, &expected.draft)];
        assert!(errors.iter().all(|errors| errors.are_within(QUANTIZED)), "{errors:?}");
        assert!(whole.trunk == chunked.trunk && whole.draft == chunked.draft);
    }
}
