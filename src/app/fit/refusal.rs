//! Gives the plan for a model, or else says what it needs and which flags would make it fit. Each of
//! those flags has been tried on the search.

use super::{
    needs::{Machine, ModelSizes, Needs, Shape, Usage},
    plan::Plan,
    search::{TOKENS_STEP, largest, search},
    wishes::Wishes,
};
use crate::{
    app::{engine_options::EngineOptions, machine::gigabytes},
    model::Footprint,
    weights::hub::TooLarge,
};

pub fn fit(model: ModelSizes, wishes: &Wishes, machine: &Machine) -> Result<Plan, TooLarge> {
    let needs = Needs { config: model.config, footprint: &model.footprint(), wishes };
    search(needs, machine).ok_or_else(|| TooLarge {
        shortage: shortage(needs, machine),
        remedies: remedies(model, needs, machine),
        smaller_model: None,
    })
}

/// What the model needs as the flags place it, before the search has moved anything.
fn shortage(needs: Needs, machine: &Machine) -> String {
    let (wishes, layers) = (needs.wishes, needs.layers());
    let [tokens, _] = wishes.tokens(needs.config.context);
    let cpu_layers = if machine.gpus.is_empty() { layers } else { needs.wished_cpu_layers() };
    let step_rows = wishes.step_sizes(cpu_layers, layers).pop().unwrap_or(0);
    let shape =
        Shape { step_rows, cpu_layers, host_expert_layers: wishes.host_expert_layers.unwrap_or(0) };
    let parts = |usage: Usage| {
        let kv_cache = usage.pages_bytes(tokens).saturating_add(usage.rings);
        let [all, weights, kv_cache, working] =
            [usage.with(tokens), usage.weights, kv_cache, usage.working].map(gigabytes);
        format!(
            "{all} ({weights} of weights, {kv_cache} for {tokens} tokens of KV cache and {working} to work in)"
        )
    };
    let (on_host, memory) = (needs.on_host(shape), gigabytes(machine.host.resident));
    let on_host = match on_host.weights {
        0 => format!("the host has {memory}"),
        _ => format!("on the host it needs {}, and can have {memory}", parts(on_host)),
    };
    let Some(first) = machine.gpus.first() else { return on_host };
    let free =
        machine.gpus.iter().map(|gpu| format!("cuda:{} has {}", gpu.number, gigabytes(gpu.free)));
    let on_gpu = parts(needs.on_gpu(shape, cpu_layers..layers, first.overhead));
    format!(
        "on a GPU it needs {on_gpu}, and {} free; {on_host}",
        Vec::from_iter(free).join(" and ")
    )
}

fn remedies(model: ModelSizes, needs: Needs, machine: &Machine) -> Vec<String> {
    let (wishes, [tokens, _]) = (needs.wishes, needs.wishes.tokens(needs.config.context));
    let with = |wishes: Wishes| search(Needs { wishes: &wishes, ..needs }, machine);
    let if_fits = |flags: &str, plan: Option<Plan>| plan.map(|_| flags.to_owned());
    let lighter = |footprint: Footprint| search(Needs { footprint: &footprint, ..needs }, machine);

    let with_steps =
        |steps: usize| with(Wishes { kv_tokens: Some(steps * TOKENS_STEP), ..wishes.clone() });
    let shorter = |test: fn(Plan) -> bool| {
        largest(1..tokens.div_ceil(TOKENS_STEP), |steps| with_steps(steps).is_some_and(test))
    };
    let shorter = shorter(|plan| plan.has_room).or_else(|| shorter(|_| true));
    let freed =
        Wishes { may_fit: true, gpu_layers: None, host_expert_layers: None, ..wishes.clone() };
    let moved = with(freed).filter(|plan| !plan.gpus.is_empty()).and_then(|plan| {
        let (gpu_layers, experts) = (needs.layers() - plan.cpu_layers, plan.host_expert_layers);
        let flags = [
            (plan.cpu_layers > 0 || wishes.gpu_layers.is_some_and(|given| given < gpu_layers))
                .then(|| format!("-ngl {gpu_layers}")),
            (experts > 0).then(|| format!("--n-cpu-moe {experts}")),
        ];
        let mut flags = Vec::from_iter(flags.into_iter().flatten()).join(" ");
        if !flags.is_empty() && wishes.host_expert_layers > Some(experts) {
            flags += " (with no --cpu-moe or -ot)";
        }
        let (gpu_layers, host_expert_layers) = (Some(gpu_layers), Some(experts));
        if_fits(&flags, with(Wishes { gpu_layers, host_expert_layers, ..wishes.clone() }))
    });
    let with_options = |options| with(Wishes { options, ..wishes.clone() });
    let [trunk, mtp] = [Some(model.trunk), model.mtp].map(|source| {
        let mut copy = source?.dry_run();
        copy.quantize_on_load = true;
        Some(copy)
    });
    let quantized = trunk.as_ref().map(|trunk| ModelSizes { trunk, mtp: mtp.as_ref(), ..model });
    [
        shorter.map(|steps| match (steps * TOKENS_STEP, wishes.options.max_model_len) {
            (tokens, Some(longest)) if longest > tokens => {
                format!("-c {tokens} --max-model-len {tokens}")
            }
            (tokens, _) => format!("-c {tokens}"),
        }),
        moved.filter(|flags| !flags.is_empty()),
        if_fits("--fit on", with(Wishes { may_fit: true, ..wishes.clone() })),
        if_fits("--fit-target 0", with(Wishes { margins: Some(vec![0]), ..wishes.clone() })),
        if_fits("-ub 512", with(Wishes { step_rows: Some(512), ..wishes.clone() })),
        if_fits("-np 1", with_options(EngineOptions { slots: 1, ..wishes.options })),
        if_fits("-ctk q8_0", with_options(EngineOptions { is_kv_q8_0: true, ..wishes.options })),
        if_fits("--quantize q8_0", quantized.and_then(|model| lighter(model.footprint()))),
        if_fits(
            "--spec-type none",
            lighter(ModelSizes { mtp: None, draft: None, ..model }.footprint()),
        ),
        if_fits("--device cpu", search(needs, &Machine { gpus: Vec::new(), ..*machine })),
        if_fits(
            "--fit off (which counts on swap)",
            with(Wishes { may_fit: false, margins: None, ..wishes.clone() })
                .filter(|plan| plan.host_bytes > machine.host.resident),
        ),
    ]
    .into_iter()
    .flatten()
    .collect()
}
