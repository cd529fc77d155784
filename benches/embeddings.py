#!/usr/bin/env python3
"""Race two servers at embedding 1,000 short passages, timed from the client's side on loopback.

    embeddings.py all-MiniLM-L6-v2.gguf target/release/xingserve peer/bin/llama-server

A passage is 20 to 60 words of the licence. They go in requests of 100, as LlamaIndex sends them.
Quote a server's command to add flags of its own. Leave the machine otherwise idle.
"""

import argparse
import base64
import json
import random
import statistics
import time
from pathlib import Path

import numpy as np
from race import serve

PASSAGES, PER_REQUEST = 1000, 100


def embed(command: str, model: str, passages: list[str]) -> tuple[float, np.ndarray]:
    """The passages a second, and their vectors."""
    with serve(command, model, ["--embeddings"]) as server:
        server.post("/v1/embeddings", {"input": passages[:10]}).close()
        start, replies = time.perf_counter(), []
        for first in range(0, len(passages), PER_REQUEST):
            body = {"input": passages[first : first + PER_REQUEST], "encoding_format": "base64"}
            replies += json.load(server.post("/v1/embeddings", body))["data"]
        rate = len(passages) / (time.perf_counter() - start)
    vectors = [np.frombuffer(base64.b64decode(reply["embedding"]), "<f4") for reply in replies]
    return rate, np.array(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("servers", nargs=2)
    parser.add_argument("--rounds", type=int, default=3)
    args, rng = parser.parse_args(), random.Random(0)
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    starts = [rng.randrange(len(words) - 60) for _ in range(PASSAGES)]
    passages = [" ".join(words[start : start + rng.randint(20, 60)]) for start in starts]
    ratios = []
    for _ in range(args.rounds):
        (first, ours), (second, theirs) = (embed(c, args.model, passages) for c in args.servers)
        ratios.append(first / second)
        cosine = (ours * theirs).sum(1).min()
        print(f"{first:.0f} and {second:.0f} passages/s; the least cosine is {cosine:.5f}")
    print(f"ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
