//! Writes GGUF files, so that tests can have a fixture in other layouts and formats.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Map, Value};

use super::container::Container;
use crate::{
    fixtures::fixture,
    weights::tensor::{Bytes, Tensor},
};

#[derive(Clone)]
pub struct GgufFile {
    pub metadata: Map<String, Value>,
    pub tensors: BTreeMap<String, Tensor>,
}

impl GgufFile {
    pub fn read(name: &str) -> Self {
        let Container { metadata, tensors } =
            Container::parse(&Bytes::map(&fixture(name)).unwrap()).unwrap();
        Self { metadata, tensors: tensors.into_iter().collect() }
    }

    pub fn write(&self, path: &Path) {
        let (mut file, mut data) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new());
        file.extend(
            [self.tensors.len(), self.metadata.len()].into_iter().flat_map(usize::to_le_bytes),
        );
        for (key, value) in &self.metadata {
            let (kind, bytes) = encode(value);
            file.extend(
                [encode(&key.as_str().into()).1, kind.to_le_bytes().into(), bytes].concat(),
            );
        }
        for (name, tensor) in &self.tensors {
            file.extend(encode(&name.as_str().into()).1);
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            file.extend(tensor.format.gguf_type().unwrap().to_le_bytes());
            file.extend(data.len().to_le_bytes());
            data.extend_from_slice(&tensor.bytes);
            data.resize(data.len().next_multiple_of(32), 0);
        }
        file.resize(file.len().next_multiple_of(32), 0);
        fs::write(path, [file, data].concat()).unwrap();
    }
}

/// A value's type number and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(on) => (7, vec![u8::from(*on)]),
        Value::String(text) => (8, [&text.len().to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let heading =
                encode(&items[0]).0.to_le_bytes().into_iter().chain(items.len().to_le_bytes());
            (9, heading.chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
        number if number.is_f64() => (12, number.as_f64().unwrap().to_le_bytes().into()),
        number => (11, number.as_i64().unwrap().to_le_bytes().into()),
    }
}
