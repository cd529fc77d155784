//! Against a worker whose cache holds plain tokens, and whose output is a hash of what it finds
//! there. Any wrong, stale or overwritten page changes the output.

use fastrand::Rng;

use super::*;
use crate::{
    model::{MOST_RING_DRAFTS, RING_REWIND},
    worker::Span,
};

#[derive(Default)]
struct FakeWorker {
    cache: HashMap<(u32, usize), TokenId>,
    /// Each holds the hashes of its last histories, as a convolution holds its inputs.
    rings: Vec<[u64; RING_REWIND + 2]>,
}

fn hash(history: impl IntoIterator<Item = TokenId>) -> u64 {
    history
        .into_iter()
        .fold(7, |hash, token| Rng::with_seed(hash + u64::from(token.0)).u64(..1 << 60))
}

fn successor(history: impl IntoIterator<Item = TokenId>) -> TokenId {
    TokenId((hash(history) % 50) as u32)
}

fn rig_with_rings(rings: usize, capacity: Capacity) -> Rig<FakeWorker> {
    Rig::new(
        FakeWorker { rings: vec![[0; _]; rings], ..FakeWorker::default() },
        Capacity { rings, ..capacity },
    )
}

impl FakeWorker {
    /// Caches a token, and predicts the next.
    fn compute(&mut self, span: &Span, position: usize, token: TokenId) -> TokenId {
        let place =
            |position: usize| (span.pages[position / PAGE_TOKENS].0, position % PAGE_TOKENS);
        self.cache.insert(place(position), token);
        let through = |last: usize| (0..=last).map(|position| self.cache[&place(position)]);
        if let Some(ring) = self.rings.get_mut(span.ring.own.index()) {
            for earlier in position.saturating_sub(2)..position {
                assert_eq!(ring[earlier % ring.len()], hash(through(earlier)));
            }
            ring[position % ring.len()] = hash(through(position));
        }
        successor(through(position))
    }
}

impl Worker for FakeWorker {
    fn run(&mut self, step: &mut [Span]) -> anyhow::Result<Vec<Outcome>> {
        for ring in step.iter().map(|span| span.ring) {
            ring.source
                .into_iter()
                .for_each(|source| self.rings[ring.own.index()] = self.rings[source.index()]);
        }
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
            for position in (span.start + span.tokens.len()..).take(span.drafts) {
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
        let outcomes = step.iter_mut().map(run_span).collect();
        for ring in step.iter().map(|span| span.ring) {
            ring.backup
                .into_iter()
                .for_each(|backup| self.rings[backup.index()] = self.rings[ring.own.index()]);
        }
        Ok(outcomes)
    }
}

fn plain(prompt_len: u32, first_token: u32, max_tokens: usize) -> Request {
    request(
        &Vec::from_iter((first_token..first_token + prompt_len).map(TokenId)),
        max_tokens,
        Settings::default(),
        0,
    )
}

#[test]
fn a_long_prompt_is_read_in_chunks_beside_running_streams() {
    let mut rig = Rig::new(FakeWorker::default(), capacity(20, 32));
    rig.add(plain(5, 0, 50));
    assert_eq!(rig.step(2), [5]);
    rig.add(plain(70, 100, 50));
    assert_eq!([(); 4].map(|()| rig.step(2)), [[3, 29], [3, 29], [3, 12], [3, 3]]);
}

#[test]
fn a_prompt_takes_smaller_chunks_for_as_long_as_a_stream_is_waiting() {
    let mut rig =
        Rig::new(FakeWorker::default(), Capacity { shared_prompt_rows: 8, ..capacity(20, 32) });
    rig.add(plain(5, 0, 3));
    rig.add(plain(90, 100, 50));
    assert_eq!([(); 4].map(|()| rig.step(0)), [&[5, 27][..], &[1, 8], &[1, 8], &[32]]);
}

#[test]
fn sequences_beyond_the_slots_wait_their_turn() {
    let mut rig = Rig::new(FakeWorker::default(), capacity(20, 32));
    (0..6).for_each(|i| _ = rig.add(plain(3, i, 2)));
    assert_eq!([(); 4].map(|()| rig.step(0).len()), [4, 4, 2, 2]);
}

#[test]
fn the_prefix_that_went_unused_longest_is_evicted_from_its_end() {
    let mut rig = Rig::new(FakeWorker::default(), capacity(6, 64));
    let mut cached = |first_token| {
        let id = rig.add(plain(33, first_token, 1));
        rig.run(0);
        rig.transcripts[&id].cached_tokens
    };
    assert_eq!([100, 200, 100, 300, 100, 200].map(&mut cached), [0, 0, 32, 0, 32, 16]);
}

#[test]
fn with_rings_a_prefix_is_reused_from_where_a_prompt_or_an_answer_ended_or_two_prompts_parted() {
    let mut rig = rig_with_rings(12, capacity(60, 512));
    let mut ask = |prompt: &[TokenId]| {
        let id = rig.add(request(prompt, 40, Settings::default(), 0));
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
fn random_traffic_on_a_small_pool_gives_right_answers_and_leaks_no_page() {
    let (mut preemptions, mut hits, mut cancellations) = (0, 0, 0);
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let capacity =
            Capacity { slots: rng.usize(1..7), ..capacity(rng.usize(4..12), rng.usize(1..50)) };
        let rings = if seed % 2 == 0 { 0 } else { capacity.slots + rng.usize(..5) };
        let (mut rig, mut expected) = (rig_with_rings(rings, capacity), HashMap::new());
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
                let request =
                    request(&tokens, max_tokens, Settings { report, ..Settings::default() }, 0);
                let id = rig.add(Request {
                    stop_tokens: vec![stop],
                    score_prompt,
                    reuse_prefix,
                    ..request
                });

                let score = |i: usize| Logprobs {
                    chosen: tokens[i].0 as f32,
                    top: vec![(successor(tokens[..i].to_vec()), 0.0)],
                };
                let scores = Vec::from_iter((1..prompt_len).filter(|_| score_prompt).map(score));
                while tokens.len() < capacity.context.min(prompt_len + max_tokens)
                    && !tokens[prompt_len..].contains(&stop)
                {
                    tokens.push(successor(tokens.clone()));
                }
                expected.insert(id, (tokens.split_off(prompt_len), scores));
            }
            let depth = rng.choice([0, 1, 2, 3, MOST_RING_DRAFTS]).unwrap();
            assert!(rig.step(depth).iter().sum::<usize>() <= capacity.step_rows);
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
}

#[test]
fn a_dead_engine_closes_its_streams() {
    struct Broken;
    impl Worker for Broken {
        fn run(&mut self, _: &mut [Span]) -> anyhow::Result<Vec<Outcome>> {
            anyhow::bail!("on purpose")
        }
    }
    let engine = Engine::start(
        Box::new(Broken),
        capacity(4, 8),
        Drafting { draft_block: 0..=0, most_looked_up: 0 },
    )
    .unwrap();
    assert!(engine.submit(plain(3, 0, 5), 1).blocking_recv().is_none());
    assert!(engine.submit(plain(3, 0, 5), 1).blocking_recv().is_none());
}

#[test]
fn an_unread_stream_gives_up_the_only_slot_and_goes_on_when_it_is_read() {
    let engine = Engine::start(
        Box::new(FakeWorker::default()),
        Capacity { slots: 1, ..capacity(8, 8) },
        Drafting { draft_block: 0..=0, most_looked_up: 0 },
    )
    .unwrap();
    let read = |mut updates: Receiver<Update>| {
        let updates = std::iter::from_fn(|| updates.blocking_recv());
        Vec::from_iter(updates.flat_map(|update| update.progress.outcome.sampled))
    };
    let unread = engine.submit(plain(3, 0, 50), 4);
    let expected = read(engine.submit(plain(3, 0, 50), 100));
    assert_eq!((expected.len(), unread.len(), engine.stats().load.pages_held), (50, 4, 0));
    assert_eq!(read(unread), expected);
}
