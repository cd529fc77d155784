"""Past a limit comes a quick refusal, and a client that misbehaves harms only itself."""

import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from harness import CHAT, GREEDY, XING, Actor, Server, tool, user, wait_until

COMPLETIONS = "/v1/completions"
MIB = 1 << 20


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def past_call(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*user("a"), {"role": "assistant", "tool_calls": [call]}]


def connect(server, data):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def head(length):
    return f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


PAST_A_LIMIT = {
    "nested more than 100": lambda: {"metadata": nested(100)},
    "more than 1048576 values": lambda: {"metadata": [0] * MIB},
    "n: must be between 1 and 128": lambda: {"n": 129},
    "stop: at most 1024 are": lambda: {"stop": ["a"] * 1025},
    "stop: at most 1024 bytes": lambda: {"stop": "a" * 1025},
    "messages: at most 32768": lambda: {"messages": user("") * 32769},
    "tools: at most 2048": lambda: {"tools": [tool(f"f{i}") for i in range(2049)]},
    "json_schema: is too long": lambda: {"json_schema": {"description": "a" * MIB}},
    "grammar: is too long": lambda: {"grammar": "a" * MIB},
    "logit_bias: at most": lambda: {"logit_bias": [["a" * 1024, 1]] * 1025},
    "tools: a name may have": lambda: {"tools": [tool("f" * 1025)]},
    "samplers: at most 64": lambda: {"samplers": ";" * MIB},
}


@pytest.mark.parametrize("cause", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_told_which(xing, cause):
    body = {"messages": user("a"), "max_tokens": 1} | PAST_A_LIMIT[cause]()
    assert cause in xing.post(CHAT, status=400, **body)["error"]["message"]


@pytest.mark.parametrize(
    "path, wrap",
    [
        (COMPLETIONS, lambda text: {"prompt": text}),
        (CHAT, lambda text: {"messages": user(text)}),
        (CHAT, lambda text: {"messages": past_call(text)}),
        (CHAT, lambda text: {"messages": user("a"), "tools": [tool("f", description=text)]}),
        ("/v1/responses", lambda text: {"input": text}),
    ],
)
def test_a_prompt_of_20_mb_is_an_overflow_without_being_tokenised(xing, path, wrap):
    error = xing.post(path, status=400, **wrap("a b " * (5 * MIB)))["error"]
    # The token count in the error is an estimate from the prompt's size.
    assert error["code"] == "context_length_exceeded"
    assert error["n_prompt_tokens"] == pytest.approx(20 * MIB / 16, rel=0.01)


def test_a_body_that_is_too_large_is_refused_announced_or_not(xing):
    with connect(xing, head(32 * MIB + 1)) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
    for body in [b" " * (33 * MIB), (b" " * MIB for _ in range(33))]:
        response = xing.request("POST", CHAT, body)
        assert response.status == 413 and "32 MiB" in json.load(response)["error"]["message"]


def test_headers_that_are_too_large_are_refused(xing):
    statuses = [
        xing.request("GET", "/health", headers={"a": "a" * n}).status for n in [60_000, MIB]
    ]
    assert statuses == [200, 431]


def test_large_bodies_share_a_budget_that_small_ones_do_not_need():
    with Server("-m", XING) as server:
        hoarders = [connect(server, head(32 * MIB) + b" " * (31 * MIB)) for _ in range(16)]
        large = {"content": "a", "padding": " " * (30 * MIB)}
        wait_until(lambda: server.request("POST", "/tokenize", large).status == 503)
        assert server.post("/tokenize", content="a")["count"] == 1
        for client in hoarders:
            client.close()
        wait_until(lambda: server.request("POST", "/tokenize", large).status == 200)


@pytest.mark.parametrize("model", [XING, XING.with_name("llama-tiny")], ids=["spm", "json"])
def test_tokenised_text_does_not_stay_in_memory(model):
    rng, sizes = random.Random(0), []
    with Server("-m", model) as server:
        for _ in range(300):
            words = ["".join(rng.choices("abcdefgh", k=240)) for _ in range(30)]
            server.post("/tokenize", content=" <_user>".join(words))
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert sizes[-1] - sizes[30] < 20 * MIB


def test_a_template_that_would_run_for_hours_is_stopped():
    loops = "{% for a in messages %}" * 3 + "{% endfor %}" * 3
    with Server("-m", XING, "--chat-template", loops + "{{ messages[0].content }}") as server:
        error = server.post(CHAT, status=400, messages=user("a") * 10000)["error"]
        assert error["param"] == "messages" and "fuel" in error["message"]


def test_a_full_queue_answers_503_until_there_is_room():
    with Server("-m", XING, "-np", "1", "--max-queue", "2") as server:
        body = {"prompt": [5], "max_tokens": 1}
        assert "3 places" in server.post(COMPLETIONS, status=400, n=4, **body)["error"]["message"]
        crowd = server.stream(n=3)
        response = server.request("POST", COMPLETIONS, body)
        assert (response.status, response.getheader("retry-after")) == (503, "5")
        assert server.health() == 200
        crowd.close()
        wait_until(lambda: server.request("POST", COMPLETIONS, body | {"n": 3}).status == 200)


def test_a_client_that_stops_reading_gives_up_its_slot_and_loses_nothing():
    # The top log-probabilities make the reply larger than the sockets' buffers.
    body = {"prompt": [5], "ignore_eos": True, "max_tokens": 900, "n_probs": 300, **GREEDY}
    with Server("-m", XING, "-np", "1", "--spec-type", "none") as server:
        unread = server.request("POST", "/completion", body | {"stream": True})
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 0)
        assert server.post("/completion", prompt=[6], n_predict=1)["tokens_predicted"] == 1
        assert server.metric("vllm:generation_tokens_total") < 900
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        events = [json.loads(line[6:]) for line in unread if line.startswith(b"data: ")]
        solo = server.post("/completion", **body | {"n_probs": 0})
        assert "".join(event["content"] for event in events) == solo["content"]


def test_stalled_clients_hold_up_nobody_and_are_hung_up_on(tmp_path):
    with Actor(tmp_path, "--timeout", "2") as server:
        server.will_say("a")
        body = json.dumps({"prompt": [5], "ignore_eos": True, "stream": True, "logprobs": 20})
        half_heads = [connect(server, head(9)[:30]) for _ in range(100)]
        half_bodies = [connect(server, head(9) + b"{") for _ in range(100)]
        deaf = connect(server, head(len(body)) + body.encode())
        assert server.post("/completion", prompt=[6], n_predict=1)["tokens_predicted"] == 1
        assert {client.recv(12) for client in half_heads} == {b""}
        assert {client.recv(12) for client in half_bodies} == {b"HTTP/1.1 408"}
        wait_until(lambda: 'finish_reason="abort"' in server.log())
        for client in [*half_heads, *half_bodies, deaf]:
            client.close()
        process = psutil.Process(server.process.pid)
        wait_until(lambda: len(process.net_connections()) == 1)


def test_a_stream_goes_on_while_huge_requests_are_refused(tmp_path):
    with Actor(tmp_path, "-c", "8192") as actor, ThreadPoolExecutor(6) as pool:
        actor.will_say("Still here. " * 20)
        huge = json.dumps({"messages": user("a b " * (5 * MIB))})
        refusals = [pool.submit(actor.request, "POST", CHAT, huge) for _ in range(6)]
        assert actor.complete("a", max_tokens=1000).choices[0].text == "Still here. " * 20
        assert [refusal.result().status for refusal in refusals] == [400] * 6


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@pytest.mark.parametrize("model", [XING, XING.with_name("deepseek3-tiny")], ids=["spm", "bpe"])
def test_tokenising_takes_little_memory_and_stops_past_the_context(tmp_path, model):
    with Actor(tmp_path, "-c", "2048", model=model) as server, ThreadPoolExecutor(16) as pool:
        before = peak_memory(server)
        bodies = [{"messages": user("1 " * size)} for size in [1_000_000] + [125_000] * 16]
        for reply in pool.map(lambda body: server.post(CHAT, 400, **body), bodies):
            assert 100_000 < reply["error"]["n_prompt_tokens"] < 120_000
        counted = server.post(CHAT + "/input_tokens", messages=user("1 " * 300_000))
        assert counted["input_tokens"] > 300_000
        assert peak_memory(server) - before < 120 * MIB


def test_nothing_of_a_cache_salt_is_kept_but_a_hash(actor):
    actor.will_say("a")
    process, sizes = psutil.Process(actor.process.pid), []
    for salt in range(14):
        actor.post(COMPLETIONS, prompt=[5] * 40, cache_salt=f"{salt:8}" * (MIB // 2))
        sizes.append(process.memory_info().rss)
    assert min(sizes[-3:]) - max(sizes[:3]) < 20 * MIB


def test_the_most_and_longest_stop_strings_still_match(actor):
    actor.will_say("1" * 1100 + "x0042 and more")
    stops = [f"{'1' * 1019}x{number:04}" for number in range(1024)]
    reply = actor.post("/completion", prompt="a", stop=stops)
    assert (reply["content"], reply["stopping_word"]) == ("1" * 81, stops[42])


def test_the_most_messages_can_be_rendered(actor):
    # For each tool result, the template looks up the previous item in a slice of the messages.
    turns = [{"role": "assistant", "content": "b"}, {"role": "tool", "content": "c"}] * 16383
    prompt = actor.render(messages=[{"role": "system", "content": "s"}, *user("a"), *turns])
    assert prompt.count("<_observation><tool_response>c") == 16383


TOO_LARGE_A_REPLY = [
    ("/completion", {"n_probs": 700, "n": 128, "n_predict": 300}, "n_probs"),
    ("/completion", {"n_probs": 999, "n": 128, "prompt": ["a", "b"], "stream": True}, "n_probs"),
    ("/completion", {"n": 128, "dry_sequence_breakers": ["a" * 100_000], "n_predict": 1}, "n"),
    (CHAT, {"logprobs": True, "top_logprobs": 20, "n": 2, "max_tokens": 30_000}, "top_logprobs"),
    (COMPLETIONS, {"n": 128, "max_tokens": 32_000}, "n"),
    (COMPLETIONS, {"prompt": [5] * 10_000, "echo": True, "logprobs": 100, "stream": True}, "echo"),
    (COMPLETIONS, {"prompt": [[5] * 30_000] * 5, "n": 128, "max_tokens": 1}, "n"),
]


@pytest.mark.parametrize(("path", "fields", "param"), TOO_LARGE_A_REPLY)
def test_a_request_that_would_take_too_much_memory_is_refused(actor, path, fields, param):
    body = {"prompt": "a", "messages": user("a")} | fields
    assert actor.post(path, 400, **body)["error"]["param"] == param


def test_without_a_token_limit_an_unstreamed_reply_gets_one_that_fits(actor):
    actor.will_say("a")
    reply = actor.post("/completion", prompt="a", n_probs=98)
    assert reply["generation_settings"]["n_predict"] == 1_000_000 // (98 + 2)


def test_no_request_lifts_max_output_tokens(tmp_path):
    routes = {
        CHAT: lambda reply: reply["usage"]["completion_tokens"],
        COMPLETIONS: lambda reply: reply["usage"]["completion_tokens"],
        "/completion": lambda reply: reply["tokens_predicted"],
        "/v1/responses": lambda reply: reply["usage"]["output_tokens"],
        "/v1/messages": lambda reply: reply["usage"]["output_tokens"],
    }
    names = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"]
    attempts = [{name: limit} for name in names for limit in [-1, 100]]
    attempts += [{}, {"ignore_eos": True}, {"min_tokens": 100}]
    body = {"messages": user("a"), "input": "a", "prompt": "a"}
    with Actor(tmp_path, "--max-output-tokens", "7", "-n", "50") as server:
        server.will_say("1" * 100)
        for path, count in routes.items():
            assert {count(server.post(path, **body, **fields)) for fields in attempts} == {7}
            assert count(server.post(path, max_tokens=3, **body)) == 3
