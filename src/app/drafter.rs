//! Chooses what drafts for a model, besides prompt lookup: its MTP heads, or a smaller model.

use std::{path::Path, rc::Rc};

use anyhow::{Context, Result, bail, ensure};

use super::{
    flags::{Flags, Speculation},
    model::{Drafter, Model},
};
use crate::{
    model::{needs_rings, open_checkpoint, read_config},
    weights::hub::{self, Room},
};

/// The models of one family pad their vocabularies differently. llama-server allows as much.
const MOST_PADDING: usize = 128;

/// The file of -md or -hfd, if there is one and it is to be used.
pub fn open_draft_file(flags: &Flags) -> Result<Drafter> {
    if flags.most_model_drafts() == 0 {
        return Ok(Drafter::None);
    }
    match (&flags.spec_draft_model, &flags.spec_draft_hf) {
        (Some(path), None) => open(path, &path.display().to_string(), flags),
        (None, Some(name)) => {
            let (token, offline) = (flags.hf_token.as_deref(), flags.offline);
            let check = |path: &Path| open(path, name, flags).map(|_| Room::Ample);
            let path = hub::fetch(hub::Wanted { name, file: None, token, offline }, &check)?;
            open(&path, name, flags)
        }
        (Some(_), Some(_)) => bail!("give either -md or -hfd, not both"),
        (None, None) => Ok(Drafter::None),
    }
}

fn open(path: &Path, typed: &str, flags: &Flags) -> Result<Drafter> {
    let [uses_mtp, uses_model] =
        [Speculation::DraftMtp, Speculation::DraftSimple].map(|kind| flags.most_drafts(kind) > 0);
    // The flags that override settings describe the trunk, so only its own heads follow them.
    let mut checkpoint = open_checkpoint(path, &[]).context(typed.to_owned())?;
    let is_whole = checkpoint.has("blk.0.attn_norm.weight");
    let has_mtp = read_config(&checkpoint).is_ok_and(|config| config.has_mtp(&checkpoint));
    if uses_mtp && (has_mtp || !is_whole || !uses_model) {
        return Ok(Drafter::MtpFile(Rc::new(Model::at(path, typed.to_owned(), flags)?)));
    }
    ensure!(
        is_whole,
        "{typed}: this is no whole model; for an MTP head, give --spec-type draft-mtp"
    );
    checkpoint.quantize_on_load = flags.quantize.is_some();
    let model = Model::of(checkpoint, typed.to_owned())?;
    ensure!(!needs_rings(&model.config), "{typed}: {} cannot be a draft model", model.family.name);
    Ok(Drafter::Model(Rc::new(model)))
}

/// Without a `file`, the model's own heads draft, if it has any.
pub fn with_drafter(model: Model, file: Drafter, flags: &Flags) -> Result<Model> {
    if let Drafter::Model(draft) = &file {
        check_vocabulary(&model, draft)
            .with_context(|| format!("{} cannot draft for {}", draft.typed, model.typed))?;
    }
    let has_own =
        flags.most_drafts(Speculation::DraftMtp) > 0 && model.config.has_mtp(&model.checkpoint);
    let drafter = if has_own && matches!(file, Drafter::None) { Drafter::OwnMtp } else { file };
    Ok(Model { drafter, ..model })
}

fn check_vocabulary(trunk: &Model, draft: &Model) -> Result<()> {
    let (ours, theirs) = (trunk.config.vocabulary, draft.config.vocabulary);
    ensure!(
        ours.abs_diff(theirs) <= MOST_PADDING,
        "its vocabulary has {theirs} tokens, and not {ours}"
    );
    let (ours, theirs) = (trunk.tokenizer()?, draft.tokenizer()?);
    let Some(token) = ours.first_difference(&theirs) else { return Ok(()) };
    let [ours, theirs] = [&ours, &theirs].map(|each| String::from_utf8_lossy(each.bytes(token)));
    bail!("its vocabulary differs: token {} is {theirs:?}, and not {ours:?}", token.0)
}
