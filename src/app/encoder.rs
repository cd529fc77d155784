//! A BERT encoder whose files are open, and its start. It always runs on the CPU.

use anyhow::{Context, Result, ensure};

use super::{
    embedding_flags,
    flags::{Flags, Kernels, positive},
    start::cpu,
};
use crate::{
    backend::{EncoderOps, reference::Reference},
    model::{Encoder, EncoderConfig},
    pooling::Pooling,
    text::Tokenizer,
    weights::Checkpoint,
    worker::EncoderWorker,
};

pub struct EncoderModel {
    /// The path or repository as the user typed it, for messages.
    pub typed: String,
    pub checkpoint: Checkpoint,
    pub config: EncoderConfig,
    pub pooling: Pooling,
}

impl EncoderModel {
    pub fn new(
        mut checkpoint: Checkpoint,
        config: EncoderConfig,
        typed: String,
        flags: &Flags,
    ) -> Result<Self> {
        ensure!(
            flags.overrides.adapters().next().is_none(),
            "{typed}: LoRA adapters are not supported for an encoder"
        );
        checkpoint.quantize_on_load = flags.quantize.is_some();
        let pooling =
            embedding_flags::pooling(flags, &checkpoint, Some(&config)).context(typed.clone())?;
        Ok(Self { typed, checkpoint, config, pooling: pooling.unwrap_or(Pooling::Mean) })
    }

    /// Also checks the tensors, which needs no weights.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let Self { typed, checkpoint, config, pooling } = self;
        let checked = config.check_tensors(checkpoint, *pooling);
        checked
            .and_then(|()| Tokenizer::new(checkpoint.text()?, config.vocabulary))
            .context(typed.clone())
    }

    /// The most tokens in one input.
    pub fn context(&self, flags: &Flags) -> usize {
        let limits =
            [positive(flags.ctx_size), flags.max_model_len.and_then(|most| positive(most.get()))];
        limits.into_iter().flatten().fold(self.config.context, usize::min)
    }

    /// Also gives a line for the log.
    pub fn start(&self, flags: &Flags) -> Result<(EncoderWorker, String)> {
        let (worker, device) = if flags.cpu_kernels == Kernels::Reference {
            (self.start_on(Reference)?, "reference kernels".to_owned())
        } else {
            let cpu = cpu(flags)?;
            let device = cpu.describe();
            (self.start_on(cpu)?, device)
        };
        Ok((worker, format!("an encoder, {device}, {} tokens per input", self.context(flags))))
    }

    fn start_on(&self, backend: impl EncoderOps) -> Result<EncoderWorker> {
        let encoder = Encoder::load(backend, &self.checkpoint, self.config, self.pooling);
        EncoderWorker::start(encoder.context(self.typed.clone())?)
    }
}
