"""Two replicas behind vllm-router, with the flags of docker/compose.replicas.yaml."""

import random
import subprocess
import sys
from contextlib import ExitStack

import openai
import yaml
from harness import CHAT, ROOT, XING, Server, free_port, user, wait_until

KEY = "sk-shared"


def router_flags(replicas):
    compose = yaml.load((ROOT / "docker/compose.replicas.yaml").read_text(), yaml.BaseLoader)
    flags = compose["services"]["router"]["command"]
    for name, replica in zip(["first", "second"], replicas, strict=True):
        flags[flags.index(f"http://{name}:8080")] = replica.url.removesuffix("/v1")
    return flags


class Chat:
    def __init__(self, client, topic):
        self.client, self.messages, self.tokens = client, user(f"{topic} " * 60), 0

    def turn(self):
        """Whether the turn before was cached, but for its last page or two."""
        *chunks, last = self.client.chat.completions.create(
            model="tiny",
            messages=self.messages,
            max_tokens=8,
            stream=True,
            stream_options={"include_usage": True},
        )
        assert chunks[-1].choices[0].finish_reason
        self.messages += [{"role": "assistant", "content": "Noted."}, *user("And then? " * 15)]
        before, self.tokens = self.tokens, last.usage.prompt_tokens
        return last.usage.prompt_tokens_details.cached_tokens > before - 32


def hits(chats, seed=0):
    """The order varies, or taking turns between the replicas would hit as well."""
    return all([chat.turn() for chat in random.Random(seed).sample(chats, len(chats))])


def is_serving(client):
    try:
        return bool(client.models.list().data)
    except openai.APIError:
        return False


def test_conversations_keep_their_cache_and_outlive_a_replica():
    with ExitStack() as stack:
        flags = ["-m", XING, "-a", "tiny", "-t", "1", "--api-key", KEY]
        replicas = [stack.enter_context(Server(*flags)) for _ in range(2)]
        port = free_port()
        here = ["--host", "127.0.0.1", "--port", str(port)]
        here += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command = [sys.executable, "-m", "vllm_router.launch_router", *router_flags(replicas)]
        router = stack.enter_context(subprocess.Popen([*command, *here]))
        stack.callback(router.kill)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)
        wait_until(lambda: is_serving(client))

        chats = [Chat(client, topic) for topic in ["rain", "maps", "owls", "ice", "tea", "bread"]]
        # A new conversation goes to the idler replica, and ties always go to the same one.
        hits(chats[:3])
        endless = {"n": 4, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model="tiny", prompt="a", **endless):
            hits(chats[3:])
        assert all(hits(chats, seed) for seed in range(4))
        wait_until(lambda: [r.log().count(f'"{CHAT}" status=200') for r in replicas] == [15, 15])

        replicas[0].process.kill()
        assert [hits(chats), hits(chats)] == [False, True]
