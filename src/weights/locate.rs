//! Finds the model that a path means: a file, a shard, a folder, or a repository in the Hugging Face cache.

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

/// The first word in the name of a file, or of a folder, that holds only a draft model.
const DRAFTS: [&str; 4] = ["mtp", "eagle3", "dflash", "dspark"];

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
    let mut names = names.collect::<Result<Vec<String>>>()?;
    // A repository often has a subfolder for each quantisation. Other folders may be too large to search.
    if path.parent().is_some_and(|parent| parent.ends_with("snapshots"))
        && gguf_models(&names).is_empty()
    {
        names.extend(files_under(path)?.into_iter().filter(|name| name.ends_with(".gguf")));
    }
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

/// The models directly in `folder`, by name: each GGUF file without its ending, and each subfolder that
/// holds a model's files. Links are followed.
pub fn models_in(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let names_in = |folder: &Path| {
        let names = fs::read_dir(folder)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<Result<Vec<String>>>()?;
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        anyhow::Ok(names)
    };
    let (mut folders, files): (Vec<_>, Vec<_>) =
        names_in(folder)?.into_iter().partition(|name| folder.join(name).is_dir());
    let is_part =
        |name: &String| name.ends_with(".gguf") || [folder::CONFIG, "refs"].contains(&&**name);
    folders
        .retain(|name| names_in(&folder.join(name)).is_ok_and(|names| names.iter().any(is_part)));
    let mut models =
        BTreeMap::from_iter(folders.iter().map(|name| (name.clone(), folder.join(name))));
    for (stem, file) in gguf_models(&files) {
        let is_new = models.insert(stem.to_owned(), folder.join(file)).is_none();
        ensure!(is_new, "a file and a folder are both called {stem}; rename one");
    }
    Ok(models)
}

/// One file for each GGUF model among `files`, by the name's stem. A model that is there both in shards
/// and whole counts once.
pub fn gguf_models(files: &[String]) -> BTreeMap<&str, &str> {
    let mut names =
        Vec::from_iter(files.iter().filter(|name| name.ends_with(".gguf") && !is_companion(name)));
    // To llama.cpp, `x-mtp-Q8_0.gguf` is a draft model too. But if it is alone, it must be the model.
    let is_draft = |name: &str| DRAFTS.iter().any(|word| name.contains(&format!("-{word}-")));
    if !names.iter().all(|name| is_draft(name)) {
        names.retain(|name| !is_draft(name));
    }
    let mut models: BTreeMap<&str, &str> = BTreeMap::new();
    for name in names {
        if let Some(shard) = Shard::parse(name) {
            models.entry(shard.stem).or_insert(name);
        } else if let Some(stem) = name.strip_suffix(".gguf") {
            models.insert(stem, name);
        }
    }
    models
}

/// Projectors, draft models, importance matrices and macOS's `._` files are no models. But
/// `x-MTP-Q4_0.gguf` is a model with its MTP head, and `x-imatrix-Q4_0.gguf` is one too.
fn is_companion(path: &str) -> bool {
    let path = path.to_lowercase();
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_draft = |part: &str| DRAFTS.contains(&part.split(['-', '_']).next().unwrap_or_default());
    path.split('/').any(is_draft)
        || name.starts_with("._")
        || name.contains("mmproj")
        || name.starts_with("imatrix")
        || name.ends_with("imatrix.gguf")
}

/// The files in a folder and its subfolders, with `/` between the parts of each name. Links that
/// lead nowhere are left out.
pub fn files_under(folder: &Path) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() {
            files.extend(files_under(&entry.path())?.iter().map(|file| format!("{name}/{file}")));
        } else if entry.path().exists() {
            files.push(name);
        }
    }
    Ok(files)
}
