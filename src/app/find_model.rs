//! From flags to an opened model, whose files are found or downloaded.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::{
    devices::Devices,
    drafter::{open_draft_file, with_drafter},
    flags::Flags,
    hints,
    model::Model,
};
use crate::weights::hub::{self, Room};

/// A download is refused if the model would not fit on the `devices`.
pub fn find_model(flags: &Flags, devices: &Devices) -> Result<Model> {
    let file = open_draft_file(flags)?;
    let open = |path: &Path, typed| {
        let model = Model::at(path, typed, flags)?.with_adapters(flags)?.check_context(flags)?;
        with_drafter(model, file.clone(), flags)
    };
    match (&flags.model, &flags.hf_repo) {
        (Some(path), None) if hints::is_like_repository(path) => {
            bail!("{0}: no such file or folder; to download it, give -hf {0}", path.display())
        }
        (Some(path), None) => open(path, path.display().to_string()),
        (None, Some(name)) if name.ends_with(".gguf") && Path::new(name).is_file() => {
            bail!("-hf takes OWNER/REPO; for a file, give -m {name}")
        }
        (None, Some(name)) => {
            let (file, token) = (flags.hf_file.as_deref(), flags.hf_token.as_deref());
            let wanted = hub::Wanted { name, file, token, offline: flags.offline };
            let check = |path: &Path| {
                let model = open(path, name.clone())?;
                model.tokenizer()?;
                let plan = devices.plan(flags, &model)?.context(name.clone())?;
                Ok(if plan.has_room { Room::Ample } else { Room::Tight })
            };
            open(&hub::fetch(wanted, &check)?, name.clone())
        }
        (Some(_), Some(_)) => bail!("give either -m or -hf, not both"),
        (None, None) => bail!("no model: give -m PATH or -hf OWNER/REPO (see --help)"),
    }
}
