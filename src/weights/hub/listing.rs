//! The models in the cache.

use std::{fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result};

use super::{
    cache::RepoCache,
    choose::{ModelFiles, complete_models, quantized_models},
    environment,
};
use crate::weights::{folder, locate::files_under};

pub struct Cached {
    /// What `-hf` takes for it, with `-hff` where a tag does not pick it.
    pub name: String,
    pub path: PathBuf,
    /// Of the weight files that are there.
    pub bytes: u64,
}

/// In order of name. A model that is in several revisions comes from the one that would be served.
pub fn cached() -> Result<Vec<Cached>> {
    let root = environment::cache_folder()?;
    let entries = match fs::read_dir(&root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| root.display().to_string())?,
    };
    let mut models = Vec::new();
    for entry in entries {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let Some(repository) =
            name.strip_prefix("models--").map(|name| name.replacen("--", "/", 1))
        else {
            continue;
        };
        for snapshot in RepoCache::of(&repository)?.snapshots() {
            let files = files_under(&snapshot).unwrap_or_default();
            let tags = quantized_models(&files);
            let named = complete_models(&files).into_iter().map(|(_, shards)| {
                let name = match tags.iter().find(|(_, tagged)| *tagged == shards) {
                    Some((Some(tag), _)) => format!("{repository}:{tag}"),
                    _ => format!("{repository} -hff {}", shards[0]),
                };
                (name, ModelFiles::Gguf(shards))
            });
            let mut found = Vec::from_iter(named);
            let has_weights = files.iter().any(|name| name.ends_with(".safetensors"));
            if has_weights || found.is_empty() && files.iter().any(|name| name == folder::CONFIG) {
                found.push((repository.clone(), ModelFiles::Folder));
            }
            for (name, choice) in found {
                let weights = choice.weights_in(&snapshot).unwrap_or_default();
                let sizes = weights.iter().flat_map(|file| snapshot.join(file).metadata());
                let (path, bytes) =
                    (choice.path_in(&snapshot)?, sizes.map(|file| file.len()).sum());
                models.push(Cached { name, path, bytes });
            }
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    models.dedup_by(|a, b| a.name == b.name);
    Ok(models)
}
