//! Model files: GGUF, Hugging Face folders, and downloads of both.
//!
//! Whatever the format, a [`Checkpoint`] offers settings under `config.json`'s names and tensors
//! under GGUF's, each checked against the shape that the caller expects. What they mean is left to
//! `model`.

mod folder;
mod fp8;
mod gguf;
pub mod hub;
mod locate;
mod names;
mod synthetic;
mod tensor;
pub mod vocabulary;

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[cfg(test)]
pub use self::gguf::testing::GgufFile;
pub use self::{folder::read_text, tensor::HostMatrix};
use self::{
    locate::{Location, locate},
    tensor::Tensor,
    vocabulary::TextAssets,
};
use crate::quant::Format;

#[derive(Clone, Copy, PartialEq)]
enum Naming {
    Gguf,
    HuggingFace,
}

#[derive(Clone, Copy)]
pub enum TensorKind {
    Embedding,
    RoutedExperts,
    Other,
}

pub struct TensorSize {
    pub layer: Option<usize>,
    pub kind: TensorKind,
    pub format: Format,
    pub weights: usize,
}

pub struct Checkpoint {
    config: Value,
    tensors: HashMap<String, Tensor>,
    naming: Naming,
    /// Whether 16-bit and FP8 matrices go to the device as Q8_0.
    pub narrows: bool,
    /// The publisher's sampling defaults, under a request's field names.
    pub sampling: Map<String, Value>,
    /// An error here matters only to whoever needs the tokenizer.
    text: Result<TextAssets>,
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self> {
        match locate(path)? {
            Location::Gguf(file) => gguf::open(&file),
            Location::Folder(folder) => folder::open(&folder),
        }
    }

    pub fn text(&self) -> Result<&TextAssets> {
        self.text.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        let source = match self.naming {
            Naming::Gguf => "metadata",
            Naming::HuggingFace => folder::CONFIG,
        };
        serde_path_to_error::deserialize(&self.config).context(source)
    }

    pub fn parameters(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.shape.iter().product::<usize>()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.bytes.len()).sum()
    }

    /// As they go to the device. The small gates, which are never narrowed, count as if they were.
    pub fn sizes(&self) -> impl Iterator<Item = TensorSize> {
        self.tensors.iter().map(|(name, tensor)| TensorSize {
            layer: names::layer_of(name),
            kind: names::kind_of(name),
            format: match tensor.shape[..] {
                [.., _, columns] if self.narrows && tensor.format.can_narrow(columns) => {
                    Format::Q8_0
                }
                _ => tensor.format,
            },
            weights: tensor.shape.iter().product(),
        })
    }

    pub fn for_device(&self, stack: &[HostMatrix]) -> Vec<HostMatrix> {
        stack.iter().map(if self.narrows { HostMatrix::narrowed } else { Clone::clone }).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.stored_name(name))
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(self.find(&self.stored_name(name), &[len])?.to_f32())
    }

    pub fn matrix(&self, name: &str, shape: [usize; 2]) -> Result<HostMatrix> {
        self.find(&self.stored_name(name), &shape)
    }

    /// The matrices of a tensor `[count, rows, columns]`, which share one format.
    pub fn stack(&self, name: &str, [count, rows, columns]: [usize; 3]) -> Result<Vec<HostMatrix>> {
        let name = self.stored_name(name);
        if !name.contains(names::EXPERT) {
            let is_flat = self.tensors.get(&name).is_some_and(|tensor| tensor.shape.len() == 2);
            let shape =
                if is_flat { &[count * rows, columns][..] } else { &[count, rows, columns] };
            return Ok(self.find(&name, shape)?.split(count));
        }
        let expert =
            |i: usize| self.find(&name.replace(names::EXPERT, &i.to_string()), &[rows, columns]);
        let stack: Vec<HostMatrix> = (0..count).map(expert).collect::<Result<_>>()?;
        ensure!(stack.iter().all(|m| m.format == stack[0].format), "tensors {name} differ in type");
        Ok(stack)
    }

    fn stored_name(&self, name: &str) -> String {
        let renamed = match self.naming {
            Naming::HuggingFace => names::hugging_face(name, self.config["model_type"].as_str()),
            // Some converters leave the suffix off some names.
            Naming::Gguf => name
                .strip_suffix(".weight")
                .filter(|&bare| self.tensors.contains_key(bare))
                .map(str::to_owned),
        };
        renamed.unwrap_or_else(|| name.to_owned())
    }

    /// The tensor with all its outer dimensions folded into rows.
    fn find(&self, name: &str, shape: &[usize]) -> Result<HostMatrix> {
        let tensor = self.tensors.get(name).with_context(|| format!("tensor {name} is missing"))?;
        // Writers differ on keeping dimensions of 1.
        let trim = |shape: &[usize]| shape.iter().copied().filter(|&n| n != 1).collect::<Vec<_>>();
        ensure!(
            trim(&tensor.shape) == trim(shape),
            "tensor {name} has shape {:?}, but the model's settings call for {shape:?}",
            tensor.shape
        );
        let (&columns, outer) = shape.split_last().context("a tensor needs a dimension")?;
        let rows = outer.iter().product();
        if tensor.format == Format::Fp8 {
            return self.with_scales(name, &tensor.bytes, [rows, columns]);
        }
        Ok(HostMatrix { format: tensor.format, rows, columns, bytes: tensor.bytes.clone() })
    }
}
