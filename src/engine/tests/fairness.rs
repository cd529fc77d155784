//! Nobody keeps anybody else waiting. These tests drive the engine's real step, with its policy for
//! drafts, and count waits in steps.

use std::sync::mpsc::sync_channel;

use fastrand::Rng;

use super::{
    fake_worker::{FakeWorker, plain, rig_with_rings},
    *,
};
use crate::worker::Step;

/// Predicts at no cost, and accepts every other draft.
pub struct InstantWorker;

impl Worker for InstantWorker {
    fn run(&mut self, step: &mut Step) -> anyhow::Result<Vec<Outcome>> {
        let outcome = |span: &Span| {
            let (drafts, end) = (span.drafts.count(), span.start + span.tokens.len());
            let sampled = span.sampler.iter().flat_map(|_| end..=end + drafts / 2);
            let sampled =
                sampled.map(|position| Sampled { token: TokenId(position as u32), logprobs: None });
            Outcome {
                drafts: vec![TokenId(0); drafts],
                sampled: sampled.collect(),
                ..Outcome::default()
            }
        };
        Ok(step.spans.iter().map(outcome).collect())
    }
}

/// What a client sees of one sequence. The times are step numbers.
struct Client {
    updates: Receiver<Update>,
    arrived: usize,
    computed_tokens: usize,
    /// The steps that gave it tokens.
    tokens_at: Vec<usize>,
    drafts: usize,
    is_finished: bool,
}

impl Client {
    fn first_wait(&self) -> usize {
        self.tokens_at[0] - self.arrived
    }

    fn longest_gap(&self) -> usize {
        self.tokens_at.array_windows().map(|[last, next]| next - last).max().unwrap_or(0)
    }
}

struct Server {
    core: Core,
    clients: Vec<Client>,
    steps: usize,
}

impl Server {
    fn new(slots: usize, tokens: usize, step_rows: usize) -> Self {
        Self::with_layers(1, slots, tokens, step_rows)
    }

    /// With several layers, a full chunk takes up to four steps.
    fn with_layers(layers: usize, slots: usize, tokens: usize, step_rows: usize) -> Self {
        let mut config = config(tokens / PAGE_TOKENS, step_rows);
        let shared_prompt_rows =
            if layers == 1 { step_rows.min(128) } else { step_rows.div_ceil(4) };
        config.scheduler =
            SchedulerConfig { slots, shared_prompt_rows, layers, ..config.scheduler };
        config.speculation = SpeculationConfig { depth: 0..=3, most_looked_up: 7 };
        Self { core: Core::new(Box::new(InstantWorker), &config), clients: Vec::new(), steps: 0 }
    }

    /// Sends a request with a prompt of its own. Returns the index of its first choice's client.
    fn send(&mut self, key: u8, choices: usize, prompt_len: usize, max_tokens: usize) -> usize {
        let new = || plain(prompt_len as u32, 100_000 * self.clients.len() as u32, max_tokens);
        let mut request =
            Request { choices: (0..choices).flat_map(|_| new().choices).collect(), ..new() };
        request.options.tenant = Tenant([key; 32]);
        self.submit(request, 8)
    }

    fn submit(&mut self, request: Request, backlog: usize) -> usize {
        let (first, mut listeners) = (self.clients.len(), Vec::new());
        for (listener, updates) in request.choices.iter().map(|_| channel(backlog)) {
            listeners.push(listener);
            let (arrived, tokens_at) = (self.steps, Vec::new());
            self.clients.push(Client {
                updates,
                arrived,
                computed_tokens: 0,
                tokens_at,
                drafts: 0,
                is_finished: false,
            });
        }
        self.core.add(Submission { first: SequenceId(first as u64), request, listeners });
        first
    }

    fn step(&mut self) {
        self.core.step().unwrap();
        self.steps += 1;
        for client in &mut self.clients {
            while let Ok(Update { progress, .. }) = client.updates.try_recv() {
                client.computed_tokens += progress.prompt_tokens;
                client.drafts += progress.outcome.drafts.len();
                client
                    .tokens_at
                    .extend((!progress.outcome.sampled.is_empty()).then_some(self.steps));
                client.is_finished |= progress.finish.is_some();
            }
        }
    }

    fn run(&mut self, steps: usize) {
        (0..steps).for_each(|_| self.step());
    }

    /// Runs until the client has a token, and returns how many steps it waited.
    fn first_wait(&mut self, client: usize) -> usize {
        while self.clients[client].tokens_at.is_empty() {
            assert!(self.steps < 100_000, "it is starved");
            self.step();
        }
        self.clients[client].first_wait()
    }
}

#[test]
fn a_short_prompt_passes_long_ones_whoever_sent_them() {
    for (key, layers) in [(0, 1), (1, 1), (0, 8), (1, 8)] {
        let mut server = Server::with_layers(layers, 16, 200_000, 512);
        (0..15).for_each(|_| _ = server.send(0, 1, 8000, 10));
        server.run(3);
        let short = server.send(key, 1, 8, 10);
        assert_eq!(server.first_wait(short), 1);
    }
}

#[test]
fn a_long_prompt_alone_has_whole_steps_and_several_finish_one_after_another() {
    let mut server = Server::new(16, 100_000, 512);
    let prompts = [(); 4].map(|()| server.send(0, 1, 5120, 1));
    assert_eq!(prompts.map(|prompt| server.first_wait(prompt)), [10, 20, 30, 40]);

    let prompts = [1, 2, 3, 4].map(|key| server.send(key, 1, 5120, 1));
    let waits = prompts.map(|prompt| server.first_wait(prompt));
    assert!(waits[0] <= 17 && waits[1] <= 28 && waits[3] <= 42, "{waits:?}");
}

#[test]
fn one_keys_long_prompts_do_not_all_come_before_another_keys() {
    let mut server = Server::new(16, 200_000, 512);
    (0..15).for_each(|_| _ = server.send(0, 1, 5120, 1));
    let longer = server.send(1, 1, 6144, 1);
    assert!(server.first_wait(longer) <= 50);
}

#[test]
fn a_flood_of_short_prompts_does_not_starve_a_long_one() {
    let mut server = Server::new(16, 100_000, 512);
    let long = server.send(0, 1, 5120, 1);
    for _ in 0..25 {
        (0..8).for_each(|_| _ = server.send(0, 1, 100, 1));
        server.step();
    }
    assert!(server.clients[long].computed_tokens >= 25 * 128);
}

#[test]
fn with_layers_long_prompts_finish_one_after_another_and_none_is_starved() {
    let mut server = Server::with_layers(8, 16, 200_000, 512);
    let prompts = [(); 4].map(|()| server.send(0, 1, 5120, 1));
    assert_eq!(prompts.map(|prompt| server.first_wait(prompt)), [40, 80, 120, 160]);

    // It gets every other turn, and so a quarter of the steps.
    (0..15).for_each(|_| _ = server.send(0, 1, 5120, 1));
    let longer = server.send(1, 1, 6144, 1);
    assert!(server.first_wait(longer) <= 4 * 48 + 8);
}

#[test]
fn a_suspended_chunk_counts_as_prompt_time_and_sends_no_update() {
    let mut server = Server::with_layers(8, 4, 1024, 512);
    let client = server.send(0, 1, 512, 1);
    let computed_tokens = [(); 4].map(|()| {
        server.step();
        server.clients[client].computed_tokens
    });
    let stats = server.core.shared_stats.lock().unwrap();
    assert_eq!((computed_tokens, stats.prompt_tokens), ([0, 0, 0, 512], 512));
    assert!(stats.generation_time.is_zero());
}

#[test]
fn bulk_marks_divide_the_prefix_cache_only_if_the_worker_uses_them() {
    let computed_tokens = |worker: Box<dyn Worker + Send>| {
        let core = Core::new(worker, &config(40, 512));
        let mut server = Server { core, clients: Vec::new(), steps: 0 };
        // The second prompt is long enough to have bulk rows.
        [100, 300].map(|len| {
            let client = server.submit(plain(len, 0, 1), 8);
            server.first_wait(client);
            server.clients[client].computed_tokens
        })
    };
    assert_eq!(computed_tokens(Box::new(InstantWorker)), [100, 300 - 96]);
    assert_eq!(computed_tokens(Box::new(FakeWorker::new(&config(40, 512)))), [100, 300]);
}

#[test]
fn a_request_that_does_not_fit_is_passed_and_starts_as_soon_as_it_would_have() {
    let wait = |is_passed: bool| {
        let mut server = Server::new(16, 2048, 512);
        let stream = server.send(0, 1, 400, 600);
        server.run(2);
        let large = server.send(0, 1, 1700, 1);
        while !server.clients[stream].is_finished {
            if is_passed && server.steps % 40 == 2 {
                let short = server.send(0, 1, 8, 60);
                assert_eq!(server.first_wait(short), 1);
            }
            server.step();
        }
        assert!(server.clients[large].tokens_at.is_empty());
        (0..8).filter(|_| is_passed).for_each(|_| _ = server.send(0, 1, 100, 1000));
        let ended = server.steps;
        server.first_wait(large);
        server.steps - ended
    };
    assert_eq!(wait(false), 4);
    // Beside the streams that still fit, its chunks are of 128 rows.
    assert!(wait(true) <= 18);
}

#[test]
fn long_prompts_leave_room_for_a_short_one() {
    let mut server = Server::new(16, 2048, 128);
    (0..4).for_each(|_| _ = server.send(0, 1, 510, 1));
    server.step();
    let short = server.send(0, 1, 8, 1);
    assert_eq!(server.first_wait(short), 1);
}

#[test]
fn every_stream_gets_its_row_before_any_draft() {
    for (step_rows, longest_gap) in [(40, 1), (16, 1), (8, 2)] {
        let mut server = Server::new(16, 100_000, step_rows);
        (0..16).for_each(|_| _ = server.send(0, 1, 1, 2000));
        server.run(20);
        server.clients.iter_mut().for_each(|client| client.tokens_at.clear());
        server.run(200);
        assert!(
            server.clients.iter().all(|client| client.longest_gap() == longest_gap),
            "{step_rows}"
        );
        assert_eq!(server.clients.iter().all(|client| client.drafts > 0), step_rows > 16);
    }
}

#[test]
fn slots_are_shared_between_keys_and_then_between_requests() {
    let mut server = Server::new(8, 100_000, 512);
    let running = |server: &mut Server, first: usize, count: usize| {
        server.run(4);
        server.clients[first..first + count]
            .iter()
            .filter(|c| c.tokens_at.last() == Some(&server.steps))
            .count()
    };
    let greedy = server.send(0, 20, 5, 5000);
    assert_eq!(running(&mut server, greedy, 20), 8);
    let single = server.send(0, 1, 5, 5000);
    assert_eq!((server.first_wait(single), running(&mut server, greedy, 20)), (1, 7));
    let other_key = [(); 10].map(|()| server.send(1, 1, 5, 5000))[0];
    assert_eq!((running(&mut server, other_key, 10), running(&mut server, greedy, 20)), (4, 3));
}

#[test]
fn a_sequence_that_has_given_up_its_slot_does_not_preempt_the_newcomer_for_room() {
    let (mut server, mut two_prompts) = (Server::new(4, 1600, 512), plain(150, 1000, 1000));
    two_prompts.choices.extend(plain(630, 2000, 1000).choices);
    server.submit(two_prompts, 8);
    server.send(0, 1, 150, 1000);
    server.run(4);
    let large = server.send(1, 1, 990, 1000);
    server.send(0, 1, 310, 1000);
    server.run(30);
    assert!(!server.clients[large].tokens_at.is_empty());
    assert_eq!(server.core.scheduler.load().preemptions, 2);
}

#[test]
fn a_single_slot_goes_round_the_keys_and_the_requests() {
    let mut server = Server::new(1, 1024, 64);
    server.send(0, 30, 5, 1);
    let same_key = server.send(0, 1, 5, 1);
    (0..30).for_each(|_| _ = server.send(0, 1, 5, 1));
    let other_key = server.send(1, 1, 5, 1);
    assert_eq!([other_key, same_key].map(|client| server.first_wait(client)), [2, 3]);
}

#[test]
fn a_prompt_that_choices_or_requests_share_is_computed_once() {
    for (rings, is_one_request) in [(0, true), (0, false), (12, true), (12, false)] {
        let (mut rig, len) =
            (rig_with_rings(rings, config(200, 64)), if is_one_request { 40 } else { 200 });
        let mut requests = Vec::from([(); 3].map(|()| plain(len, 0, 5)));
        if is_one_request {
            let others = requests.split_off(1);
            requests[0].choices.extend(others.into_iter().flat_map(|other| other.choices));
        }
        requests.into_iter().for_each(|request| _ = rig.add(request));
        rig.run(0);
        let cached = [0, 1, 2].map(|id| rig.transcripts[&SequenceId(id)].cached_tokens);
        assert_eq!(cached, [0, len as usize - 8, len as usize - 8], "{rings} rings");
    }
}

#[test]
fn a_slow_readers_prompt_is_computed_once_without_the_prefix_cache() {
    let (mut server, mut request) = (Server::new(4, 4096, 512), plain(2000, 0, 200));
    request.options.reuse_prefix = false;
    let reader = server.submit(request, 8);
    while !server.clients[reader].is_finished {
        (0..20).for_each(|_| server.core.step().unwrap());
        assert_eq!(server.core.scheduler.load().running, 0);
        server.step();
    }
    assert_eq!(server.clients[reader].computed_tokens, 2000);
}

/// Each key keeps a bounded number of requests open, so that a bound on the waits exists.
#[test]
fn in_random_traffic_every_wait_is_bounded() {
    check_waits_in_random_traffic(1, 50);
}

/// Steps do less, so a newcomer finds a free slot less often.
#[test]
fn so_it_is_when_chunks_take_several_steps() {
    check_waits_in_random_traffic(8, 25);
}

fn check_waits_in_random_traffic(layers: usize, fewest_quick_starts: usize) {
    const KEYS: usize = 3;
    const OPEN: usize = 4;
    const LONGEST_ANSWER: usize = 40;
    let (mut quick_starts, mut preemptions) = (0, 0);
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let (slots, step_rows) = (rng.usize(1..17), rng.choice([1, 8, 64, 512]).unwrap());
        let (longest_prompt, is_roomy) = (12 * step_rows.max(8), seed % 2 == 0);
        let tokens = (longest_prompt + 64) * if is_roomy { 20 } else { rng.usize(1..3) };
        let mut server = Server::with_layers(layers, slots, tokens, step_rows);
        let mut open: [Vec<std::ops::Range<usize>>; KEYS] = Default::default();
        // Alone, no request takes more steps than this, even if it only gets small chunks.
        let alone = 3 * (longest_prompt.div_ceil(step_rows.min(128)) + LONGEST_ANSWER);
        let mut settled = 0;
        while server.steps < 600 || settled < server.clients.len() {
            let key = rng.usize(..KEYS);
            open[key]
                .retain(|choices| !server.clients[choices.clone()].iter().all(|c| c.is_finished));
            if server.steps < 600 && open[key].len() < OPEN && rng.u8(..3) == 0 {
                let prompt_len =
                    if rng.bool() { rng.usize(1..=8) } else { rng.usize(1..=longest_prompt) };
                let unfinished = server.clients.iter().filter(|client| !client.is_finished).count();
                let choices = rng.choice([1, 1, 1, 3]).unwrap();
                let first =
                    server.send(key as u8, choices, prompt_len, rng.usize(1..=LONGEST_ANSWER));
                open[key].push(first..first + choices);
                if is_roomy && unfinished < slots && prompt_len <= 8 && step_rows >= 64 {
                    assert!(server.first_wait(first) <= 2, "seed {seed}");
                    quick_starts += 1;
                }
            }
            server.step();
            assert!(server.core.scheduler.suspended_chunks() <= 4, "seed {seed}");
            settled +=
                server.clients[settled..].iter().take_while(|client| client.is_finished).count();
            // No request takes longer than if all the others that can be open had run before it.
            let oldest = server.clients.get(settled).map_or(server.steps, |client| client.arrived);
            assert!(server.steps - oldest <= KEYS * OPEN * alone, "seed {seed}");
        }
        preemptions += server.core.scheduler.load().preemptions;
        assert_eq!(server.core.scheduler.load().pages_held, 0);
    }
    assert!(
        quick_starts > fewest_quick_starts && preemptions > 50,
        "{quick_starts}, {preemptions}"
    );
}

#[test]
fn the_gauges_are_true_in_the_middle_of_a_step() {
    /// Each step lasts until the test has received from it twice.
    struct Gated(mpsc::SyncSender<()>, FakeWorker);
    impl Worker for Gated {
        fn run(&mut self, step: &mut Step) -> anyhow::Result<Vec<Outcome>> {
            self.0.send(()).and_then(|()| self.0.send(()))?;
            self.1.run(step)
        }
    }
    let (gate, steps) = sync_channel(0);
    let config = config(20, 32);
    let engine =
        Engine::start(Box::new(Gated(gate, FakeWorker::new(&config))), config, None).unwrap();
    let gauges = || (engine.stats().load.running, engine.stats().load.waiting);
    let _running = engine.submit(plain(3, 0, 5), 8);
    steps.recv().unwrap();
    let mut waiting = Vec::from([(); 3].map(|()| engine.submit(plain(3, 0, 5), 8)));
    assert_eq!(gauges(), (1, 3));
    waiting.pop();
    assert_eq!(gauges(), (1, 2));
}
