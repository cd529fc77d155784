#!/usr/bin/env python3
"""What a LoRA adapter costs on a quantised model, and how its effect compares with PEFT's.

    pip install torch transformers peft gguf
    adapter.py target/release/xingserve SmolLM2-1.7B-Instruct-Q4_K_M.gguf

The adapter is random, has rank 16, and changes every matrix of every layer. PEFT runs it on the
dequantised model, in f32. Its effect is measured twice: as the change in the logits of the
likeliest tokens at every tenth place of a text, and in the log-probabilities of its own tokens.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from race import Server, serve
from transformers import AutoModelForCausalLM

# A small KV cache is soon in use all over. Until then, page faults disturb the timing.
FLAGS = ["-c", "1024", "--spec-type", "none"]


def served(server: Server, tokens: list[int]) -> torch.Tensor:
    body = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = json.load(server.post("/v1/completions", body))
    return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def likeliest(server: Server, tokens: list[int]) -> dict[int, float]:
    body = {"prompt": tokens, "n_predict": 1, "n_probs": 1000}
    (step,) = json.load(server.post("/completion", body))["completion_probabilities"]
    return {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}


def logit_error(servers: list[Server], tokens: list[int], change: torch.Tensor) -> float:
    """A server gives logits only up to a constant, so each place's mean is taken away."""
    errors, sizes = [], []
    for end in range(10, len(tokens), 10):
        before, after = (likeliest(server, tokens[:end]) for server in servers)
        ids = sorted(before.keys() & after.keys())
        expected = change[end - 1, ids]
        error = torch.tensor([after[i] - before[i] for i in ids]) - expected
        errors.append(error - error.mean())
        sizes.append(expected - expected.mean())
    return float(torch.cat(errors).norm() / torch.cat(sizes).norm())


def slowdown(plain: Server, adapted: Server, length: int, count: int) -> float:
    """The servers take many short turns, so that the machine's noise falls on both alike."""
    ratios = []
    for turn in range(30):
        prompt, seconds = random.Random(turn).choices(range(300, 32000), k=length), {}
        for server in (plain, adapted) if turn % 2 else (adapted, plain):
            start = time.perf_counter()
            seconds[server.pid] = server.complete(prompt, count).last - start
        ratios.append(seconds[adapted.pid] / seconds[plain.pid])
    return statistics.median(ratios)


def in_peft(file: Path, tokens: list[int], adapter: str) -> list[torch.Tensor]:
    """Without the adapter and with it. Also makes the adapter, in the folder `adapter`."""
    base = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype="float32")
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    ids = torch.tensor([tokens])

    def logprobs() -> torch.Tensor:
        return model(ids).logits[0, :-1].log_softmax(-1)

    with torch.no_grad():
        before = logprobs()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.1)
        model.save_pretrained(adapter, save_embedding_layers=False)
        return [before, logprobs()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server")
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=200, help="up to 1,000; bulk from 256")
    parser.add_argument("--seed", type=int, default=0, help="of the adapter")
    args, text = parser.parse_args(), (Path(__file__).parents[1] / "LICENSE").read_text()
    with tempfile.TemporaryDirectory() as adapter, serve(args.server, args.model, FLAGS) as plain:
        content = {"content": " ".join(text.split())}
        tokens = json.load(plain.post("/tokenize", content))["tokens"][: args.tokens]
        torch.manual_seed(args.seed)
        rows = in_peft(Path(args.model), tokens, adapter)
        before, after = (each[range(len(tokens) - 1), tokens[1:]] for each in rows)
        expected, base = after - before, served(plain, tokens)
        with serve(args.server, args.model, [*FLAGS, "--lora", adapter]) as adapted:
            away = logit_error([plain, adapted], tokens, rows[1] - rows[0])
            print(f"our change to the logits is {away:.1%} away from PEFT's")
            change = served(adapted, tokens) - base
            error = (change - expected).norm() / expected.norm()
            size = expected.square().mean().sqrt()
            print(f"PEFT's change to the text's log-probabilities has an RMS of {size:.2f}")
            print(f"ours is {change.norm() / expected.norm():.3f} of it, and {error:.1%} away")
            noise = (base - before).norm() / expected.norm()
            print(f"with no adapter, int8 activations alone give {noise:.1%} of it")
            for name, length, count in [("prefill", 256, 1), ("decode", 1, 16)]:
                print(f"{name} takes {slowdown(plain, adapted, length, count):.3f} times as long")


if __name__ == "__main__":
    main()
