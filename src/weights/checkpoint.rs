//! An opened model, in one form for every file format.
//!
//! A [`Checkpoint`] offers settings under `config.json`'s names and tensors under GGUF's, each
//! checked against the shape that the caller expects. It records which of them have been read, so
//! that `model` can refuse a file that holds something which it would otherwise ignore.

use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{
    config::{RawConfig, UnreadSetting},
    dialect::Dialect,
    digest,
    fp8::ScaleGrid,
    lora::{Adapter, AdapterScale, LowRankChange},
    names::{self, TensorKind},
    overrides::RopeOverrides,
    sentences::SentenceSettings,
    tensor::{HostMatrix, Tensor},
    vocabulary::TextAssets,
};
use crate::quant::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Naming {
    Gguf,
    /// Holds the family's `Dialect::tensor_names`.
    HuggingFace(&'static [(&'static str, &'static str)]),
}

impl Naming {
    fn translate(self, gguf_name: &str) -> String {
        let own = match self {
            Self::HuggingFace(own) => names::hugging_face(gguf_name, own),
            Self::Gguf => None,
        };
        own.unwrap_or_else(|| gguf_name.to_owned())
    }
}

pub struct TensorSize {
    pub layer: Option<usize>,
    pub kind: TensorKind,
    pub format: Format,
    pub weights: usize,
}

#[derive(Clone, Default)]
pub struct Tensors {
    pub usable: HashMap<String, Tensor>,
    /// Tensors of types that cannot be run, with their types' names. Only reading one is an error.
    pub of_other_types: HashMap<String, String>,
}

pub struct UnreadTensor<'a> {
    pub name: &'a str,
    pub layer: Option<usize>,
    /// Whether it holds no weights: it is empty, or of integers, or a bias of zeros.
    pub is_blank: bool,
}

/// An adapter whose tensors have joined the checkpoint's, under the names of `factor_names`.
#[derive(Clone, Copy, Debug)]
struct Joined {
    naming: Naming,
    scale: AdapterScale,
    pairs_adjacent: bool,
}

/// These show in errors, so they count the adapters from 1.
fn factor_names(changed: &str, adapter: usize) -> [String; 2] {
    ["A", "B"].map(|factor| format!("{changed} ({factor} of LoRA adapter {})", adapter + 1))
}

pub struct Checkpoint {
    config: RawConfig,
    tensors: Tensors,
    naming: Naming,
    adapters: Vec<Joined>,
    /// The tensors that have been read so far. Only a dry run keeps this.
    read: Option<Mutex<HashSet<String>>>,
    pub rope: RopeOverrides,
    /// Whether 16-bit and FP8 matrices go to the device as Q8_0.
    pub quantize_on_load: bool,
    /// The publisher's sampling defaults, under a request's field names.
    pub sampling: Map<String, Value>,
    /// The publisher's limit on an answer, for a request that has none.
    pub max_tokens: Option<usize>,
    /// The error is put off until the tokenizer is needed, since a file of MTP heads may have none.
    pub(super) text: Result<TextAssets>,
    /// The error is put off until embeddings are needed.
    pub(super) sentences: Result<SentenceSettings>,
}

impl Checkpoint {
    pub(super) fn new(config: RawConfig, tensors: Tensors, naming: Naming) -> Self {
        Self {
            config,
            tensors,
            naming,
            adapters: Vec::new(),
            read: None,
            rope: RopeOverrides::default(),
            quantize_on_load: false,
            sampling: Map::new(),
            max_tokens: None,
            text: Err(anyhow!("the model has no tokenizer")),
            sentences: Ok(SentenceSettings::default()),
        }
    }

    /// From `config.json`'s settings, and tensors under GGUF's names.
    pub fn in_memory(settings: Value, usable: HashMap<String, Tensor>) -> Self {
        Self::new(
            RawConfig::new(settings, "the settings"),
            Tensors { usable, ..Tensors::default() },
            Naming::Gguf,
        )
    }

    /// A copy for trying the loader quickly: it converts no matrix, gives none to the device, and
    /// notes which tensors are read.
    pub fn dry_run(&self) -> Self {
        Self {
            read: Some(Mutex::default()),
            adapters: self.adapters.clone(),
            ..Self::new(self.config.clone(), self.tensors.clone(), self.naming)
        }
    }

    fn is_dry_run(&self) -> bool {
        self.read.is_some()
    }

    /// The tensors that a dry run has not read, in the order of their names.
    pub fn unread_tensors(&self) -> Vec<UnreadTensor<'_>> {
        let Some(Ok(read)) = self.read.as_ref().map(Mutex::lock) else { return Vec::new() };
        let is_unread = |name: &String| !read.contains(name);
        let usable =
            self.tensors.usable.iter().filter(|(name, _)| is_unread(name)).map(|(name, tensor)| {
                let is_zero_bias =
                    name.ends_with(".bias") && tensor.bytes.iter().all(|&byte| byte == 0);
                (name, tensor.bytes.is_empty() || is_zero_bias)
            });
        let others = self
            .tensors
            .of_other_types
            .iter()
            .map(|(name, kind)| (name, kind.starts_with(['I', 'U', 'B'])));
        let mut unread =
            Vec::from_iter(usable.chain(others).map(|(name, is_blank)| UnreadTensor {
                name,
                layer: names::layer_of(name),
                is_blank,
            }));
        unread.sort_by_key(|tensor| tensor.name);
        unread
    }

    pub fn unread_settings(&self) -> Vec<UnreadSetting<'_>> {
        self.config.unread()
    }

    pub fn text(&self) -> Result<&TextAssets> {
        self.text.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    pub fn sentences(&self) -> Result<SentenceSettings> {
        self.sentences.as_ref().copied().map_err(|error| anyhow!("{error:#}"))
    }

    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        self.config.read()
    }

    pub fn parameters(&self) -> usize {
        self.tensors.usable.values().map(|tensor| tensor.shape.iter().product::<usize>()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.tensors.usable.values().map(|tensor| tensor.bytes.len()).sum()
    }

    /// A SHA-256 digest of all that the model's arithmetic depends on: the tensors, and the settings
    /// with their overrides. `on_hashed` is told how many more of the tensors' bytes are done.
    pub fn digest(&self, on_hashed: impl Fn(usize) + Sync) -> [u8; 32] {
        // Every field is named, so that a new one cannot be forgotten here.
        let Self {
            config,
            tensors,
            naming,
            adapters,
            rope,
            quantize_on_load,
            read: _,
            sampling: _,
            max_tokens: _,
            text: _,
            sentences: _,
        } = self;
        let settings =
            format!("{} {naming:?} {adapters:?} {rope:?} {quantize_on_load}", config.values);
        digest::of_model(&settings, &tensors.usable, on_hashed)
    }

    /// Each tensor in the format in which it goes to the device. Routers and hyper-connections are never
    /// quantised at load, but they are small, and are counted as if they were.
    pub fn sizes(&self) -> impl Iterator<Item = TensorSize> {
        self.tensors.usable.iter().map(|(name, tensor)| TensorSize {
            layer: names::layer_of(name),
            kind: names::kind_of(name),
            format: match tensor.shape[..] {
                [.., _, columns]
                    if self.quantize_on_load && tensor.format.can_requantize(columns) =>
                {
                    Format::Q8_0
                }
                _ => tensor.format,
            },
            weights: tensor.shape.iter().product(),
        })
    }

    /// The matrices as they are to be loaded, which may mean quantised.
    pub fn for_device(&self, stack: &[HostMatrix]) -> Vec<HostMatrix> {
        let stack = if self.is_dry_run() { &[] } else { stack };
        stack
            .iter()
            .map(if self.quantize_on_load { HostMatrix::requantized } else { Clone::clone })
            .collect()
    }

    pub fn has(&self, name: &str) -> bool {
        let name = self.stored_name(name);
        self.tensors.usable.contains_key(&name) || self.tensors.of_other_types.contains_key(&name)
    }

    /// For a matrix whose height no setting gives.
    pub fn rows(&self, name: &str) -> Option<usize> {
        Some(self.tensors.usable.get(&self.stored_name(name))?.shape.iter().rev().skip(1).product())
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
            let is_flat =
                self.tensors.usable.get(&name).is_some_and(|tensor| tensor.shape.len() == 2);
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

    /// The adapter's tensors then count in the digest and the sizes, and are refused if nothing reads them.
    pub fn add_adapter(&mut self, adapter: Adapter, dialect: &Dialect) {
        for (changed, factors) in adapter.factors {
            self.tensors
                .usable
                .extend(factor_names(&changed, self.adapters.len()).into_iter().zip(factors));
        }
        let is_gguf = adapter.architecture.is_some();
        self.adapters.push(Joined {
            naming: if is_gguf { Naming::Gguf } else { Naming::HuggingFace(dialect.tensor_names) },
            scale: adapter.scale,
            pairs_adjacent: is_gguf && dialect.gguf_rope_interleave,
        });
    }

    /// What the adapters add to the matrix `name`.
    pub fn changes(&self, name: &str, [outputs, inputs]: [usize; 2]) -> Result<Vec<LowRankChange>> {
        let mut changes = Vec::new();
        for (number, &Joined { naming, scale, pairs_adjacent }) in self.adapters.iter().enumerate()
        {
            let [down, up] = factor_names(&naming.translate(name), number);
            let Some(tensor) = self.tensors.usable.get(&down) else { continue };
            let rank = tensor.shape.iter().rev().nth(1).map_or(1, |&rank| rank.max(1));
            let (down, up) =
                (self.find(&down, &[rank, inputs])?, self.find(&up, &[outputs, rank])?);
            changes.push(LowRankChange { down, up, scale: scale.at_rank(rank), pairs_adjacent });
        }
        Ok(changes)
    }

    fn stored_name(&self, name: &str) -> String {
        let usual = self.naming.translate(name);
        // Some converters leave `.weight` off some names. So does Transformers where it stacks the experts.
        let bare = usual
            .strip_suffix(".weight")
            .map(|bare| bare.replace(&format!(".{}", names::EXPERT), ""));
        bare.filter(|bare| self.tensors.usable.contains_key(bare)).unwrap_or(usual)
    }

    /// The tensor with all its outer dimensions folded into rows.
    fn find(&self, name: &str, shape: &[usize]) -> Result<HostMatrix> {
        if let Some(kind) = self.tensors.of_other_types.get(name) {
            bail!("tensor {name}: type {kind} is not supported (F32, F16, BF16 and F8_E4M3 are)");
        }
        let tensor =
            self.tensors.usable.get(name).with_context(|| format!("tensor {name} is missing"))?;
        if let Some(read) = &self.read {
            read.lock().unwrap_or_else(PoisonError::into_inner).insert(name.to_owned());
        }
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
            let scales = format!("{name}_scale_inv");
            let is_single = |scales: &Tensor| scales.shape.iter().all(|&len| len == 1);
            let has_one_scale = self.tensors.usable.get(&scales).is_some_and(is_single);
            let grid = ScaleGrid::of(&self.config, name, [rows, columns], has_one_scale)?;
            let scales = self.find(&scales, &grid.shape())?.to_f32();
            let codes = (!self.is_dry_run()).then_some(&tensor.bytes);
            return Ok(grid.join(codes, &scales));
        }
        Ok(HostMatrix { format: tensor.format, rows, columns, bytes: tensor.bytes.clone() })
    }
}
