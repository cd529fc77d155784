#!/usr/bin/env python3
"""How far servers' next-token distributions lie from those of Transformers in f32.

    pip install torch transformers
    divergence.py HuggingFaceTB/SmolLM2-360M-Instruct LICENSE \\
        "target/release/xingserve -m q8_0.gguf" "peer/bin/llama-server -m q8_0.gguf"

Each server is fed the text's tokens one at a time. The figure is the Kullback-Leibler divergence
over the server's 200 likeliest tokens and one class for all the rest. With `--depth`, there
is one window, and the server reads that many tokens before it as one prompt.
"""

import argparse
import json
import math
import shlex
import statistics
from pathlib import Path

import torch
from race import Server, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

ALTERNATIVES, WINDOW = 200, 256


def likeliest(server: Server, prompt: list[int]) -> dict[int, float]:
    body = {"prompt": prompt, "n_predict": 1, "n_probs": ALTERNATIVES, "temperature": 0}
    # Force a harmless token: EOS, or part of a UTF-8 character, would come with no probabilities.
    body["logit_bias"] = [[100, 1000]]
    with server.post("/completion", body) as response:
        top = json.load(response)["completion_probabilities"][0]["top_logprobs"]
    return {entry["id"]: math.exp(entry["logprob"]) for entry in top}


def divergence(exact: list[float], served: list[float]) -> float:
    """Adding `q - p` changes no exact total, but keeps each term from rounding below zero."""
    rest = [max(1 - sum(side), 1e-6) for side in (exact, served)]
    pairs = [*zip(exact, served, strict=True), rest]
    return sum(p * math.log(p / q) - p + q for p, q in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("servers", nargs="+", help="commands that end in -m MODEL")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens")
    parser.add_argument("--depth", type=int, default=0, help="tokens before the window")
    args = parser.parse_args()

    text = " ".join(args.text.read_text().split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.checkpoint).encode(text))
    length, count = args.depth + WINDOW, 1 if args.depth else args.windows
    windows = tokens[: count * length].view(count, length)
    model = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)
    with torch.no_grad():
        exact = model(windows, logits_to_keep=WINDOW).logits.double().softmax(-1).flatten(0, 1)
    prompts = [row[: end + 1] for row in windows.tolist() for end in range(args.depth, length)]

    for command in args.servers:
        *program, _, path = shlex.split(command)
        with serve(shlex.join(program), path, ["-c", str(length + 256), "-np", "1"]) as server:
            served = [likeliest(server, prompt) for prompt in prompts]
        rows = list(zip(exact, served, strict=True))
        each = [divergence(row[list(top)].tolist(), list(top.values())) for row, top in rows]
        same = statistics.mean(int(row.argmax()) == next(iter(top)) for row, top in rows)
        error = statistics.stdev(each) / math.sqrt(len(each))
        print(
            f"{command}\n  mean {statistics.mean(each):.2e} ± {error:.1e},"
            f" median {statistics.median(each):.2e}, same best token {same:.1%}"
        )


if __name__ == "__main__":
    main()
