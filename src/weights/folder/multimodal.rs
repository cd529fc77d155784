//! Takes the text model out of a folder that also holds a vision tower.

use serde_json::{Map, Value};

use crate::weights::checkpoint::Tensors;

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

/// Keeps only the text model's tensors, under the names that they would have alone.
pub fn unwrap_tensors(tensors: &mut Tensors) {
    fn unwrap<T>((name, value): (String, T)) -> Option<(String, T)> {
        let is_text = name.contains("language_model.") || name.starts_with("lm_head.");
        is_text.then(|| (name.replacen("language_model.", "", 1), value))
    }
    tensors.usable = tensors.usable.drain().filter_map(unwrap).collect();
    tensors.of_other_types = tensors.of_other_types.drain().filter_map(unwrap).collect();
}
