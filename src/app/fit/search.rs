//! Finds the best placement that fits. In order of preference, that is:
//!
//! 1. all on one GPU, or else on as few as will do
//! 2. the same, with as few layers' experts on the host as will do
//! 3. one of those with a shorter context than was wanted
//! 4. the shortest context, and as few whole layers on the CPU as will do
//! 5. all on the CPU, if GPUs would get less than a quarter of the layers
//!
//! Experts go to the host before the context shrinks, because few of them are read for a token. A whole
//! layer on the CPU costs far more. Smaller steps cost least, and so come first, except with experts
//! on the host: each step of a long prompt then copies them all. The KV cache gets what is left over.

use std::{cmp::Reverse, ops::Range};

use super::{
    needs::{Machine, Needs, Shape, Usage},
    plan::{GpuShare, Plan},
    wishes::USUAL_TOKENS,
};
use crate::app::{engine_options::DEFAULT_SLOTS, machine::gigabytes};

/// The default for `--fit-target`.
const MARGIN_BYTES: usize = 1 << 30;
/// Pinned memory cannot be swapped out, so if any weights are pinned, all weights together leave this
/// fraction of the host's memory to other programs.
const SPARE_DIVISOR: usize = 8;
/// A context that has to shrink becomes a multiple of this.
pub const TOKENS_STEP: usize = 1024;

/// A plan that fits the host's free memory is better than any for which other programs must give way.
pub fn search(needs: Needs, machine: &Machine) -> Option<Plan> {
    let (host, wishes) = (machine.host, needs.wishes);
    let limits = if wishes.may_fit { [host.free, host.resident] } else { [host.total; 2] };
    limits.into_iter().find_map(|host_limit| search_within(needs, machine, host_limit))
}

fn search_within(needs: Needs, machine: &Machine, host_limit: usize) -> Option<Plan> {
    let wishes = needs.wishes;
    let default_margin = [if wishes.may_fit { MARGIN_BYTES } else { 0 }];
    let given_margins = wishes.margins.as_deref().filter(|_| wishes.may_fit);
    let margins = given_margins.unwrap_or(&default_margin);
    let search = Search { needs, machine, margins, host_limit, uses_leftover: true };
    if machine.gpus.is_empty() {
        return search.on_cpu("no GPU is in use");
    }
    let on_cpu = || {
        search.on_cpu("GPU memory has room for too little of it").filter(|_| !wishes.need_a_gpu())
    };
    // The default margin is only a preference, but no more of it is taken than is needed.
    let without_margin = || {
        let margins = given_margins.unwrap_or(&[0]);
        let plan = Search { margins, uses_leftover: false, ..search }.on_gpus()?;
        Some(Plan { reason: "nothing fits that leaves --fit-target free", has_room: false, ..plan })
    };
    let is_worthwhile = |plan: &Plan| 4 * plan.cpu_layers <= 3 * needs.layers();
    match search.on_gpus() {
        Some(plan) if is_worthwhile(&plan) => Some(plan),
        few_layers => on_cpu().or(few_layers).or_else(without_margin),
    }
}

/// The largest of `numbers` that passes a `test`, which all smaller ones pass too.
pub fn largest(mut numbers: Range<usize>, test: impl Fn(usize) -> bool) -> Option<usize> {
    let mut found = None;
    while !numbers.is_empty() {
        let middle = numbers.start.midpoint(numbers.end);
        if test(middle) {
            (found, numbers.start) = (Some(middle), middle + 1);
        } else {
            numbers.end = middle;
        }
    }
    found
}

#[derive(Clone, Copy)]
struct Search<'a> {
    needs: Needs<'a>,
    machine: &'a Machine,
    margins: &'a [usize],
    host_limit: usize,
    /// Whether the KV cache grows into the memory that the placement leaves.
    uses_leftover: bool,
}

/// Each is an index into `Machine::gpus`, with the layers of that GPU.
type Split = Vec<(usize, Range<usize>)>;

impl Search<'_> {
    fn on_cpu(self, reason: &'static str) -> Option<Plan> {
        let (wishes, cpu_layers) = (self.needs.wishes, self.needs.layers());
        let [fewest, _] = wishes.tokens(self.needs.config.context);
        let shape = |step_rows| Shape { step_rows, cpu_layers, host_expert_layers: 0 };
        let mut shapes = wishes.step_sizes(cpu_layers, cpu_layers).into_iter().map(shape);
        let shape = shapes.find(|&shape| self.fits_host(shape, fewest))?;
        Some(self.plan(shape, &Split::new(), fewest, reason))
    }

    fn on_gpus(self) -> Option<Plan> {
        let [fewest, wanted] = self.needs.wishes.tokens(self.needs.config.context);
        let shorter = || {
            let steps = fewest / TOKENS_STEP..wanted.div_ceil(TOKENS_STEP);
            let with = |steps: usize| self.with_layers_as_wished(fewest.max(steps * TOKENS_STEP));
            with(largest(steps, |steps| with(steps).is_some())?)
        };
        (self.with_layers_as_wished(wanted).or_else(shorter))
            .or_else(|| self.with_cpu_layers(fewest))
    }

    /// Puts no layers on the CPU but those that `-ngl` asks for. It may move experts to the host.
    fn with_layers_as_wished(self, tokens: usize) -> Option<Plan> {
        let (wishes, sets) = (self.needs.wishes, self.gpu_sets());
        let (cpu_layers, all_layers) =
            (self.needs.wished_cpu_layers(), self.needs.footprint.layers.len());
        let steps = wishes.step_sizes(cpu_layers, self.needs.layers());
        let shape =
            |step_rows, host_expert_layers| Shape { step_rows, cpu_layers, host_expert_layers };
        let is_given = wishes.gpu_layers.or(wishes.host_expert_layers).is_some();
        let as_wished = sets.iter().find_map(|set| {
            let reason = match set.len() {
                _ if !wishes.may_fit => "--fit is off",
                1 if !is_given => "it fits on one GPU",
                _ if is_given || wishes.names_gpus || wishes.shares.is_some() => {
                    "the flags ask for that"
                }
                _ => "no one GPU has room for it",
            };
            let host = wishes.host_expert_layers.unwrap_or(0);
            steps.iter().find_map(|&rows| self.try_on(set, shape(rows, host), tokens, reason))
        });
        if as_wished.is_some() || is_given || !wishes.may_fit {
            return as_wished;
        }
        let mut shapes =
            steps.iter().flat_map(|&rows| (1..=all_layers).map(move |host| shape(rows, host)));
        let reason = "GPU memory has no room for more experts";
        shapes.find_map(|shape| sets.iter().find_map(|set| self.try_on(set, shape, tokens, reason)))
    }

    fn with_cpu_layers(self, tokens: usize) -> Option<Plan> {
        let (wishes, sets) = (self.needs.wishes, self.gpu_sets());
        let experts = self.needs.footprint.expert_bytes();
        let host_expert_layers = wishes.host_expert_layers.unwrap_or(usize::MAX);
        let keeps_experts = experts.iter().skip(host_expert_layers).any(|&bytes| bytes > 0);
        if !wishes.may_fit || wishes.gpu_layers.is_some() || keeps_experts {
            return None;
        }
        let (steps, reason) =
            (wishes.step_sizes(1, self.needs.layers()), "GPU memory has no room for more layers");
        let mut shapes = (1..self.needs.layers()).flat_map(|cpu_layers| {
            steps.iter().map(move |&step_rows| Shape { step_rows, cpu_layers, host_expert_layers })
        });
        shapes.find_map(|shape| sets.iter().find_map(|set| self.try_on(set, shape, tokens, reason)))
    }

    /// The choices of GPUs to try, best first: the largest, then the two largest, and so on.
    fn gpu_sets(self) -> Vec<Vec<usize>> {
        let (wishes, mut all) = (self.needs.wishes, Vec::from_iter(0..self.machine.gpus.len()));
        if wishes.names_gpus || wishes.shares.is_some() {
            return vec![all];
        }
        if !wishes.may_fit {
            return vec![vec![0]];
        }
        all.sort_by_key(|&gpu| Reverse(self.room(gpu)));
        let largest = |count| (0..all.len()).filter(|gpu| all[..count].contains(gpu)).collect();
        (1..=all.len()).map(largest).collect()
    }

    /// Which entry of a flag's list is for this GPU: by `--device` if that names any, or else by the
    /// driver's numbers, which include GPUs that cannot be used.
    fn entry(self, gpu: usize) -> usize {
        if self.needs.wishes.names_gpus { gpu } else { self.machine.gpus[gpu].number.into() }
    }

    fn room(self, gpu: usize) -> usize {
        let margin = self.margins[self.entry(gpu).min(self.margins.len() - 1)];
        self.machine.gpus[gpu].free.saturating_sub(margin)
    }

    fn usage(self, shape: Shape, gpu: usize, layers: Range<usize>) -> Usage {
        self.needs.on_gpu(shape, layers, self.machine.gpus[gpu].overhead)
    }

    /// A KV cache that the user has sized may seldom be full, so it may count on swap.
    fn fits_host(self, shape: Shape, tokens: usize) -> bool {
        let (usage, host) = (self.needs.on_host(shape), self.machine.host);
        let surely_used =
            usage.with(if self.needs.wishes.kv_tokens.is_some() { 0 } else { tokens });
        surely_used <= self.host_limit
            && usage.with(tokens) <= host.total
            && (usage.pinned == 0 || usage.weights <= host.resident - host.resident / SPARE_DIVISOR)
    }

    fn try_on(
        self,
        gpus: &[usize],
        shape: Shape,
        tokens: usize,
        reason: &'static str,
    ) -> Option<Plan> {
        const PARTS: usize = 1 << 20;
        let split = match &self.needs.wishes.shares {
            Some(shares) => self.split_by_shares(shares, shape),
            None => {
                // The layers are spread so that the GPUs are about equally full.
                let leaving =
                    |parts| self.fill(gpus, shape, tokens, 1.0 - parts as f64 / PARTS as f64);
                leaving(0)?;
                leaving(largest(0..PARTS, |parts| leaving(parts).is_some())?)?
            }
        };
        let fits = |(gpu, layers): &(usize, Range<usize>)| {
            self.usage(shape, *gpu, layers.clone()).with(tokens) <= self.room(*gpu)
        };
        (!split.is_empty() && split.iter().all(fits) && self.fits_host(shape, tokens))
            .then(|| self.plan(shape, &split, tokens, reason))
    }

    fn split_by_shares(self, shares: &[f64], shape: Shape) -> Split {
        let share = |gpu| shares.get(self.entry(gpu)).copied().unwrap_or(0.0);
        let shares = Vec::from_iter((0..self.machine.gpus.len()).map(share));
        let (total, layers) = (shares.iter().sum::<f64>(), self.needs.layers() - shape.cpu_layers);
        let edge = |gpu: usize| {
            let before = shares[..gpu].iter().sum::<f64>() / total;
            shape.cpu_layers + (before * layers as f64).round() as usize
        };
        let split = (0..shares.len()).map(|gpu| (gpu, edge(gpu)..edge(gpu + 1)));
        split.filter(|(_, layers)| !layers.is_empty()).collect()
    }

    /// Gives each of `gpus` in turn as many layers as it can hold, and at least one if there are enough.
    /// The layers may fill only a `share` of the room that is left beside the GPU's working memory.
    fn fill(self, gpus: &[usize], shape: Shape, tokens: usize, share: f64) -> Option<Split> {
        let (mut split, mut start, last) = (Split::new(), shape.cpu_layers, self.needs.layers());
        let gpus = &gpus[..gpus.len().min(last - start)];
        for (&gpu, later) in gpus.iter().zip((0..gpus.len()).rev()) {
            let fits = |end: usize| {
                let usage = self.usage(shape, gpu, start..end);
                let room = self.room(gpu).saturating_sub(usage.working);
                (usage.with(tokens) - usage.working) as f64 <= share * room as f64
            };
            let end = largest(if later == 0 { last } else { start + 1 }..last - later + 1, fits)?;
            split.push((gpu, start..end));
            start = end;
        }
        Some(split)
    }

    /// The placement is known to have room for `tokens`.
    fn plan(self, shape: Shape, split: &Split, tokens: usize, reason: &'static str) -> Plan {
        let (Needs { config, footprint, wishes }, host) = (self.needs, self.machine.host);
        let ([_, wanted], longest) =
            (wishes.tokens(config.context), wishes.options.longest(config.context));
        let on_host = self.needs.on_host(shape);
        let on_gpus = Vec::from_iter(
            split.iter().map(|(gpu, layers)| self.usage(shape, *gpu, layers.clone())),
        );
        let fixed = wishes.kv_tokens.or((!self.uses_leftover).then_some(tokens));
        let tokens = fixed.unwrap_or_else(|| {
            let taken = on_host.weights + on_host.rings;
            let in_host = host.for_kv_cache(taken, on_host.working, on_host.pages_bytes(wanted));
            let in_gpus = (split.iter().zip(&on_gpus))
                .map(|((gpu, _), usage)| usage.tokens_in(self.room(*gpu) - usage.with(0)));
            // The cap is a full context for each slot, but for at least `DEFAULT_SLOTS`: with fewer
            // slots, the extra room serves as prefix cache.
            let cap = wishes.options.slots.max(DEFAULT_SLOTS).saturating_mul(longest);
            let cap = if wishes.shares_machine { cap.min(wanted.max(USUAL_TOKENS)) } else { cap };
            in_gpus.fold(on_host.tokens_in(in_host), usize::min).min(cap).max(tokens)
        });
        let host_bytes = on_host.with(tokens);
        let warning = if host_bytes > host.free {
            let [needed, free] = [host_bytes, host.free].map(gigabytes);
            Some(format!(
                "with its KV cache full, the model needs {needed} of memory, but only {free} is free"
            ))
        } else {
            (wishes.options.max_model_len.is_some() && tokens < longest).then(|| {
                format!("--max-model-len {longest} is cut to {tokens}, which is what fits in the free memory")
            })
        };
        let share = |((gpu, layers), usage): (&(usize, Range<usize>), &Usage)| GpuShare {
            number: self.machine.gpus[*gpu].number,
            layers: layers.clone(),
            bytes: usage.with(tokens),
            free_bytes: self.machine.gpus[*gpu].free,
        };
        let experts = footprint.expert_bytes();
        let last_on_host =
            experts.iter().take(shape.host_expert_layers).rposition(|&bytes| bytes > 0);
        let kv_bytes = |usage: &Usage| usage.pages_bytes(tokens) + usage.rings;
        Plan {
            cpu_layers: shape.cpu_layers,
            host_expert_layers: last_on_host.map_or(0, |last| last + 1),
            gpus: split.iter().zip(&on_gpus).map(share).collect(),
            host_bytes,
            host_free_bytes: host.free,
            kv_cache_tokens: tokens,
            kv_cache_bytes: on_gpus.iter().chain([&on_host]).map(kv_bytes).sum(),
            context: longest.min(tokens),
            step_rows: shape.step_rows,
            reason,
            has_room: warning.is_none() && tokens >= wanted,
            warning,
        }
    }
}
