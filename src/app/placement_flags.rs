//! The flags that say which devices run a model, and what each of them gets.

use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::{ArgAction, Args, ValueEnum};

use super::{
    switch::{switch, switch_or_auto},
    tensor_patterns::{self, TensorPattern},
};

#[derive(Args)]
pub struct PlacementFlags {
    /// (-dev) Where the model runs: cpu, or one or more GPUs such as cuda:0,cuda:1. With auto, as many GPUs as it needs
    #[arg(long, env = "LLAMA_ARG_DEVICE", default_value = "auto", value_parser = device, value_delimiter = ',', action = ArgAction::Set, value_name = "auto|cpu|cuda[:N],...")]
    device: Vec<DeviceChoice>,
    /// (-ts) Each GPU's share of the layers, as in 3,1 [default: by free memory]
    #[arg(long, env = "LLAMA_ARG_TENSOR_SPLIT", value_parser = shares, value_delimiter = ',', action = ArgAction::Set, value_name = "N,...")]
    tensor_split: Vec<Vec<f64>>,
    /// (-sm) none keeps the model on the GPU of --main-gpu
    #[arg(
        long,
        env = "LLAMA_ARG_SPLIT_MODE",
        value_enum,
        ignore_case = true,
        default_value = "layer"
    )]
    split_mode: SplitMode,
    /// (-mg) The GPU for --split-mode none, by its place in --device
    #[arg(long, env = "LLAMA_ARG_MAIN_GPU", default_value_t = 0, value_name = "N")]
    main_gpu: u16,
    /// (-ngl) How many layers run on GPUs; the first ones, if any are left, run on the CPU
    #[arg(long, alias = "gpu-layers", env = "LLAMA_ARG_N_GPU_LAYERS", default_value = "auto", value_parser = gpu_layers, value_name = "N|all|auto")]
    pub n_gpu_layers: std::option::Option<usize>,
    /// (-cmoe) Keep all routed experts in host memory
    #[arg(long, env = "LLAMA_ARG_CPU_MOE", value_parser = switch)]
    pub cpu_moe: bool,
    /// (-ncmoe) Like --cpu-moe, for the first N layers only [default: as few as will do]
    #[arg(long, env = "LLAMA_ARG_N_CPU_MOE", value_name = "N")]
    pub n_cpu_moe: Option<usize>,
    /// (-ot) Like --n-cpu-moe, for as many layers as have experts that match, as in exps=CPU
    #[arg(long, env = "LLAMA_ARG_OVERRIDE_TENSOR", value_name = "PATTERN=BUFFER,...", value_delimiter = ',', value_parser = tensor_patterns::parse)]
    pub override_tensor: Vec<TensorPattern>,
    /// (-fit) Choose what the flags above leave open, so that the model fits the free memory
    #[arg(long, env = "LLAMA_ARG_FIT", value_parser = |text: &str| switch_or_auto(text).map(|is_on| is_on != Some(false)), action = ArgAction::Set, num_args = 0..=1, default_value = "on", default_missing_value = "on", value_name = "on|off")]
    pub fit: bool,
    /// (-fitt) The MiB that --fit leaves free on each GPU, or a list with one number for each [default: 1024]
    #[arg(long, env = "LLAMA_ARG_FIT_TARGET", value_parser = numbers::<u32>, value_delimiter = ',', action = ArgAction::Set, value_name = "MIB,...")]
    pub fit_target: Vec<Vec<u32>>,
    /// (-fitc) The fewest tokens of KV cache that --fit may choose
    #[arg(long, env = "LLAMA_ARG_FIT_CTX", default_value_t = 4096, value_name = "N")]
    pub fit_ctx: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(u16),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SplitMode {
    None,
    /// llama-server's row and tensor are read as layer
    #[value(aliases = ["row", "tensor"])]
    Layer,
}

impl PlacementFlags {
    pub fn check(&self) -> Result<()> {
        let listed = self.listed_gpus();
        ensure!(
            self.device.len() == 1 || listed.len() == self.device.len(),
            "--device: only GPUs can be listed; -ngl leaves some layers to the CPU"
        );
        for (place, number) in listed.iter().enumerate() {
            ensure!(!listed[..place].contains(number), "--device names cuda:{number} twice");
        }
        let (count, main_gpu) = (listed.len(), usize::from(self.main_gpu));
        ensure!(
            self.split_mode != SplitMode::None || count == 0 || main_gpu < count,
            "--main-gpu {main_gpu} is past the end of --device, where the first is 0"
        );
        ensure!(
            count == 0 || self.shares().is_none_or(|shares| shares.len() <= count),
            "--tensor-split has more shares than --device has GPUs"
        );
        Ok(())
    }

    pub fn forbids_gpus(&self) -> bool {
        self.device == [DeviceChoice::Cpu] || self.n_gpu_layers == Some(0)
    }

    /// The GPUs that `--device` lists.
    pub fn listed_gpus(&self) -> Vec<u16> {
        let number =
            |&choice| if let DeviceChoice::Cuda(number) = choice { Some(number) } else { None };
        self.device.iter().filter_map(number).collect()
    }

    /// The GPUs that must be used, if the flags name any.
    pub fn named_gpus(&self) -> Vec<u16> {
        match (self.split_mode, self.listed_gpus()) {
            (SplitMode::Layer, listed) => listed,
            (SplitMode::None, listed) => {
                vec![listed.get(usize::from(self.main_gpu)).copied().unwrap_or(self.main_gpu)]
            }
        }
    }

    /// Without the zeroes at its end. As in llama-server, nothing but zeroes means the default.
    pub fn shares(&self) -> Option<Vec<f64>> {
        let mut shares = self.tensor_split.concat();
        shares.truncate(shares.iter().rposition(|&share| share > 0.0)? + 1);
        (self.split_mode == SplitMode::Layer).then_some(shares)
    }
}

/// Also in llama-server's spelling: `none` and `CUDA0`.
fn device(text: &str) -> Result<DeviceChoice, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Ok(DeviceChoice::Auto),
        "cpu" | "none" => Ok(DeviceChoice::Cpu),
        "cuda" => Ok(DeviceChoice::Cuda(0)),
        other => (other.strip_prefix("cuda"))
            .and_then(|number| number.trim_start_matches(':').parse().ok())
            .map(DeviceChoice::Cuda)
            .ok_or("expected auto, cpu, cuda or cuda:N"),
    }
}

/// In llama-server, -1 means auto and -2 means all.
fn gpu_layers(text: &str) -> Result<Option<usize>, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "auto" | "-1" => Ok(None),
        "all" | "-2" => Ok(Some(usize::MAX)),
        other => other.parse().map(Some).or(Err("expected a number of layers, all or auto")),
    }
}

/// llama-server also takes slashes between a list's numbers.
fn numbers<T: FromStr>(text: &str) -> Result<Vec<T>, &'static str> {
    let number = |text: &str| {
        text.trim().parse().or(Err("expected numbers from 0 up, with commas between them"))
    };
    text.split('/').map(number).collect()
}

fn shares(text: &str) -> Result<Vec<f64>, &'static str> {
    let shares = numbers(text)?;
    let is_share = |share: &f64| (0.0..1e30).contains(share);
    shares.iter().all(is_share).then_some(shares).ok_or("expected shares from 0 up")
}
