"""Two replicas behind the router of docker/compose.replicas.yaml, and one behind vllm-router."""

import http.client
import os
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import anthropic
import openai
import pytest
from harness import CHAT, GREEDY, ROOT, XING, Server, free_port, user, wait_until

KEYS = ["sk-ada", "sk-bob"]
HAPROXY = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")


class Router:
    def __init__(self, port, replicas):
        self.port, self.replicas = port, replicas

    def openai(self, key=KEYS[0]):
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0)

    def anthropic(self, key=KEYS[0]):
        url = f"http://127.0.0.1:{self.port}"
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)

    def status(self, method, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, body, headers)
            return connection.getresponse().status
        except ConnectionError:
            return None


@contextmanager
def running(command, port, replicas):
    with subprocess.Popen(command) as process:
        try:
            router = Router(port, replicas)
            wait_until(lambda: router.status("GET", "/health") == 200)
            yield router
        finally:
            process.kill()


@contextmanager
def replicas_behind_haproxy(folder, *flags):
    with ExitStack() as stack:
        replicas = [stack.enter_context(Server("-m", XING, "-t", "1", *flags)) for _ in range(2)]
        port, config = free_port(), (ROOT / "docker/haproxy.cfg").read_text()
        config = config.replace("bind :8080", f"bind 127.0.0.1:{port}")
        for name, replica in zip(["first", "second"], replicas, strict=True):
            config = config.replace(f"{name}:8080", f"127.0.0.1:{replica.port}")
        (folder / "haproxy.cfg").write_text(config)
        with running([HAPROXY, "-db", "-f", folder / "haproxy.cfg"], port, replicas) as router:
            yield router


@pytest.fixture
def router(tmp_path):
    with replicas_behind_haproxy(tmp_path, "--api-key", *KEYS) as router:
        yield router


def by_chat(router, key, messages):
    *chunks, last = router.openai(key).chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=8,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert chunks[-1].choices[0].finish_reason
    return last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens


def by_responses(router, key, messages):
    reply = router.openai(key).responses.create(model="any", input=messages, max_output_tokens=8)
    return reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def by_messages(router, key, messages):
    usage = (
        router.anthropic(key).messages.create(model="any", messages=messages, max_tokens=8).usage
    )
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


PROTOCOLS = [by_chat, by_responses, by_messages]


class Chat:
    def __init__(self, router, ask, topic):
        self.router, self.ask, self.tokens = router, ask, 0
        self.messages = [{"role": "system", "content": "Be brief."}, *user(f"{topic} " * 60)]

    def turn(self):
        """Whether the previous turn was a prefix cache hit, apart from its last page or two."""
        before = self.tokens
        self.tokens, cached = self.ask(self.router, KEYS[0], self.messages)
        self.messages += [{"role": "assistant", "content": "Noted."}, *user("And then? " * 15)]
        return cached > before - 32


def hits(chats, seed=0):
    """The order varies, since with a fixed order round-robin routing would get hits too."""
    return all([chat.turn() for chat in random.Random(seed).sample(chats, len(chats))])


def test_conversations_are_spread_keep_their_cache_and_outlive_a_replica(router):
    topics = ["rain", "maps", "owls", "ice", "tea", "bread"]
    chats = [Chat(router, ask, topic) for ask, topic in zip(PROTOCOLS * 2, topics, strict=True)]
    assert all(hits(chats, seed) for seed in range(5))
    wait_until(lambda: [r.log().count("prompt_tokens=") for r in router.replicas] == [15, 15])

    router.replicas[0].process.kill()
    assert [hits(chats), hits(chats)] == [False, True]


@pytest.mark.parametrize("ask", PROTOCOLS)
def test_the_replicas_see_each_callers_key(router, ask):
    secret = user("The code word is zebra. " * 10)
    cached = [ask(router, key, secret)[1] > 0 for key in [*KEYS, *KEYS]]
    assert cached == [False, False, True, True]
    with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
        ask(router, "sk-eve", secret)


def test_only_inference_the_pages_and_health_are_published(router):
    key = {"Authorization": f"Bearer {KEYS[0]}"}
    for path in ["/", "/web/app.js", "/props", "/v1/models", "/docs/", "/openapi.json"]:
        assert router.status("GET", path, **key) == 200
    for path in ["/metrics", "/slots", "/workers", "/v1/../metrics", "/add_worker?url=a"]:
        assert {router.status(method, path, **key) for method in ["GET", "POST"]} == {404}
    large = '{"content": "a", "unused": "' + "x" * 1_000_000 + '"}'
    assert router.status("POST", "/tokenize", large, **key) == 200


def test_a_page_that_points_its_name_at_the_router_is_refused(tmp_path):
    with replicas_behind_haproxy(tmp_path) as router:
        page = {"Host": "site.example", "Origin": "http://site.example"}
        assert (
            router.status("POST", CHAT, "{}", **page, **{"Content-Type": "application/json"}) == 403
        )


def test_vllm_router_adds_no_field_that_changes_an_answer(xing):
    port = free_port()
    command = [sys.executable, "-m", "vllm_router.launch_router", "--policy=cache_aware"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-startup-check-interval=1"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command += ["--worker-urls", xing.url.removesuffix("/v1")]
    request = {"model": "tiny", "messages": user("Hello"), "max_tokens": 8, "extra_body": GREEDY}
    with running(command, port, [xing]) as router:
        routed = router.openai().chat.completions.create(**request)
    assert routed.choices == xing.sdk.chat.completions.create(**request).choices
