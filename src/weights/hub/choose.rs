//! Picks the files of the wanted model from a repository's listing.
//!
//! A named file wins, and then a `:quant` tag. With neither, the order is a safetensors model,
//! Q4_K_M, a GGUF that is already cached, and the GGUF nearest to 4.5 bits per weight.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Result, bail, ensure};
use regex::Regex;

use super::cache::inside;
use crate::weights::{folder, gguf::Shard, locate::gguf_models};

pub const SINGLE_SHARD: &str = "model.safetensors";
/// llama-server's default, where a repository has several GGUFs.
const DEFAULT_QUANT: &str = "q4_k_m";
/// Without that quant, the one nearest to this size wins. In hundredths of a bit per weight.
const DEFAULT_BITS: u32 = 450;
/// Prefixes of quantisations' names, with their rough size in hundredths of a bit per weight. The
/// first match counts. `None` marks a type that cannot be loaded.
const QUANTS: &[(&str, Option<u32>)] = &[
    ("iq1_s", Some(156)),
    ("iq1", Some(175)),
    ("iq2_xxs", Some(206)),
    ("iq2_xs", Some(231)),
    ("iq2_s", Some(250)),
    ("iq2", Some(270)),
    ("q2", Some(300)),
    ("iq3_xxs", Some(306)),
    ("iq3_xs", Some(330)),
    ("iq3_s", Some(344)),
    ("iq3", Some(366)),
    ("q3_k_s", Some(350)),
    ("q3_k_l", Some(415)),
    ("q3", Some(390)),
    ("mxfp4", Some(424)),
    ("iq4_xs", Some(425)),
    ("iq4_nl", Some(450)),
    ("q4_0_", None),
    ("q4_0", Some(455)),
    ("q4_k_s", Some(458)),
    ("q4_k", Some(490)),
    ("q4", Some(500)),
    ("q5_k_s", Some(555)),
    ("q5_1", Some(600)),
    ("q5", Some(570)),
    ("q6", Some(656)),
    ("q8", Some(850)),
    ("bf16", Some(1600)),
    ("f16", Some(1600)),
    ("fp16", Some(1600)),
    ("f32", Some(3200)),
    ("fp32", Some(3200)),
];

#[derive(Debug, PartialEq)]
pub enum ModelFiles {
    /// A whole file, or every shard in order.
    Gguf(Vec<String>),
    /// A Transformers folder: `config.json`, the tokenizer and safetensors.
    Folder,
}

impl ModelFiles {
    /// The path to load the model from, once its files are in `snapshot`.
    pub fn path_in(&self, snapshot: &Path) -> Result<PathBuf> {
        match self {
            Self::Gguf(shards) => inside(snapshot, &shards[0]),
            Self::Folder => Ok(snapshot.to_owned()),
        }
    }

    /// The names of the weight files. A folder's shard index, if it has one, must be in `snapshot`
    /// already.
    pub fn weights_in(&self, snapshot: &Path) -> Result<Vec<String>> {
        match self {
            Self::Gguf(shards) => Ok(shards.clone()),
            Self::Folder => Ok(Vec::from_iter(folder::shard_names(snapshot)?)),
        }
    }
}

/// The files of a Transformers folder that are read besides its weights: settings, tokenizer and so
/// on.
pub fn small_files(files: &[String]) -> Vec<String> {
    // As in Transformers, a shard index is ignored if there is a `model.safetensors`.
    let is_single = files.iter().any(|name| name == SINGLE_SHARD);
    let is_read = |name: &&String| {
        folder::SMALL_FILES.contains(&name.as_str()) && !(is_single && *name == folder::SHARD_INDEX)
    };
    files.iter().filter(is_read).cloned().collect()
}

#[derive(Clone, Copy)]
pub struct ModelFilter<'a> {
    pub quant: Option<&'a str>,
    pub file: Option<&'a str>,
}

impl ModelFilter<'_> {
    pub fn choose(self, files: &[String], is_cached: impl Fn(&str) -> bool) -> Result<ModelFiles> {
        let has = |file: &str| files.iter().any(|name| name == file);
        let is_folder = has(folder::CONFIG) && (has(SINGLE_SHARD) || has(folder::SHARD_INDEX));
        if let Some(file) = self.file {
            ensure!(has(file), "the repository has no file {file}");
            let is_in_folder = is_folder && file.ends_with(".safetensors");
            return Ok(if is_in_folder {
                ModelFiles::Folder
            } else {
                ModelFiles::Gguf(shards_of(file))
            });
        }
        let models = complete_models(files);
        // Repositories of GGUFs often keep the original's `config.json` and index, without its weights.
        if self.quant.is_none() && is_folder && files.iter().any(|f| f.ends_with(".safetensors")) {
            return Ok(ModelFiles::Folder);
        }
        ensure!(
            !models.is_empty(),
            "the repository has no complete GGUF model{}",
            if is_folder {
                "; leave out the :quant"
            } else {
                ", and no config.json with safetensors"
            }
        );
        let tag = self.quant.unwrap_or(DEFAULT_QUANT);
        let is_cached = |shards: &[String]| shards.iter().all(|name| is_cached(name));
        // The shortest name is the plain variant: `Q4_K_M` rather than `UD-Q4_K_M`.
        let tagged = models.iter().filter(|(stem, _)| has_tag(stem, tag));
        let tagged = tagged.min_by_key(|(stem, _)| stem.len());
        let nearest = || {
            let known = models.iter().filter(|(stem, shards)| {
                models.len() == 1 || bits(stem).is_some() || is_cached(shards)
            });
            known.min_by_key(|(stem, shards)| {
                let distance = bits(stem).map_or(u32::MAX, |bits| bits.abs_diff(DEFAULT_BITS));
                (!is_cached(shards), distance, stem.len())
            })
        };
        match tagged.or_else(|| nearest().filter(|_| self.quant.is_none())) {
            Some((_, shards)) => Ok(ModelFiles::Gguf(shards.clone())),
            None => bail!(
                "the repository has no {} file; choose with owner/repo:quant among {}",
                tag.to_uppercase(),
                Vec::from_iter(models.iter().map(|(stem, _)| *stem)).join(", ")
            ),
        }
    }
}

/// Each GGUF model whose files are all there: its name's stem, and its shards.
pub fn complete_models(files: &[String]) -> Vec<(&str, Vec<String>)> {
    let models = gguf_models(files).into_iter().map(|(stem, name)| (stem, shards_of(name)));
    models.filter(|(_, shards)| shards.iter().all(|name| files.contains(name))).collect()
}

/// The shards of each model whose name has a known quantisation, with a `:quant` tag that picks it, if
/// there is one.
pub fn quantized_models(files: &[String]) -> Vec<(Option<&str>, Vec<String>)> {
    let known = complete_models(files).into_iter().filter(|(stem, _)| bits(stem).is_some());
    let tagged = known.map(|(stem, shards)| {
        let picks_it = |&tag: &&str| {
            let chosen = ModelFilter { quant: Some(tag), file: None }.choose(files, |_| false);
            bits(tag).is_some()
                && chosen.is_ok_and(|chosen| chosen == ModelFiles::Gguf(shards.clone()))
        };
        // The shortest ending of the name that will do, such as `IQ2_M-slim` or `UD-Q4_K_M`.
        let starts = stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| at + 1).chain([0]);
        (starts.map(|start| &stem[start..]).find(picks_it), shards)
    });
    tagged.collect()
}

/// Whether `tag` is a whole word of `stem`: `Q6_K` is in `x_q6_k` and `Q6_K/x`, but not in
/// `x-Q6_K_L`.
fn has_tag(stem: &str, tag: &str) -> bool {
    let (stem, tag) = (stem.to_lowercase(), tag.to_lowercase());
    stem.match_indices(&tag).any(|(at, _)| {
        !stem[..at].ends_with(char::is_alphanumeric)
            && !stem[at + tag.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

/// Hundredths of a bit per weight, by the smallest quantisation in the name. A larger one, as in
/// `x-BF16-Q5_K_M`, is the type of the original model or of a few tensors.
fn bits(stem: &str) -> Option<u32> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:^|[^a-z0-9])([it]?q\d(?:_[a-z0-9]+)*|(?:bf|f|fp)(?:16|32)|(?:mx|nv)fp4)")
            .expect("the pattern is a constant")
    });
    let stem = stem.to_lowercase();
    let bits_of = |name: &str| QUANTS.iter().find(|(start, _)| name.starts_with(start))?.1;
    NAME.captures_iter(&stem).map(|found| bits_of(&found[1])).min()?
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

    /// A `*` after a name says that the file is cached.
    fn check(listing: &str, quant: Option<&str>) -> String {
        let files = Vec::from_iter(listing.split(' ').map(|name| name.replace('*', "")));
        let is_cached = |name: &str| listing.contains(&format!("{name}*"));
        match (ModelFilter { quant, file: None }).choose(&files, is_cached) {
            Ok(ModelFiles::Gguf(shards)) => shards.join(" "),
            Ok(ModelFiles::Folder) => "folder".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_lone_model_needs_no_quant() {
        let companions =
            "mtp-x.gguf MTP/x-Q4_K_M.gguf x-imatrix.gguf mmproj-x-Q4_K_M.gguf x-eagle3-f16.gguf";
        assert_eq!(check(&format!("README.md x.gguf {companions}"), None), "x.gguf");
        let split = "x-00001-of-00002.gguf x-00002-of-00002.gguf";
        assert_eq!(check(split, None), split);
        assert_eq!(check(&format!("x.gguf {split}"), None), "x.gguf");
        assert_eq!(check("config.json model.safetensors x.gguf", None), "folder");
        assert_eq!(check("config.json model.safetensors.index.json x.gguf", None), "x.gguf");
        assert_eq!(check("config.json lora/adapter.safetensors x.gguf", None), "x.gguf");
    }

    #[test]
    fn a_quant_matches_whole_and_in_any_case() {
        let files = "x-BF16.gguf x.f16.gguf x-Q6_K_L.gguf x_Q6_K.gguf x-UD-Q4_K_M.gguf x-Q4_K_M.gguf \
                     Q8_0/x.gguf x-imatrix-Q2_K.gguf";
        assert_eq!(check(files, Some("F16")), "x.f16.gguf");
        assert_eq!(check(files, Some("q6_k")), "x_Q6_K.gguf");
        assert_eq!(check(files, Some("ud-q4_k_m")), "x-UD-Q4_K_M.gguf");
        assert_eq!(check(files, Some("Q8_0")), "Q8_0/x.gguf");
        assert_eq!(check(files, Some("Q2_K")), "x-imatrix-Q2_K.gguf");
        assert_eq!(check(files, None), "x-Q4_K_M.gguf");
    }

    #[test]
    fn the_default_is_q4_k_m_or_a_cached_file_or_the_nearest_to_four_and_a_half_bits() {
        for (files, expected) in [
            ("x-IQ4_NL.gguf* x-Q4_K_M.gguf", "x-Q4_K_M.gguf"),
            ("x-IQ4_NL.gguf x-Q8_0.gguf*", "x-Q8_0.gguf"),
            ("x-iq4_xs.gguf x-Q4_0.gguf x-IQ4_NL.gguf x-q8_0.gguf", "x-IQ4_NL.gguf"),
            ("x-UD-Q2_K_XL.gguf x-UD-Q4_K_XL.gguf x-BF16.gguf", "x-UD-Q4_K_XL.gguf"),
            ("x-BF16-Q5_K_M.gguf x-Q8_0-f16.gguf", "x-BF16-Q5_K_M.gguf"),
            ("x-Q4_0_4_8.gguf x-TQ2_0.gguf x-NVFP4.gguf x-f16.gguf", "x-f16.gguf"),
            ("Q4_K_M/x-00001-of-00002.gguf x-Q8_0.gguf", "x-Q8_0.gguf"),
        ] {
            assert_eq!(check(files, None), expected);
        }
    }

    #[test]
    fn each_quantised_model_gets_the_shortest_tag_that_picks_it() {
        let files =
            "a-IQ2_M-slim.gguf a-Q4_K_M.gguf a-UD-Q4_K_M.gguf a.q8_0.gguf a-TQ1_0.gguf a.gguf";
        let files = Vec::from_iter(files.split(' ').map(str::to_owned));
        let tags = Vec::from_iter(quantized_models(&files).into_iter().flat_map(|(tag, _)| tag));
        assert_eq!(tags, ["IQ2_M-slim", "Q4_K_M", "UD-Q4_K_M", "q8_0"]);
    }

    #[test]
    fn an_unclear_choice_lists_the_models() {
        assert!(check("small.gguf large.gguf", None).ends_with("among large, small"));
        assert!(check("x-Q8_0.gguf*", Some("Q4_0")).contains("no Q4_0 file"));
    }
}
