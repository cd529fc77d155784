//! Runs the checks of `real_model.rs` on CUDA, and counts a decode step's kernel launches and bytes
//! read back.

use super::{real_model::*, *};
use crate::{
    backend::cuda::Cuda,
    fixtures::{DEEPSEEKS, Golden, OPENPANGU, XING},
    model::{
        Placement,
        testing::{load, quantized_fixture},
    },
    quant::Format,
    worker::ModelWorker,
};

/// The thresholds are so low that drafts or other sequences move a step from the kernels for few rows
/// to those for many.
fn cuda() -> Placement<Cuda> {
    Placement::on(Cuda::for_test("matvec_rows=3,attention_split_rows=3,attention_chunk=32"))
}

#[test]
fn greedy_tokens_and_drafts_are_the_fixtures_in_every_situation() {
    check_fixtures_drafts(cuda);
}

#[test]
fn a_seeded_request_gives_the_same_output_in_every_situation_and_at_every_depth() {
    let cases = [
        (Situation::Alone, 1),
        (Situation::Alone, 3),
        (Situation::AmongOthers, 2),
        (Situation::AfterPrefixHit, 3),
        (Situation::AfterPreemption, 0),
    ];
    check_same_output(cuda, XING, &samplers()[2..3], &cases[1..]);
    // The fixture's drafts are made to be right on its greedy path.
    assert!(check_same_output(cuda, XING, &samplers()[..1], &cases[..2]) > 10);
    let quantized = quantized_fixture(Format::Iq4Nl);
    check_same_output(cuda, quantized.path(), &samplers()[1..2], &cases[1..2]);
    check_same_output(
        || Placement { host_expert_layers: 2, ..Placement::on(Cuda::for_test("")) },
        quantized.path(),
        &samplers()[..1],
        &cases[1..2],
    );
}

#[test]
fn so_it_does_on_deepseek_and_openpangu() {
    check_same_output(cuda, DEEPSEEKS[1], &samplers()[..1], &[(Situation::AfterPrefixHit, 0)]);
    check_same_output(cuda, OPENPANGU, &samplers()[..1], &[(Situation::AfterPrefixHit, 1)]);
    check_chained_drafts(cuda, &[17]);
}

/// The tokens of a seeded request with the default sampler, and the counts of its last step.
fn last_step(tuning: &str, depth: usize) -> (Vec<TokenId>, [usize; 3]) {
    let backend = Cuda::for_test(tuning);
    let device = backend.device();
    let mut rig = Rig::new(ModelWorker::new(load(backend, &[XING], 4).unwrap()), config(4, 64));
    let id =
        rig.add(request(&Golden::xing().tokens("b.input_ids"), 40, SamplerSettings::default(), 3));
    (0..6).for_each(|_| _ = rig.step(depth));
    device.queue().counts = Default::default();
    rig.step(depth);
    let counts = device.queue().counts;
    (
        rig.transcripts[&id].tokens(),
        [counts.launches, counts.graph_launches, counts.bytes_read_back],
    )
}

#[test]
fn a_decode_step_is_13_launches_a_layer_in_graphs_and_reads_back_no_row_of_logits() {
    const SHORTLIST_BYTES: usize = 2048;
    // Kernel launches: 12 for the dense layer, 13 for each MoE layer, 2 for the embedding and final
    // norm, 3 for the LM head, and 2 copies of hidden states for the MTP head, whose row stays in the
    // backlog.
    let (trunk, head, catch_up) = (12 + 2 * 13 + 2, 3, 2);
    let (tokens, [launches, graphs, bytes]) = last_step("", 0);
    assert_eq!((launches, bytes), (trunk + head + catch_up, SHORTLIST_BYTES));
    assert_eq!(graphs, 2);

    let (drafted, [_, graphs, bytes]) = last_step("", 2);
    assert!(drafted.starts_with(&tokens));
    assert!(graphs >= 5 && bytes == 5 * SHORTLIST_BYTES, "{graphs}, {bytes}");

    assert_eq!(last_step("graph_rows=0", 0), (tokens, [launches, 0, SHORTLIST_BYTES]));
}
