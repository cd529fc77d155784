//! Opens the prompt cache on disk, under a fingerprint of all that determines a page's bits.

use std::{env, path::PathBuf, ptr};

use anyhow::{Context, Result};

use super::{flags::Flags, model::Model};
use crate::{
    progress,
    prompt_cache::{Digest, DiskCache},
    weights,
};

/// `device` describes whatever else changes the bits or their layout, such as the kernels and the KV
/// cache's type. This reads all of the weights, so call it before they are loaded.
pub fn open(flags: &Flags, model: &Model, device: &str) -> Result<Option<DiskCache>> {
    let Some(folder) = &flags.prompt_cache_dir else { return Ok(None) };
    let open = || {
        // The fingerprint may take a minute, and a mistyped folder should not.
        DiskCache::check_folder(folder)?;
        DiskCache::open(folder, flags.prompt_cache_size, fingerprint(model, device)?)
    };
    open().map(Some).with_context(|| format!("--prompt-cache-dir {}", folder.display()))
}

fn fingerprint(model: &Model, device: &str) -> Result<Digest> {
    // Any change to the kernels changes the executable, even if the version stays the same.
    let build = executable().and_then(|path| weights::file_digest(&path));
    let build = Digest(build.context("cannot read the server's own executable")?);
    let trunk = content(model);
    let heads = model.mtp().map(|mtp| if ptr::eq(mtp, model) { trunk } else { content(mtp) });
    Ok(build.chain(&trunk).chain(heads.as_slice().as_flattened()).chain(device.as_bytes()))
}

fn content(Model { checkpoint, .. }: &Model) -> [u8; 32] {
    let (task, counts) = ("hashing the weights", "{decimal_bytes}/{decimal_total_bytes}");
    let bar = progress::begin(task, checkpoint.bytes() as u64, counts);
    checkpoint.digest(|bytes| bar.inc(bytes as u64))
}

/// On Linux this is the running program, even after an upgrade has replaced its file.
fn executable() -> Result<PathBuf> {
    let running = PathBuf::from("/proc/self/exe");
    Ok(if cfg!(target_os = "linux") && running.exists() { running } else { env::current_exe()? })
}
