//! `xingserve inspect`: what a model is, and the memory that it needs, without loading it.

use std::{cmp::Reverse, collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use clap::Parser;
use serde::Serialize;

use super::{
    engine_options::EngineOptions, flags::Flags, machine::gigabytes, model::Model, output::print,
};
use crate::{model::Footprint, weights::Checkpoint};

const DEFAULT_TOKENS: usize = 32_768;

/// Describes a model, and the memory that it needs with -c tokens of KV cache [default: 32768]. Takes the server's flags too.
#[derive(Parser)]
#[command(
    name = "xingserve inspect",
    bin_name = "xingserve inspect",
    allow_negative_numbers = true,
    args_override_self = true
)]
pub struct InspectFlags {
    /// The same as -m
    #[arg(value_name = "MODEL")]
    path: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Serialize)]
struct Description {
    family: &'static str,
    layers: usize,
    parameters: usize,
    /// The largest share first.
    tensor_types: Vec<TensorType>,
    mtp_heads: usize,
    context: usize,
    kv_cache_tokens: usize,
    kv_cache_bytes_per_token: usize,
    memory_bytes: Memory,
}

#[derive(Serialize)]
struct TensorType {
    r#type: String,
    parameters: usize,
}

#[derive(Serialize)]
struct Memory {
    total: usize,
    weights: usize,
    kv_cache: usize,
    rings: usize,
    steps: usize,
}

pub fn run(InspectFlags { path, json, mut flags }: InspectFlags) -> Result<()> {
    if path.is_some() {
        (flags.model, flags.hf_repo) = (path, None);
    }
    let model = Model::open(&flags)?;
    let Model { checkpoint, config, .. } = &model;
    let separate = Model::open_mtp_file(&flags)?;
    let options = EngineOptions::of(&flags).for_cpu(&flags);
    let (mtp, size) = (model.mtp_source(separate.as_ref(), &flags), options.kv_cache_size(config));
    let footprint = Footprint::of(config, checkpoint, mtp.map(|mtp| &mtp.checkpoint), size);

    let has_mtp = config.has_mtp(&separate.as_ref().unwrap_or(&model).checkpoint);
    let tokens = options.kv_tokens.unwrap_or(DEFAULT_TOKENS.min(config.context));
    let parts = [
        footprint.weights() + footprint.up_projections,
        tokens * footprint.kv_per_token,
        footprint.rings,
        size.step_rows * footprint.per_row,
    ];
    let [weights, kv_cache, rings, steps] = parts;
    let description = Description {
        family: model.family.name,
        layers: config.layers.len(),
        parameters: checkpoint.parameters(),
        tensor_types: tensor_types(checkpoint),
        mtp_heads: match (has_mtp, config.is_mtp_chained) {
            (true, true) => config.mtp_heads.len(),
            _ => has_mtp.into(),
        },
        context: config.context,
        kv_cache_tokens: tokens,
        kv_cache_bytes_per_token: footprint.kv_per_token,
        memory_bytes: Memory { total: parts.iter().sum(), weights, kv_cache, rings, steps },
    };
    if json {
        return print(serde_json::to_string_pretty(&description)?);
    }
    description.print(size.rings, size.step_rows)
}

impl Description {
    fn print(&self, rings: usize, step_rows: usize) -> Result<()> {
        let Self { family, layers, kv_cache_tokens, memory_bytes: memory, .. } = self;
        let billions = self.parameters as f64 / 1e9;
        print(format!(
            "family        {family}, {layers} layers, {billions:.2} billion parameters"
        ))?;
        let share = |TensorType { r#type: name, parameters }: &TensorType| {
            format!("{name} {:.1}%", 100.0 * *parameters as f64 / self.parameters as f64)
        };
        let shares = Vec::from_iter(self.tensor_types.iter().map(share));
        print(format!("quantisation  {}", shares.join(", ")))?;
        match self.mtp_heads {
            0 => print("MTP head      no"),
            1 => print("MTP head      yes"),
            heads => print(format!("MTP head      yes, {heads} chained heads")),
        }?;
        print(format!("context       {} tokens", self.context))?;
        print(format!("memory        {}", gigabytes(memory.total)))?;
        let each = self.kv_cache_bytes_per_token as f64 / 1e3;
        let parts = [
            (memory.weights, "weights".to_owned()),
            (
                memory.kv_cache,
                format!("{kv_cache_tokens} tokens of KV cache, at {each:.1} kB each"),
            ),
            (
                memory.rings,
                format!("windows and convolutions, for {rings} sequences and saved prefixes"),
            ),
            (memory.steps, format!("steps of {step_rows} tokens")),
        ];
        let mut used = parts.into_iter().filter(|(bytes, _)| *bytes > 0);
        used.try_for_each(|(bytes, what)| print(format!("  {:>10}  {what}", gigabytes(bytes))))
    }
}

fn tensor_types(checkpoint: &Checkpoint) -> Vec<TensorType> {
    let mut weights = BTreeMap::new();
    checkpoint
        .sizes()
        .for_each(|tensor| *weights.entry(tensor.format).or_insert(0) += tensor.weights);
    let mut types = Vec::from_iter(
        weights
            .into_iter()
            .map(|(format, parameters)| TensorType { r#type: format.to_string(), parameters }),
    );
    types.sort_by_key(|entry| Reverse(entry.parameters));
    types
}
