"""Each schema or grammar is followed or refused, in bounded work and memory."""

import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import BINARY, CHAT, GREEDY, NO_THINKING, XING, Actor, Server, markup, tool, user


def status_of(server, field):
    """One of the process's measures of memory, in bytes."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def chain(rule, count):
    return "".join(rule.format(index, index + 1) for index in range(count))


NESTED = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(9000)}
STEP = {"type": "integer", "multipleOf": 500_000_000, "minimum": 1, "maximum": 45_000_000_000}
REFUSED = {
    "nested over": {"json_schema": {"$ref": "#/$defs/0", "$defs": NESTED}},
    "properties": {"json_schema": {"properties": {f"p{n}": True for n in range(50_000)}}},
    "too complex": {"json_schema": {"not": {"const": "a" * 500_000}}},
    "unknown name": {"grammar": "start: r0\n" + chain('r{}: "a" r{}\n', 16_000)},
    "rules and groups": {"grammar": "start: r0\n" + chain("r{}: r{}\n", 50_000)},
    "no rule": {"grammar": "root ::= r0\n" + chain("r{} ::= r{}\n", 50_000)},
    "multipleOf": {"grammar": f"start: %json {json.dumps(STEP)}"},
    "operators": {"regex": "a?" * 400_000},
    "Unicode classes": {"regex": r"\pL" * 20_000},
}


def test_what_is_past_the_limits_is_refused_in_little_memory(tmp_path):
    with Actor(tmp_path, "-c", "512", env={"RUST_BACKTRACE": "1"}) as server:
        before = status_of(server, "VmHWM")
        for cause, fields in REFUSED.items():
            error = server.post("/completion", 400, prompt=[5], **fields)["error"]
            assert cause in error["message"]
        assert status_of(server, "VmHWM") - before < 300e6


def test_errors_capture_no_backtraces_unless_the_operator_asks_for_just_that(monkeypatch):
    monkeypatch.delenv("RUST_LIB_BACKTRACE", raising=False)
    for env, expected in [({}, "0"), ({"RUST_LIB_BACKTRACE": "1"}, "1")]:
        with Server("-m", XING, "-c", "512", env={"RUST_BACKTRACE": "1"} | env) as server:
            variables = Path(f"/proc/{server.process.pid}/environ").read_bytes().split(b"\0")
        assert {b"RUST_BACKTRACE=1", f"RUST_LIB_BACKTRACE={expected}".encode()} <= set(variables)


def test_a_long_chain_of_gbnf_rules_is_followed(actor):
    actor.will_say("aab")
    grammar = "root ::= r0\n" + chain('r{} ::= "b" | "a" r{}\n', 20_000) + 'r20000 ::= "c"'
    reply = actor.chat(user("Go."), NO_THINKING | {"grammar": grammar}, max_tokens=9)
    assert reply.choices[0].message.content == "aab"


@pytest.mark.parametrize("step", [9973, 60_000, 1_000_003, 86_400_000, 2**30])
@pytest.mark.parametrize("bounds", [{}, {"minimum": 1, "maximum": 10**13}])
def test_a_large_multiple_is_answered(actor, step, bounds):
    fields = {"json_schema": {"type": "integer", "multipleOf": step} | bounds} | NO_THINKING
    for wish in (step * 1001, step * 1001 + 1):
        actor.will_say(str(wish))
        choice = actor.chat(user("Go."), fields, max_tokens=20).choices[0]
        assert (choice.message.content == str(wish)) == (wish % step == 0)
        assert choice.finish_reason == "length" or int(choice.message.content) % step == 0


def test_many_grammars_compile_at_once_under_a_ulimit(tmp_path):
    command = tmp_path / "limited"
    command.write_text(f'#!/bin/sh\nulimit -v 4000000\nexec "{BINARY}" "$@"\n')
    command.chmod(0o755)
    fields = {"prompt": [5], "response_format": {"type": "json_object"}, "max_tokens": 1}
    with Server("-m", XING, command=command) as server, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: server.post("/completion", **fields), range(16)))
    assert [reply["content"][0] for reply in replies] == ["{"] * 16


def test_a_shortage_of_memory_for_compiling_is_a_503():
    fields = {"prompt": [5], "messages": user("Go."), "max_tokens": 1}
    with Server("-m", XING, "-c", "512") as server:
        server.post(CHAT, **fields)
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_AS)
        tight = status_of(server, "VmSize") + 12_000_000
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (tight, limits[1]))
        for path in (CHAT, "/completion"):
            assert "no thread" in server.post(path, 503, regex="a", **fields)["error"]["message"]
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, limits)
        server.post(CHAT, regex="a", **fields)


@pytest.mark.parametrize("is_call", [True, False])
@pytest.mark.parametrize(("most", "memory"), [(100_000, 15e6), (9000, 80e6)])
def test_a_long_string_goes_on_in_little_memory(tmp_path, is_call, most, memory):
    text = "some words, " * 1200
    schema = {"properties": {"k": {"type": "string", "maxLength": most}}, "required": ["k"]}
    forced = {"tools": [tool("t", schema)], "tool_choice": tool("t")}
    fields = (forced if is_call else {"json_schema": schema}) | GREEDY | NO_THINKING
    said = markup("t", k=text) if is_call else json.dumps({"k": text})
    with Actor(tmp_path, "-c", "16384") as server:
        server.will_say(said, cuts=[])
        room = server.count(said)
        server.post(CHAT, messages=user("Go."), max_tokens=20, **fields)
        before = status_of(server, "VmHWM")
        reply = server.post(CHAT, messages=user("Go."), max_tokens=room + 9, **fields)
        assert status_of(server, "VmHWM") - before < memory
    message = reply["choices"][0]["message"]
    arguments = message["tool_calls"][0]["function"]["arguments"] if is_call else message["content"]
    value = json.JSONDecoder().raw_decode(arguments, arguments.index('"some'))[0]
    # Near the limit, a token that is too long gives way to others.
    assert value.startswith(text[: most - 10]) and len(value) <= most
