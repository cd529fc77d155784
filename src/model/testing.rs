//! Small models for tests, and a way to run one sequence through them.

use std::ops::Range;

use fastrand::Rng;
use serde_json::json;

use super::{
    Decoder, HostBatch, KvCacheSize, MtpOutput, PageId, Placement, Previous, RingId, Weights,
    open_checkpoint, read_config,
};
use crate::{
    backend::{Backend, PAGE_TOKENS},
    fixtures::{XING_GGUF, fixture},
    quant::{
        Format,
        testing::{quantize, random_matrix},
    },
    token::TokenId,
    weights::GgufFile,
};

pub fn cache_size(pages: usize) -> KvCacheSize {
    KvCacheSize { pages, rings: 6, step_rows: 512, is_q8_0: false }
}

pub fn load<B: Backend>(backend: B, files: &[&str], pages: usize) -> anyhow::Result<Decoder<B>> {
    load_sized(Placement::on(backend), files, cache_size(pages))
}

/// The model of `files[0]`, with the MTP heads of the last file if that has any.
pub fn load_sized<B: Backend>(
    placement: Placement<B>,
    files: &[&str],
    size: KvCacheSize,
) -> anyhow::Result<Decoder<B>> {
    let trunk = open_checkpoint(&fixture(files[0]), &[])?;
    let draft = open_checkpoint(&fixture(files[files.len() - 1]), &[])?;
    let config = read_config(&trunk)?;
    let mut weights = Weights::load(placement, &config, &trunk, || ())?;
    if config.has_mtp(&draft) {
        weights.load_mtp(&draft, &trunk)?;
    }
    weights.with_kv_cache(size)
}

/// A temporary file, which lasts as long as this value.
pub struct Saved(tempfile::TempPath);

impl Saved {
    pub fn new(file: &GgufFile) -> Self {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        file.write(&path);
        Self(path)
    }

    pub fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }
}

/// Quantisers leave norms, routers and hyper-connections alone.
fn is_quantizable(name: &str) -> bool {
    !["norm", "hc_", "conv", "sink", "gate_inp", "exp_probs"].iter().any(|part| name.contains(part))
}

/// The Xing4.0 fixture in a format with blocks of 32.
pub fn quantized_fixture(format: Format) -> Saved {
    quantized(XING_GGUF, format)
}

pub fn quantized(name: &str, format: Format) -> Saved {
    let mut file = GgufFile::read(name);
    for (_, tensor) in file.tensors.iter_mut().filter(|(name, _)| is_quantizable(name)) {
        let mut values = vec![0.0; tensor.shape.iter().product()];
        tensor.format.dequantize(&tensor.bytes, &mut values);
        (tensor.format, tensor.bytes) = (format, quantize(format, &values).into());
    }
    Saved::new(&file)
}

/// The DeepSeek-V3 fixture with an MTP head: a copy of its last layer, with a random input projection.
pub fn deepseek_with_mtp_head() -> Saved {
    let mut file = GgufFile::read("deepseek3-tiny/model-f16.gguf");
    file.metadata["deepseek2.block_count"] = json!(4);
    file.metadata.insert("deepseek2.nextn_predict_layers".into(), json!(1));
    let last = file.tensors.clone().into_iter().filter(|(name, _)| name.starts_with("blk.2."));
    file.tensors.extend(last.map(|(name, tensor)| (name.replace("blk.2.", "blk.3."), tensor)));
    let norm = file.tensors["output_norm.weight"].clone();
    let mut fuse = norm.clone();
    (fuse.shape, fuse.bytes) =
        (vec![96, 192], random_matrix(&mut Rng::with_seed(1), norm.format, 96, 192).bytes);
    for (role, tensor) in [("enorm", norm.clone()), ("hnorm", norm), ("eh_proj", fuse)] {
        file.tensors.insert(format!("blk.3.nextn.{role}.weight"), tensor);
    }
    Saved::new(&file)
}

/// A random Xing4.0 that is wide enough for blocks of 256. Its matrices take `formats` in turn.
pub fn wide_model(formats: &[Format]) -> Saved {
    Saved::new(&wide_file(formats))
}

pub fn wide_file(formats: &[Format]) -> GgufFile {
    let mut file = GgufFile::read(XING_GGUF);
    for (key, value) in [
        ("embedding_length", 256),
        ("feed_forward_length", 512),
        ("expert_feed_forward_length", 256),
    ] {
        file.metadata[&format!("xing4_0.{key}")] = json!(value);
    }
    let (mut rng, mut formats) = (Rng::with_seed(7), formats.iter().cycle());
    for (name, tensor) in &mut file.tensors {
        for (axis, size) in tensor.shape.iter_mut().enumerate() {
            *size = match *size {
                128 if axis == 0 && name.contains("kv_a_mqa") => 128,
                128 | 32 => 256,
                256 if name.contains("eh_proj") => 512,
                160 => 512,
                512 => 1024,
                other => other,
            };
        }
        let (&columns, outer) = tensor.shape.split_last().unwrap();
        if name.contains("norm") {
            // Norm weights are 1, but 2 before an LM head, so that logits have the fixture's standard
            // deviation of 2.
            let gain: f32 =
                if name.contains("output_norm") || name.contains("head_norm") { 2.0 } else { 1.0 };
            tensor.bytes = gain.to_le_bytes().repeat(columns).into();
        } else if !outer.is_empty() {
            if is_quantizable(name) {
                let format = *formats.next().unwrap();
                tensor.format =
                    if columns % format.block_len() == 0 { format } else { Format::Q8_0 };
            }
            tensor.bytes =
                random_matrix(&mut rng, tensor.format, outer.iter().product(), columns).bytes;
        }
    }
    file
}

pub struct SequenceLogits {
    pub trunk: Vec<f32>,
    /// The MTP head's logits. Row `i` is from hidden state `i` and token `i + 1`.
    pub draft: Vec<f32>,
}

/// Rows of one sequence, on pages that are out of order.
pub fn sequence_rows(tokens: &[TokenId], positions: Range<usize>) -> HostBatch {
    let pages = Vec::from_iter((0..tokens.len().div_ceil(PAGE_TOKENS) as u32).rev().map(PageId));
    let mut rows = HostBatch::default();
    rows.push(tokens[positions.clone()].iter().copied(), positions.start, &pages, RingId(1));
    rows
}

impl<B: Backend> Decoder<B> {
    /// The logits of the first rows of `hidden`.
    pub fn read_logits(&mut self, hidden: &B::Buffer, rows: usize) -> Vec<f32> {
        self.logits(hidden, 0..rows).read(0..rows).unwrap().to_vec()
    }

    /// Runs an MTP head over `rows`, which follow the first rows of `states`.
    fn run_head(
        &mut self,
        head: usize,
        rows: &HostBatch,
        states: &B::Buffer,
    ) -> (MtpOutput<B>, Vec<f32>) {
        let (mut inputs, count) = (self.hidden_states(0), rows.rows());
        let mut mtp = self.mtp(head);
        let mut out = mtp.new_output();
        mtp.gather(&Vec::from_iter((0..count).map(Previous::Row)), states, &mut inputs);
        mtp.forward(rows, None, &inputs, &mut out).unwrap();
        let logits = mtp.logits(&out, 0..count, true).read(0..count).unwrap().to_vec();
        (out, logits)
    }

    /// Runs `tokens` in passes of `chunk` rows.
    pub fn run_sequence(&mut self, tokens: &[TokenId], chunk: usize) -> SequenceLogits {
        let mut logits = SequenceLogits { trunk: Vec::new(), draft: Vec::new() };
        let mut hidden = self.hidden_states(0);
        for start in (0..tokens.len()).step_by(chunk) {
            let end = tokens.len().min(start + chunk);
            self.finish(self.begin(sequence_rows(tokens, start..end)).unwrap(), None, &mut hidden)
                .unwrap();
            logits.trunk.extend(self.read_logits(&hidden, end - start));
            let next = start + 1..tokens.len().min(end + 1);
            if self.mtp_heads() > 0 && !next.is_empty() {
                logits.draft.extend(self.run_head(0, &sequence_rows(tokens, next), &hidden).1);
            }
        }
        logits
    }

    /// The logits of each head of a chain, in one pass. Head `h`'s row `i` is from token `i + h + 1`.
    pub fn run_chain(&mut self, tokens: &[TokenId]) -> Vec<Vec<f32>> {
        let from = |start| sequence_rows(tokens, start..tokens.len());
        let (mut hidden, mut before) = (self.hidden_states(0), None);
        self.finish(self.begin(from(0)).unwrap(), None, &mut hidden).unwrap();
        let heads = (0..self.mtp_heads().min(tokens.len() - 1)).map(|head| {
            let states = before.as_ref().map_or(&hidden, MtpOutput::unnormed);
            let (out, logits) = self.run_head(head, &from(head + 1), states);
            before = Some(out);
            logits
        });
        heads.collect()
    }
}
