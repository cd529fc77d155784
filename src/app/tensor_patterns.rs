//! llama-server's `--override-tensor`, which places tensors by patterns of their names. Only routed
//! experts can be placed here, a layer at a time, so the patterns come down to `--n-cpu-moe`.

use regex::Regex;

const EXPERT_TENSORS: [&str; 3] = ["gate", "up", "down"];

#[derive(Clone)]
pub struct TensorPattern {
    names: Regex,
    is_on_host: bool,
}

/// Reads `PATTERN=BUFFER`, where the buffer is one of ggml's, such as `CPU`, `CUDA0` or `CUDA_Host`.
pub fn parse(text: &str) -> Result<TensorPattern, String> {
    let (names, buffer) = text.rsplit_once('=').ok_or("expected PATTERN=BUFFER, as in exps=CPU")?;
    let buffer = buffer.trim().to_lowercase();
    Ok(TensorPattern {
        names: Regex::new(names).map_err(|error| error.to_string())?,
        is_on_host: buffer.starts_with("cpu") || buffer.ends_with("_host"),
    })
}

/// The value of `--n-cpu-moe` that keeps the experts of as many layers on the host as the patterns do.
/// `experts` has the bytes of each layer's routed experts. A layer counts if any of them are on the
/// host, so that the GPU needs no more memory than the user planned for.
pub fn host_expert_layers(patterns: &[TensorPattern], experts: &[usize]) -> usize {
    let is_on_host = |layer: &usize| {
        EXPERT_TENSORS.iter().any(|kind| {
            let name = format!("blk.{layer}.ffn_{kind}_exps.weight");
            let first = patterns.iter().find(|pattern| pattern.names.is_match(&name));
            first.is_some_and(|pattern| pattern.is_on_host)
        })
    };
    let moe_layers = || (0..experts.len()).filter(|&layer| experts[layer] > 0);
    let count = moe_layers().filter(is_on_host).count();
    moe_layers().take(count).last().map_or(0, |layer| layer + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_come_down_to_a_number_of_layers() {
        // Two dense layers, and ten with experts.
        let experts = Vec::from_iter((0..12).map(|layer| usize::from(layer >= 2)));
        for (argument, layers) in [
            ("exps=CPU", 12),
            (".ffn_.*_exps.=CPU", 12),
            (r"\.ffn_(up|down|gate|gate_up)_(ch|)exps=CPU", 12),
            (r"blk\.\d+\.ffn_(up|down)_exps\.weight=CUDA_Host", 12),
            (r"blk\.[0-5]\.ffn_.*_exps=CPU", 6),
            (r"blk\.(9|1[0-9])\.ffn_.*=CPU", 5),
            (r"blk\.[2-5]\.=CUDA0,exps=CPU", 8),
            ("token_embd=CPU,shexp=CPU,exps=CUDA0", 0),
        ] {
            let patterns = Vec::from_iter(argument.split(',').map(|text| parse(text).unwrap()));
            assert_eq!(host_expert_layers(&patterns, &experts), layers, "{argument}");
        }
    }
}
