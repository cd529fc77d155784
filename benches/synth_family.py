#!/usr/bin/env python3
"""Write a Q4_K_M GGUF with a real model's widths, a few layers and random weights.

    synth_family.py qwen3_moe /tmp/qwen3_moe.gguf

As in llama.cpp's Q4_K_M, the output matrix is Q6_K, and so are the value and down matrices of half
the layers. Every family gets the vocabulary of `synth_gguf.py`.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from synth_gguf import VOCAB, Tensor, add_tokenizer, matrix, vector

HEAD, ACTIVE_EXPERTS = 128, 8


@dataclass
class Family:
    architecture: str
    hidden: int
    heads: int
    kv_heads: int
    dense: int
    experts: int = 0
    expert: int = 0


FAMILIES = {
    "smollm3": Family("smollm3", 2048, 16, 4, 11008),
    "qwen2": Family("qwen2", 3584, 28, 4, 18944),  # Qwen2.5-7B
    "qwen3": Family("qwen3", 4096, 32, 8, 12288),  # Qwen3-8B
    "qwen3_moe": Family("qwen3moe", 2048, 32, 4, 6144, 128, 768),  # Qwen3-30B-A3B
    "mistral": Family("llama", 5120, 32, 8, 14336),  # Mistral Nemo
    "mistral3": Family("mistral3", 4096, 32, 8, 14336),  # Ministral 3 8B
    "glm4_moe": Family("glm4moe", 4096, 96, 8, 10944, 128, 1408),  # GLM-4.5-Air
}


def block(family: Family, number: int) -> Iterator[Tensor]:
    p, hidden, is_glm = f"blk.{number}.", family.hidden, family.architecture == "glm4moe"
    finer = Type.Q6_K if number % 2 else Type.Q4_K

    def ffn(suffix: str, lead: tuple[int, ...], width: int) -> Iterator[Tensor]:
        # llama.cpp's fallbacks for a width that is no multiple of 256.
        down = Type.Q5_0 if width % 256 and finer == Type.Q4_K else finer
        yield matrix(f"{p}ffn_gate{suffix}.weight", (*lead, width, hidden), Type.Q4_K)
        yield matrix(f"{p}ffn_up{suffix}.weight", (*lead, width, hidden), Type.Q4_K)
        yield matrix(f"{p}ffn_down{suffix}.weight", (*lead, hidden, width), down)

    yield vector(p + "attn_norm.weight", hidden)
    for role, heads in [("q", family.heads), ("k", family.kv_heads), ("v", family.kv_heads)]:
        type = finer if role == "v" else Type.Q4_K
        yield matrix(f"{p}attn_{role}.weight", (heads * HEAD, hidden), type)
        if is_glm or family.architecture == "qwen2":
            yield vector(f"{p}attn_{role}.bias", heads * HEAD, 0, 0.1)
        if family.architecture.startswith("qwen3") and role != "v":
            yield vector(f"{p}attn_{role}_norm.weight", HEAD)
    yield matrix(p + "attn_output.weight", (hidden, family.heads * HEAD), Type.Q4_K)
    yield vector(p + ("post_attention_norm.weight" if is_glm else "ffn_norm.weight"), hidden)
    if not family.experts or (is_glm and number == 0):
        yield from ffn("", (), family.dense)
        return
    yield matrix(p + "ffn_gate_inp.weight", (family.experts, hidden), Type.F32)
    yield from ffn("_exps", (family.experts,), family.expert)
    if is_glm:
        yield vector(p + "exp_probs_b.bias", family.experts, 0, 0.002)
        yield from ffn("_shexp", (), family.expert)


def add_hyperparameters(w: gguf.GGUFWriter, family: Family, layers: int) -> None:
    is_glm = family.architecture == "glm4moe"
    w.add_block_count(layers)
    w.add_context_length(32768)
    w.add_embedding_length(family.hidden)
    w.add_feed_forward_length(family.dense)
    w.add_layer_norm_rms_eps(1e-6)
    w.add_head_count(family.heads)
    w.add_head_count_kv(family.kv_heads)
    w.add_key_length(HEAD)
    w.add_value_length(HEAD)
    w.add_rope_dimension_count(HEAD // 2 if is_glm else HEAD)
    w.add_rope_freq_base(1e6)
    if family.experts:
        w.add_expert_count(family.experts)
        w.add_expert_used_count(ACTIVE_EXPERTS)
        w.add_expert_feed_forward_length(family.expert)
    if is_glm:
        w.add_leading_dense_block_count(1)
        w.add_expert_shared_count(1)
        w.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        w.add_expert_weights_norm(True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("output")
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()

    family = FAMILIES[args.family]
    plan = [
        # A large embedding keeps tokens apart, so that they choose different experts.
        matrix("token_embd.weight", (VOCAB, family.hidden), Type.Q4_K, 8 * family.hidden**0.5),
        vector("output_norm.weight", family.hidden),
        matrix("output.weight", (VOCAB, family.hidden), Type.Q6_K, 8),
        *(tensor for number in range(args.layers) for tensor in block(family, number)),
    ]
    writer = gguf.GGUFWriter(args.output, family.architecture)
    add_hyperparameters(writer, family, args.layers)
    add_tokenizer(writer)
    for t in plan:
        writer.add_tensor_info(t.name, t.shape, np.dtype(np.float32), t.nbytes, raw_dtype=t.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for t in plan:
        writer.write_tensor_data(t.make(rng))
    writer.close()


if __name__ == "__main__":
    main()
