//! Takes the text model out of a folder that also holds a vision tower.

use serde_json::{Map, Value};

use crate::weights::checkpoint::Tensors;

const TEXT_MODEL: &str = "language_model.";

/// Lifts the members of `text_config` to the top, `model_type` among them. Returns whether there
/// were any.
pub fn unwrap_config(config: &mut Map<String, Value>) -> bool {
    const TIED: &str = "tie_word_embeddings";
    let Some(Value::Object(text)) = config.remove("text_config") else { return false };
    // Transformers ties the wrapper's LM head unless it is told not to.
    let is_tied = config.get(TIED).is_none_or(|tied| tied == true);
    config.extend(text);
    if is_tied {
        config.insert(TIED.to_owned(), true.into());
    }
    true
}

/// The name that a tensor of the text model would have if that model stood alone.
pub fn unwrap_name(name: &str) -> String {
    name.replacen(TEXT_MODEL, "", 1)
}

/// Keeps only the text model's tensors, and unwraps their names.
pub fn unwrap_tensors(tensors: &mut Tensors) {
    fn unwrap<T>((name, value): (String, T)) -> Option<(String, T)> {
        let is_text = name.contains(TEXT_MODEL) || name.starts_with("lm_head.");
        is_text.then(|| (unwrap_name(&name), value))
    }
    tensors.usable = tensors.usable.drain().filter_map(unwrap).collect();
    tensors.of_other_types = tensors.of_other_types.drain().filter_map(unwrap).collect();
}
