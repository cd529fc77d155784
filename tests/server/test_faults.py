"""Bugs, a dead engine and shutdown."""

import json
import os
import signal
import subprocess

import openai
import pytest
from harness import CHAT, XING, Actor, Server, user, wait_until


def test_a_panic_fails_its_own_request_alone(tmp_path):
    with Actor(tmp_path) as actor:
        actor.expects_panic = True
        script = [{"say": "Fine. " * 300}, {"cue": "boom", "say": "", "panics": True}]
        actor.script.write_text(json.dumps(script))
        neighbour = actor.complete("a", max_tokens=5000, stream=True)
        error = actor.post(CHAT, status=500, messages=user("boom"))["error"]
        assert "bug" in error["message"]
        with pytest.raises(openai.APIError, match="bug"):
            list(actor.chat(user("boom"), stream=True))
        assert "".join(chunk.choices[0].text for chunk in neighbour) == "Fine. " * 300
        assert actor.health() == 200 and actor.metric("vllm:kv_cache_usage_perc") == 0


def test_a_dead_engine_fails_its_requests_then_health_and_then_the_process(tmp_path):
    with Actor(tmp_path, "--shutdown-timeout", "3") as actor:
        actor.will_say("a")
        running = actor.stream(n=6)
        actor.script.unlink()
        last = running.read().decode().strip().splitlines()[-1]
        assert "the engine has stopped" in json.loads(last[6:])["error"]["message"]
        wait_until(lambda: actor.health() == 503)
        assert actor.request("POST", CHAT, {"messages": user("a")}).status == 503
        assert actor.process.wait(60) == 1


def test_a_step_that_hangs_fails_health_until_it_ends(tmp_path):
    with Actor(tmp_path, "--stall-timeout", "1") as actor:
        os.mkfifo(actor.script)
        hanging = actor.send("POST", "/v1/completions", {"prompt": "a", "max_tokens": 1})
        wait_until(lambda: actor.health() == 503)
        assert "a step has been running" in actor.get("/health")["error"]["message"]
        actor.will_say("b")
        assert hanging.getresponse().status == 200 and actor.health() == 200


def test_sigterm_finishes_running_and_queued_requests_and_refuses_new_ones():
    with Server("-m", XING, "-np", "1", "--spec-type", "none") as server:
        # This unread reply outgrows the sockets' buffers, so it cannot finish too early.
        running = server.stream("/completion", max_tokens=500, n=2, n_probs=300)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.health() == 503)
        assert server.request("POST", CHAT, {"messages": user("a")}).status == 503
        assert server.request("GET", "/metrics").status == 200
        assert running.read().count(b'"stop_type":"limit"') == 2
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("seconds, signals", [("1", 1), ("600", 2)])
def test_a_timeout_or_a_second_signal_ends_the_wait(tmp_path, seconds, signals):
    with Actor(tmp_path, "--shutdown-timeout", seconds) as actor:
        actor.will_say("a")
        endless = actor.stream()
        for _ in range(signals):
            actor.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "letting running requests finish" in actor.log())
        assert actor.process.wait(60) == 0
        endless.close()


def test_a_slow_reader_gets_the_whole_shutdown_timeout():
    with Server("-m", XING) as server:
        (token,) = server.post("/tokenize", content="</tool_response>")["tokens"][-1:]
        # The reply is far larger than the sockets' buffers.
        reply = server.request("POST", "/detokenize", {"tokens": [token] * 600_000})
        assert int(reply.getheader("content-length")) > 16e6
        server.signal(signal.SIGTERM, "letting running requests finish")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(6)
        assert server.health() == 503
        assert json.load(reply)["content"] == "</tool_response>" * 600_000
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("flags", [[], ["--reuse-port"]])
def test_requests_that_outlast_the_shutdown_timeout_end_with_an_error(tmp_path, flags):
    with Actor(tmp_path, "--shutdown-timeout", "1", *flags) as actor:
        os.mkfifo(actor.script)  # the first step never ends
        body = {"messages": user("a"), "prompt": "a", "input": "a", "max_tokens": 5}
        paths = [CHAT, "/v1/completions", "/completion", "/v1/responses", "/v1/messages"]
        waiting = [actor.send("POST", path, body) for path in paths]
        streams = [actor.request("POST", path, body | {"stream": True}) for path in paths]
        actor.process.terminate()
        for reply in (connection.getresponse() for connection in waiting):
            assert reply.status == 503
            assert json.load(reply)["error"]["message"] == "the server is shutting down"
        lines = (stream.read().decode().strip().splitlines()[-1] for stream in streams)
        *plain, response, message = (json.loads(line.removeprefix("data: ")) for line in lines)
        assert response["type"] == "response.failed"
        assert message["error"]["type"] == "overloaded_error"
        for event in [*plain, response["response"], message]:
            assert event["error"]["message"] == "the server is shutting down"
        assert actor.process.wait(60) == 0
