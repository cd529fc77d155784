//! Which of a repository's files make up the wanted model.

use anyhow::{Result, bail, ensure};

use crate::weights::{folder, gguf::Shard, locate::gguf_models};

/// What llama-server takes when a repository has several.
const DEFAULT_QUANT: &str = "Q4_K_M";

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// A whole file, or every shard in order.
    Gguf(Vec<String>),
    Folder,
}

pub fn choose(files: &[String], quant: Option<&str>, file: Option<&str>) -> Result<Choice> {
    if let Some(file) = file {
        ensure!(files.iter().any(|name| name == file), "the repository has no file {file}");
        return Ok(Choice::Gguf(shards_of(file)));
    }
    let models = gguf_models(files);
    let has = |test: fn(&str) -> bool| files.iter().any(|name| test(name));
    if quant.is_none() && has(|f| f == folder::CONFIG) && has(|f| f.ends_with(".safetensors")) {
        return Ok(Choice::Folder);
    }
    ensure!(
        !models.is_empty(),
        "the repository has no GGUF file{}",
        if quant.is_some() { "; leave out the :quant" } else { " and no safetensors model" }
    );
    let tag = quant.unwrap_or(DEFAULT_QUANT);
    let is_wanted = |stem: &str| (quant.is_none() && models.len() == 1) || has_tag(stem, tag);
    // The shortest name is the plain variant: `Q4_K_M` rather than `UD-Q4_K_M`.
    match models.iter().filter(|(stem, _)| is_wanted(stem)).min_by_key(|(stem, _)| stem.len()) {
        Some((_, name)) => Ok(Choice::Gguf(shards_of(name))),
        None => bail!(
            "the repository has no {tag} file; choose with owner/repo:quant among {}",
            Vec::from_iter(models.into_keys()).join(", ")
        ),
    }
}

fn has_tag(stem: &str, tag: &str) -> bool {
    let delimited = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    delimited(stem).contains(&delimited(tag))
}

fn shards_of(name: &str) -> Vec<String> {
    match Shard::parse(name).filter(|shard| shard.count > 0) {
        Some(shard) => {
            (1..=shard.count).map(|number| Shard { number, ..shard }.file_name()).collect()
        }
        None => vec![name.to_owned()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(files: &str, quant: Option<&str>) -> String {
        let files: Vec<_> = files.split(' ').map(String::from).collect();
        match choose(&files, quant, None) {
            Ok(Choice::Gguf(shards)) => shards.join(" "),
            Ok(Choice::Folder) => "folder".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_lone_model_needs_no_quant() {
        assert_eq!(
            check("README.md x-IQ4_NL.gguf mtp-x.gguf x-imatrix.gguf", None),
            "x-IQ4_NL.gguf"
        );
        let split = "x-00001-of-00002.gguf x-00002-of-00002.gguf";
        assert_eq!(check(split, None), split);
        assert_eq!(check(&format!("x.gguf {split}"), None), "x.gguf");
        assert_eq!(check("config.json model.safetensors", None), "folder");
    }

    #[test]
    fn a_quant_matches_whole_and_in_any_case() {
        let files =
            "x-BF16.gguf x.f16.gguf x-Q6_K_L.gguf x-Q6_K.gguf x-UD-Q4_K_M.gguf x-Q4_K_M.gguf";
        assert_eq!(check(files, Some("F16")), "x.f16.gguf");
        assert_eq!(check(files, Some("q6_k")), "x-Q6_K.gguf");
        assert_eq!(check(files, None), "x-Q4_K_M.gguf");
    }

    #[test]
    fn an_unclear_choice_lists_the_models() {
        assert!(check("x-Q8_0.gguf x-Q4_0.gguf", None).ends_with("among x-Q4_0, x-Q8_0"));
        assert!(check("x-Q8_0.gguf", Some("Q4_0")).contains("no Q4_0 file"));
    }
}
