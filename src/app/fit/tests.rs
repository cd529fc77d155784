//! The plan for real models on real machines.

use std::{collections::HashMap, sync::LazyLock};

use clap::Parser;
use serde_json::json;

use super::*;
use crate::{
    app::{arguments::translate, flags::Flags, machine::MemoryBudget, synthetic},
    model::read_config,
    quant::Format,
    weights::{Checkpoint, Tensor, hub::TooLarge},
};

const MIB: usize = 1 << 20;

/// The published 4-bit mix, of 20 GB.
static XING: LazyLock<Checkpoint> = LazyLock::new(|| synthetic::checkpoint(40));

/// Llama 3.1 8B, with no bytes behind its tensors.
fn llama(format: Format) -> Checkpoint {
    let tensor = |shape: [usize; 2]| Tensor { format, shape: shape.into(), bytes: vec![].into() };
    let ends =
        ["token_embd", "output"].map(|role| (format!("{role}.weight"), tensor([128_256, 4096])));
    let mut tensors = HashMap::from(ends);
    let roles = [
        ("attn_q", 4096),
        ("attn_k", 1024),
        ("attn_v", 1024),
        ("attn_output", 4096),
        ("ffn_gate", 14_336),
        ("ffn_up", 14_336),
        ("ffn_down", 14_336),
    ];
    for (layer, (role, rows)) in (0..32).flat_map(|layer| roles.map(|role| (layer, role))) {
        tensors.insert(format!("blk.{layer}.{role}.weight"), tensor([rows, 4096]));
    }
    let config = json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
    });
    Checkpoint::in_memory(config, tensors)
}

/// A machine with so many GiB. The system takes 2 GiB of the host's, and has as much swap as memory. The
/// driver takes 500 MiB of each GPU's.
fn machine(host: usize, gpus: &[usize]) -> Machine {
    let gpu = |(number, gib): (u16, &usize)| GpuMemory {
        number,
        free: (gib * 1024 - 500) * MIB,
        overhead: 500 * MIB,
    };
    let host = MemoryBudget {
        total: host << 31,
        resident: host << 30,
        free: (host - 2) << 30,
        mappable: None,
    };
    Machine { host, gpus: (0..).zip(gpus).map(gpu).collect() }
}

fn plan(trunk: &Checkpoint, machine: &Machine, line: &str) -> Result<Plan, TooLarge> {
    let words = ["xingserve"].into_iter().chain(line.split_whitespace());
    let flags = Flags::parse_from(translate(words.map(Into::into)).unwrap().kept);
    let config = &read_config(trunk).unwrap();
    let mtp = (config.has_mtp(trunk) && flags.spec_type.is_empty()).then_some(trunk);
    let model = ModelSizes { config, trunk, mtp, draft: None };
    let gpus = if flags.placement.forbids_gpus() { Vec::new() } else { machine.gpus.clone() };
    fit(model, &Wishes::of(&flags, &model.footprint()), &Machine { gpus, ..*machine })
}

/// Each case is the host's GiB, the GPUs', the flags, and the outcome in short.
fn check(trunk: &Checkpoint, cases: &[(usize, &[usize], &str, &str)]) {
    let outcome = |&(host, gpus, line, _): &(usize, &[usize], &str, &str)| match plan(
        trunk,
        &machine(host, gpus),
        line,
    ) {
        Ok(plan) => {
            let mut parts = Vec::from_iter(
                plan.gpus.iter().map(|gpu| format!("{} on cuda:{}", gpu.layers.len(), gpu.number)),
            );
            parts.extend((plan.cpu_layers > 0).then(|| format!("{} on cpu", plan.cpu_layers)));
            parts.extend(
                (plan.host_expert_layers > 0)
                    .then(|| format!("-ncmoe {}", plan.host_expert_layers)),
            );
            parts.push(format!("{}k, -ub {}", plan.kv_cache_tokens / 1024, plan.step_rows));
            parts.extend(plan.warning.map(|_| "warning".to_owned()));
            parts.join(", ")
        }
        Err(refusal) => format!("refused: {}", refusal.remedies.join("; ")),
    };
    let wrong =
        cases.iter().map(|case| (case, outcome(case))).filter(|(case, outcome)| case.3 != outcome);
    let wrong = String::from_iter(wrong.map(|((host, gpus, line, _), outcome)| {
        format!("({host}, &{gpus:?}, {line:?}, {outcome:?}),\n")
    }));
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn xing_takes_one_gpu_or_else_several_or_else_moves_few_experts() {
    check(
        &XING,
        &[
            (128, &[80], "", "40 on cuda:0, 1271k, -ub 2048"),
            (64, &[32], "", "40 on cuda:0, 225k, -ub 2048"),
            (32, &[24], "", "40 on cuda:0, 51k, -ub 2048"),
            (32, &[24, 24], "", "40 on cuda:0, 51k, -ub 2048"),
            (32, &[8, 24], "", "40 on cuda:1, 51k, -ub 2048"),
            (16, &[16, 16], "", "22 on cuda:0, 18 on cuda:1, 139k, -ub 2048"),
            (16, &[16, 16, 16], "", "22 on cuda:0, 18 on cuda:1, 139k, -ub 2048"),
            (32, &[16, 12], "", "26 on cuda:0, 14 on cuda:1, 55k, -ub 2048"),
            (32, &[12, 12], "", "25 on cuda:0, 15 on cuda:1, -ncmoe 12, 37k, -ub 2048"),
            (32, &[8, 8], "", "33 on cuda:0, 7 on cuda:1, -ncmoe 33, 34k, -ub 2048"),
            (32, &[16, 2], "", "40 on cuda:0, -ncmoe 24, 39k, -ub 2048"),
            (16, &[16], "", "40 on cuda:0, -ncmoe 24, 39k, -ub 2048"),
            (32, &[12], "", "40 on cuda:0, -ncmoe 34, 33k, -ub 2048"),
            (32, &[8], "", "40 on cuda:0, -ncmoe 41, 28k, -ub 512"),
            (32, &[4], "", "40 on cpu, 205k, -ub 1024"),
            (16, &[12], "", "40 on cuda:0, -ncmoe 34, 33k, -ub 2048"),
            (16, &[8], "", "40 on cuda:0, -ncmoe 38, 25k, -ub 512"),
            (32, &[], "", "40 on cpu, 205k, -ub 1024"),
            (24, &[], "", "40 on cpu, 66k, -ub 1024"),
            (16, &[], "", "refused: --fit off (which counts on swap)"),
            (12, &[8], "", "refused: "),
        ],
    );
}

#[test]
fn a_dense_model_shortens_its_context_before_it_moves_layers() {
    check(
        &llama(Format::Q4K),
        &[
            (16, &[12], "", "32 on cuda:0, 38k, -ub 2048"),
            (16, &[8], "", "32 on cuda:0, 11k, -ub 512"),
            (16, &[8], "--fit-ctx 16384", "29 on cuda:0, 3 on cpu, 16k, -ub 256"),
            (16, &[6], "", "25 on cuda:0, 7 on cpu, 4k, -ub 256"),
            (16, &[4], "", "11 on cuda:0, 21 on cpu, 5k, -ub 256"),
            (16, &[], "", "32 on cpu, 60k, -ub 1024"),
            (8, &[], "", "32 on cpu, 12k, -ub 1024"),
        ],
    );
    check(
        &llama(Format::Bf16),
        &[
            (32, &[12], "", "20 on cuda:0, 12 on cpu, 9k, -ub 256"),
            (16, &[], "", "32 on cpu, 24k, -ub 1024"),
            (
                11,
                &[],
                "",
                "refused: -c 3072; -ctk q8_0; --quantize q8_0; --fit off (which counts on swap)",
            ),
        ],
    );
}

#[test]
fn flags_are_obeyed_or_else_the_model_is_refused() {
    check(
        &XING,
        &[
            (32, &[24], "-c 8192", "40 on cuda:0, 8k, -ub 2048"),
            (32, &[24], "-c 131072", "40 on cuda:0, -ncmoe 14, 128k, -ub 2048"),
            (32, &[24], "--max-model-len 131072", "40 on cuda:0, -ncmoe 14, 132k, -ub 2048"),
            (32, &[24], "-ub 2048", "40 on cuda:0, 51k, -ub 2048"),
            (32, &[24], "-b 256", "40 on cuda:0, 81k, -ub 256"),
            (32, &[24], "--fit-target 4096", "40 on cuda:0, -ncmoe 10, 34k, -ub 2048"),
            (32, &[24], "--cpu-moe", "40 on cuda:0, -ncmoe 41, 351k, -ub 2048"),
            (32, &[24], "-ot exps=CPU", "40 on cuda:0, -ncmoe 41, 351k, -ub 2048"),
            (32, &[24], "-ngl 30", "30 on cuda:0, 10 on cpu, 214k, -ub 256"),
            (32, &[4], "--device cuda", "5 on cuda:0, 35 on cpu, -ncmoe 41, 9k, -ub 256"),
            (
                32,
                &[24],
                "-ngl 99 -b 8192 -ub 8192 -c 32768",
                "refused: --n-cpu-moe 15; -ub 512; --device cpu",
            ),
            (
                32,
                &[24],
                "-ngl 99 -c 131072 --max-model-len 131072",
                "refused: -c 100352 --max-model-len 100352; --n-cpu-moe 14; -ctk q8_0; --device cpu",
            ),
            (32, &[21], "-ngl 99", "40 on cuda:0, 11k, -ub 512"),
            (16, &[16], "--cpu-moe", "refused: --n-cpu-moe 24 (with no --cpu-moe or -ot)"),
            (32, &[8, 24], "--cpu-moe", "40 on cuda:1, -ncmoe 41, 351k, -ub 2048"),
            (32, &[24], "-ngl 0", "40 on cpu, 205k, -ub 1024"),
            (32, &[24], "--fit off", "40 on cuda:0, 73k, -ub 2048"),
            (
                32,
                &[24],
                "--fit off -c 200000",
                "refused: -c 100352; --n-cpu-moe 22; --fit on; --device cpu",
            ),
            (32, &[16], "-ngl 99", "refused: --n-cpu-moe 24; --device cpu"),
            (32, &[16], "-ngl 99 -ncmoe 16", "40 on cuda:0, -ncmoe 16, 21k, -ub 512"),
            (32, &[16], "-ncmoe 5", "refused: --n-cpu-moe 24; --device cpu"),
            (32, &[16, 16], "--fit off", "refused: --fit on; --device cpu"),
            (32, &[16, 16], "--fit-target 0,6000", "28 on cuda:0, 12 on cuda:1, 55k, -ub 2048"),
            (32, &[32, 16], "-dev CUDA0,CUDA1", "30 on cuda:0, 10 on cuda:1, 480k, -ub 2048"),
            (32, &[24, 24], "-ts 3,1", "30 on cuda:0, 10 on cuda:1, 237k, -ub 2048"),
            (32, &[24, 24], "-ts 0/1", "40 on cuda:1, 51k, -ub 2048"),
            (32, &[16, 16], "-ts 9,1", "36 on cuda:0, 4 on cuda:1, -ncmoe 15, 32k, -ub 2048"),
            (16, &[], "--fit off", "40 on cpu, 1k, -ub 1024, warning"),
        ],
    );
}

#[test]
fn every_plan_fits_and_every_remedy_helps() {
    let (mut rng, dense) = (fastrand::Rng::with_seed(1), llama(Format::Bf16));
    let lines =
        ["", "", "-c 100000", "-ngl 99", "-ngl 20", "-ncmoe 9", "--fit off", "-ts 1,2 -ub 64"];
    for _ in 0..150 {
        let gpus = Vec::from_iter((0..rng.usize(..4)).map(|_| rng.usize(1..26)));
        let (machine, line) = (machine(rng.usize(4..40), &gpus), rng.choice(lines).unwrap());
        let trunk = if rng.bool() { &*XING } else { &dense };
        match plan(trunk, &machine, line) {
            Ok(plan) => {
                let layers =
                    (0..plan.cpu_layers).chain(plan.gpus.iter().flat_map(|gpu| gpu.layers.clone()));
                assert!(layers.eq(0..read_config(trunk).unwrap().layers.len()), "{plan}");
                assert!(plan.gpus.iter().all(|gpu| gpu.bytes <= gpu.free_bytes), "{plan}");
                assert!(plan.host_bytes <= machine.host.total, "{plan}");
                assert!(
                    plan.kv_cache_tokens >= if line == "--fit off" { 1024 } else { 4096 },
                    "{plan}"
                );
            }
            // `--quantize` takes effect when the model is opened, which is not done here.
            Err(refusal) => {
                for remedy in refusal.remedies.iter().filter(|remedy| !remedy.contains("quantize"))
                {
                    let line = format!("{line} {}", remedy.split('(').next().unwrap());
                    assert!(plan(trunk, &machine, &line).is_ok(), "{line} on {gpus:?}");
                }
            }
        }
    }
}

#[test]
fn the_line_and_the_refusal_give_their_numbers() {
    assert_eq!(
        plan(&XING, &machine(32, &[12]), "").unwrap().to_string(),
        "layers 0 to 39 on cuda:0 (11.3 GB of 12.4 GB free), the experts of layers 0 to 33 on the CPU \
         (14.4 GB of 32.2 GB free), a KV cache of 34048 tokens, and steps of 2048, since GPU memory has no \
         room for more experts"
    );
    assert_eq!(
        plan(&XING, &machine(32, &[12]), "-ngl 99").err().unwrap().to_string(),
        "the model does not fit: on a GPU it needs 20.6 GB (19.3 GB of weights, 0.2 GB for 4096 tokens of KV \
         cache and 1.1 GB to work in), and cuda:0 has 12.4 GB free; the host has 34.4 GB; try --n-cpu-moe 34, \
         or --device cpu, or a smaller quantisation or model"
    );
}
