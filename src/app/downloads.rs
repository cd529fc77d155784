//! `xingserve pull` and `xingserve list`: the models in Hugging Face's cache.

use anyhow::Result;
use clap::Parser;
use serde::Serialize;

use super::{
    devices::Devices,
    find_model::{Found, download},
    flags::Flags,
    machine::gigabytes,
    model::Drafter,
    output::print,
};
use crate::weights::hub::{self, Cached};

/// Downloads a model into the cache, and prints its path. A model that the server could not run here is refused before its weights arrive. Takes the server's flags too.
#[derive(Parser)]
#[command(
    name = "xingserve pull",
    bin_name = "xingserve pull",
    allow_negative_numbers = true,
    args_override_self = true
)]
pub struct PullFlags {
    #[arg(value_name = "OWNER/REPO[:QUANT]")]
    name: String,
    #[command(flatten)]
    pub flags: Flags,
}

/// Lists the models in the cache, with their sizes and whether they can run here. Takes the server's flags too.
#[derive(Parser)]
#[command(
    name = "xingserve list",
    bin_name = "xingserve list",
    allow_negative_numbers = true,
    args_override_self = true
)]
pub struct ListFlags {
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    path: String,
    bytes: u64,
    /// Why it cannot run, if it cannot.
    refusal: Option<String>,
}

pub fn pull(PullFlags { name, flags }: PullFlags) -> Result<()> {
    let devices = Devices::open(&flags)?;
    let check = |path: &_| Found::open(path, &name, Drafter::None, &flags)?.check(&flags, &devices);
    let path = download(&flags, &name, &check)?;
    check(&path)?;
    print(path.display())
}

pub fn list(ListFlags { json, flags }: ListFlags) -> Result<()> {
    let (devices, cached) = (Devices::open(&flags)?, hub::cached()?);
    let width =
        cached.iter().map(|model| model.name.chars().count()).fold("MODEL".len(), usize::max);
    let mut entries = cached.into_iter().map(|Cached { name, path, bytes }| {
        let checked = Found::open(&path, &name, Drafter::None, &flags)
            .and_then(|found| found.check(&flags, &devices));
        let refusal = checked.err().map(|error| {
            format!("{error:#}")
                .trim_start_matches(&format!("{name}: "))
                .replace(char::is_control, " ")
        });
        Entry { name, path: path.display().to_string(), bytes, refusal }
    });
    if json {
        return print(serde_json::to_string_pretty(&Vec::from_iter(entries))?);
    }
    print(format!("{:width$}  {:>9}  RUNS", "MODEL", "SIZE"))?;
    entries.try_for_each(|Entry { name, bytes, refusal, .. }| {
        let size = if bytes < 1_000_000_000 {
            format!("{:.1} MB", bytes as f64 / 1e6)
        } else {
            gigabytes(bytes as usize)
        };
        print(format!(
            "{name:width$}  {size:>9}  {}",
            refusal.map_or("yes".to_owned(), |reason| format!("no: {reason}"))
        ))
    })
}
