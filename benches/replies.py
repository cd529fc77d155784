#!/usr/bin/env python3
"""Show that a change leaves every reply the same, to the last bit of each log-probability.

    replies.py record old/xingserve old.json
    replies.py record new/xingserve new.json
    replies.py compare old.json new.json

`record` serves each family's fixture under several sets of flags, sends seeded requests on every
protocol, and writes the replies without their ids and times. `compare` names each reply that
differs, and then exits with 1. Record both builds on one machine, since results depend on the
instruction set.

With `--device cuda` there are fewer runs and shorter replies, so that the CUDA stand-in gets
through them in minutes:

    tests/cuda-sim/run benches/replies.py record target/debug/xingserve new.json --device cuda
"""

import argparse
import json
import random
import shlex
import struct
import sys
import time
import urllib.error
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from race import Server, opener, serve

Json = dict[str, Any]
Request = tuple[str, Json]  # a route and a body

FIXTURES = Path(__file__).resolve().parents[1] / "tests/fixtures"
XING, OPENPANGU, LLAMA = "xing4_0-tiny", "openpangu-tiny", "llama-tiny"
DEEPSEEKS = ["deepseek-tiny", "deepseek2-lite-tiny", "deepseek3-tiny"]
SMALLEST_VOCABULARY = 300

CHAT, COMPLETIONS, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def pinned_depth(depth: int) -> str:
    """An adaptive draft depth follows step times, so its draft counts would differ each time."""
    return f"--spec-draft-n-min {depth} --spec-draft-n-max {depth}"


FLAGS = {
    "no drafts": "-c 2048 --spec-type none",
    # The default maximum pins MTP at 3, and leaves prompt lookup its longer drafts.
    "drafts": "-c 4096 --spec-draft-n-min 3",
    "small steps": f"-c 2048 -ub 13 {pinned_depth(2)}",
    "q8_0 KV cache": f"-c 2048 -ctk q8_0 {pinned_depth(1)}",
    "q8_0 weights": f"-c 2048 --quantize q8_0 {pinned_depth(2)}",
    "preemption": f"-c 128 {pinned_depth(2)}",
    "MTP file": f"-c 2048 -md {shlex.quote(str(FIXTURES))}/xing4_0-tiny-gguf/mtp-bf16.gguf "
    + pinned_depth(2),
    "host experts": f"-c 2048 --cpu-moe {pinned_depth(2)}",
}


@dataclass
class Run:
    """One start of the server."""

    model: str
    flags: str  # a key of FLAGS
    # Whether to ask on every protocol too. Other runs only exercise the engine.
    protocols: bool = False


def cpu_runs() -> Iterator[Run]:
    for model in [XING, OPENPANGU, LLAMA, *DEEPSEEKS]:
        yield Run(model, "no drafts", protocols=True)
        yield Run(model, "drafts", protocols=model in (XING, OPENPANGU))
        for flags in ["small steps", "q8_0 KV cache", "q8_0 weights", "preemption"]:
            yield Run(model, flags)
        gguf = "xing4_0-tiny-gguf/full-bf16.gguf" if model == XING else f"{model}/model-f16.gguf"
        yield Run(gguf, "drafts", protocols=True)
    yield Run("xing4_0-tiny-gguf/trunk-bf16.gguf", "drafts")
    yield Run("xing4_0-tiny-gguf/trunk-bf16.gguf", "MTP file")


def cuda_runs() -> Iterator[Run]:
    yield Run(XING, "drafts")
    yield Run("xing4_0-tiny-gguf/full-bf16.gguf", "no drafts", protocols=True)
    for flags in ["q8_0 KV cache", "q8_0 weights", "preemption", "host experts"]:
        yield Run(XING, flags)
    for flags in ["drafts", "small steps", "preemption"]:
        yield Run(OPENPANGU, flags)
    yield Run(LLAMA, "no drafts")
    yield Run(f"{LLAMA}/model-f16.gguf", "q8_0 KV cache")
    yield Run(DEEPSEEKS[0], "no drafts")
    yield Run(f"{DEEPSEEKS[1]}/model-f16.gguf", "q8_0 weights")
    yield Run(DEEPSEEKS[2], "host experts")


def random_tokens(seed: int, count: int) -> list[int]:
    rng = random.Random(seed)
    return [rng.randrange(10, SMALLEST_VOCABULARY) for _ in range(count)]


def draftable_prompt() -> list[int]:
    """The prompt after which the tiny Xing4.0's MTP head was made to guess mostly right."""
    file = (FIXTURES / XING / "expected.safetensors").read_bytes()
    (header_size,) = struct.unpack_from("<Q", file)
    tensor = json.loads(file[8 : 8 + header_size])["b.input_ids"]
    code = {"I32": "i", "I64": "q"}[tensor["dtype"]]
    start = 8 + header_size + tensor["data_offsets"][0]
    return list(struct.unpack_from(f"<{tensor['shape'][0]}{code}", file, start))


def generate(prompt: list[int], tokens: int, **more: Any) -> Request:
    body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "seed": 1}
    return NATIVE, body | {"n_probs": 3, "return_tokens": True} | more


def engine_requests(run: Run, tokens: int) -> Iterator[tuple[str, Request]]:
    """Prompts of token ids, which reach chunked prefill, the prefix cache and speculation."""
    # Longer than openPangu's windows and its indexer's top-k, and several chunks at `-ub 13`.
    long = random_tokens(1, 70)
    yield "long prompt", generate(long, tokens)
    yield "same prompt", generate(long, tokens, seed=2, stream=True)
    yield "same prefix", generate(long[:50] + random_tokens(2, 5), tokens, temperature=0)
    # Without log-probabilities, a GPU returns only each row's highest logits.
    yield "top logits", generate(long, tokens, n_probs=0, top_k=20, repeat_penalty=1)
    scores = {"echo": True, "logprobs": 2, "max_tokens": 2, "seed": 3}
    yield "prompt scores", (COMPLETIONS, {"prompt": random_tokens(3, 20)} | scores)
    # The regex makes the output repeat the prompt, which prompt lookup then drafts. The bias keeps
    # the model from writing a digit as a byte token.
    repeat = {"prompt": "0123456789" * 3, "regex": "012345678901299", "n_probs": 3, "seed": 1}
    yield "lookup", (NATIVE, repeat | {"logit_bias": [[digit, 50] for digit in "0123456789"]})
    if run.model.startswith(XING):
        greedy = {"temperature": 0, "repeat_penalty": 1}
        yield "accepted drafts", generate(draftable_prompt(), 20, **greedy)


def protocol_requests(tokens: int) -> Iterator[tuple[str, Request]]:
    """Each is sent twice: unstreamed and streamed."""
    question = "Why is the sky blue?"
    messages = [{"role": "user", "content": question}]
    schema = {
        "type": "object",
        "properties": {"kg": {"enum": [1, 25]}, "air": {"type": "boolean"}},
        "required": ["kg", "air"],
    }
    function = {"name": "ship", "parameters": schema}
    base = {"max_tokens": tokens, "seed": 4}
    chat = base | {"messages": messages, "logprobs": True, "top_logprobs": 3}
    chat |= {"stream_options": {"include_usage": True}}
    text = base | {"prompt": question, "logprobs": 3}
    # The limit leaves room for a whole call, at whose end the grammar stops the model.
    call = {"max_tokens": 100, "seed": 4, "enable_thinking": False}

    yield "chat, greedy", (CHAT, chat | {"temperature": 0})
    yield "chat, n=3", (CHAT, chat | {"n": 3, "temperature": 1.2, "presence_penalty": 0.5})
    yield "chat, schema", (CHAT, chat | {"json_schema": schema, "reasoning_budget_tokens": 3})
    tools: Json = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    yield "chat, call", (CHAT, chat | call | tools | {"parallel_tool_calls": False})
    yield "completions, echo", (COMPLETIONS, text | {"echo": True, "stop": ["e"]})
    yield "completions, regex", (COMPLETIONS, text | {"regex": "[a-f]{3} [0-9]{4}"})
    native = base | {"prompt": question, "n_probs": 3, "post_sampling_probs": True}
    yield "native, mirostat", (NATIVE, native | {"mirostat": 2})
    yield "native, grammar", (NATIVE, native | {"grammar": 'root ::= "(" root* ")" | "a"'})
    yield "responses", (RESPONSES, base | {"input": question, "instructions": "Be brief."})
    tools = {"tools": [{"type": "function"} | function]}
    tools |= {"tool_choice": {"type": "function", "name": "ship"}}
    yield "responses, call", (RESPONSES, {"input": question} | call | tools)
    yield "messages", (MESSAGES, base | {"messages": messages, "thinking": {"type": "adaptive"}})
    tools = {"tools": [{"name": "ship", "input_schema": schema}]}
    tools |= {"tool_choice": {"type": "tool", "name": "ship"}}
    yield "messages, call", (MESSAGES, {"messages": messages} | call | tools)


def without(value: Any, keys: set[str]) -> Any:
    """`value` without `keys` at any depth, and without times and random ids. Token ids stay."""
    if isinstance(value, list):
        return [without(item, keys) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without(item, keys)
        for key, item in value.items()
        if key not in keys
        and key not in ("created", "created_at", "completed_at")
        and not key.endswith(("_ms", "_per_second"))
        and not (key in ("id", "call_id", "item_id") and isinstance(item, str))
    }


CACHE_COUNTS = {"cache_n", "prompt_n", "tokens_cached"}
DRAFT_COUNTS = {"draft_n", "draft_n_accepted"}


def ask(server: Server, request: Request) -> Any:
    """The reply, or the data of each event of a stream. An error ends the recording."""
    route, body = request
    try:
        with server.post(route, body) as response:
            text = response.read().decode()
    except urllib.error.HTTPError as error:
        sys.exit(f"{route} {json.dumps(body)}: {error.code} {error.read().decode()}")
    if not body.get("stream"):
        return without(json.loads(text), set())
    events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    if any(event.get("error") or event.get("type") == "response.failed" for event in events):
        sys.exit(f"{route} {json.dumps(body)}: {events[-1]}")
    events = [event for event in events if event.get("type") not in ("ping", "keepalive")]
    # The choices of one request may take turns in any order.
    events.sort(key=lambda event: [choice["index"] for choice in event.get("choices", [])])
    return without(events, set())


def ask_at_once(server: Server, requests: list[Request]) -> list[Any]:
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: ask(server, request), requests))


def preemptions(server: Server) -> float:
    with opener.open(server.url + "/metrics") as response:
        lines = response.read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith("vllm:num_preempt"))


def replies(server: Server, run: Run, device: str) -> Iterator[tuple[str, Any]]:
    tokens = 16 if device == "cpu" else 5
    if run.flags == "preemption":
        # Each prompt fills two of the eight pages, so a sequence's first token needs a third.
        prompts = [random_tokens(seed, 32) for seed in range(4)]
        body = {"prompt": prompts, "max_tokens": 2 * tokens, "ignore_eos": True}
        reply = ask(server, (COMPLETIONS, body | {"logprobs": 2, "seed": 5}))
        yield "four prompts", without(reply, CACHE_COUNTS | DRAFT_COUNTS)
        if not preemptions(server):
            sys.exit(f"{run}: no sequence was preempted")
        return

    for name, request in engine_requests(run, tokens):
        yield name, ask(server, request)
    if run.protocols:
        for name, (route, body) in protocol_requests(tokens):
            # A tool call's prompt and text would take the stand-in most of a minute.
            if device == "cuda" and "tools" in body:
                continue
            yield name, ask(server, (route, body | {"stream_options": None}))
            yield f"{name}, streamed", ask(server, (route, body | {"stream": True}))

    # What these find cached, and how many drafts fit in a step, depends on their order of arrival.
    shared = random_tokens(1, 18)
    burst = [generate(shared + random_tokens(i, i), tokens, seed=i) for i in range(1, 5)]
    yield "burst", without(ask_at_once(server, burst), CACHE_COUNTS | DRAFT_COUNTS)

    if run.model == OPENPANGU and run.flags == "drafts" and device == "cpu":
        # Its random MTP heads are right only by chance, once in about 300 tokens. Which of many
        # sequences have an accepted draft then shows whether the first head still drafts the same.
        many = [generate(random_tokens(i, 4), 200, seed=i, n_probs=0) for i in range(16)]
        yield "lucky drafts", ask_at_once(server, many)


def record(args: argparse.Namespace) -> None:
    recorded = {}
    for run in cpu_runs() if args.device == "cpu" else cuda_runs():
        title, start = f"{run.model}, {run.flags}", time.perf_counter()
        flags = [*shlex.split(FLAGS[run.flags]), "--device", args.device, "-t", "1", "-a", "tiny"]
        with serve(shlex.quote(args.binary), str(FIXTURES / run.model), flags) as server:
            for name, reply in replies(server, run, args.device):
                recorded[f"{title}: {name}"] = reply
        print(f"{title}: {time.perf_counter() - start:.1f} s", flush=True)
    args.file.write_text(json.dumps(recorded))
    print(f"recorded {len(recorded)} replies")


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        if list(old) != list(new):
            yield f"{path} has its keys in another order"
        for key in old:
            yield from differences(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from differences(old_item, new_item, f"{path}[{index}]")
    elif json.dumps(old) != json.dumps(new):
        yield f"{path} was {json.dumps(old):.200} and is {json.dumps(new):.200}"


def compare(args: argparse.Namespace) -> None:
    old, new = (json.loads(file.read_text()) for file in args.files)
    names, changed = list(old | new), 0
    for name in names:
        if found := list(differences(old.get(name), new.get(name))):
            changed += 1
            print(f"{name}: {found[0]} (1 of {len(found)})")
    if changed:
        sys.exit(f"{changed} of {len(names)} replies differ")
    print(f"all {len(names)} replies are the same")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record", help="write a build's replies to a file")
    recording.add_argument("binary")
    recording.add_argument("file", type=Path)
    recording.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    recording.set_defaults(command=record)
    comparing = commands.add_parser("compare", help="name the replies that differ")
    comparing.add_argument("files", nargs=2, type=Path)
    comparing.set_defaults(command=compare)
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
