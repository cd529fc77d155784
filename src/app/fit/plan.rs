//! A placement that fits, and the line that describes it.

use std::{fmt, ops::Range};

use serde::Serialize;

use crate::app::machine::gigabytes;

#[derive(Serialize)]
pub struct Plan {
    /// The first layers run wholly on the CPU.
    pub cpu_layers: usize,
    /// The other layers below this one keep their routed experts in host memory, as with `--n-cpu-moe`.
    pub host_expert_layers: usize,
    pub gpus: Vec<GpuShare>,
    /// With the KV cache full.
    pub host_bytes: usize,
    pub host_free_bytes: usize,
    pub kv_cache_tokens: usize,
    pub kv_cache_bytes: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    pub step_rows: usize,
    pub reason: &'static str,
    pub warning: Option<String>,
    /// Whether the free memory holds it all, with the context that was wanted.
    #[serde(skip)]
    pub has_room: bool,
}

#[derive(Serialize)]
pub struct GpuShare {
    pub number: u16,
    pub layers: Range<usize>,
    pub bytes: usize,
    pub free_bytes: usize,
}

impl Plan {
    /// The layers whose experts are on the host while the rest of them is on a GPU.
    pub fn split_layers(&self) -> Range<usize> {
        self.cpu_layers..self.host_expert_layers.max(self.cpu_layers)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let trunk_end = self.gpus.last().map_or(self.cpu_layers, |gpu| gpu.layers.end);
        let named = |layers: &Range<usize>| {
            let mtp = if layers.end > trunk_end { " and of MTP" } else { "" };
            match (layers.start, layers.end.min(trunk_end) - 1) {
                (first, last) if first == last => format!("layer {first}{mtp}"),
                (first, last) => format!("layers {first} to {last}{mtp}"),
            }
        };
        let memory = |bytes, free| format!("({} of {} free)", gigabytes(bytes), gigabytes(free));
        let (whole, split) = (0..self.cpu_layers, self.split_layers());
        let on_host = [("", whole), ("the experts of ", split)].into_iter();
        let on_host = on_host.filter(|(_, layers)| !layers.is_empty());
        let on_host =
            Vec::from_iter(on_host.map(|(part, layers)| part.to_owned() + &named(&layers)));
        for GpuShare { number, layers, bytes, free_bytes } in &self.gpus {
            write!(f, "{} on cuda:{number} {}, ", named(layers), memory(*bytes, *free_bytes))?;
        }
        if !on_host.is_empty() {
            let memory = memory(self.host_bytes, self.host_free_bytes);
            write!(f, "{} on the CPU {memory}, ", on_host.join(" and "))?;
        }
        let Self { kv_cache_tokens: tokens, step_rows, reason, .. } = self;
        write!(f, "a KV cache of {tokens} tokens, and steps of {step_rows}, since {reason}")
    }
}
