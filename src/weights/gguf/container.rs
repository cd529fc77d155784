//! The GGUF container: metadata and a tensor table. Every count and offset is checked against the
//! file's length.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::{
    quant::Format,
    weights::tensor::{Bytes, Tensor},
};

/// Far above any vocabulary; keeps a damaged count from claiming all memory.
const MAX_ARRAY_LEN: usize = 1 << 22;
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;

pub struct Container {
    pub metadata: Map<String, Value>,
    pub tensors: HashMap<String, Tensor>,
}

impl Container {
    pub fn parse(file: &Bytes) -> Result<Self> {
        ensure!(file.starts_with(b"GGUF"), "not a GGUF file or a Hugging Face model folder");
        let mut reader = Reader { rest: &file[4..] };
        let version = reader.u32()?;
        ensure!(matches!(version, 2 | 3), "GGUF version {version} is not supported");
        let (tensor_count, key_count) = (reader.size()?, reader.size()?);

        let mut metadata = Map::new();
        for _ in 0..key_count {
            let (key, kind) = (reader.string()?, reader.u32()?);
            let value = reader.value(kind).with_context(|| format!("key {key:.80}"))?;
            metadata.insert(key, value);
        }
        let entries: Vec<_> = (0..tensor_count).map(|_| reader.entry()).collect::<Result<_>>()?;

        let alignment = metadata.get("general.alignment").and_then(Value::as_u64);
        let alignment = alignment.unwrap_or(DEFAULT_ALIGNMENT) as usize;
        ensure!(alignment.is_power_of_two(), "general.alignment is not a power of two");
        let data_start = (file.len() - reader.rest.len()).next_multiple_of(alignment);
        let locate = |entry: TensorInfo| {
            let offset = data_start.saturating_add(entry.offset);
            let tensor = format_of(entry.kind)
                .and_then(|format| Tensor::locate(file, offset, format, entry.shape))
                .with_context(|| format!("tensor {:.80}", entry.name))?;
            Ok((entry.name, tensor))
        };
        Ok(Self { metadata, tensors: entries.into_iter().map(locate).collect::<Result<_>>()? })
    }
}

struct TensorInfo {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: usize,
}

fn format_of(kind: u32) -> Result<Format> {
    if let Some(format) = Format::all().find(|format| format.gguf_type() == Some(kind)) {
        return Ok(format);
    }
    let name = match kind {
        34 => "TQ1_0",
        35 => "TQ2_0",
        40 => "NVFP4",
        _ => &kind.to_string(),
    };
    let known = Format::all().filter(|format| format.gguf_type().is_some());
    bail!(
        "type {name} is not supported ({} are)",
        Vec::from_iter(known.map(|f| f.to_string())).join(", ")
    )
}

struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn take(&mut self, bytes: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..bytes).context("the file is cut off inside its header")
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.array()?))
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.array()?).try_into()?)
    }

    fn string(&mut self) -> Result<String> {
        let len = self.size()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        const ARRAY: u32 = 9;
        if kind != ARRAY {
            return self.scalar(kind);
        }
        let (kind, len) = (self.u32()?, self.size()?);
        ensure!(len <= MAX_ARRAY_LEN, "an array of {len} values is not plausible");
        (0..len).map(|_| self.scalar(kind)).collect()
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.string()?.into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => bail!("value type {kind} is not supported"),
        })
    }

    fn entry(&mut self) -> Result<TensorInfo> {
        let (name, dimensions) = (self.string()?, self.u32()?);
        ensure!(dimensions <= MAX_DIMENSIONS, "tensor {name:.80} has {dimensions} dimensions");
        let mut shape: Vec<usize> = (0..dimensions).map(|_| self.size()).collect::<Result<_>>()?;
        shape.reverse();
        Ok(TensorInfo { name, shape, kind: self.u32()?, offset: self.size()? })
    }
}
