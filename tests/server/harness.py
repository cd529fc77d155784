"""Starts the server as a user would, and talks to it on loopback."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import openai

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("XINGSERVE", ROOT / "target/debug/xingserve")
FIXTURES = ROOT / "tests/fixtures"
XING = FIXTURES / "xing4_0-tiny"
GGUFS = FIXTURES / "xing4_0-tiny-gguf"
GREEDY = {"temperature": 0, "repeat_penalty": 1}


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def refusal(*flags, env=None, cwd=None):
    """The one line with which the server declines to start."""
    result = subprocess.run(
        [BINARY, "--port", "0", *flags],
        env=os.environ | {"RUST_LOG": "error"} | env if env else None,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line


class Server:
    def __init__(self, *flags, env=None, wait=True, command=BINARY):
        self.port = free_port()
        self.log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [command, "--port", str(self.port), *flags],
            env=os.environ | (env or {}),
            stderr=self.log_file,
        )
        self.wait = wait
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.sdk = openai.OpenAI(base_url=self.url, api_key="none", max_retries=0)

    def __enter__(self):
        try:
            wait_until(lambda: self.health() == 200 or not self.wait, seconds=600)
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log()

    def log(self):
        return Path(self.log_file.name).read_text()

    def health(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.request("GET", "/health").status
        except ConnectionError:
            return None

    def send(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, payload, headers or {})
        return connection

    def request(self, *args, **kwargs):
        return self.send(*args, **kwargs).getresponse()

    def post(self, path, status=200, **body):
        response = self.request("POST", path, body)
        reply = json.load(response)
        assert response.status == status, reply
        return reply

    def events(self, path, **body):
        """The data of each event of a stream."""
        response = self.request("POST", path, body | {"stream": True})
        assert response.getheader("content-type") == "text/event-stream"
        assert response.getheader("cache-control") == "no-cache"
        *events, rest = response.read().decode().split("\n\n")
        assert rest == "" and all(event.startswith(("data: ", ":")) for event in events)
        data = [event[6:] for event in events if event.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def chat(self, messages, extra=None, **fields):
        return self.sdk.chat.completions.create(
            model="any", messages=messages, extra_body=extra, **fields
        )

    def complete(self, prompt, extra=None, **fields):
        return self.sdk.completions.create(model="any", prompt=prompt, extra_body=extra, **fields)

    def metric(self, name):
        lines = self.request("GET", "/metrics").read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))
