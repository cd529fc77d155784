//! Access to `tests/fixtures`, for the tests of every module.

use std::{fs, path::PathBuf};

use safetensors::SafeTensors;

use crate::token::TokenId;

pub const XING: &str = "xing4_0-tiny";
pub const XING_GGUF: &str = "xing4_0-tiny-gguf/full-bf16.gguf";

pub const OPENPANGU: &str = "openpangu-tiny";
pub const DEEPSEEKS: [&str; 3] = ["deepseek-tiny", "deepseek2-lite-tiny", "deepseek3-tiny"];
pub const LLAMAS_RELATIVES: [&str; 7] = [
    "smollm3-tiny",
    "mistral-tiny",
    "mistral3-tiny",
    "qwen2-tiny",
    "qwen3-tiny",
    "qwen3_moe-tiny",
    "glm4_moe-tiny",
];

/// A fixture's folder, and the GGUF in it.
pub fn both_forms(name: &str) -> [String; 2] {
    [name.to_owned(), format!("{name}/model-f16.gguf")]
}

/// Relative to the project's root, so that the tests can run on another machine. An absolute `name` is
/// returned unchanged.
pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from("tests/fixtures").join(name)
}

pub struct Golden(Vec<u8>);

impl Golden {
    pub fn open(name: &str) -> Self {
        Self(fs::read(fixture(name)).unwrap())
    }

    pub fn xing() -> Self {
        Self::open("xing4_0-tiny/expected.safetensors")
    }

    pub fn bytes(&self, key: &str) -> Vec<u8> {
        SafeTensors::deserialize(&self.0).unwrap().tensor(key).unwrap().data().to_vec()
    }

    pub fn floats(&self, key: &str) -> Vec<f32> {
        self.bytes(key).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }

    pub fn tokens(&self, key: &str) -> Vec<TokenId> {
        self.bytes(key).as_chunks().0.iter().copied().map(u32::from_le_bytes).map(TokenId).collect()
    }
}

/// Fails on NaN too.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, what: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len(), "{what:?}");
    for (i, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!(
            a == e || (a - e).abs() <= tolerance,
            "{what:?}: value {i} is {a}, not {e} ± {tolerance}"
        );
    }
}
