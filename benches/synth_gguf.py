#!/usr/bin/env python3
"""Write a GGUF with Xing4.0-29B-A4B's exact layer shapes and seeded random weights.

Speed depends on shapes and quantisation, not on what the weights have learned, so this file
stands in for the real one in benchmarks. llama.cpp loads it too. Its text is nonsense.

    pip install gguf numpy
    synth_gguf.py xing8.gguf                  # 8 layers + MTP, about 4 GB
    synth_gguf.py xing40.gguf --layers 40     # the full model, about 19 GB

The default --quant is the publisher's mix: BF16 attention, IQ4_NL experts, Q6_K output.

--gain is the weight of all attention and FFN branches against the embedding. At the default the
next token depends mostly on the current one, which the MTP head also sees, so most greedy drafts
are accepted, as with a trained head. Use --gain 1 to compare logits: every layer then matters.
"""

import argparse
import itertools
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

HIDDEN, DENSE_FFN, EXPERT_FFN, VOCAB = 3584, 9216, 1024, 131072
HEADS, Q_RANK, KV_RANK, NOPE, ROPE, V_DIM = 32, 768, 512, 128, 64, 128
EXPERTS, ACTIVE_EXPERTS, DENSE_LAYERS, STREAMS = 64, 4, 2, 4
TYPES = (
    "q8_0 q4_0 q4_1 q5_0 q5_1 iq4_nl mxfp4 q2_k q3_k q4_k q5_k q6_k iq4_xs "
    "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s f32 f16 bf16"
)
QUANTS = {  # attention, everything else
    "published": (Type.BF16, Type.IQ4_NL),
} | {name: (Type[name.upper()], Type[name.upper()]) for name in TYPES.split()}
# The index of a block's scale, counted in f16 values, for the types that do not start with it.
SCALE_PLACES = {Type.Q2_K: 40, Type.Q3_K: -1, Type.Q6_K: -1}
# For types with minima: the f16 after the scale, as the multiple of it that centres the weights.
MINIMA = {Type.Q4_1: -7.5, Type.Q5_1: -15.5, Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}
TEMPLATE = (
    "{% for m in messages %}<_{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<_bot>{% endif %}"
)


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...]  # outermost first
    type: Type
    make: Callable[[np.random.Generator], np.ndarray]

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return int(np.prod(self.shape)) // weights * size


def random_blocks(rng: np.random.Generator, type: Type, count: int, scale: float) -> np.ndarray:
    """Random codes under a block scale of random sign, so that weights have mean zero."""
    size = gguf.GGML_QUANT_SIZES[type][1]
    blocks = rng.integers(0, 256, (count, size), dtype=np.uint8)
    d = rng.uniform(0.75, 1.25, count) * scale
    if type == Type.MXFP4:
        blocks[:, 0] = np.log2(d).round() + 128
        return blocks
    if type == Type.IQ1_M:  # the scale lies in the top nibbles of the last four u16s
        bits = (d * rng.choice([-1, 1], count)).astype(np.float16).view(np.uint16)
        nibbles = bits[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return blocks
    halves, place = blocks.view(np.float16), SCALE_PLACES.get(type, 0)
    if type in MINIMA:
        halves[:, place], halves[:, place + 1] = d, MINIMA[type] * d
    else:
        halves[:, place] = d * rng.choice([-1, 1], count)
    if type == Type.Q8_0:  # no quantiser writes -128, and kernels rely on that
        codes = blocks[:, 2:]
        codes[codes == 0x80] = 0
    return blocks


@cache
def deviation_at_unit_scale(type: Type) -> float:
    return float(
        gguf.dequantize(random_blocks(np.random.default_rng(0), type, 4096, 1), type).std()
    )


def matrix(name: str, shape: tuple[int, ...], type: Type, gain: float = 1) -> Tensor:
    """A matrix that maps a unit-variance input to an output of deviation `gain`."""
    if shape[-1] % gguf.GGML_QUANT_SIZES[type][0]:
        type = Type.Q8_0
    std = gain / shape[-1] ** 0.5

    def make(rng: np.random.Generator) -> np.ndarray:
        if type in (Type.F32, Type.F16, Type.BF16):
            return gguf.quantize(rng.standard_normal(shape, np.float32) * np.float32(std), type)
        count = int(np.prod(shape)) // gguf.GGML_QUANT_SIZES[type][0]
        return random_blocks(rng, type, count, std / deviation_at_unit_scale(type))

    return Tensor(name, shape, type, make)


def vector(name: str, size: int, mean: float = 1, std: float = 0) -> Tensor:
    return Tensor(name, (size,), Type.F32, lambda r: r.normal(mean, std, size).astype(np.float32))


def ffn(prefix: str, suffix: str, lead: tuple[int, ...], width: int, q: Type) -> Iterator[Tensor]:
    yield matrix(f"{prefix}ffn_gate{suffix}.weight", (*lead, width, HIDDEN), q)
    yield matrix(f"{prefix}ffn_up{suffix}.weight", (*lead, width, HIDDEN), q)
    yield matrix(f"{prefix}ffn_down{suffix}.weight", (*lead, HIDDEN, width), q)


def block(i: int, attn: Type, q: Type) -> Iterator[Tensor]:
    p = f"blk.{i}."
    yield vector(p + "attn_norm.weight", HIDDEN)
    yield matrix(p + "attn_q_a.weight", (Q_RANK, HIDDEN), attn)
    yield vector(p + "attn_q_a_norm.weight", Q_RANK)
    yield matrix(p + "attn_q_b.weight", (HEADS * (NOPE + ROPE), Q_RANK), attn)
    yield matrix(p + "attn_kv_a_mqa.weight", (KV_RANK + ROPE, HIDDEN), attn)
    yield vector(p + "attn_kv_a_norm.weight", KV_RANK)
    yield matrix(p + "attn_k_b.weight", (HEADS, KV_RANK, NOPE), attn, (NOPE / KV_RANK) ** 0.5)
    yield matrix(p + "attn_v_b.weight", (HEADS, V_DIM, KV_RANK), attn)
    yield matrix(p + "attn_output.weight", (HIDDEN, HEADS * V_DIM), attn)
    yield vector(p + "ffn_norm.weight", HIDDEN)
    if i < DENSE_LAYERS:
        yield from ffn(p, "", (), DENSE_FFN, q)
        return
    yield matrix(p + "ffn_gate_inp.weight", (EXPERTS, HIDDEN), Type.F32)
    yield vector(p + "exp_probs_b.bias", EXPERTS, 0, 0.02)
    yield from ffn(p, "_exps", (EXPERTS,), EXPERT_FFN, q)
    yield from ffn(p, "_shexp", (), EXPERT_FFN, q)


def hyper_connections(i: int) -> Iterator[Tensor]:
    mixes = (2 + STREAMS) * STREAMS
    for site in ("attn", "ffn"):
        yield matrix(f"blk.{i}.hc_{site}_fn.weight", (mixes, STREAMS * HIDDEN), Type.BF16)
        yield vector(f"blk.{i}.hc_{site}_base.weight", mixes, 0, 0.5)
        yield vector(f"blk.{i}.hc_{site}_scale.weight", 3, 0.5)


def mtp_inputs(i: int, embedding_std: float) -> Iterator[Tensor]:
    def pass_embedding(_: np.random.Generator) -> np.ndarray:
        return gguf.quantize(np.eye(HIDDEN, 2 * HIDDEN, dtype=np.float32), Type.Q8_0)

    yield Tensor(f"blk.{i}.nextn.eh_proj.weight", (HIDDEN, 2 * HIDDEN), Type.Q8_0, pass_embedding)
    yield vector(f"blk.{i}.nextn.enorm.weight", HIDDEN, embedding_std)
    yield vector(f"blk.{i}.nextn.hnorm.weight", HIDDEN)


def tensors(args: argparse.Namespace) -> Iterator[Tensor]:
    attn, q = QUANTS[args.quant]
    # Branches keep unit gain, so that block scales stay normal f16 numbers; the embedding grows.
    embedding_std = (2 * args.layers) ** 0.5 / (4 * args.gain)
    yield matrix("token_embd.weight", (VOCAB, HIDDEN), q, embedding_std * HIDDEN**0.5)
    yield vector("output_norm.weight", HIDDEN)
    yield matrix("output.weight", (VOCAB, HIDDEN), q if args.pure else Type.Q6_K, 8)
    for i in range(args.layers):
        yield from block(i, attn, q)
        if args.arch == "xing4_0":
            yield from hyper_connections(i)
    if args.arch == "xing4_0":
        yield from block(args.layers, q, q)
        yield from mtp_inputs(args.layers, embedding_std)


def add_hyperparameters(w: gguf.GGUFWriter, args: argparse.Namespace) -> None:
    is_xing = args.arch == "xing4_0"
    w.add_name(f"synthetic-{args.arch}-{args.layers}l-{args.quant}")
    w.add_block_count(args.layers + is_xing)
    w.add_context_length(262144)
    w.add_embedding_length(HIDDEN)
    w.add_feed_forward_length(DENSE_FFN)
    w.add_vocab_size(VOCAB)
    w.add_layer_norm_rms_eps(1e-6)
    w.add_head_count(HEADS)
    w.add_head_count_kv(1)
    w.add_q_lora_rank(Q_RANK)
    w.add_kv_lora_rank(KV_RANK)
    w.add_key_length(KV_RANK + ROPE)
    w.add_value_length(KV_RANK)
    w.add_key_length_mla(NOPE + ROPE)
    w.add_value_length_mla(V_DIM)
    w.add_rope_dimension_count(ROPE)
    w.add_rope_freq_base(10000)
    w.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    w.add_rope_scaling_factor(64)
    w.add_rope_scaling_orig_ctx_len(4096)
    w.add_rope_scaling_yarn_log_mul(0.1)
    w.add_leading_dense_block_count(DENSE_LAYERS)
    w.add_expert_count(EXPERTS)
    w.add_expert_used_count(ACTIVE_EXPERTS)
    w.add_expert_shared_count(1)
    w.add_expert_feed_forward_length(EXPERT_FFN)
    w.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    w.add_expert_weights_norm(True)
    w.add_expert_weights_scale(2)
    if is_xing:
        w.add_nextn_predict_layers(1)
        w.add_uint32("xing4_0.hyper_connection.count", STREAMS)
        w.add_uint32("xing4_0.hyper_connection.sinkhorn_iterations", 20)
        w.add_float32("xing4_0.hyper_connection.epsilon", 1e-6)


def add_tokenizer(w: gguf.GGUFWriter) -> None:
    kind = gguf.TokenType
    pieces = [("<unk>", kind.UNKNOWN), ("<_start>", kind.CONTROL), ("<_end>", kind.CONTROL)]
    pieces += [(f"<_{role}>", kind.CONTROL) for role in ("system", "user", "bot", "assistant")]
    pieces += [(f"<0x{byte:02X}>", kind.BYTE) for byte in range(256)]
    words = (
        space + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for space in ("", "▁")
    )
    pieces += [("▁", kind.NORMAL)]
    pieces += [(word, kind.NORMAL) for word in itertools.islice(words, VOCAB - len(pieces))]
    w.add_tokenizer_model("llama")
    w.add_token_list([text for text, _ in pieces])
    w.add_token_types([type for _, type in pieces])
    w.add_token_scores([-float(rank) for rank in range(VOCAB)])
    w.add_bos_token_id(1)
    w.add_eos_token_id(2)
    w.add_add_bos_token(False)
    w.add_chat_template(TEMPLATE)


def write_header(args: argparse.Namespace, plan: list[Tensor]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(args.output, args.arch)
    add_hyperparameters(writer, args)
    add_tokenizer(writer)
    for t in plan:
        writer.add_tensor_info(t.name, t.shape, np.dtype(np.float32), t.nbytes, raw_dtype=t.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--quant", choices=QUANTS, default="published")
    parser.add_argument("--pure", action="store_true", help="the output matrix in --quant too")
    parser.add_argument("--gain", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--arch",
        choices=["xing4_0", "deepseek2"],
        default="xing4_0",
        help="deepseek2: the same shapes without hyper-connections and MTP",
    )
    args = parser.parse_args()

    plan = list(tensors(args))
    writer = write_header(args, plan)
    rng = np.random.default_rng(args.seed)
    for t in plan:
        writer.write_tensor_data(t.make(rng))
    writer.close()


if __name__ == "__main__":
    main()
