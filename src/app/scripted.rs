//! A stand-in for the model, for tests of the front end and of real clients. It says what a script
//! tells it to, through the real scheduler and sampler. Only in builds with the `scripted` feature.

use std::{fs, path::PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::{
    flags::{Flags, positive},
    model::Model,
    start::Started,
};
use crate::{
    backend::PAGE_TOKENS,
    engine::{Engine, EngineConfig, KvCacheCapacity, SchedulerConfig, SpeculationConfig},
    model::RowCost,
    sampling::Candidates,
    text::{Encoding, Tokenizer},
    token::TokenId,
    worker::{Outcome, Span, Step, Worker, contain},
};

const DEFAULT_CONTEXT: usize = 1 << 18;
const MOST_DRAFTS: usize = 63;

/// The script is a JSON array of lines. The last line whose `cue` occurs in the prompt is the one said.
#[derive(Deserialize)]
struct Line {
    #[serde(default)]
    cue: String,
    say: String,
    /// Where steps end, in tokens emitted: `[2, 5]` ends one after the 2nd and the 5th. By default,
    /// each token is a step.
    cuts: Option<Vec<usize>>,
    /// Simulates a panic in the sampler.
    #[serde(default)]
    panics: bool,
}

struct Actor {
    /// Read at each step, so that a test can change it between requests.
    script: PathBuf,
    tokenizer: Tokenizer,
}

pub fn start(script: PathBuf, flags: &Flags, model: &Model) -> Result<Started> {
    let tokenizer = Tokenizer::new(model.checkpoint.text()?, model.config.vocabulary)?;
    let context = positive(flags.ctx_size).unwrap_or(DEFAULT_CONTEXT);
    let config = EngineConfig {
        scheduler: SchedulerConfig {
            slots: 4,
            step_rows: 4096,
            shared_prompt_rows: 4096,
            context,
            layers: 1,
            row_cost: RowCost::FLAT,
        },
        kv_cache: KvCacheCapacity { pages: context.div_ceil(PAGE_TOKENS), rings: 0 },
        speculation: SpeculationConfig { depth: MOST_DRAFTS..=MOST_DRAFTS, most_looked_up: 0 },
    };
    let engine = Engine::start(Box::new(Actor { script, tokenizer }), config, None)?;
    let summary = "played from a script".to_owned();
    Ok(Started { engine, meter: None, summary })
}

impl Worker for Actor {
    fn run(&mut self, step: &mut Step) -> Result<Vec<Outcome>> {
        let script: Vec<Line> = serde_json::from_slice(&fs::read(&self.script)?)?;
        step.spans.iter_mut().map(|span| self.play(&script, span)).collect()
    }
}

impl Actor {
    fn play(&self, script: &[Line], span: &mut Span) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let Some(sampler) = span.sampler.take_if(|sampler| !sampler.is_stuck()) else {
            return Ok(outcome);
        };
        let prompt = self.tokenizer.decode(sampler.history().0);
        let line = script.iter().rfind(|line| prompt.contains(&line.cue));
        // Encode the line as a continuation of the prompt's last token, so that it is not tokenised as
        // the start of a text (with a leading space, say).
        let last =
            self.tokenizer.decode(sampler.history().0.last_chunk::<1>().map_or(&[], |last| last));
        let encode =
            |text: &str| self.tokenizer.encode(&format!("{last}{text}"), Encoding::VERBATIM);
        let tokens = encode(line.map_or("", |line| &line.say))?;
        let tokens = tokens.get(encode("")?.len()..).unwrap_or_default();
        let cuts = line.and_then(|line| line.cuts.as_ref());
        loop {
            // End tokens rank second, so that where a grammar forbids the line, the reply ends.
            let (mut logits, emitted) =
                (vec![0.0; self.tokenizer.vocabulary()], sampler.history().1.len());
            let mut favour = |token: &TokenId, logit| logits[token.index()] = logit;
            self.tokenizer.end_tokens().iter().for_each(|token| favour(token, 50.0));
            tokens.get(emitted).into_iter().for_each(|token| favour(token, 100.0));
            let drawn = contain(|| {
                assert!(line.is_none_or(|line| !line.panics), "as the script says");
                sampler.sample(&logits, &mut Candidates::default())
            });
            let Ok(sampled) = drawn else { return Ok(Outcome { fault: drawn.err(), ..outcome }) };
            let token = sampled.token;
            outcome.sampled.push(sampled);
            let is_cut = cuts.is_none_or(|cuts| cuts.contains(&(emitted + 1)));
            if is_cut || sampler.is_stuck() || outcome.drafts.len() == span.drafts.count() {
                return Ok(outcome);
            }
            outcome.drafts.push(token);
        }
    }
}
