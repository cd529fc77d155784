//! Tests chunks of prefill that take several steps: what a step may cost, and that no result depends on
//! where a chunk stops.

use fastrand::Rng;

use super::{
    fairness::InstantWorker,
    fake_worker::plain,
    real_model::{cpu, open, rig_with, samplers},
    *,
};
use crate::{
    backend::cpu::Cpu,
    fixtures::{DEEPSEEKS, OPENPANGU, XING},
    worker::ModelWorker,
};

/// Eight layers, and a budget of 128 rows through all of them.
fn instant_rig(step_rows: usize, row_cost: RowCost) -> Rig<InstantWorker> {
    let mut config = config(2000, step_rows);
    config.scheduler = SchedulerConfig {
        slots: 8,
        shared_prompt_rows: 128,
        layers: 8,
        row_cost,
        ..config.scheduler
    };
    Rig::new(InstantWorker, config)
}

#[test]
fn beside_a_stream_a_chunk_is_smaller_if_the_cpu_runs_its_experts() {
    let rows_beside_a_stream = |prompt_len| {
        let mut config = config(2000, 512);
        let row_cost = RowCost { per_other_row: 7.0, ..RowCost::FLAT };
        config.scheduler =
            SchedulerConfig { shared_prompt_rows: 128, row_cost, ..config.scheduler };
        let mut rig = Rig::new(InstantWorker, config);
        rig.add(plain(5, 0, 50));
        rig.step(0);
        rig.add(plain(prompt_len, 100, 1));
        rig.step_showing(0, |span| span.rows())[1]
    };
    // Only the longer prompt has bulk rows.
    assert_eq!([200, 520].map(rows_beside_a_stream), [16, 128]);
}

#[test]
fn a_long_prompt_goes_through_the_layers_in_even_chunks_beside_a_stream() {
    let mut rig = instant_rig(512, RowCost::FLAT);
    rig.add(plain(5, 0, 50));
    rig.step(0);
    rig.add(plain(520, 100, 1));
    let steps = [(); 5].map(|()| rig.step_showing(0, |span| (span.rows(), span.layers.clone())));
    let chunks = [(272, 0..3), (272, 3..6), (272, 6..8), (248, 0..4), (248, 4..8)];
    assert_eq!(steps, chunks.map(|chunk| [(1, 0..8), chunk]));
}

#[test]
fn a_lone_prompt_keeps_full_chunks_and_takes_fewer_layers_as_its_context_grows() {
    let mut rig = instant_rig(256, RISING_COST);
    rig.add(plain(2048, 0, 1));
    let mut spans = Vec::new();
    while !rig.is_idle() {
        spans.extend(rig.step_showing(0, |span| (span.rows(), span.layers.len())));
    }
    assert!(spans.is_sorted_by(|span, next| span.0 == 256 && span.1 >= next.1), "{spans:?}");
    assert_eq!((spans[0], spans[spans.len() - 1]), ((256, 2), (256, 1)));
}

#[test]
fn a_step_exceeds_its_budget_only_to_run_one_layer_of_one_chunk() {
    let (budget, mut most_suspended) = (128.0 * 8.0 * RISING_COST.base, 0);
    for seed in 0..6 {
        let (mut rng, mut rig) = (Rng::with_seed(seed), instant_rig(512, RISING_COST));
        rig.add(plain(1, 0, 1000));
        rig.step(0);
        for step in 1..400 {
            if rng.u8(..4) == 0 {
                let longest = rng.choice([30, 300, 3000]).unwrap();
                let mut request = plain(rng.u32(1..longest), 10_000 * step, 1);
                request.options.tenant = Tenant([rng.u8(..4); 32]);
                rig.add(request);
            }
            let spans = rig.step_showing(0, |span| {
                let pages = (span.start..).take(span.rows()).map(|position| position / PAGE_TOKENS);
                let row_work = |page: usize| {
                    RISING_COST.at(page * PAGE_TOKENS, span.bulk_pages.get(page) == Some(&true))
                };
                let work = pages.map(row_work).sum::<f64>() * span.layers.len() as f64;
                (work, span.layers.len())
            });
            // The first span is the stream's. Whole spans come before the others.
            let work = |spans: &[(f64, usize)]| spans.iter().map(|span| span.0).sum::<f64>();
            if work(&spans[1..]) > budget {
                let ((_, layers), others) = spans[1..].split_last().unwrap();
                assert!(*layers == 1 && work(others) <= budget / 2.0, "seed {seed}: {spans:?}");
            }
            most_suspended = most_suspended.max(rig.scheduler.suspended_chunks());
        }
    }
    assert!((3..=4).contains(&most_suspended), "{most_suspended}");
}

/// Its budget is so small that a step takes a full chunk through one layer.
fn layered_rig(model: &str, step_rows: usize) -> Rig<ModelWorker<Cpu>> {
    let ((model_config, _), mut config) = (open(model), config(48, step_rows));
    let (layers, row_cost) = (model_config.layers.len(), RowCost::of(&model_config));
    config.scheduler =
        SchedulerConfig { shared_prompt_rows: 1, layers, row_cost, ..config.scheduler };
    rig_with(cpu(), model, config)
}

/// Its tokens are within every fixture's vocabulary. Requests with the same `salt` share a prefix cache.
pub fn salted(prompt_len: usize, salt: &str) -> Request {
    let mut rng = Rng::with_seed(1);
    let prompt = Vec::from_iter((0..prompt_len).map(|_| TokenId(rng.u32(..256))));
    let mut request = request(&prompt, 4, samplers()[0].clone(), 0);
    request.options.cache_scope = CacheScope::new(Tenant::default(), salt);
    request
}

fn check_interruptions(model: &str) {
    let (config, has_mtp) = open(model);
    let (layers, depth) = (config.layers.len(), if has_mtp { 2 } else { 0 });
    // With the drafts, which show what the MTP heads have cached.
    let finish = |rig: &mut Rig<ModelWorker<Cpu>>, id| {
        rig.run(depth);
        let steps = rig.transcripts[&id].steps.iter();
        Vec::from_iter(steps.filter(|step| !step.sampled.is_empty()).cloned())
    };
    let mut whole = rig_with(cpu(), model, super::config(8, 512));
    let id = whole.add(salted(64, ""));
    let (expected, mut rig) = (finish(&mut whole, id), layered_rig(model, 32));
    assert!(!expected.is_empty());
    for layer in 1..layers {
        for interruption in ["cancel", "pause", "preempt"] {
            let case = format!("{interruption} before layer {layer}");
            let id = rig.add(salted(64, &case));
            // The second chunk is interrupted, so that the first has left pages and a ring.
            let is_there = |span: &Span| span.start > 0 && span.layers.end == layer;
            while rig.step_showing(depth, is_there) != [true] {}
            assert_eq!(rig.scheduler.suspended_chunks(), 1);
            match interruption {
                "cancel" => rig.scheduler.cancel(id),
                "pause" => rig.scheduler.pause(|_| true),
                _ => rig.scheduler.preempt(id),
            }
            rig.scheduler.resume(|_| true);
            assert!(interruption == "cancel" || finish(&mut rig, id) == expected, "{case}");
            let later = rig.add(salted(64, &case));
            assert!(finish(&mut rig, later) == expected, "after {case}");
        }
    }
}

#[test]
fn a_chunk_that_is_dropped_between_any_two_layers_leaves_no_trace() {
    [XING, "llama-tiny", DEEPSEEKS[0], DEEPSEEKS[2]].into_iter().for_each(check_interruptions);
}

#[test]
fn nor_does_it_in_openpangus_rings() {
    check_interruptions(OPENPANGU);
}

#[test]
fn a_prompt_with_bulk_rows_gives_the_same_bits_however_it_is_computed() {
    let subject = |salt, score_prompt| {
        let mut request = salted(270, salt);
        assert!(request.choices[0].prompt.bulk.has_page(13));
        request.options.score_prompt = score_prompt;
        request
    };
    let mut whole = rig_with(cpu(), XING, config(20, 512));
    let id = whole.add(subject("", true));
    whole.run(0);
    let expected = &whole.transcripts[&id];

    let mut alone = layered_rig(XING, 100);
    let id = alone.add(subject("", true));
    alone.run(2);
    assert!(alone.transcripts[&id].scores() == expected.scores());
    assert!(alone.transcripts[&id].sampled() == expected.sampled());

    // Whole chunks of an odd size share their passes with rows that are not bulk. The short prompts
    // start with the same tokens, but their pages must not be shared.
    for mut rig in [rig_with(cpu(), XING, config(48, 37)), layered_rig(XING, 48)] {
        rig.add(salted(40, ""));
        rig.run(0);
        for cached_tokens in [0, 256] {
            let id = rig.add(subject("", false));
            rig.add(salted(20, ""));
            rig.run(2);
            assert_eq!(rig.transcripts[&id].cached_tokens, cached_tokens);
            assert!(rig.transcripts[&id].sampled() == expected.sampled(), "{cached_tokens}");
        }
    }
}
