//! Reads a folder's small files of text and JSON, as people's tools really save them.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use regex::{Captures, Regex};
use serde_json::{Map, Value};

use crate::weights::tensor::refuse_lfs_pointer;

/// A text file as an editor may have saved it: Python, too, reads CRLF as a newline.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)?;
    refuse_lfs_pointer(text.as_bytes())?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn read_if_present(folder: &Path, name: &'static str) -> Result<Option<String>> {
    let path = folder.join(name);
    path.exists().then(|| read_text(&path).context(name)).transpose()
}

/// Python also writes `Infinity` and `NaN`, which JSON lacks.
pub fn read_json(folder: &Path, name: &'static str) -> Result<Option<Map<String, Value>>> {
    let Some(text) = read_if_present(folder, name)? else { return Ok(None) };
    let strings_and_words = Regex::new(r#""(?:[^"\\]|\\.)*"|Infinity|NaN"#)?;
    let json = strings_and_words.replace_all(&text, |found: &Captures| match &found[0] {
        "Infinity" => format!("{:e}", f64::MAX),
        "NaN" => "null".to_owned(),
        string => string.to_owned(),
    });
    serde_json::from_str(&json).map(Some).context(name)
}

/// A value that is given either alone or as a list.
pub fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
