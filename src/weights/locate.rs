//! From a path as people give it to the model that it means.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};

use super::{folder, gguf::Shard};

/// What browsers and download tools add to the name of a file that is under way.
const UNFINISHED: [&str; 6] =
    [".incomplete", ".part", ".crdownload", ".download", ".downloadInProgress", ".aria2"];

pub enum Location {
    Gguf(PathBuf),
    Folder(PathBuf),
}

pub fn locate(path: &Path) -> Result<Location> {
    if !path.is_dir() {
        if !path.is_file() || path.extension().is_none_or(|extension| extension != "safetensors") {
            return Ok(Location::Gguf(path.to_owned()));
        }
        let (folder, name) =
            (path.with_file_name("."), path.file_name().unwrap_or_default().to_string_lossy());
        ensure!(
            folder::shard_names(&folder)?.contains(&*name),
            "not part of the model in its folder"
        );
        return Ok(Location::Folder(folder));
    }
    // A repository in the Hugging Face cache.
    if let Ok(commit) = fs::read_to_string(path.join("refs/main")) {
        let snapshot = path.join("snapshots").join(commit.trim());
        ensure!(
            snapshot.starts_with(path.join("snapshots")) && !commit.contains(".."),
            "refs/main names no revision"
        );
        return locate(&snapshot);
    }
    let names =
        fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let names = names.collect::<Result<Vec<String>>>()?;
    let (models, has_config) =
        (gguf_models(&names), names.iter().any(|name| name == folder::CONFIG));
    if has_config && names.iter().any(|name| name.ends_with(".safetensors")) {
        return Ok(Location::Folder(path.to_owned()));
    }
    let unfinished = names.iter().find(|name| UNFINISHED.iter().any(|end| name.ends_with(end)));
    match (&Vec::from_iter(models.into_values())[..], unfinished) {
        ([only], _) => Ok(Location::Gguf(path.join(only))),
        ([], Some(name)) => bail!("the download is not finished: the folder holds only {name}"),
        ([], None) if has_config => {
            bail!("the folder has a config.json, but no safetensors or GGUF file")
        }
        ([], None) => bail!("the folder has no config.json and no GGUF model"),
        (several, _) => {
            bail!("the folder holds several models; name one of {}", several.join(", "))
        }
    }
}

/// One file of each, by its stem. A model that is there both split and whole counts once.
pub fn gguf_models(files: &[String]) -> BTreeMap<&str, &str> {
    let mut models: BTreeMap<&str, &str> = BTreeMap::new();
    for name in files.iter().filter(|name| !is_companion(name)) {
        if let Some(shard) = Shard::parse(name) {
            models.entry(shard.stem).or_insert(name);
        } else if let Some(stem) = name.strip_suffix(".gguf") {
            models.insert(stem, name);
        }
    }
    models
}

/// Projectors, draft blocks, importance matrices and macOS's `._` notes are no models.
fn is_companion(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    name.starts_with("mtp-")
        || name.starts_with("._")
        || name.contains("mmproj")
        || name.ends_with("imatrix.gguf")
}
