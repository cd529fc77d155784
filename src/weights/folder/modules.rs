//! The files in which sentence-transformers describes a folder's pooling.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::files::{read_if_present, read_json};
use crate::{pooling::Pooling, weights::sentences::SentenceSettings};

pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";
pub const TRANSFORMER: &str = "sentence_bert_config.json";

/// A mode's name in `pooling_mode`, and its older switch.
const MODES: [(Pooling, &str, &str); 4] = [
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::Cls, "cls", "pooling_mode_cls_token"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
];

pub fn read(folder: &Path) -> Result<SentenceSettings> {
    #[derive(Deserialize)]
    struct Module {
        r#type: String,
    }
    let Some(modules) = read_if_present(folder, MODULES)? else {
        return Ok(SentenceSettings::default());
    };
    let transformer = Value::from(read_json(folder, TRANSFORMER)?);
    let lowercases = transformer["do_lower_case"] == true;
    let mut settings = SentenceSettings { pooling: None, is_normalized: Some(false), lowercases };
    for module in serde_json::from_str::<Vec<Module>>(&modules).context(MODULES)? {
        match module.r#type.rsplit('.').next().unwrap_or_default() {
            "Transformer" => {}
            "Pooling" => settings.pooling = Some(read_pooling(folder).context(POOLING)?),
            "Normalize" => settings.is_normalized = Some(true),
            other => bail!("{MODULES}: the module {other:.80} is not supported"),
        }
    }
    Ok(settings)
}

fn read_pooling(folder: &Path) -> Result<Pooling> {
    let config = read_json(folder, POOLING)?.context("the file is missing")?;
    let is_mode =
        |(key, value): &(&String, &Value)| key.starts_with("pooling_mode_") && **value == true;
    let mut modes = Vec::from_iter(config.iter().filter(is_mode).map(|(key, _)| key.as_str()));
    modes.extend(config.get("pooling_mode").and_then(Value::as_str));
    ensure!(modes.len() == 1, "exactly one pooling mode is supported");
    let found = MODES.iter().find(|(_, name, switch)| [*name, *switch].contains(&modes[0]));
    found.map(|mode| mode.0).with_context(|| format!("{:.80} is not supported", modes[0]))
}
