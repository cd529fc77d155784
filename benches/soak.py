"""Starts a server on loopback with the tests' tiny Xing4.0, and puts it under load.

`soak` overloads it for a long time, with several keys and with long prompts among short ones.
Meanwhile the keys are rotated, and a second server takes over. It checks for failed requests, wrong
answers, and leaks of memory or of KV cache pages. `scale` shows how time and memory grow with ten
times the clients or the prompt.
"""

import argparse
import json
import random
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "tests/fixtures/xing4_0-tiny"
CLIENTS = 64
KV_CACHE_TOKENS = 2048
USERS = ["ada", "bob", "eve", "kim"]
MOST_MEMORY_GROWTH = 0.1
WORDS = ["the", "river", "of", "42", "星", "café", "runs", "{", "}", "north", "and", "\n"]
SAMPLERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1.2, "top_n_sigma": 1.5},
    {"repeat_penalty": 1.2, "dry_multiplier": 0.8, "xtc_probability": 0.3},
    {"mirostat": 2},
    {"regex": "[a-z ]{200}", "ignore_eos": False},
]

Json = dict[str, Any]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(0.05)


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=3600))

    def stream(self, body: Json, key: str = "") -> Generator[Json, None, None]:
        """The choice in each event. Closing the iterator hangs up."""
        with self.connect() as connection:
            path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            connection.request(
                "POST", path, json.dumps(body | {"stream": True}), {"x-api-key": key}
            )
            with connection.getresponse() as response:
                if response.status != 200:
                    raise HTTPException(response.read())
                for line in response:
                    if line.startswith(b'data: {"error"'):
                        raise HTTPException(line)
                    if line.startswith(b"data: {"):
                        yield from json.loads(line[6:])["choices"]

    def answer(self, body: Json, key: str = "") -> list[Json]:
        """Each token, with its log-probability."""
        logprobs = (choice.get("logprobs") or {} for choice in self.stream(body, key))
        parts = ["reasoning_content", "content"]
        return [token for some in logprobs for part in parts for token in some.get(part) or []]

    def get(self, path: str, key: str) -> tuple[int, str]:
        with self.connect() as connection:
            connection.request("GET", path, headers={"x-api-key": key})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name: str, key: str = "") -> float:
        lines = self.get("/metrics", key)[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def megabytes(self) -> float:
        return float(psutil.Process(self.process.pid).memory_info().rss / 1e6)

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError("the server has exited")
        # On a shared port, a reply alone could be the other server's.
        sockets = psutil.Process(self.process.pid).net_connections()
        is_listening = any(socket.status == psutil.CONN_LISTEN for socket in sockets)
        return is_listening and self.get("/health", "")[0] == 200


@contextmanager
def serve(binary: Path, *flags: str, port: int = 0) -> Iterator[Server]:
    if not port:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    command = [str(binary), "-m", str(MODEL), "--port", str(port), "-t", "1", "-dev", "cpu", *flags]
    with subprocess.Popen(command, env={"RUST_LOG": "warn"}) as process:
        server = Server(port, process)
        try:
            wait_until(server.is_ready)
            yield server
        finally:
            process.kill()


class Keys:
    """The key file, and the key that each user has at present."""

    def __init__(self, file: Path) -> None:
        self.file, self.lock = file, threading.Lock()
        self.scraper = secrets.token_hex()
        self.current = {user: secrets.token_hex() for user in USERS}
        self.in_use = Counter[str]()
        self.write(self.current)

    def write(self, *generations: dict[str, str]) -> None:
        lines = [f"{key} # {user}" for keys in generations for user, key in keys.items()]
        self.file.write_text("\n".join([*lines, f"{self.scraper} # metrics"]))

    @contextmanager
    def of(self, user: str) -> Iterator[str]:
        with self.lock:
            key = self.current[user]
            self.in_use[key] += 1
        try:
            yield key
        finally:
            with self.lock:
                self.in_use[key] -= 1

    def rotate(self, server: Server) -> None:
        """As an operator would: add the new keys, let the users switch, and remove the old ones."""
        old, new = self.current, {user: secrets.token_hex() for user in USERS}
        self.write(old, new)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.get("/props", new[USERS[0]])[0] == 200)
        with self.lock:
            self.current = new
        wait_until(lambda: not any(self.in_use[key] for key in old.values()))
        self.write(new)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: all(server.get("/props", key)[0] == 401 for key in old.values()))


def request(rng: random.Random) -> Json:
    """A prompt of a few words to over half of the KV cache, often with a shared prefix."""
    shared = random.Random(rng.randrange(8)).choices(WORDS, k=rng.choice([0, 30]))
    (least, most), *_ = rng.choices([(0, 10), (0, 40), (0, 330), (500, 650)], [5, 10, 4, 1])
    text = " ".join(shared + rng.choices(WORDS, k=rng.randrange(least, most)))
    return {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": rng.choice([12, 30, 60, 200]),
        "seed": rng.randrange(1 << 30),
        "ignore_eos": True,
        "logprobs": True,
        "reasoning_format": "none",
    } | rng.choice(SAMPLERS)


def soak(binary: Path, seconds: float, distinct: int) -> Json:
    requests = [request(random.Random(number)) for number in range(distinct)]
    with serve(binary, "-np", "1", "--spec-type", "none", "--no-cache-prompt") as alone:
        solo = [alone.answer(body) for body in requests]

    is_over = threading.Event()

    def client(number: int) -> Counter[str]:
        rng, ends = random.Random(f"client {number}"), Counter[str]()
        # The first user has half of the clients.
        user = USERS[number % 2 and 1 + number % (len(USERS) - 1)]
        while not is_over.is_set():
            try:
                with keys.of(user) as key:
                    ends[ask(rng, key)] += 1
            except (HTTPException, OSError) as error:
                print(f"client {number}: {error!r}", file=sys.stderr)
                ends["failed"] += 1
                is_over.wait(1)
        return ends

    def ask(rng: random.Random, key: str) -> str:
        if rng.randrange(3) == 0:
            # A new prompt each time, so that a leak for each distinct prompt would show.
            with closing(server.stream(request(rng) | {"max_tokens": 500}, key)) as events:
                return "left" if list(islice(events, rng.randrange(1, 12))) else "failed"
        index = rng.randrange(distinct)
        return "same" if server.answer(requests[index], key) == solo[index] != [] else "different"

    with ThreadPoolExecutor(CLIENTS) as pool, ExitStack() as stack:
        keys = Keys(Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys"))
        flags = ["-np", "32", "-c", str(KV_CACHE_TOKENS), "--spec-draft-n-min", "1"]
        flags += ["--reuse-port", "--api-key-file", str(keys.file)]
        stack.callback(is_over.set)
        server = first = stack.enter_context(serve(binary, *flags))
        clients = pool.map(client, range(CLIENTS))

        # The takeover comes early, so that the second server runs long enough to show a leak.
        time.sleep(seconds / 10)
        keys.rotate(first)
        server = stack.enter_context(serve(binary, *flags, port=first.port))
        first.process.terminate()
        memory, deadline = [], time.monotonic() + seconds * 0.9
        while time.monotonic() < deadline:
            memory.append(server.megabytes())
            time.sleep(seconds / 400)
        is_over.set()
        ends = sum(clients, Counter[str]())

        def metric(name: str) -> float:
            return server.metric(name, keys.scraper)

        # This prompt fits only if every page of the KV cache has been freed.
        largest = {"prompt": [5] * (KV_CACHE_TOKENS - 1), "max_tokens": 1}
        fills_kv_cache = list(server.stream(largest, keys.scraper))
        quarter = len(memory) // 4
        return {end: ends[end] for end in ["same", "different", "left", "failed"]} | {
            "first_exit_status": first.process.wait(600),
            "tokens": metric("vllm:generation_tokens_total"),
            "tokens_by_key": {
                user: metric(f'xingserve_key_generation_tokens_total{{key="{user}"}}')
                for user in USERS
            },
            "preemptions": metric("vllm:num_preemptions_total"),
            "cached_tokens": metric("vllm:prefix_cache_hits_total"),
            "pages_are_back": bool(fills_kv_cache) and metric("vllm:kv_cache_usage_perc") == 0,
            "megabytes_by_quarter": [
                round(statistics.median(memory[i * quarter :][:quarter]), 1) for i in range(4)
            ],
        }


def failures(report: Json) -> list[str]:
    _, warm, _, last = report["megabytes_by_quarter"]
    demands = {
        "a request has failed": report["failed"] == 0,
        "the first server did not end well": report["first_exit_status"] == 0,
        "a key got no tokens": all(report["tokens_by_key"].values()),
        "a reply differs from its solo run": report["different"] == 0,
        "pages have leaked": report["pages_are_back"],
        "memory has grown": last <= warm * (1 + MOST_MEMORY_GROWTH),
        "the load was too light": all(report[count] for count in ["same", "left", "preemptions"]),
    }
    return [failure for failure, holds in demands.items() if not holds]


def burst(binary: Path, clients: int, prompt_tokens: int) -> Json:
    """Each client asks once, and all at the same time."""
    prompts = [random.Random(i).choices(range(100, 700), k=prompt_tokens) for i in range(clients)]
    bodies = [{"prompt": prompt, "max_tokens": 32, "ignore_eos": True} for prompt in prompts]
    with serve(binary, "--spec-type", "none") as server, ThreadPoolExecutor(clients) as pool:
        idle, start = server.megabytes(), time.monotonic()
        list(pool.map(lambda body: list(server.stream(body)), bodies))
        seconds = time.monotonic() - start
        phases = ["prompt", "tokens_predicted"]
        in_model = sum(server.metric(f"llamacpp:{phase}_seconds_total") for phase in phases)
        return {
            "clients": clients,
            "prompt_tokens": prompt_tokens,
            "seconds": round(seconds, 2),
            "share_in_model": round(in_model / seconds, 3),
            "megabytes_more": round(server.megabytes() - idle, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["soak", "scale"])
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/xingserve")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--distinct", type=int, default=500, help="requests with a solo run")
    options = parser.parse_args()
    if options.mode == "scale":
        for clients, prompt_tokens in [(64, 200), (640, 200), (64, 2000), (640, 2000)]:
            print(json.dumps(burst(options.binary, clients, prompt_tokens)), flush=True)
        return
    report = soak(options.binary, options.seconds, options.distinct)
    print(json.dumps(report))
    raise SystemExit("; ".join(failures(report)) or 0)


if __name__ == "__main__":
    main()
