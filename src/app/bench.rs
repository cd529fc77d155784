//! `xingserve bench`: a model's speed on this machine, through the real engine but without HTTP.

use std::{
    cell::RefCell,
    num::NonZeroU16,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use serde_json::json;

use super::{
    bench_repeats::check_repeats,
    bench_report::{Scaling, ops, table},
    defaults,
    devices::Devices,
    drafter::{open_draft_file, with_drafter},
    find_model::{Found, find_model},
    flags::{Flags, Speculation},
    gpu::Gpu,
    machine::gigabytes,
    model::{Drafter, Model},
    output::print,
    start::{Meter, Started, cpu, start},
    synthetic,
};
use crate::{
    backend::{PAGE_TOKENS, Profile},
    engine::{CacheScope, Choice, Limits, Request, RequestOptions, Tenant},
    sampling::{Sampler, SamplerSettings},
    token::TokenId,
};

const SHORT_PROMPT: usize = 8;

/// Measures prefill, the time to the first token, decoding, MTP, batching and a mixed step. Takes the server's flags too.
#[derive(Parser)]
#[command(
    name = "xingserve bench",
    bin_name = "xingserve bench",
    allow_negative_numbers = true,
    args_override_self = true
)]
pub struct BenchFlags {
    /// In place of -m, use a model of this many layers, with random weights in Xing4.0's shapes and
    /// quantisation. The real Xing4.0 has 40 layers
    #[arg(long, value_name = "LAYERS")]
    synthetic: Option<NonZeroU16>,
    /// Length of the prompt that prefill is timed on
    #[arg(long, default_value = "512")]
    prompt_tokens: NonZeroU16,
    /// Tokens of context that lie in the KV cache before each prompt, as in llama-bench
    #[arg(long, short = 'd', alias = "n-depth", default_value_t = 0, value_name = "TOKENS")]
    depth: u32,
    /// Predict the CPU's speed-up on this many threads; 0 skips that
    #[arg(long, default_value_t = 16, value_name = "N")]
    predict_threads: u16,
    /// Tokens that each stream generates
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(2..))]
    tokens: u16,
    /// Streams in the batch
    #[arg(long, default_value = "8")]
    streams: NonZeroU16,
    /// Draw tokens as the server would, with the model's own sampling and the sampler flags. Otherwise the
    /// likeliest token is taken
    #[arg(long)]
    sample: bool,
    /// Also fail unless a reply is the same alone, beside others and from the prefix cache
    #[arg(long)]
    check_repeats: bool,
    /// Print one JSON object at the end, in place of the tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub flags: Flags,
}

/// Some requests that are started together.
#[derive(Clone, Copy)]
struct Workload {
    streams: usize,
    prompt_tokens: usize,
    tokens: usize,
    speculate: bool,
    /// The length of one more prompt, which is read beside the streams and has no context; or 0.
    beside: usize,
}

struct Timing {
    /// From the first step to the first token of the last stream. Decoding runs from there to `end`.
    prefill: Range<Instant>,
    /// From submitting the requests to the first token of the last stream.
    first_token: Duration,
    end: Instant,
    /// Of those in which the first stream got a token.
    longest_step: Duration,
    decoded_tokens: usize,
    drafts: usize,
    accepted_drafts: usize,
}

impl Timing {
    fn decode_rate(&self) -> f64 {
        self.decoded_tokens as f64 / (self.end - self.prefill.end).as_secs_f64()
    }

    fn first_token_ms(&self) -> f64 {
        1e3 * self.first_token.as_secs_f64()
    }
}

pub fn run(mut bench: BenchFlags) -> Result<()> {
    let (streams, tokens) = (usize::from(bench.streams.get()), usize::from(bench.tokens));
    // The mixed step has a stream and a prompt.
    bench.flags.parallel = bench.streams.get().max(2).into();
    let devices = Devices::open(&bench.flags)?;
    let model = match bench.synthetic {
        Some(layers) => {
            let name = format!("synthetic Xing4.0 of {layers} layers");
            let model = Model::new(synthetic::checkpoint(layers.get().into()), name, &bench.flags)?;
            with_drafter(model, open_draft_file(&bench.flags)?, &bench.flags)?
        }
        None => match find_model(&bench.flags, &devices)? {
            Found::Decoder(model) => model,
            Found::Encoder(model) => {
                anyhow::bail!("{}: an encoder generates no text to time", model.typed)
            }
        },
    };
    // Random prompts make a model repeat itself, which would flatter prompt lookup.
    if bench.flags.spec_type.is_empty() {
        bench.flags.spec_type = vec![match model.drafter {
            Drafter::None => Speculation::None,
            Drafter::OwnMtp | Drafter::MtpFile(_) => Speculation::DraftMtp,
            Drafter::Model(_) => Speculation::DraftSimple,
        }];
    }
    let started = start(&bench.flags, &model, devices)?;
    let has_mtp = started.engine.config.speculation.uses_model();
    // The text comes line by line, because each measurement can take minutes.
    let say = |line: String| if bench.json { Ok(()) } else { print(line) };
    say(format!("{}: {}\n", model.typed, started.summary))?;
    let bandwidth = match &started.meter {
        Some(Meter::Gpus(gpus)) => gpus[0].bandwidth(),
        _ => cpu(&bench.flags)?.measure_bandwidth()?,
    };
    let prompts = RefCell::new(Prompts::new(model.config.vocabulary, bench.depth as usize));
    let sampling = Arc::new(match bench.sample {
        true => defaults::sampler(&bench.flags, &model)?.settings,
        false => SamplerSettings { temperature: 0.0, ..SamplerSettings::default() },
    });
    let time = |workload| measure(&started, workload, &sampling, &mut prompts.borrow_mut());
    // The first time, buffers grow and graphs are built.
    let warm = |workload: Workload| {
        time(Workload { tokens: workload.tokens.min(16), ..workload }).and_then(|_| time(workload))
    };
    let profile = |workload| {
        let work = || time(workload).map(drop);
        match &started.meter {
            Some(Meter::Gpus(gpus)) => Gpu::profile(gpus, work),
            Some(Meter::Host(profiler)) => profiler.profile(None, work),
            None => Ok(Profile::default()),
        }
    };
    let few_steps = |workload| Workload { prompt_tokens: 1, tokens: tokens.min(16), ..workload };

    let decode =
        Workload { streams: 1, prompt_tokens: SHORT_PROMPT, tokens, speculate: false, beside: 0 };
    let prefill = Workload { prompt_tokens: bench.prompt_tokens.get().into(), tokens: 1, ..decode };
    let mut report = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": model.typed,
        "summary": started.summary,
        "bandwidth_bytes_per_second": bandwidth,
    });
    if bench.depth > 0 {
        let (timing, depth) = (time(Workload { prompt_tokens: 1, ..prefill })?, bench.depth);
        let rate = f64::from(depth) / timing.first_token.as_secs_f64();
        report["context"] = json!({"tokens": depth, "tokens_per_second": rate});
        say(format!(
            "context {rate:>10.1} tokens/s  {depth} tokens, which precede each prompt below"
        ))?;
    }
    let mut record = |name: &str, workload: Workload, timing: &Timing, rate: f64| {
        report[name] = json!({
            "streams": workload.streams,
            "prompt_tokens": workload.prompt_tokens,
            "tokens": workload.tokens,
            "tokens_per_second": rate,
            "first_token_ms": timing.first_token_ms(),
            "drafts": timing.drafts,
            "accepted_drafts": timing.accepted_drafts,
        });
    };

    let (long, length) = (warm(prefill)?, prefill.prompt_tokens);
    let rate = length as f64 / (long.prefill.end - long.prefill.start).as_secs_f64();
    record("prefill", prefill, &long, rate);
    say(format!("prefill {rate:>10.1} tokens/s  a prompt of {length}"))?;

    let (short, decode_profile) = (warm(decode)?, profile(few_steps(decode))?);
    let [after_long, after_short] = [&long, &short].map(Timing::first_token_ms);
    say(format!(
        "first token {after_long:>6.1} ms        a prompt of {length}; {after_short:.1} ms for one of {SHORT_PROMPT}"
    ))?;
    let read: usize = decode_profile.values().map(|spent| spent.weight_bytes).sum();
    let (rate, bytes) = (short.decode_rate(), read as f64 / few_steps(decode).tokens as f64);
    let (share, limit) = (100.0 * rate * bytes / bandwidth, gigabytes(bandwidth as usize));
    record("decode", decode, &short, rate);
    say(format!(
        "decode  {rate:>10.1} tokens/s  {:.2} GB a token, {share:.0}% of {limit}/s",
        bytes / 1e9
    ))?;

    let mtp = Workload { speculate: true, ..decode };
    if has_mtp {
        let timing = warm(mtp)?;
        let (rate, Timing { drafts, accepted_drafts, .. }) = (timing.decode_rate(), &timing);
        record("mtp", mtp, &timing, rate);
        say(format!(
            "mtp     {rate:>10.1} tokens/s  {accepted_drafts} of {drafts} drafts accepted"
        ))?;
    }
    let batch = Workload { streams, ..decode };
    let timing = warm(batch)?;
    let rate = timing.decode_rate();
    record("batch", batch, &timing, rate);
    say(format!("batch   {rate:>10.1} tokens/s  {streams} streams, no drafts"))?;
    let mixed = Workload { beside: length, ..few_steps(decode) };
    let pause = 1e3 * time(mixed)?.longest_step.as_secs_f64();
    say(format!(
        "mixed   {pause:>10.1} ms        a stream's longest step beside a prompt of {length}"
    ))?;
    report["mixed"] = json!({"prompt_tokens": length, "longest_step_ms": pause});
    if bench.check_repeats {
        let lengths = std::iter::repeat_n(SHORT_PROMPT, streams - 1).chain([length]);
        let prompts = Vec::from_iter(lengths.map(|len| prompts.borrow_mut().next(len)));
        check_repeats(&started.engine, model.config.vocabulary, &prompts, tokens)?;
        say("repeats    the same alone, beside others and from the prefix cache".to_owned())?;
    }
    report["decode"]["weight_bytes_per_token"] = bytes.into();

    let mut record_ops = |name: &str, profile: Profile| {
        let ops = ops(profile, bandwidth);
        report[name]["ops"] = json!(ops);
        say(table(name, &ops))
    };
    record_ops("prefill", profile(prefill)?)?;
    record_ops("decode", decode_profile)?;
    if has_mtp {
        record_ops("mtp", profile(few_steps(mtp))?)?;
    }
    record_ops("batch", profile(few_steps(batch))?)?;
    if let (Some(Meter::Host(profiler)), threads @ 1..) =
        (&started.meter, bench.predict_threads.into())
    {
        for (name, workload) in [("prefill", prefill), ("decode", few_steps(decode))] {
            let scaling =
                Scaling::of(profiler.profile(Some(threads), || time(workload).map(drop))?, threads);
            say(scaling.table(name))?;
            report[name]["scaling"] = json!(scaling);
        }
    }
    if bench.json { print(format!("{report:#}")) } else { Ok(()) }
}

/// Prompts are random, since identical ones would activate fewer experts. All follow one context.
struct Prompts {
    rng: fastrand::Rng,
    vocabulary: usize,
    context: Vec<TokenId>,
}

impl Prompts {
    fn new(vocabulary: usize, depth: usize) -> Self {
        let mut prompts =
            Self { rng: fastrand::Rng::with_seed(0), vocabulary, context: Vec::new() };
        // Only whole pages are found in the prefix cache.
        prompts.context = prompts.next(depth.next_multiple_of(PAGE_TOKENS));
        prompts
    }

    fn next(&mut self, len: usize) -> Vec<TokenId> {
        let own = (0..len).map(|_| TokenId(self.rng.u32(..self.vocabulary as u32)));
        self.context.iter().copied().chain(own).collect()
    }
}

fn measure(
    started: &Started,
    workload: Workload,
    sampling: &Arc<SamplerSettings>,
    prompts: &mut Prompts,
) -> Result<Timing> {
    let (depth, vocabulary) = (prompts.context.len(), prompts.vocabulary);
    let limits = Limits { context: started.engine.config.scheduler.context, vocabulary };
    // The streams are read one after another, so each channel must hold a whole reply, or its sequence would pause.
    let backlog = depth + workload.prompt_tokens + workload.beside + workload.tokens;
    let choice = |(depth, own): (usize, usize)| {
        let mut tokens = prompts.next(own);
        let prompt = limits
            .check(tokens.split_off(tokens.len() - depth - own))
            .map_err(|_| anyhow!("the prompt does not fit a context of {}", limits.context))?
            .with_messages([0..depth, depth..depth + own]);
        Ok(Choice { sampler: Sampler::new(Arc::clone(sampling), 0, prompt.tokens()), prompt })
    };
    let streams = std::iter::repeat_n((depth, workload.prompt_tokens), workload.streams);
    let beside = (workload.beside > 0).then_some((0, workload.beside));
    let choices = streams.chain(beside).map(choice).collect::<Result<_>>()?;
    let options = RequestOptions {
        max_tokens: workload.tokens,
        stop_tokens: Vec::new(),
        score_prompt: false,
        pooling: None,
        reuse_prefix: depth > 0,
        tenant: Tenant::default(),
        cache_scope: CacheScope::new(Tenant::default(), ""),
        speculate: workload.speculate,
    };
    let submitted = Instant::now();
    let streams = started.engine.submit(Request { options, choices }, backlog);
    let (mut updates, mut longest_step) = (Vec::new(), None);
    for mut stream in streams {
        updates.extend(std::iter::from_fn(|| stream.blocking_recv()));
        updates.last().and_then(|last| last.progress.finish).context("the engine has stopped")?;
        longest_step = longest_step.or(updates.iter().map(|u| u.step.end - u.step.start).max());
    }
    let (start, end) =
        (updates.iter().map(|u| u.step.start).min(), updates.iter().map(|u| u.step.end).max());
    let prefilled =
        updates.iter().filter(|u| u.progress.prompt_tokens > 0).map(|u| u.step.end).max();
    let [start, prefilled, end] =
        [start, prefilled, end].map(|instant| instant.unwrap_or_else(Instant::now));
    let decoded = || updates.iter().filter(|u| u.step.end > prefilled).map(|u| &u.progress.outcome);
    Ok(Timing {
        prefill: start..prefilled,
        first_token: prefilled - submitted,
        end,
        longest_step: longest_step.unwrap_or_default(),
        decoded_tokens: decoded().map(|outcome| outcome.sampled.len()).sum(),
        drafts: decoded().map(|outcome| outcome.drafts.len()).sum(),
        accepted_drafts: decoded().map(|outcome| outcome.accepted_drafts()).sum(),
    })
}
