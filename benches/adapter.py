#!/usr/bin/env python3
"""What a LoRA adapter costs on a quantised model, and how its effect compares with PEFT's.

    pip install torch transformers peft gguf
    adapter.py target/release/xingserve SmolLM2-1.7B-Instruct-Q4_K_M.gguf

The adapter is random, has rank 16, and changes every matrix of every layer. PEFT runs it on the
dequantised model, in f32. Its effect is the change in the log-probabilities of a text's tokens.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from race import Server, serve
from transformers import AutoModelForCausalLM

FLAGS = ["-c", "4096", "--spec-type", "none"]


def served(server: Server, tokens: list[int]) -> torch.Tensor:
    body = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = json.load(server.post("/v1/completions", body))
    return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def in_peft(file: Path, tokens: list[int], adapter: str) -> list[torch.Tensor]:
    """Without the adapter and with it. Also makes the adapter, in the folder `adapter`."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype="float32")
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    ids = torch.tensor([tokens])

    def logprobs() -> torch.Tensor:
        return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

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
    args, text = parser.parse_args(), (Path(__file__).parents[1] / "LICENSE").read_text()
    with tempfile.TemporaryDirectory() as adapter, serve(args.server, args.model, FLAGS) as plain:
        content = {"content": " ".join(text.split())}
        tokens = json.load(plain.post("/tokenize", content))["tokens"][:200]
        before, after = in_peft(Path(args.model), tokens, adapter)
        expected, base = after - before, served(plain, tokens)
        with serve(args.server, args.model, [*FLAGS, "--lora", adapter]) as adapted:
            change = served(adapted, tokens) - base
            error = (change - expected).norm() / expected.norm()
            print(f"PEFT's change has an RMS of {expected.square().mean().sqrt():.2f}")
            print(f"ours is {change.norm() / expected.norm():.3f} of it, and {error:.1%} away")
            noise = (base - before).norm() / expected.norm()
            print(f"with no adapter, int8 activations alone give {noise:.1%} of it")
            # The servers take short turns, so that the machine's noise falls on both alike.
            for name, length, count in [("prefill", 256, 1), ("decode", 1, 32)]:
                seconds = {plain.pid: 0.0, adapted.pid: 0.0}
                for turn in range(6):
                    prompt = random.Random(turn).choices(range(300, 32000), k=length)
                    for server in (plain, adapted) if turn % 2 else (adapted, plain):
                        start = time.perf_counter()
                        seconds[server.pid] += server.complete(prompt, count).last - start
                print(f"{name} takes {seconds[adapted.pid] / seconds[plain.pid]:.3f} times as long")


if __name__ == "__main__":
    main()
