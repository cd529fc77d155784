#!/usr/bin/env python3
"""What xingserve's own settings cost and gain, timed from the client's side on loopback.

    tradeoffs.py pauses SERVER MODEL      a stream's longest gap during an 8,192-token prefill
    tradeoffs.py waits SERVER MODEL       a short chat's first token during a 4,000-token prefill
    tradeoffs.py masks SERVER MODEL       a stream's speed beside a costly grammar
    tradeoffs.py mtp SERVER MODEL         MTP on against off, for one stream and for eight
    tradeoffs.py lookup SERVER MODEL      prompt lookup on against off; needs a trained chat model
    tradeoffs.py draft SERVER MODEL       the same for a draft model: put its -md in SERVER
    tradeoffs.py cache SERVER MODEL       the error of a Q8_0 KV cache; needs a trained model

Leave the machine otherwise idle.
"""

import argparse
import json
import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from race import STREAMS, Server, serve

FLAGS = ["-c", "20000", "-np", str(STREAMS)]
LONG_PROMPT = 8192


def random_prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(300, 32000), k=length)


def prefill_rate(server: Server, seed: int) -> float:
    start = time.perf_counter()
    return LONG_PROMPT / (server.complete(random_prompt(seed, LONG_PROMPT), 1).first - start)


def pause_and_prefill(server: Server) -> tuple[float, float]:
    clocks: list[float] = []
    has_started, is_prefilled = threading.Event(), threading.Event()

    def stream() -> None:
        for _ in server.chunks(random_prompt(0, 16), 4000):
            clocks.append(time.perf_counter())
            has_started.set()
            if is_prefilled.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        has_started.wait(600)
        rate = prefill_rate(server, 1)
        is_prefilled.set()
        streaming.result()
    return max(after - before for before, after in pairwise(clocks)), rate


def pauses(command: str, model: str) -> None:
    with serve(command, model, [*FLAGS, "--spec-type", "none"]) as server:
        gap, beside = pause_and_prefill(server)
        print(
            f"beside a stream: longest gap {gap:.2f} s, prefill {beside:.1f} tokens/s", flush=True
        )
        alone = prefill_rate(server, 2)
        print(f"alone: prefill {alone:.1f} tokens/s, of which it kept {beside / alone:.0%}")


def first_token_seconds(server: Server, question: str) -> float:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 1}
    start = time.perf_counter()
    with server.post("/v1/chat/completions", body) as response:
        assert json.load(response)["usage"]["completion_tokens"] == 1
    return time.perf_counter() - start


def waits(command: str, model: str) -> None:
    with serve(command, model, FLAGS) as server:
        print(f"alone: {first_token_seconds(server, 'Why is the sky blue?'):.1f} s")
        long = {"prompt": random_prompt(1, 4000), "max_tokens": 1, "stream": True}
        with server.post("/v1/completions", long):
            for question in ("What is the tallest tree?", "Name a river in Peru."):
                time.sleep(1)
                print(f"beside the long prompt: {first_token_seconds(server, question):.1f} s")


def masks(command: str, model: str) -> None:
    def seconds_per_token(seed: int) -> float:
        reply = server.complete(random_prompt(seed, 8), 200)
        return (reply.last - reply.first) / 199

    grammar = 'root ::= s "#"\ns ::= [a-zA-Z ,.] | s s'
    body = {"prompt": "Once", "grammar": grammar, "logit_bias": [["#", False]], "stream": True}
    with serve(command, model, [*FLAGS, "--spec-type", "none"]) as server:
        for turn in range(3):
            alone = seconds_per_token(turn)
            with server.post("/v1/completions", body | {"max_tokens": 2000}):
                beside = seconds_per_token(turn + 10)
            print(f"{1e3 * alone:.1f} ms a token alone, {beside / alone:.2f} times that beside it")


def speed_up(
    command: str, model: str, spec_type: str, turns: int, work: Callable[[Server, int], object]
) -> float:
    """Two servers take many short turns, so that the machine's noise falls on both alike."""
    with (
        serve(command, model, [*FLAGS, "--spec-type", "none"]) as off,
        serve(command, model, [*FLAGS, "--spec-type", spec_type]) as on,
    ):
        seconds = {off.pid: 0.0, on.pid: 0.0}
        for turn in range(turns):
            results = []
            for server in (off, on) if turn % 2 else (on, off):
                start = time.perf_counter()
                results.append(work(server, turn))
                seconds[server.pid] += time.perf_counter() - start
            if results[0] != results[1]:
                print("speculation changed the output")
        return seconds[off.pid] / seconds[on.pid]


def decode(streams: int, server: Server, turn: int) -> list[str]:
    def text(stream: int) -> str:
        chunks = server.chunks(random_prompt(turn * streams + stream, 1), 25)
        return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])

    with ThreadPoolExecutor(streams) as pool:
        return list(pool.map(text, range(streams)))


def mtp(command: str, model: str) -> None:
    for streams, turns in ((1, 40), (STREAMS, 10)):
        ratio = speed_up(command, model, "draft-mtp", turns, partial(decode, streams))
        print(f"{streams} at a time, {25 * streams * turns} tokens: MTP gives {ratio:.3f} times")


def chat(question: str, server: Server, _: int) -> str:
    messages = [{"role": "user", "content": question}]
    body = {"messages": messages, "temperature": 0, "repeat_penalty": 1, "max_tokens": 200}
    with server.post("/v1/chat/completions", body) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def lookup(command: str, model: str) -> None:
    source = Path(__file__).read_text()
    code = source[source.index("def pause_and_prefill") : source.index("def pauses")]
    for name, question in (
        ("an edit", f"```python\n{code}```\nRepeat this code, with `clocks` renamed to `times`."),
        ("prose", "Write a long story about a lighthouse."),
    ):
        ratio = speed_up(command, model, "ngram-simple", 4, partial(chat, question))
        print(f"{name}: prompt lookup gives {ratio:.2f} times")


def draft(command: str, model: str) -> None:
    def after_long_prompt(server: Server, turn: int) -> int:
        return server.complete(random_prompt(turn, 1000), 32).tokens

    for name, work in (
        ("code", partial(chat, "Write a Python class for a binary search tree.")),
        ("prose", partial(chat, "Write a long story about a lighthouse.")),
        ("32 tokens after 1,000 random ones", after_long_prompt),
    ):
        ratio = speed_up(command, model, "draft-simple", 2, work)
        print(f"{name}: the draft model gives {ratio:.2f} times", flush=True)


def cache(command: str, model: str) -> None:
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    logprobs = []
    for kind in ("f16", "q8_0"):
        body = {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0}
        with serve(command, model, [*FLAGS, "-ctk", kind]) as server:
            reply = json.load(server.post("/v1/completions", body))
        logprobs.append(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
        print(f"{kind}: perplexity {math.exp(-fmean(logprobs[-1])):.4f}")
    changes = [abs(a - b) for a, b in zip(*logprobs, strict=True)]
    print(f"{len(changes)} tokens: mean change {fmean(changes):.4f}, largest {max(changes):.3f}")


def main() -> None:
    measures = {each.__name__: each for each in (pauses, waits, masks, mtp, lookup, draft, cache)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("server")
    parser.add_argument("model")
    args = parser.parse_args()
    measures[args.measure](args.server, args.model)


if __name__ == "__main__":
    main()
