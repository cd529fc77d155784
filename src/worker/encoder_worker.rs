//! The thread that runs an encoder. It packs whatever jobs are waiting into one pass.
//!
//! A request sends its inputs as several small jobs, a few at a time. So requests take turns, and a
//! large one cannot hold up a small one for more than a few passes.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use anyhow::Result;
use tokio::sync::oneshot;

use crate::{backend::EncoderOps, model::Encoder, token::TypedTokens};

/// A pass takes no further job once it has this many rows. That is also a good size for a job.
pub const ENCODER_ROWS: usize = 1024;

struct Job {
    inputs: Vec<TypedTokens>,
    reply: oneshot::Sender<Vec<Vec<f32>>>,
}

#[derive(Default)]
pub struct EncoderStats {
    pub tokens: AtomicU64,
    pub passes: AtomicU64,
    pass_start: Mutex<Option<Instant>>,
}

pub struct EncoderWorker {
    pub stats: Arc<EncoderStats>,
    jobs: mpsc::Sender<Job>,
    thread: JoinHandle<()>,
}

impl EncoderWorker {
    pub fn start<B: EncoderOps>(mut encoder: Encoder<B>) -> Result<Self> {
        let ((jobs, inbox), stats) = (mpsc::channel(), Arc::new(EncoderStats::default()));
        let shared = Arc::clone(&stats);
        let thread = thread::Builder::new().name("encoder".to_owned()).spawn(move || {
            if let Err(error) = serve(&mut encoder, &inbox, &shared) {
                tracing::error!("the engine has stopped: {error:#}");
            }
        })?;
        Ok(Self { stats, jobs, thread })
    }

    /// Gives what `Encoder::run` does. Dropping the receiver cancels a job that has not begun. If the
    /// channel closes, the worker has died.
    pub fn submit(&self, inputs: Vec<TypedTokens>) -> oneshot::Receiver<Vec<Vec<f32>>> {
        let (reply, results) = oneshot::channel();
        let _ = self.jobs.send(Job { inputs, reply });
        results
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    /// When the pass that is running began.
    pub fn pass_start(&self) -> Option<Instant> {
        *self.stats.pass_start.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn serve<B: EncoderOps>(
    encoder: &mut Encoder<B>,
    inbox: &mpsc::Receiver<Job>,
    stats: &EncoderStats,
) -> Result<()> {
    let note = |start| *stats.pass_start.lock().unwrap_or_else(PoisonError::into_inner) = start;
    for first in inbox {
        let mut waiting =
            [first].into_iter().chain(inbox.try_iter()).filter(|job| !job.reply.is_closed());
        let (mut jobs, mut rows) = (Vec::new(), 0);
        while rows < ENCODER_ROWS
            && let Some(job) = waiting.next()
        {
            rows += job.inputs.iter().map(|input| input.tokens.len()).sum::<usize>();
            jobs.push(job);
        }
        if rows == 0 {
            continue;
        }
        note(Some(Instant::now()));
        let mut results =
            encoder.run(&Vec::from_iter(jobs.iter().flat_map(|job| &job.inputs)))?.into_iter();
        note(None);
        stats.tokens.fetch_add(rows as u64, Relaxed);
        stats.passes.fetch_add(1, Relaxed);
        for Job { inputs, reply } in jobs {
            let _ = reply.send(results.by_ref().take(inputs.len()).collect());
        }
    }
    Ok(())
}
