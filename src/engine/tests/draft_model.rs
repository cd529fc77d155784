//! A second model as the drafter.

use super::{real_model::*, *};
use crate::{
    backend::{Backend, cpu::Cpu},
    fixtures::{Golden, XING},
    model::testing::load,
    worker::{CATCH_UP_ROWS, DraftModel, ModelWorker},
};

const MODEL: &str = "qwen2-tiny";

/// The trunk comes first in both arrays.
pub fn rig<B: Backend>(
    [ours, theirs]: [B; 2],
    models: [&str; 2],
    pages: usize,
) -> Rig<ModelWorker<B>> {
    let trunk = load(ours, &models[..1], pages).unwrap();
    let draft = DraftModel::new(load(theirs, &models[1..], pages).unwrap(), pages, 768);
    Rig::new(ModelWorker::new(trunk).with_draft_model(Some(draft)), config(pages, 40))
}

fn cpus() -> [Cpu; 2] {
    let cpu = cpu().last;
    [cpu.sibling(), cpu]
}

/// Requests that share prefixes, are preempted and reuse pages, with pauses in drafting.
fn traffic<W: Worker>(mut rig: Rig<W>, settings: &SamplerSettings, most: usize) -> Vec<Transcript> {
    let (tokens, mut rng) = (Golden::xing().tokens("a.input_ids"), fastrand::Rng::with_seed(1));
    let mut prompt = || &tokens[3 * rng.usize(..2)..][..rng.usize(1..50)];
    let ids = Vec::from_iter((0..24).map(|_| rig.add(request(prompt(), 40, settings.clone(), 7))));
    while !rig.is_idle() {
        let depth = rng.usize(..=most);
        (0..rng.usize(1..12)).for_each(|_| _ = (!rig.is_idle()).then(|| rig.step(depth)));
    }
    assert!(rig.scheduler.load().preemptions > 0 && rig.scheduler.load().cached_tokens > 0);
    ids.iter().map(|id| rig.transcripts.remove(id).unwrap()).collect()
}

#[test]
fn a_model_that_drafts_for_itself_is_never_wrong_whatever_its_pages_held_before() {
    let transcripts = traffic(rig(cpus(), [MODEL; 2], 12), &samplers()[0], 3);
    let steps = || transcripts.iter().flat_map(|transcript| &transcript.steps);
    assert!(steps().all(|step| step.accepted_drafts() == step.drafts.len()));
    assert!(steps().map(Outcome::accepted_drafts).sum::<usize>() > 300);
}

#[test]
fn drafts_change_nothing_and_are_the_draft_models_own_after_rejections() {
    let settings = SamplerSettings { temperature: 0.4, ..samplers()[0].clone() };
    let plain = traffic(rig(cpus(), [MODEL; 2], 12), &settings, 0);
    for draft in [MODEL, "mistral-tiny", XING] {
        let drafted = traffic(rig(cpus(), [MODEL, draft], 12), &settings, 3);
        assert!(drafted.iter().zip(&plain).all(|(a, b)| a.sampled() == b.sampled()), "{draft}");
    }

    let (mut rig, mut known) = (rig(cpus(), [MODEL; 2], 12), vec![TokenId(9); 5]);
    let (id, mut whole) =
        (rig.add(request(&known, 60, settings, 1)), load(cpu().last, &[MODEL], 8).unwrap());
    rig.run(3);
    let steps = &rig.transcripts[&id].steps;
    assert!(steps.iter().any(|step| (1..step.drafts.len()).contains(&step.accepted_drafts())));
    for step in steps {
        let logits = whole.run_sequence(&known, 128).trunk;
        let best = crate::token::best_token(&logits[logits.len() - 768..]);
        assert!(step.drafts.first().is_none_or(|&first| first == best));
        known.extend(step.sampled.iter().map(|sampled| sampled.token));
    }
}

#[test]
fn a_long_prompt_is_read_a_part_in_each_step_that_asks_for_drafts() {
    let mut rig = rig(cpus(), [MODEL; 2], 32);
    let prompt = Vec::from_iter((0..CATCH_UP_ROWS as u32 + 100).map(TokenId));
    let id = rig.add(request(&prompt, 20, samplers()[0].clone(), 0));
    while rig.transcripts[&id].tokens().len() < 5 {
        rig.step(0);
    }
    let drafts = [(); 3].map(|()| {
        rig.step(2);
        rig.transcripts[&id].steps.last().unwrap().accepted_drafts()
    });
    assert_eq!(drafts, [0, 2, 2]);
}
