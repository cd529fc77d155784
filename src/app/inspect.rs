//! `xingserve inspect`: what a model is, the memory that it needs and where it would run, without loading it.

use std::{cmp::Reverse, collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use clap::Parser;
use serde::Serialize;

use super::{
    devices::Devices,
    encoder::EncoderModel,
    find_model::{Found, find_model},
    fit::{Plan, Wishes, usage_on_cpu},
    flags::Flags,
    machine::gigabytes,
    model::Model,
    output::print,
};
use crate::{backend::PAGE_TOKENS, model::EncoderConfig, weights::Checkpoint};

const DEFAULT_TOKENS: usize = 32_768;

/// Describes a model, the memory that it needs with -c tokens of KV cache [default: 32768], and where the server would place it now. Takes the server's flags too.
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
    /// One of these two is there.
    plan: Option<Plan>,
    refusal: Option<String>,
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
    let devices = Devices::open(&flags)?;
    let model = match find_model(&flags, &devices)? {
        Found::Decoder(model) => model,
        Found::Encoder(model) => return describe_encoder(&model, json),
    };
    let Model { checkpoint, config, .. } = &model;
    let plan = devices.plan(&flags, &model)?;
    let wishes = Wishes::of(&flags, &model.sizes().footprint());
    let (usage, step_rows) = usage_on_cpu(model.sizes(), &wishes);

    let has_mtp = config.has_mtp(&model.mtp().unwrap_or(&model).checkpoint);
    let tokens = wishes.kv_tokens.unwrap_or(DEFAULT_TOKENS.min(config.context));
    let per_token = usage.per_page.div_ceil(PAGE_TOKENS);
    let parts = [usage.weights, tokens * per_token, usage.rings, usage.working];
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
        kv_cache_bytes_per_token: per_token,
        memory_bytes: Memory { total: parts.iter().sum(), weights, kv_cache, rings, steps },
        refusal: plan.as_ref().err().map(ToString::to_string),
        plan: plan.ok(),
    };
    if json {
        return print(serde_json::to_string_pretty(&description)?);
    }
    description.print(wishes.options.kv_cache_size(config, step_rows).rings, step_rows)
}

fn describe_encoder(model: &EncoderModel, json: bool) -> Result<()> {
    model.tokenizer()?;
    let EncoderModel { checkpoint, config: EncoderConfig { layers, hidden, context, .. }, .. } =
        model;
    let (parameters, pooling) =
        (checkpoint.parameters(), format!("{:?}", model.pooling).to_lowercase());
    if json {
        let description = serde_json::json!({
            "family": "bert", "layers": layers, "parameters": parameters, "tensor_types": tensor_types(checkpoint),
            "context": context, "width": hidden, "pooling": pooling,
        });
        return print(serde_json::to_string_pretty(&description)?);
    }
    print(format!(
        "family        bert, {layers} layers, {:.0} million parameters",
        parameters as f64 / 1e6
    ))?;
    print(format!("context       {context} tokens"))?;
    print(format!("pooling       {pooling}, over vectors of {hidden}"))?;
    print("placement     on the CPU")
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
        used.try_for_each(|(bytes, what)| print(format!("  {:>10}  {what}", gigabytes(bytes))))?;
        let placement = self.plan.iter().map(Plan::to_string).chain(self.refusal.clone());
        print(format!("placement     {}", String::from_iter(placement)))?;
        let warning = self.plan.as_ref().and_then(|plan| plan.warning.as_ref());
        warning.map_or(Ok(()), |warning| print(format!("warning       {warning}")))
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
