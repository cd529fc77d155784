#!/usr/bin/env python3
"""Tries a trained model as its users would: thinking, tool calls on each protocol, and JSON.

    trials.py target/release/xingserve SmolLM3-3B-Q4_K_M.gguf

It needs a model that was trained to think and to call tools. Answers are greedy. Each trial prints
its verdict, and the exit status is 1 if any has failed.

With `--pi PROGRAM`, the coding agent pi (`npm install @mariozechner/pi-coding-agent`) also has to
mend a file in a temporary folder. It runs offline, and can only read and write that one file.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from race import Server, serve

Json = dict[str, Any]
Calls = list[tuple[str, Json]]

NAME, DESCRIPTION = "get_weather", "Gives the current weather in one city."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SUM = "What is 17 + 25? Be brief."
# An extension for pi, whose tools would otherwise follow any path that the model makes up.
GUARD = """export default (pi) => pi.on("tool_call", ({ input }) =>
  ["add.py", "./add.py", `${process.cwd()}/add.py`].includes(input.path)
    ? undefined : { block: true, reason: "The path is add.py" });"""


def asking(question: str) -> list[Json]:
    return [{"role": "user", "content": question}]


def events(server: Server, route: str, body: Json) -> Iterator[Json]:
    for line in server.post(route, body | {"temperature": 0, "stream": True}):
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def whole(server: Server, route: str, body: Json) -> Json:
    reply: Json = json.load(server.post(route, body | {"temperature": 0}))
    return reply


def message(server: Server, messages: list[Json], options: Json) -> Json:
    body = {"messages": messages, "max_tokens": 600} | options
    answer: Json = whole(server, "/v1/chat/completions", body)["choices"][0]["message"]
    return answer


def joined(pieces: list[tuple[int, str, str]]) -> Calls:
    """Each piece is a call's index, and more of its name and of its arguments."""
    calls: dict[int, tuple[str, str]] = {}
    for index, name, arguments in pieces:
        before = calls.get(index, ("", ""))
        calls[index] = (before[0] + name, before[1] + arguments)
    return [(name, json.loads(arguments)) for name, arguments in calls.values()]


def chat_calls(server: Server, question: str, is_streamed: bool) -> Calls:
    options = {"tools": [{"type": "function", "function": FUNCTION}]} | NO_THINKING
    if is_streamed:
        body = {"messages": asking(question), "max_tokens": 200} | options
        chunks = events(server, "/v1/chat/completions", body)
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    else:
        deltas = [message(server, asking(question), options)]
    calls = [call for delta in deltas for call in delta.get("tool_calls") or []]
    functions = [(call.get("index", place), call["function"]) for place, call in enumerate(calls)]
    return joined([(i, f.get("name", ""), f.get("arguments", "")) for i, f in functions])


def responses_calls(server: Server, question: str, is_streamed: bool) -> Calls:
    body = {"input": question, "tools": [{"type": "function"} | FUNCTION], "max_output_tokens": 200}
    body["reasoning"] = {"effort": "none"}
    if is_streamed:
        items = [
            e["item"] for e in events(server, "/v1/responses", body) if "item.done" in e["type"]
        ]
    else:
        items = whole(server, "/v1/responses", body)["output"]
    return [(i["name"], json.loads(i["arguments"])) for i in items if i["type"] == "function_call"]


def messages_calls(server: Server, question: str, is_streamed: bool) -> Calls:
    tool = {"name": NAME, "description": DESCRIPTION, "input_schema": PARAMETERS}
    body = {"messages": asking(question), "tools": [tool], "max_tokens": 200}
    body["thinking"] = {"type": "disabled"}
    if not is_streamed:
        blocks = whole(server, "/v1/messages", body)["content"]
        return [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    pieces = []
    for event in events(server, "/v1/messages", body):
        name = event.get("content_block", {}).get("name", "")
        arguments = event.get("delta", {}).get("partial_json", "")
        if name or arguments:
            pieces.append((event["index"], name, arguments))
    return joined(pieces)


def calls_a_tool(
    protocol: Callable[[Server, str, bool], Calls],
    cities: list[str],
    is_streamed: bool,
    server: Server,
) -> None:
    calls = protocol(server, f"What is the weather in {' and in '.join(cities)}?", is_streamed)
    assert calls == [(NAME, {"city": city}) for city in cities], calls


def thinks(server: Server) -> None:
    answer = message(server, asking(SUM), {})
    assert answer["reasoning_content"] and "42" in answer["content"], answer
    assert "think>" not in answer["reasoning_content"] + answer["content"], answer


def does_not_think(server: Server) -> None:
    answer = message(server, asking(SUM), NO_THINKING)
    assert not answer.get("reasoning_content") and "42" in answer["content"], answer


def keeps_to_a_budget(server: Server) -> None:
    answer = message(server, asking(SUM), {"reasoning_budget_tokens": 16})
    assert 0 < len(answer["reasoning_content"].split()) <= 16 and "42" in answer["content"], answer


def uses_a_result(server: Server) -> None:
    options = {"tools": [{"type": "function", "function": FUNCTION}]} | NO_THINKING
    messages = asking("What is the weather in Oslo?")
    messages.append(message(server, messages, options))
    result = {"role": "tool", "tool_call_id": messages[1]["tool_calls"][0]["id"]}
    answer = message(server, [*messages, result | {"content": "Sleet, 3 degrees"}], options)
    assert "sleet" in (answer["content"] or "").lower() and not answer.get("tool_calls"), answer


def follows_a_schema(server: Server) -> None:
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    options = {"response_format": wanted, "reasoning_budget_tokens": 16}
    answer = message(server, asking("Ada is 36. Give her name and age as JSON."), options)
    assert json.loads(answer["content"]) == {"name": "Ada", "age": 36}, answer


def mends_a_file(pi: str, server: Server) -> None:
    provider = {"baseUrl": server.url + "/v1", "api": "openai-completions", "apiKey": "none"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        providers = {"xingserve": provider | {"models": [{"id": "any"}]}}
        (folder / "models.json").write_text(json.dumps({"providers": providers}))
        (folder / "add.py").write_text("def add(a, b):\n    return a - b\n")
        (folder / "guard.js").write_text(GUARD)
        # Asked for both at once, a small model writes before it has read.
        prompts = ["Read ./add.py.", "It subtracts. Write ./add.py again, so that it adds."]
        flags = ["--model", "xingserve/any", "--tools", "read,write", "--no-session"]
        flags += ["--append-system-prompt", "/no_think", "--extension", f"{name}/guard.js"]
        flags += ["--print", *prompts]
        settings = {"PI_CODING_AGENT_DIR": name, "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
        env = {"PATH": os.environ["PATH"], "HOME": name} | settings
        said = subprocess.check_output(
            [pi, *flags], cwd=folder, env=env, stdin=subprocess.DEVNULL, timeout=900
        )
        assert "return a + b" in (folder / "add.py").read_text(), said


def trials(pi: str | None) -> Iterator[tuple[str, Callable[[Server], None]]]:
    if pi:
        yield "mends_a_file", partial(mends_a_file, pi)
    for trial in [thinks, does_not_think, keeps_to_a_budget, follows_a_schema, uses_a_result]:
        yield trial.__name__, trial
    for protocol in [chat_calls, responses_calls, messages_calls]:
        for cities in [["Oslo"], ["Oslo", "Lima"]]:
            for is_streamed in [False, True]:
                name = f"{protocol.__name__}, {len(cities)}{', streamed' if is_streamed else ''}"
                yield name, partial(calls_a_tool, protocol, cities, is_streamed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server")
    parser.add_argument("model")
    parser.add_argument("--pi", help="the path of the coding agent")
    args, failures = parser.parse_args(), 0
    with serve(args.server, args.model, ["-c", "8192", "--temp", "0", "-n", "400"]) as server:
        for name, trial in trials(args.pi):
            try:
                trial(server)
                print(f"passed  {name}", flush=True)
            except (
                AssertionError,
                LookupError,
                OSError,
                ValueError,
                subprocess.SubprocessError,
            ) as error:
                failures += 1
                print(f"FAILED  {name}: {error!r}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
