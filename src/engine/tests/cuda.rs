//! Runs the checks of `real_model.rs` on CUDA, and counts a decode step's kernel launches and bytes
//! read back.

use super::{layered::salted, real_model::*, *};
use crate::{
    backend::cuda::Cuda,
    fixtures::{DEEPSEEKS, Golden, OPENPANGU, XING},
    model::{
        Placement,
        testing::{Saved, load, quantized_fixture, wide_file},
    },
    quant::{Format, testing::gguf_formats},
    sampling::Report,
    worker::{Fault, ModelWorker},
};

/// The thresholds are so low that drafts or other sequences move a step from the kernels for few rows
/// to those for many.
fn cuda() -> Placement<Cuda> {
    Placement::on(Cuda::for_test("matvec_rows=3,convert_rows=1,attention_chunk=64"))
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

#[test]
fn a_draft_model_shares_the_gpu() {
    let trunk = Cuda::for_test("");
    let host = Arc::new(std::sync::Mutex::new(cpu().last));
    let beside = Cuda::new(&trunk.device(), host);
    let mut rig = super::draft_model::rig([trunk, beside], ["qwen2-tiny"; 2], 8);
    let id = rig.add(request(&Golden::xing().tokens("b.input_ids"), 13, samplers()[0].clone(), 0));
    rig.run(3);
    assert_eq!(rig.transcripts[&id].steps.iter().map(Outcome::accepted_drafts).sum::<usize>(), 9);
}

#[test]
fn so_it_does_with_bulk_rows_in_any_chunks_and_after_a_prefix_hit() {
    let cuda = || Placement::on(Cuda::for_test("attention_stretch=128,attention_chunk=64"));
    check_bulk_rows(cuda);
}

#[test]
fn so_it_does_with_experts_on_the_host_which_run_on_the_gpu_for_bulk_rows() {
    check_bulk_rows(|| Placement {
        host_expert_layers: usize::MAX,
        ..Placement::on(Cuda::for_test(""))
    });
}

fn check_bulk_rows(cuda: fn() -> Placement<Cuda>) {
    let mut whole = rig_with(cuda(), XING, config(20, 512));
    let expected = whole.add(salted(270, ""));
    whole.run(0);
    let mut rig = rig_with(cuda(), XING, config(48, 75));
    for cached_tokens in [0, 256] {
        rig.add(salted(5, ""));
        let id = rig.add(salted(270, ""));
        rig.run(1);
        assert_eq!(rig.transcripts[&id].cached_tokens, cached_tokens);
        assert!(rig.transcripts[&id].sampled() == whole.transcripts[&expected].sampled());
    }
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

const SHORTLIST_BYTES: usize = 8192;

#[test]
fn a_decode_step_is_16_launches_a_layer_in_graphs_and_reads_back_no_row_of_logits() {
    // Kernel launches: 15 for the dense layer, 16 for each MoE layer, 3 for the embedding and final
    // norm, 4 for the LM head, and 2 copies of hidden states for the MTP head, whose row stays in the
    // backlog.
    let (trunk, head, catch_up) = (15 + 2 * 16 + 3, 4, 2);
    let (tokens, [launches, graphs, bytes]) = last_step("", 0);
    assert_eq!((launches, bytes), (trunk + head + catch_up, SHORTLIST_BYTES));
    assert_eq!(graphs, 2);

    let (drafted, [_, graphs, bytes]) = last_step("", 2);
    assert!(drafted.starts_with(&tokens));
    assert!(graphs >= 5 && bytes == 2 * 4 + 3 * SHORTLIST_BYTES, "{graphs}, {bytes}");

    assert_eq!(last_step("graph_rows=0", 0), (tokens, [launches, 0, SHORTLIST_BYTES]));
}

#[test]
fn top_p_and_top_n_sigma_draw_from_shortlists_what_they_would_from_whole_rows() {
    let top_p = SamplerSettings {
        top_k: 0,
        min_p: 0.0,
        top_p: 0.8,
        repeat_penalty: 1.05,
        repeat_last_n: usize::MAX,
        ..SamplerSettings::default()
    };
    for settings in [SamplerSettings { top_n_sigma: 1.0, ..top_p.clone() }, top_p] {
        // A report of log-probabilities needs the whole row.
        let report = Some(Report { alternatives: 0, after_chain: false });
        let [whole, short] = [report, None].map(|report| {
            let backend = Cuda::for_test("");
            let device = backend.device();
            let mut rig =
                Rig::new(ModelWorker::new(load(backend, &[XING], 4).unwrap()), config(4, 64));
            let settings = SamplerSettings { report, ..settings.clone() };
            let id = rig.add(request(&Golden::xing().tokens("b.input_ids"), 16, settings, 3));
            rig.run(0);
            let rows_read =
                (device.queue().counts.bytes_read_back - 16 * SHORTLIST_BYTES) / (4 * 768);
            (rig.transcripts[&id].tokens(), rows_read)
        });
        assert!(short.0 == whole.0 && short.1 <= 1 && whole.1 == 16, "{short:?} for {whole:?}");
    }
}

#[test]
fn a_nan_fails_its_request_with_every_weight_type() {
    for (index, format) in gguf_formats().into_iter().enumerate() {
        let mut file = wide_file(&[format]);
        let mut weights = [1.0; 256];
        weights[37] = f32::NAN;
        let name =
            ["blk.0.attn_norm.weight", "blk.2.ffn_norm.weight", "output_norm.weight"][index % 3];
        file.tensors.get_mut(name).unwrap().bytes = bytemuck::cast_slice(&weights).to_vec().into();
        let mut rig = rig_with(cuda(), Saved::new(&file).path(), config(4, 64));
        let id = rig.add(request(&[TokenId(5)], 1, SamplerSettings::default(), 1));
        rig.run(0);
        assert_eq!(
            rig.transcripts[&id].finish,
            Some(Finish::Failed(Fault::NotNumbers)),
            "{format}"
        );
    }
}
