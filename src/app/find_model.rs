//! From flags to an opened model, whose files are found or downloaded.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{
    devices::Devices,
    drafter::{open_draft_file, with_drafter},
    encoder::EncoderModel,
    flags::Flags,
    hints,
    model::{Drafter, Model},
};
use crate::{
    model::{EncoderConfig, open_checkpoint},
    weights::hub::{self, Room},
};

pub enum Found {
    Decoder(Model),
    Encoder(EncoderModel),
}

/// A download is refused if the model would not fit on the `devices`.
pub fn find_model(flags: &Flags, devices: &Devices) -> Result<Found> {
    let draft_file = open_draft_file(flags)?;
    let open = |path: &Path, typed: &str| Found::open(path, typed, draft_file.clone(), flags);
    match (&flags.model, &flags.hf_repo) {
        (Some(path), None) if hints::is_like_repository(path) => {
            bail!("{0}: no such file or folder; to download it, give -hf {0}", path.display())
        }
        (Some(path), None) => open(path, &path.display().to_string()),
        (None, Some(name)) if name.ends_with(".gguf") && Path::new(name).is_file() => {
            bail!("-hf takes OWNER/REPO; for a file, give -m {name}")
        }
        (None, Some(name)) => {
            open(&download(flags, name, &|path| open(path, name)?.check(flags, devices))?, name)
        }
        (Some(_), Some(_)) => bail!("give either -m or -hf, not both"),
        (None, None) => bail!("no model: give -m PATH or -hf OWNER/REPO (see --help)"),
    }
}

pub fn download(
    flags: &Flags,
    name: &str,
    check: &dyn Fn(&Path) -> Result<Room>,
) -> Result<PathBuf> {
    let (file, token) = (flags.hf_file.as_deref(), flags.hf_token.as_deref());
    hub::fetch(hub::Wanted { name, file, token, offline: flags.offline }, check)
}

impl Found {
    pub fn open(path: &Path, typed: &str, draft_file: Drafter, flags: &Flags) -> Result<Self> {
        let typed = typed.to_owned();
        let checkpoint = open_checkpoint(path, &flags.overrides.keys()).context(typed.clone())?;
        if let Some(config) = EncoderConfig::of(&checkpoint).context(typed.clone())? {
            return EncoderModel::new(checkpoint, config, typed, flags).map(Self::Encoder);
        }
        let model =
            Model::new(checkpoint, typed, flags)?.with_adapters(flags)?.check_context(flags)?;
        with_drafter(model, draft_file, flags).map(Self::Decoder)
    }

    /// Fails if the model cannot be served on these devices. It reads no weights.
    pub fn check(&self, flags: &Flags, devices: &Devices) -> Result<Room> {
        match self {
            Self::Encoder(model) => model.tokenizer().map(|_| Room::Ample),
            Self::Decoder(model) => {
                model.tokenizer()?;
                let plan = devices.plan(flags, model)?.context(model.typed.clone())?;
                Ok(if plan.has_room { Room::Ample } else { Room::Tight })
            }
        }
    }
}
