//! A model whose files are open, and whose settings have been read.

use std::{path::Path, rc::Rc};

use anyhow::{Context, Result, bail};

use super::{fit::ModelSizes, flags::Flags};
use crate::{
    model::{
        Family, ModelConfig, add_adapter, check_tensors, family_of, open_checkpoint, read_config,
    },
    text::Tokenizer,
    weights::Checkpoint,
};

pub struct Model {
    /// The path or repository as the user typed it, for messages.
    pub typed: String,
    pub checkpoint: Checkpoint,
    pub family: &'static Family,
    pub config: ModelConfig,
    pub drafter: Drafter,
    /// False for an embedding model that was saved without its LM head.
    pub generates: bool,
}

/// What drafts for a model, besides prompt lookup.
#[derive(Clone)]
pub enum Drafter {
    None,
    OwnMtp,
    MtpFile(Rc<Model>),
    Model(Rc<Model>),
}

impl Model {
    pub fn at(path: &Path, typed: String, flags: &Flags) -> Result<Self> {
        Self::new(
            open_checkpoint(path, &flags.overrides.keys()).context(typed.clone())?,
            typed,
            flags,
        )
    }

    pub fn new(mut checkpoint: Checkpoint, typed: String, flags: &Flags) -> Result<Self> {
        checkpoint.quantize_on_load = flags.quantize.is_some();
        checkpoint.rope = flags.overrides.rope();
        Self::of(checkpoint, typed)
    }

    pub fn of(checkpoint: Checkpoint, typed: String) -> Result<Self> {
        let mut config = read_config(&checkpoint).context(typed.clone())?;
        let embeds = checkpoint.sentences().is_ok_and(|files| files.pooling.is_some());
        let generates = !embeds || config.is_tied || checkpoint.has("output.weight");
        // The decoder needs some LM head, so the embedding takes its place.
        config.is_tied |= !generates;
        Ok(Self {
            family: family_of(&checkpoint)?,
            config,
            typed,
            checkpoint,
            drafter: Drafter::None,
            generates,
        })
    }

    pub fn with_adapters(mut self, flags: &Flags) -> Result<Self> {
        for (number, (path, scale)) in flags.overrides.adapters().enumerate() {
            // The model is checked alone first, so that a later fault is known to be an adapter's.
            if number == 0 {
                check_tensors(&self.config, &self.checkpoint).context(self.typed.clone())?;
            }
            add_adapter(&mut self.checkpoint, path, scale)
                .and_then(|()| check_tensors(&self.config, &self.checkpoint))
                .with_context(|| format!("LoRA adapter {}", path.display()))?;
        }
        Ok(self)
    }

    pub fn check_context(self, flags: &Flags) -> Result<Self> {
        let (typed, context) = (&self.typed, self.config.context);
        if let Some(longest) = flags.max_model_len.filter(|len| len.get() as usize > context) {
            bail!(
                "{typed}: --max-model-len {longest} is above the model's context of {context}; \
                 lower it, or extend the context with --rope-scale"
            );
        }
        Ok(self)
    }

    /// Needs no weights, so that a model can be refused before they are downloaded or loaded.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let Self { typed, checkpoint, config, .. } = self;
        // The tokenizer allocates by the vocabulary's size, so the tensors must confirm that size first.
        check_tensors(config, checkpoint)
            .and_then(|_| Tokenizer::new(checkpoint.text()?, config.vocabulary))
            .context(typed.clone())
    }

    /// The file that the MTP heads come from, if they are to be used.
    pub fn mtp(&self) -> Option<&Self> {
        match &self.drafter {
            Drafter::OwnMtp => Some(self),
            Drafter::MtpFile(file) => Some(file),
            Drafter::None | Drafter::Model(_) => None,
        }
    }

    pub fn draft_model(&self) -> Option<&Self> {
        if let Drafter::Model(model) = &self.drafter { Some(model) } else { None }
    }

    pub fn sizes(&self) -> ModelSizes<'_> {
        ModelSizes {
            config: &self.config,
            trunk: &self.checkpoint,
            mtp: self.mtp().map(|mtp| &mtp.checkpoint),
            draft: self.draft_model().map(|draft| (&draft.config, &draft.checkpoint)),
        }
    }
}
