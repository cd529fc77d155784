//! The scheduler, driven step by step with no thread or clock.

#[cfg(feature = "cuda")]
mod cuda;
mod draft_model;
mod fairness;
mod fake_worker;
mod layered;
mod real_model;

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{kv_cache::KvCacheManager, scheduler::Scheduler, speculation::DraftLimits, *};
use crate::{
    backend::PAGE_TOKENS,
    model::RowCost,
    sampling::{Logprobs, Sampled, Sampler, SamplerSettings},
    token::TokenId,
    worker::{Outcome, Span},
};

#[derive(Debug, Default)]
struct Transcript {
    steps: Vec<Outcome>,
    cached_tokens: usize,
    finish: Option<Finish>,
}

impl Transcript {
    fn sampled(&self) -> Vec<Sampled> {
        self.steps.iter().flat_map(|step| step.sampled.clone()).collect()
    }

    fn tokens(&self) -> Vec<TokenId> {
        self.sampled().iter().map(|sampled| sampled.token).collect()
    }

    fn scores(&self) -> Vec<Logprobs> {
        self.steps.iter().flat_map(|step| step.scores.clone()).collect()
    }
}

struct Rig<W> {
    scheduler: Scheduler,
    worker: W,
    most_looked_up: usize,
    transcripts: HashMap<SequenceId, Transcript>,
}

fn config(pages: usize, step_rows: usize) -> EngineConfig {
    let context = pages * PAGE_TOKENS;
    EngineConfig {
        scheduler: SchedulerConfig {
            slots: 4,
            step_rows,
            shared_prompt_rows: step_rows,
            context,
            layers: 1,
            row_cost: RowCost::FLAT,
        },
        kv_cache: KvCacheCapacity { pages, rings: 0 },
        speculation: SpeculationConfig { depth: 0..=0, most_looked_up: 0 },
    }
}

/// A row costs twice as much at position 64 as at position 0, and a bulk row at position 256.
const RISING_COST: RowCost =
    RowCost { base: 256.0, per_position: 4.0, per_bulk_position: 1.0, ..RowCost::FLAT };

/// With one choice.
fn request(prompt: &[TokenId], max_tokens: usize, settings: SamplerSettings, seed: u64) -> Request {
    let limits = Limits { context: usize::MAX, vocabulary: usize::MAX };
    let sampler = Sampler::new(Arc::new(settings), seed, prompt);
    Request {
        choices: vec![Choice { prompt: limits.check(prompt.to_vec()).unwrap(), sampler }],
        options: RequestOptions {
            max_tokens,
            stop_tokens: Vec::new(),
            score_prompt: false,
            pooling: None,
            reuse_prefix: true,
            tenant: Tenant::default(),
            cache_scope: CacheScope::new(Tenant::default(), ""),
            speculate: true,
        },
    }
}

impl<W: Worker> Rig<W> {
    fn new(worker: W, config: EngineConfig) -> Self {
        Self {
            scheduler: Scheduler::new(config.scheduler, KvCacheManager::new(config.kv_cache)),
            worker,
            most_looked_up: 0,
            transcripts: HashMap::new(),
        }
    }

    /// Returns the id of the request's first choice.
    fn add(&mut self, request: Request) -> SequenceId {
        let first = self.transcripts.len() as u64;
        let ids = (first..).take(request.choices.len()).map(SequenceId);
        self.transcripts.extend(ids.map(|id| (id, Transcript::default())));
        self.scheduler.add(SequenceId(first), request);
        SequenceId(first)
    }

    fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Returns the number of rows of each span.
    fn step(&mut self, depth: usize) -> Vec<usize> {
        self.step_showing(depth, |span| span.rows())
    }

    /// Returns what `show` makes of each span.
    fn step_showing<T>(&mut self, depth: usize, show: impl Fn(&Span) -> T) -> Vec<T> {
        self.scheduler.admit();
        let plan = self
            .scheduler
            .plan(Duration::ZERO, |_| DraftLimits { depth, lookup: self.most_looked_up });
        let mut step = self.scheduler.step(&plan);
        assert!(!step.spans.is_empty(), "no progress");
        let shown = step.spans.iter().map(show).collect();
        self.worker.catch_up(&step.spans, f64::INFINITY).unwrap();
        let outcomes = self.worker.run(&mut step).unwrap();
        for (id, progress) in self.scheduler.commit(plan, outcomes) {
            let transcript = self.transcripts.get_mut(&id).unwrap();
            (transcript.cached_tokens, transcript.finish) =
                (progress.cached_tokens, progress.finish);
            transcript.steps.push(progress.outcome);
        }
        self.scheduler.audit();
        shown
    }

    fn run(&mut self, depth: usize) {
        while !self.is_idle() {
            self.step(depth);
        }
        assert_eq!(self.scheduler.load().pages_held, 0);
    }
}
