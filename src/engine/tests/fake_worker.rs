//! Tests the scheduler with a fake worker whose KV cache holds plain tokens and their bulk marks, and
//! whose output is a hash of what it finds there. Any wrong, stale or overwritten page changes the output.

use fastrand::Rng;

use super::*;
use crate::{
    engine::bulk::BulkPages,
    model::{MOST_RING_DRAFTS, RING_REWIND, RingId},
    worker::{Span, Step},
};

/// A token, and whether it is a bulk row.
type Row = (TokenId, bool);

pub struct FakeWorker {
    layers: Vec<FakeLayer>,
}

#[derive(Clone)]
struct FakeLayer {
    pages: Vec<[Row; PAGE_TOKENS]>,
    /// For each recent position, a ring holds the hash of all rows up to it. This stands in for a
    /// convolution's inputs.
    rings: Vec<[u64; RING_REWIND + 2]>,
}

fn hash(history: impl IntoIterator<Item = Row>) -> u64 {
    history.into_iter().fold(7, |hash, (token, is_bulk)| {
        Rng::with_seed(hash + 2 * u64::from(token.0) + u64::from(is_bulk)).u64(..1 << 60)
    })
}

fn token_from(hash: u64) -> TokenId {
    TokenId((hash % 50) as u32)
}

fn successor(history: &[TokenId], bulk: &BulkPages) -> TokenId {
    let marks = (0..).map(|position| bulk.has_page(position / PAGE_TOKENS));
    token_from(hash(history.iter().copied().zip(marks)))
}

pub fn rig_with_rings(rings: usize, mut config: EngineConfig) -> Rig<FakeWorker> {
    config.kv_cache.rings = rings;
    Rig::new(FakeWorker::new(&config), config)
}

impl FakeLayer {
    /// Caches a token, and returns the hash of all rows up to it.
    fn compute(&mut self, span: &Span, position: usize, token: TokenId) -> u64 {
        let (page, offset) = (position / PAGE_TOKENS, position % PAGE_TOKENS);
        self.pages[span.kv.pages[page].index()][offset] =
            (token, span.bulk_pages.get(page) == Some(&true));
        let rows = || span.kv.pages.iter().flat_map(|page| self.pages[page.index()]);
        let through = |last: usize| hash(rows().take(last + 1));
        let own = through(position);
        if let Some(ring) = self.rings.get_mut(span.kv.ring.index()) {
            for earlier in position.saturating_sub(2)..position {
                assert_eq!(ring[earlier % ring.len()], through(earlier));
            }
            ring[position % ring.len()] = own;
        }
        own
    }
}

impl FakeWorker {
    pub fn new(config: &EngineConfig) -> Self {
        let KvCacheCapacity { pages, rings } = config.kv_cache;
        let layer =
            FakeLayer { pages: vec![[(TokenId(0), false); _]; pages], rings: vec![[0; _]; rings] };
        Self { layers: vec![layer; config.scheduler.layers] }
    }

    fn copy_rings(&mut self, copies: &[(RingId, RingId)]) {
        for FakeLayer { rings, .. } in &mut self.layers {
            copies.iter().for_each(|(from, to)| rings[to.index()] = rings[from.index()]);
        }
    }

    /// Takes a token through the span's layers, and predicts the next.
    fn compute(&mut self, span: &Span, position: usize, token: TokenId) -> TokenId {
        let layers = self.layers[span.layers.clone()].iter_mut();
        let hashes = Vec::from_iter(layers.map(|layer| layer.compute(span, position, token)));
        assert!(hashes.iter().all(|&hash| hash == hashes[0]));
        token_from(hashes[0])
    }
}

impl Worker for FakeWorker {
    fn uses_bulk_rows(&self) -> bool {
        true
    }

    fn run(&mut self, step: &mut Step) -> anyhow::Result<Vec<Outcome>> {
        self.copy_rings(&step.kv_copies.before);
        let run_span = |span: &mut Span| {
            let rows = (span.start..).zip(span.tokens);
            let predicted: Vec<TokenId> =
                rows.map(|(position, &token)| self.compute(span, position, token)).collect();
            let mut outcome = Outcome::default();
            if let Some(scoring) = &span.scoring {
                let rows = predicted[scoring.first_row..].iter().zip(scoring.targets);
                outcome.scores = rows
                    .map(|(&next, target)| Logprobs {
                        chosen: target.0 as f32,
                        top: vec![(next, 0.0)],
                    })
                    .collect();
            }
            let mut next = span.sampler.is_some().then(|| predicted[predicted.len() - 1]);
            for position in (span.start + span.tokens.len()..).take(span.drafts.count()) {
                outcome.sampled.extend(next.map(|token| Sampled { token, logprobs: None }));
                // One draft in three is wrong, and leaves junk in the cache.
                let draft = next.filter(|token| token.0 % 3 != 0);
                outcome.drafts.push(draft.unwrap_or(TokenId(99)));
                next = Some(self.compute(span, position, draft.unwrap_or(TokenId(99))))
                    .filter(|_| draft.is_some());
            }
            outcome.sampled.extend(next.map(|token| Sampled { token, logprobs: None }));
            outcome
        };
        let outcomes = step.spans.iter_mut().map(run_span).collect();
        self.copy_rings(&step.kv_copies.after);
        Ok(outcomes)
    }
}

pub fn plain(prompt_len: u32, first_token: u32, max_tokens: usize) -> Request {
    request(
        &Vec::from_iter((first_token..first_token + prompt_len).map(TokenId)),
        max_tokens,
        SamplerSettings::default(),
        0,
    )
}

#[test]
fn a_long_prompt_is_read_in_chunks_beside_running_streams() {
    let mut rig = rig_with_rings(0, config(20, 32));
    rig.add(plain(5, 0, 50));
    assert_eq!(rig.step(2), [5]);
    rig.add(plain(70, 100, 50));
    assert_eq!([(); 4].map(|()| rig.step(2)), [[3, 29], [3, 29], [3, 12], [3, 3]]);
}

#[test]
fn a_prompt_takes_smaller_chunks_for_as_long_as_a_stream_is_waiting() {
    let mut config = config(20, 32);
    config.scheduler.shared_prompt_rows = 8;
    let mut rig = rig_with_rings(0, config);
    rig.add(plain(5, 0, 3));
    rig.add(plain(90, 100, 50));
    assert_eq!([(); 4].map(|()| rig.step(0)), [&[5, 8][..], &[1, 8], &[1, 8], &[32]]);
}

#[test]
fn sequences_beyond_the_slots_wait_their_turn() {
    let mut rig = rig_with_rings(0, config(20, 32));
    (0..6).for_each(|i| _ = rig.add(plain(3, i, 2)));
    assert_eq!([(); 4].map(|()| rig.step(0).len()), [4, 4, 2, 2]);
}

#[test]
fn the_prefix_that_went_unused_longest_is_evicted_from_its_end() {
    let mut rig = rig_with_rings(0, config(6, 64));
    let mut cached = |first_token| {
        let id = rig.add(plain(33, first_token, 1));
        rig.run(0);
        rig.transcripts[&id].cached_tokens
    };
    assert_eq!([100, 200, 100, 300, 100, 200].map(&mut cached), [0, 0, 32, 0, 32, 16]);
}

#[test]
fn with_rings_a_prefix_is_reused_from_where_a_prompt_or_an_answer_ended_or_two_prompts_parted() {
    let mut rig = rig_with_rings(12, config(60, 512));
    let mut ask = |prompt: &[TokenId]| {
        let id = rig.add(request(prompt, 40, SamplerSettings::default(), 0));
        rig.run(2);
        (rig.transcripts[&id].cached_tokens, rig.transcripts[&id].tokens())
    };
    let (first, other) = (Vec::from_iter((0..130).map(TokenId)), |token| [TokenId(token); 70]);
    let (_, answer) = ask(&first);
    assert_eq!(ask(&[&first, &answer, &other(1)[..]].concat()).0, 160);
    assert_eq!(ask(&[&first[..127], &other(2)].concat()).0, 112);
    assert_eq!([3, 4].map(|token| ask(&[&first[..50], &other(token)].concat()).0), [0, 48]);
}

#[test]
fn with_rings_chats_that_take_turns_each_find_their_own_prefix() {
    for (chats, repeats_answers) in [(10, true), (10, false), (20, true), (20, false)] {
        let mut rig = rig_with_rings(24, config(2000, 512));
        let system = Vec::from_iter((0..40).map(TokenId));
        let mut prompts = Vec::from_iter(
            (0..chats).map(|chat| [&system, &[TokenId(100 + chat); 50][..]].concat()),
        );
        let mut last_lens = vec![0; prompts.len()];
        for turn in 0..4 {
            for (prompt, last_len) in prompts.iter_mut().zip(&mut last_lens) {
                // The messages are short, so none has bulk rows.
                let mut request = request(prompt, 40, SamplerSettings::default(), 0);
                request.choices[0].prompt.bulk = BulkPages::default();
                let id = rig.add(request);
                rig.run(0);
                let transcript = &rig.transcripts[&id];
                assert!(transcript.cached_tokens + 20 > *last_len, "{chats} chats, turn {turn}");
                *last_len = prompt.len();
                prompt.extend(transcript.tokens().into_iter().filter(|_| repeats_answers));
                prompt.extend([TokenId(77); 35]);
            }
        }
    }
}

#[test]
fn random_traffic_on_a_small_pool_gives_right_answers_and_leaks_no_page() {
    check_random_traffic(1);
}

#[test]
fn so_it_does_when_chunks_take_several_steps() {
    check_random_traffic(3);
}

fn check_random_traffic(layers: usize) {
    let (mut preemptions, mut hits, mut cancellations, mut suspended) = (0, 0, 0, 0);
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let (slots, mut config) = (rng.usize(1..7), config(rng.usize(4..12), rng.usize(1..50)));
        config.scheduler.slots = slots;
        if layers > 1 {
            let shared_prompt_rows = rng.usize(1..12);
            config.scheduler = SchedulerConfig {
                layers,
                shared_prompt_rows,
                row_cost: RISING_COST,
                ..config.scheduler
            };
        }
        let SchedulerConfig { context, step_rows, .. } = config.scheduler;
        let rings = if seed % 2 == 0 { 0 } else { slots + rng.usize(..5) };
        let (mut rig, mut expected) = (rig_with_rings(rings, config), HashMap::new());
        while rig.transcripts.len() < 20 || !rig.is_idle() {
            if rig.transcripts.len() < 20 && (rig.is_idle() || rng.u8(..4) == 0) {
                // Prompts that share long beginnings.
                let fork = rng.u32(..60);
                let mut tokens = Vec::from_iter(
                    (0..rng.u32(1..60)).map(|i| TokenId(if i < fork { i } else { rng.u32(..2) })),
                );
                let (prompt_len, max_tokens, stop) =
                    (tokens.len(), rng.usize(..90), TokenId(rng.u32(..100)));
                let (score_prompt, reuse_prefix) = (rng.u8(..4) == 0, rng.u8(..8) > 0);
                let report = Some(crate::sampling::Report { alternatives: 1, after_chain: false });
                let mut request = request(
                    &tokens,
                    max_tokens,
                    SamplerSettings { report, ..SamplerSettings::default() },
                    0,
                );
                let bulk_pages = if rng.bool() { 0 } else { prompt_len / PAGE_TOKENS };
                let bulk = BulkPages::from_pages((0..bulk_pages).map(|_| rng.bool()));
                request.choices[0].prompt.bulk = bulk.clone();
                let options = RequestOptions {
                    stop_tokens: vec![stop],
                    score_prompt,
                    reuse_prefix,
                    ..request.options
                };
                let id = rig.add(Request { options, ..request });

                let score = |i: usize| Logprobs {
                    chosen: tokens[i].0 as f32,
                    top: vec![(successor(&tokens[..i], &bulk), 0.0)],
                };
                let scores = Vec::from_iter((1..prompt_len).filter(|_| score_prompt).map(score));
                while tokens.len() < context.min(prompt_len + max_tokens)
                    && !tokens[prompt_len..].contains(&stop)
                {
                    tokens.push(successor(&tokens, &bulk));
                }
                expected.insert(id, (tokens.split_off(prompt_len), scores));
            }
            let depth = rng.choice([0, 1, 2, 3, MOST_RING_DRAFTS]).unwrap();
            let spans = rig.step_showing(depth, |span| (span.rows(), span.is_whole()));
            let shared_rows: usize = spans.iter().filter(|span| span.1).map(|span| span.0).sum();
            assert!(shared_rows <= step_rows && spans.iter().all(|span| span.0 <= step_rows));
            suspended += rig.scheduler.suspended_chunks();
            let victim = SequenceId(rng.u64(..400));
            if rig.transcripts.get(&victim).is_some_and(|transcript| transcript.finish.is_none()) {
                rig.scheduler.cancel(victim);
                cancellations += usize::from(expected.remove(&victim).is_some());
            }
            let laggard = SequenceId(rng.u64(..60));
            rig.scheduler.pause(|id| id == laggard);
            let is_time = rig.is_idle() || rng.u8(..8) == 0;
            rig.scheduler.resume(|_| is_time);
        }
        for (id, expected) in expected {
            let transcript = &rig.transcripts[&id];
            assert!(transcript.finish.is_some(), "seed {seed}");
            assert_eq!((transcript.tokens(), transcript.scores()), expected, "seed {seed}");
            hits += usize::from(transcript.cached_tokens > 0);
        }
        rig.scheduler.audit();
        assert_eq!(rig.scheduler.load().pages_held, 0, "seed {seed}");
        preemptions += rig.scheduler.load().preemptions;
    }
    assert!(
        preemptions > 100 && hits > 100 && cancellations > 100,
        "{preemptions}, {hits}, {cancellations}"
    );
    assert!(if layers == 1 { suspended == 0 } else { suspended > 1000 }, "{suspended}");
}

#[test]
fn a_dead_engine_closes_its_streams() {
    struct Broken;
    impl Worker for Broken {
        fn run(&mut self, _: &mut Step) -> anyhow::Result<Vec<Outcome>> {
            anyhow::bail!("on purpose")
        }
    }
    let engine = Engine::start(Box::new(Broken), config(4, 8), None).unwrap();
    let mut updates = engine.submit(plain(3, 0, 5), 1).remove(0);
    assert!(
        std::iter::from_fn(|| updates.blocking_recv())
            .all(|update| update.progress.finish.is_none())
    );
    assert!(engine.submit(plain(3, 0, 5), 1)[0].blocking_recv().is_none());
}

#[test]
fn an_unread_stream_gives_up_the_only_slot_and_goes_on_when_it_is_read() {
    let mut config = config(8, 8);
    config.scheduler.slots = 1;
    let engine = Engine::start(Box::new(FakeWorker::new(&config)), config, None).unwrap();
    let read = |mut updates: Receiver<Update>| {
        let updates = std::iter::from_fn(|| updates.blocking_recv());
        Vec::from_iter(updates.flat_map(|update| update.progress.outcome.sampled))
    };
    let unread = engine.submit(plain(3, 0, 50), 4).remove(0);
    let expected = read(engine.submit(plain(3, 0, 50), 100).remove(0));
    assert_eq!((expected.len(), unread.len(), engine.stats().load.pages_held), (50, 4, 0));
    assert_eq!(read(unread), expected);
}
