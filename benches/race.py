#!/usr/bin/env python3
"""Race two OpenAI-compatible servers on one model file, timed from the client's side.

    race.py xing8.gguf target/release/xingserve peer/bin/llama-server

Each server is a command that takes llama-server's flags; quote it to add flags of its own. They
run one at a time and in turn, on loopback. Prompts are random token ids, the same for both and
never repeated, so no prefix cache helps. A ratio above 1 means that the first server is better.
Leave the machine otherwise idle.

The `deep` workload grows one conversation through each `--depth`, and decodes there. Its prefill
figure is the whole context over the time that all of it took, as for a first turn of that length.
"""

import argparse
import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

STREAMS, DEPTH = 8, 2048
LOWER_IS_BETTER = {"ready_s", "peak_gb"}
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Reply:
    first: float  # clock at the first text
    last: float  # clock at the last text
    tokens: int


@dataclass
class Server:
    url: str
    pid: int
    ready_s: float

    def post(self, route: str, body: Mapping[str, object]) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        return opener.open(request, timeout=3600)

    def chunks(self, prompt: list[int], tokens: int) -> Iterator[dict[str, Any]]:
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            # The servers differ in their default for Xing4.0.
            "repeat_penalty": 1,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self.post("/v1/completions", body) as response:
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def complete(self, prompt: list[int], tokens: int) -> Reply:
        clocks: list[float] = []
        usage: dict[str, int] = {}
        for chunk in self.chunks(prompt, tokens):
            usage = chunk.get("usage") or usage
            if any(choice["text"] for choice in chunk.get("choices", [])):
                clocks.append(time.perf_counter())
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), tokens):
            sys.exit(f"asked for {len(prompt)} + {tokens} tokens, but usage says {usage}")
        clocks = clocks or [time.perf_counter()]
        return Reply(clocks[0], clocks[-1], tokens)

    def peak_gb(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


@contextmanager
def serve(command: str, model: str, flags: list[str]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    argv = [*shlex.split(command), "-m", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    start = time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    watchdog = threading.Timer(7200, process.kill)
    watchdog.start()
    try:
        url = f"http://127.0.0.1:{port}"
        while True:
            if process.poll() is not None:
                sys.exit(f"exited with {process.returncode}: {shlex.join(argv)}")
            try:
                opener.open(url + "/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.05)
        yield Server(url, process.pid, time.perf_counter() - start)
    finally:
        watchdog.cancel()
        process.kill()
        process.wait()


Prompts = Callable[[int], list[int]]
Workload = Callable[[Server, Prompts], dict[str, float]]


def prefill(server: Server, prompt: Prompts) -> dict[str, float]:
    start = time.perf_counter()
    return {"prefill": 512 / (server.complete(prompt(512), 1).first - start)}


def decode_rate(server: Server, prompt: list[int], tokens: int) -> float:
    reply = server.complete(prompt, tokens)
    return (tokens - 1) / (reply.last - reply.first)


def decode(server: Server, prompt: Prompts) -> dict[str, float]:
    return {"decode": decode_rate(server, prompt(16), 96)}


def batch(server: Server, prompt: Prompts) -> dict[str, float]:
    prompts = [prompt(8) for _ in range(STREAMS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        replies = list(pool.map(lambda p: server.complete(p, 48), prompts))
    return {"batch": sum(r.tokens for r in replies) / (max(r.last for r in replies) - start)}


def deep(server: Server, prompt: Prompts, depths: list[int]) -> dict[str, float]:
    context: list[int] = []
    seconds, figures = 0.0, {}
    for depth in sorted(depths):
        context += prompt(depth - len(context))
        start = time.perf_counter()
        reply = server.complete(context, 48)
        seconds += reply.first - start
        figures[f"prefill_{depth}"] = depth / seconds
        figures[f"decode_{depth}"] = (reply.tokens - 1) / (reply.last - reply.first)
    return figures


WORKLOADS = {"prefill": prefill, "decode": decode, "batch": batch}


def one_round(command: str, args: argparse.Namespace, seed: int) -> dict[str, float]:
    rng = random.Random(seed)

    def prompt(length: int) -> list[int]:
        return [rng.randrange(300, 32000) for _ in range(length)]

    context = max(8192, max(args.depth) + 1024)
    workloads: dict[str, Workload] = {**WORKLOADS, "deep": partial(deep, depths=args.depth)}
    flags = ["-t", str(args.threads), "-c", str(context), "-np", str(STREAMS), "-kvu"]
    figures: dict[str, float] = {}
    if plain := [name for name in args.workloads if name != "mtp"]:
        with serve(command, args.model, [*flags, "--spec-type", "none"]) as server:
            server.complete(prompt(128), 4)
            for name in plain:
                figures |= workloads[name](server, prompt)
            figures |= {"ready_s": server.ready_s, "peak_gb": server.peak_gb()}
    if "mtp" in args.workloads:
        with serve(command, args.model, [*flags, "--spec-type", "draft-mtp"]) as server:
            server.complete(prompt(128), 4)
            figures["mtp"] = decode_rate(server, prompt(16), 192)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("servers", nargs=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    names = [*WORKLOADS, "deep", "mtp"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--depth", nargs="+", type=int, default=[DEPTH], help="for deep, in tokens")
    parser.add_argument("--json", help="also write the ratios to this file")
    args = parser.parse_args()

    rounds = []
    for seed in range(args.rounds):
        order = -1 if seed % 2 else 1  # take turns at going first
        rounds.append([one_round(c, args, seed) for c in args.servers[::order]][::order])
    print(f"{'tokens/s':<15}{'first':>9}{'second':>9}{'ratio':>8}  range")
    medians = {}
    for name in rounds[0][0]:
        pairs = [(first[name], second[name]) for first, second in rounds]
        ratios = [b / a if name in LOWER_IS_BETTER else a / b for a, b in pairs]
        first, second = (statistics.median(side) for side in zip(*pairs, strict=True))
        medians[name] = statistics.median(ratios)
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(f"{name:<15}{first:>9.2f}{second:>9.2f}{medians[name]:>8.2f}  {spread}")
    if args.json:
        Path(args.json).write_text(json.dumps(medians))


if __name__ == "__main__":
    main()
