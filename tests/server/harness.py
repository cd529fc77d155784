"""Starts the server as a user would, and talks to it on loopback."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import anthropic
import openai

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("XINGSERVE", ROOT / "target/debug/xingserve")
FIXTURES = ROOT / "tests/fixtures"
XING = FIXTURES / "xing4_0-tiny"
GGUFS = FIXTURES / "xing4_0-tiny-gguf"
CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "repeat_penalty": 1}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PARCEL = {
    "type": "object",
    "properties": {
        "zip": {"type": "string"},
        "kg": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "note": {"type": "string"},
    },
    "required": ["zip"],
}


def user(text):
    return [{"role": "user", "content": text}]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def markup(name, **arguments):
    """A tool call as Xing4.0 writes it."""
    pairs = "".join(
        f"<param_key>{key}</param_key><param_value>{value}</param_value>"
        for key, value in arguments.items()
    )
    return f"<tool_call>{name}{pairs}</tool_call>"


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
    """Expects the server to fail at start, and returns its one line of error."""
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


def event_data(event):
    *name, line = event.split("\n")
    assert line.startswith("data: ")
    if line == "data: [DONE]":
        return "[DONE]"
    data = json.loads(line[6:])
    assert name == ([f"event: {data['type']}"] if "type" in data else [])
    return data


class Server:
    def __init__(
        self, *flags, env=None, wait=True, command=BINARY, cwd=None, port=None, stderr=None
    ):
        self.port = port or free_port()
        self.expects_panic = False
        self.log_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [command, "--port", str(self.port), *flags],
            env=os.environ | (env or {}),
            stderr=stderr or self.log_file,
            cwd=cwd,
        )
        self.wait = wait
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.sdk = openai.OpenAI(base_url=self.url, api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(
            base_url=self.url.removesuffix("/v1"), api_key="none", max_retries=0
        )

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
        assert ("panicked" in self.log()) == self.expects_panic

    def log(self):
        return Path(self.log_file.name).read_text()

    def signal(self, number, expected):
        """Sends a signal, and waits until the log has `expected` once more."""
        before = self.log().count(expected)
        self.process.send_signal(number)
        wait_until(lambda: self.log().count(expected) > before or self.process.poll() is not None)
        assert self.log().count(expected) > before, self.log()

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
        assert rest == ""
        return [event_data(event) for event in events if not event.startswith(":")]

    def get(self, path, headers=None):
        return json.load(self.request("GET", path, headers=headers))

    def stream(self, path="/v1/completions", **body):
        """Starts a stream that runs until its token limit, and reads its first event."""
        body = {"prompt": [5], "ignore_eos": True, "stream": True} | body
        response = self.request("POST", path, body)
        assert response.status == 200 and response.readline().startswith(b"data: ")
        return response

    def render(self, **body):
        return self.post("/apply-template", **body)["prompt"]

    def chat(self, messages, extra=None, **fields):
        return self.sdk.chat.completions.create(
            model="any", messages=messages, extra_body=extra, **fields
        )

    def complete(self, prompt, extra=None, **fields):
        return self.sdk.completions.create(model="any", prompt=prompt, extra_body=extra, **fields)

    def metric(self, name):
        lines = self.request("GET", "/metrics").read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))


class Actor(Server):
    """A server with a scripted model, behind the real HTTP layer, scheduler and sampler."""

    def __init__(self, folder, *flags, model=XING, **options):
        self.script = folder / "script.json"
        super().__init__("-m", model, "--script", self.script, *flags, **options)

    def will_say(self, text, cuts=None):
        """Sets the model's text. With `cuts=[2, 5]`, steps end after its 2nd and 5th tokens, as
        if drafts had been accepted. By default, each step gives one token."""
        self.script.write_text(json.dumps([{"say": text, "cuts": cuts}]))

    def count(self, text):
        return len(self.post("/tokenize", content=text)["tokens"])

    def each_cutting(self, text):
        """Yields once for each of these ways to split `text` into steps: a token to a step, as
        few steps as possible, and a single cut after each token in turn."""
        for cuts in [None, [], *([cut] for cut in range(1, self.count(text)))]:
            self.will_say(text, cuts)
            yield
