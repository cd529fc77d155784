//! Tests the scheduler with real models. A request's tokens and log-probabilities must be the same to
//! the bit, whatever the batching, caching and drafting.

use super::*;
use crate::{
    backend::{Backend, cpu::Cpu},
    fixtures::{DEEPSEEKS, Golden, LLAMAS_RELATIVES, OPENPANGU, XING, fixture},
    model::{
        KvCacheSize, ModelConfig, Placement, needs_rings, open_checkpoint, read_config,
        testing::{cache_size, deepseek_with_mtp_head, load_sized, quantized_fixture},
    },
    quant::Format,
    sampling::{Report, Stage},
    worker::ModelWorker,
};

#[derive(Clone, Copy, Debug)]
pub enum Situation {
    Alone,
    AmongOthers,
    AfterPrefixHit,
    AfterPreemption,
}

const SITUATIONS: [Situation; 4] = [
    Situation::Alone,
    Situation::AmongOthers,
    Situation::AfterPrefixHit,
    Situation::AfterPreemption,
];

fn rig_for<B: Backend>(
    placement: Placement<B>,
    model: &str,
    pages: usize,
    step_rows: usize,
) -> Rig<ModelWorker<B>> {
    rig_with(placement, model, config(pages, step_rows))
}

pub fn rig_with<B: Backend>(
    placement: Placement<B>,
    model: &str,
    mut config: EngineConfig,
) -> Rig<ModelWorker<B>> {
    let step_rows = config.scheduler.step_rows;
    let size = KvCacheSize { step_rows, ..cache_size(config.kv_cache.pages) };
    let decoder = load_sized(placement, &[model], size).unwrap();
    config.kv_cache.rings = if needs_rings(&decoder.config) { size.rings } else { 0 };
    Rig::new(ModelWorker::new(decoder), config)
}

pub fn open(model: &str) -> (ModelConfig, bool) {
    let checkpoint = open_checkpoint(&fixture(model), &[]).unwrap();
    let config = read_config(&checkpoint).unwrap();
    (config.clone(), config.has_mtp(&checkpoint))
}

fn within_vocabulary(model: &str, tokens: Vec<TokenId>) -> Vec<TokenId> {
    let vocabulary = open(model).0.vocabulary as u32;
    tokens.into_iter().map(|token| TokenId(token.0 % vocabulary)).collect()
}

/// Runs a request that has more than a page of prompt.
fn run<B: Backend>(
    placement: Placement<B>,
    model: &str,
    situation: Situation,
    depth: usize,
    subject: impl Fn() -> Request,
) -> Transcript {
    let (pages, step_rows) = match situation {
        Situation::Alone | Situation::AfterPrefixHit => (32, 512),
        Situation::AmongOthers => (32, 11),
        Situation::AfterPreemption => (5, 512),
    };
    let depth = if open(model).1 { depth } else { 0 };
    let mut rig = rig_for(placement, model, pages, step_rows);
    let filler = within_vocabulary(model, Golden::xing().tokens("a.input_ids"));
    let other = |prompt: std::ops::Range<usize>| {
        request(&filler[prompt], 48, SamplerSettings::default(), 1)
    };
    match situation {
        Situation::Alone => {}
        Situation::AmongOthers => {
            [3..8, 10..50].into_iter().for_each(|prompt| _ = rig.add(other(prompt)))
        }
        Situation::AfterPrefixHit => {
            // Another conversation, which shares the first page and drafts nothing.
            let shared =
                [&subject().choices[0].prompt.tokens()[..PAGE_TOKENS], &filler[..9]].concat();
            rig.add(request(&shared, 5, SamplerSettings::default(), 2));
            rig.run(0);
        }
        Situation::AfterPreemption => _ = rig.add(other(0..31)),
    }
    let id = rig.add(subject());
    if matches!(situation, Situation::AmongOthers) {
        rig.add(other(60..90));
    }
    rig.run(depth);
    let transcript = rig.transcripts.remove(&id).unwrap();
    assert_eq!(transcript.cached_tokens > 0, matches!(situation, Situation::AfterPrefixHit));
    assert_eq!(
        rig.scheduler.load().preemptions > 0,
        matches!(situation, Situation::AfterPreemption)
    );
    transcript
}

/// The fixture's sequence `b` with the first four of its greedy tokens: a page and one token.
fn prompt() -> Vec<TokenId> {
    [Golden::xing().tokens("b.input_ids"), Golden::xing().tokens("b.greedy")[..4].into()].concat()
}

pub fn samplers() -> [SamplerSettings; 4] {
    let base = SamplerSettings {
        report: Some(Report { alternatives: 3, after_chain: false }),
        ..SamplerSettings::default()
    };
    [
        SamplerSettings { temperature: 0.0, ..base.clone() },
        SamplerSettings {
            temperature: 0.3,
            top_n_sigma: 1.0,
            repeat_penalty: 1.2,
            dry_multiplier: 0.8,
            xtc_probability: 0.2,
            dynatemp_range: 0.2,
            ..base.clone()
        },
        SamplerSettings { mirostat: 2, mirostat_tau: 1.5, ..base.clone() },
        SamplerSettings {
            stages: vec![Stage::MinP, Stage::AdaptiveP],
            adaptive_target: 0.6,
            ..base
        },
    ]
}

pub fn cpu() -> Placement<Cpu> {
    Placement::on(Cpu::new(2, None).unwrap())
}

fn check_everything(model: &str) -> usize {
    let cases =
        SITUATIONS.into_iter().flat_map(|situation| (0..=3).map(move |depth| (situation, depth)));
    check_same_output(cpu, model, &samplers(), &Vec::from_iter(cases))
}

/// Returns how many drafts were accepted.
pub fn check_same_output<B: Backend>(
    place: fn() -> Placement<B>,
    model: &str,
    samplers: &[SamplerSettings],
    cases: &[(Situation, usize)],
) -> usize {
    let (mut accepted, prompt) = (0, within_vocabulary(model, prompt()));
    for (index, settings) in samplers.iter().enumerate() {
        let subject = || request(&prompt, 40, settings.clone(), 5);
        let expected = run(place(), model, Situation::Alone, 0, subject).sampled();
        assert_eq!(expected.len(), 40);
        for &(situation, depth) in cases {
            let transcript = run(place(), model, situation, depth, subject);
            assert!(
                transcript.sampled() == expected,
                "sampler {index}, {situation:?}, depth {depth}"
            );
            accepted += transcript.steps.iter().map(Outcome::accepted_drafts).sum::<usize>();
        }
    }
    accepted
}

#[test]
fn a_seeded_request_gives_the_same_output_in_every_situation_and_at_every_depth() {
    assert!(check_everything(XING) > 100);
}

#[test]
fn so_it_does_on_quantized_weights() {
    let accepted =
        [Format::Iq4Nl, Format::Q8_0].map(|f| check_everything(quantized_fixture(f).path()));
    assert!(accepted.iter().sum::<usize>() > 20);
}

#[test]
fn so_it_does_on_llama() {
    assert_eq!(check_everything("llama-tiny"), 0);
}

#[test]
fn so_it_does_on_every_deepseek() {
    let with_drafts = deepseek_with_mtp_head();
    let cases = SITUATIONS.map(|situation| (situation, 2));
    let accepted = [DEEPSEEKS[0], DEEPSEEKS[1], with_drafts.path()]
        .map(|model| check_same_output(cpu, model, &samplers()[..2], &cases));
    assert!(
        accepted.map(|count| count > 0) == [false, false, true],
        "only the last model has an MTP head: {accepted:?}"
    );
}

#[test]
fn so_it_does_on_llamas_relatives() {
    let cases = SITUATIONS.map(|situation| (situation, 2));
    for model in LLAMAS_RELATIVES {
        check_same_output(cpu, model, &samplers()[..2], &cases);
    }
}

#[test]
fn glms_mtp_head_drafts_what_one_pass_over_the_same_tokens_would() {
    let (model, mut known) = ("glm4_moe-tiny", prompt());
    let (mut rig, mut whole) =
        (rig_for(cpu(), model, 8, 64), load_sized(cpu(), &[model], cache_size(8)).unwrap());
    let id = rig.add(request(&known, 9, samplers()[0].clone(), 0));
    rig.run(1);
    let steps = &rig.transcripts[&id].steps;
    assert!(steps.iter().filter(|step| !step.drafts.is_empty()).count() >= 3);
    for step in steps {
        let logits = whole.run_sequence(&known, 64).draft;
        let expected = crate::token::best_token(&logits[logits.len() - 768..]);
        assert!(step.drafts.iter().all(|&draft| draft == expected));
        known.extend(step.sampled.iter().map(|sampled| sampled.token));
    }
}

#[test]
fn so_it_does_on_openpangu() {
    check_everything(OPENPANGU);
}

#[test]
fn so_it_does_in_two_stages() {
    let staged = || cpu().with_stage(cpu().last, 2);
    let cases = SITUATIONS.map(|situation| (situation, 2));
    assert!(check_same_output(staged, XING, &samplers()[..1], &cases) > 10);
    check_chained_drafts(staged, &[17]);
}

#[test]
fn a_chain_drafts_what_one_pass_over_the_same_tokens_would() {
    check_chained_drafts(cpu, &[1, 2, 17, 50]);
}

/// Each prompt is asked twice, so that the heads also go on from a saved ring.
pub fn check_chained_drafts<B: Backend>(place: fn() -> Placement<B>, prompt_lens: &[usize]) {
    let tokens = within_vocabulary(OPENPANGU, Golden::xing().tokens("a.input_ids"));
    let (mut rig, mut whole) = (
        rig_for(place(), OPENPANGU, 16, 20),
        load_sized(place(), &[OPENPANGU], cache_size(8)).unwrap(),
    );
    for &len in prompt_lens {
        for pause in [1, 3] {
            let id = rig.add(request(&tokens[..len], pause + 4, samplers()[0].clone(), 0));
            while rig.transcripts[&id].tokens().len() < pause {
                rig.step(0);
            }
            let mut known = [&tokens[..len], &rig.transcripts[&id].tokens()].concat();
            rig.step(3);
            let drafts = rig.transcripts[&id].steps.last().unwrap().drafts.clone();
            assert_eq!(drafts.len(), 3);
            for (head, draft) in drafts.into_iter().enumerate() {
                let logits = &whole.run_chain(&known)[head];
                assert_eq!(
                    draft,
                    crate::token::best_token(&logits[logits.len() - 320..]),
                    "{len}, {pause}, head {head}"
                );
                known.push(draft);
            }
            rig.run(2);
            assert!(pause == 1 || rig.transcripts[&id].cached_tokens == (len - 1) / 16 * 16);
        }
    }
}

#[test]
fn looked_up_drafts_change_nothing_whether_right_or_wrong() {
    // The bias leaves two possible tokens, at odds of 9 to 1. The output then repeats itself, so prompt
    // lookup is often right and sometimes wrong.
    let settings = SamplerSettings {
        logit_bias: vec![(TokenId(40), 2220.0), (TokenId(41), 2000.0)],
        stages: vec![Stage::Temperature],
        temperature: 100.0,
        ..samplers()[0].clone()
    };
    for (model, depth) in [("llama-tiny", 0), (XING, 0), (XING, 1), (OPENPANGU, 1)] {
        let run = |most_looked_up, depth| {
            let mut rig = Rig { most_looked_up, ..rig_for(cpu(), model, 16, 20) };
            let prompt = within_vocabulary(model, prompt());
            let id = rig.add(request(&prompt, 120, settings.clone(), 0));
            rig.add(request(&prompt[3..], 30, settings.clone(), 0));
            rig.run(depth);
            rig.transcripts.remove(&id).unwrap()
        };
        let (plain, drafted) = (run(0, 0), run(7, depth));
        assert!(drafted.sampled() == plain.sampled(), "{model}");
        let looked_up = || drafted.steps.iter().filter(|step| step.drafts.len() > depth.max(1));
        assert!(looked_up().any(|step| step.accepted_drafts() == step.drafts.len()), "{model}");
        assert!(looked_up().any(|step| step.accepted_drafts() < step.drafts.len()), "{model}");
    }
}

#[test]
fn greedy_tokens_and_drafts_are_the_fixtures_in_every_situation() {
    check_fixtures_drafts(cpu);
}

pub fn check_fixtures_drafts<B: Backend>(place: fn() -> Placement<B>) {
    let golden = Golden::xing();
    let [greedy, first, second] =
        ["b.greedy", "b.draft1", "b.draft2"].map(|key| golden.tokens(key));
    for situation in SITUATIONS {
        let transcript =
            run(place(), XING, situation, 2, || request(&prompt(), 40, samplers()[0].clone(), 0));
        assert_eq!(transcript.tokens()[..20], greedy[4..], "{situation:?}");
        // `chosen` indexes the greedy token that a step's drafts follow.
        let (mut chosen, mut checked) = (3, 0);
        for step in &transcript.steps {
            if chosen < first.len() {
                assert!(
                    [first[chosen], second[chosen]].starts_with(&step.drafts),
                    "{situation:?} at {chosen}"
                );
                checked += step.drafts.len();
            }
            chosen += step.sampled.len();
        }
        assert!(checked >= 10, "{situation:?} made {checked} drafts");
    }
}

#[test]
fn drafts_are_the_same_after_a_pause_in_drafting_on_pages_that_others_have_just_left() {
    let last_drafts = |pause: usize, others: usize| {
        let worker = ModelWorker::new(load_sized(cpu(), &[XING], cache_size(8)).unwrap());
        let mut rig = Rig::new(worker, config(8, 64));
        for other in 0..others {
            rig.add(request(&prompt()[5 + other..][..3], 4, samplers()[0].clone(), 0));
            rig.run(0);
        }
        let id = rig.add(request(&prompt()[..4], 90, samplers()[0].clone(), 0));
        (0..pause).for_each(|_| _ = rig.step(0));
        rig.step(3);
        let known = [&prompt()[..4], &rig.transcripts[&id].tokens()[..pause]].concat();
        (known, rig.transcripts[&id].steps[pause].drafts.clone())
    };
    for pause in [2, 13, 20, 45, 70] {
        let (known, drafts) = last_drafts(pause, 2);
        // The expected draft comes from a single pass over the same tokens, which uses no MTP backlog.
        let mut decoder = load_sized(cpu(), &[XING], cache_size(8)).unwrap();
        let logits = decoder.run_sequence(&known, known.len()).draft;
        assert_eq!(drafts[0], crate::token::best_token(&logits[logits.len() - 768..]));
        assert_eq!(drafts, last_drafts(pause, 0).1, "after {pause} steps");
    }
}

#[test]
fn prompt_scores_are_the_fixtures_even_when_the_prompt_is_cached() {
    let (golden, decoder) = (Golden::xing(), load_sized(cpu(), &[XING], cache_size(16)).unwrap());
    let (tokens, logits) = (golden.tokens("a.input_ids"), golden.floats("a.logits"));
    let logprob = |(row, token): (&[f32], &TokenId)| {
        row[token.index()] - row.iter().map(|x| x.exp()).sum::<f32>().ln()
    };
    let expected: Vec<f32> = logits.chunks(768).zip(&tokens[1..]).map(logprob).collect();
    let mut rig = Rig::new(ModelWorker::new(decoder), config(16, 70));
    for _ in 0..2 {
        let mut request = request(&tokens, 0, samplers()[0].clone(), 0);
        request.options.score_prompt = true;
        let id = rig.add(request);
        rig.run(2);
        let scores = Vec::from_iter(rig.transcripts[&id].scores().iter().map(|score| score.chosen));
        crate::fixtures::assert_close(&scores, &expected, 2e-2, "scores");
        assert_eq!(rig.transcripts[&id].tokens(), []);
    }
}
