"""Bugs, a dead engine and shutdown."""

import json
import os
import signal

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
        # Unread, it outgrows the sockets' buffers, and so cannot end too early.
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
