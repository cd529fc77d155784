//! A preview is a temporary copy of a model without its weights. Checking it refuses a model that
//! cannot be served before gigabytes are downloaded.
//!
//! Each weight file is a sparse file: its real header, and then a hole up to its real length. The
//! ordinary loaders open it, so the early check is the same as the later one.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

use anyhow::Result;
use tempfile::TempDir;

use super::{cache::inside, choose::SINGLE_SHARD, client::RemoteFile};
use crate::weights::{folder, gguf};

/// Far above any real header, even with GGUF's vocabulary. It bounds the read of a damaged one.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const READ_AHEAD_BYTES: u64 = 64 << 10;

/// The first bytes of a weight file, which hold all of its header unless that is malformed.
pub fn read_header(name: &str, mut file: impl Read) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    loop {
        let is_complete = if name.ends_with(".safetensors") {
            header.split_first_chunk().is_some_and(|(length, rest)| {
                let length = u64::from_le_bytes(*length);
                length <= rest.len() as u64 || length > MAX_HEADER_BYTES
            })
        } else {
            !gguf::ends_inside_header(&header)
        };
        let more = READ_AHEAD_BYTES.max(header.len() as u64 / 2);
        if is_complete
            || header.len() as u64 > MAX_HEADER_BYTES
            || file.by_ref().take(more).read_to_end(&mut header)? == 0
        {
            return Ok(header);
        }
    }
}

/// A folder with the given `small_files` of `snapshot`, and a sparse stand-in for each weight file.
pub fn with_headers(
    snapshot: &Path,
    small_files: &[String],
    weights: &[(&RemoteFile, Vec<u8>)],
) -> Result<TempDir> {
    first_that_works(snapshot, |folder| {
        let create = |name: &str| -> Result<File> {
            let path = inside(folder, name)?;
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            Ok(File::create(path)?)
        };
        for name in small_files {
            io::copy(&mut File::open(inside(snapshot, name)?)?, &mut create(name)?)?;
        }
        for (remote, header) in weights {
            let mut file = create(&remote.name)?;
            file.write_all(header)?;
            file.set_len(remote.bytes)?;
        }
        Ok(())
    })
}

/// A folder with the `config.json` of `snapshot`, and no tensors.
pub fn with_config(snapshot: &Path) -> Result<TempDir> {
    first_that_works(snapshot, |preview| {
        fs::copy(snapshot.join(folder::CONFIG), preview.join(folder::CONFIG))?;
        let no_tensors = [&2u64.to_le_bytes()[..], b"{}"].concat();
        Ok(fs::write(preview.join(SINGLE_SHARD), no_tensors)?)
    })
}

/// Makes a temporary folder and fills it. The system's temporary directory is tried first, since
/// the cache may be on a drive without sparse files. The cache is the fallback, since a container's
/// temporary directory may be read-only.
fn first_that_works(snapshot: &Path, fill: impl Fn(&Path) -> Result<()>) -> Result<TempDir> {
    let make = |folder: io::Result<TempDir>| {
        let folder = folder?;
        fill(folder.path()).map(|()| folder)
    };
    let repository = snapshot.ancestors().nth(2).unwrap_or(snapshot);
    make(tempfile::tempdir()).or_else(|_| make(tempfile::tempdir_in(repository)))
}
