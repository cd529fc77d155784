"""`/v1/messages`, as the Anthropic SDK and Claude Code use it."""

import json
from itertools import groupby

import anthropic
import pytest
from harness import PARCEL, XING, Server, markup, user

MESSAGES = "/v1/messages"
SHIP = {"name": "ship", "description": "Sends a parcel", "input_schema": PARCEL}


def ask(server, **fields):
    """Returns the message, after checking that a stream gives the same one."""
    fields = {"model": "claude-x", "messages": user("hi"), "max_tokens": 500} | fields
    whole = server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert blocks(streamed) == blocks(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def blocks(message):
    field = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, field[block.type])) for block in message.content]


def count(server, **fields):
    return server.anthropic.messages.count_tokens(model="any", **fields).input_tokens


def test_claude_codes_first_request(actor):
    script = [{"cue": "Be brief.<_user>hi<_system>Today is Friday.", "say": "Hm.</think>Hello."}]
    actor.script.write_text(json.dumps(script))
    assert actor.request("HEAD", "/").status == 200
    events = actor.events(
        MESSAGES + "?beta=true",
        model="claude-x",
        max_tokens=32000,
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": []},
        metadata={"user_id": "u"},
        system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        messages=[*user("hi"), {"role": "system", "content": "Today is Friday."}],
    )
    kinds = [(e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in events]
    assert [kind for kind, _ in groupby(kinds)] == [
        ("message_start", None),
        ("content_block_start", 0),
        ("thinking_delta", 0),
        ("signature_delta", 0),
        ("content_block_stop", 0),
        ("content_block_start", 1),
        ("text_delta", 1),
        ("content_block_stop", 1),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert "".join(e.get("delta", {}).get("text", "") for e in events) == "Hello."
    assert events[0]["message"]["usage"]["input_tokens"] > 0


def test_a_tool_round_trip_runs_the_prompt_that_chat_would(actor):
    fields = {"tools": [SHIP, {"type": "web_search_20250305", "name": "web_search"}]}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 100}
    for _ in actor.each_cutting("Hm.</think>Sure." + markup("ship", zip="01067", kg=3)):
        said = ask(actor, **fields)
        call = ("tool_use", {"zip": "01067", "kg": 3})
        assert blocks(said) == [("thinking", "Hm."), ("text", "Sure."), call]
        assert said.stop_reason == "tool_use"
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    result = {"type": "tool_result", "tool_use_id": said.content[2].id}
    result["content"] = [{"type": "text", "text": "sent"}, image]
    turns = [
        {"role": "assistant", "content": said.content},
        *user([{"type": "text", "text": "Go on"}, result]),
    ]
    cue = (
        f"</think>Sure.{markup('ship', zip='01067', kg=3)}<_end>\n<_observation><tool_response>"
        "sent\n[image left out: this model reads only text]</tool_response><_user>Go on<_bot>"
    )
    actor.script.write_text(json.dumps([{"cue": cue, "say": "</think>Done."}]))
    done = ask(actor, messages=user("hi") + turns, **fields)
    assert (blocks(done), done.stop_reason) == ([("text", "Done.")], "end_turn")
    total = done.usage.input_tokens + done.usage.cache_read_input_tokens
    assert total == count(actor, messages=user("hi") + turns, **fields)


def test_each_stop_reason_is_told_apart(actor):
    actor.will_say("red green blue")
    stopped = ask(actor, stop_sequences=["en bl"])
    assert (blocks(stopped), stopped.stop_reason) == ([("text", "red gre")], "stop_sequence")
    assert stopped.stop_sequence == "en bl"
    probe = ask(actor, max_tokens=1)
    assert (probe.stop_reason, probe.usage.output_tokens) == ("max_tokens", 1)

    text = markup("ship", note="a long note")
    actor.will_say(text)
    limit = actor.count(text[: text.index(" note<")])
    events = actor.events(MESSAGES, messages=user("hi"), tools=[SHIP], max_tokens=limit)
    assert "".join(e.get("delta", {}).get("partial_json", "") for e in events) == '{"note":"a long'
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("choice", [{"type": "tool", "name": "wait"}, {"type": "any"}])
def test_a_call_can_be_forced(xing, choice):
    tools = [{"name": "wait", "input_schema": {"type": "object", "properties": {}}}]
    said = ask(
        xing,
        tools=tools,
        tool_choice=choice | {"disable_parallel_tool_use": True},
        extra_body={"seed": 1},
    )
    assert (blocks(said), said.stop_reason) == ([("tool_use", {})], "tool_use")


def test_the_changing_billing_line_does_not_spoil_the_prefix(xing):
    def usage(check):
        line = f"x-anthropic-billing-header: cc_version=9.9.9; cch={check};"
        system = [{"type": "text", "text": text} for text in [line, "You bill nobody. " * 120]]
        events = xing.events(MESSAGES, system=system, messages=user("hi"), max_tokens=1)
        assert events[0]["message"]["usage"]["input_tokens"] == events[-2]["usage"]["input_tokens"]
        return events[-2]["usage"]

    first, second = usage(11111), usage(22222)
    assert first["input_tokens"] > 1000 and second["input_tokens"] <= 16
    assert second["input_tokens"] + second["cache_read_input_tokens"] == first["input_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_worded_so_that_claude_code_compacts(xing, stream):
    messages = user("word " * 30_000)
    with pytest.raises(anthropic.BadRequestError) as caught:
        xing.anthropic.messages.create(model="any", messages=messages, max_tokens=9, stream=stream)
    message = f"prompt is too long: {count(xing, messages=messages)} tokens > 8192 maximum"
    error = {"type": "invalid_request_error", "message": message}
    assert caught.value.body == {"type": "error", "error": error}


def test_errors_of_every_layer_have_this_protocols_form():
    with Server("-m", XING, "--api-key", "key") as server:
        for key, body, kind, cause in [
            ("wrong", {}, "authentication_error", "key"),
            ("key", b"{", "invalid_request_error", "JSON"),
            ("key", {"messages": user([{"type": "image"}])}, "invalid_request_error", "only text"),
        ]:
            reply = json.load(server.request("POST", MESSAGES, body, {"x-api-key": key}))
            assert (reply["type"], reply["error"]["type"]) == ("error", kind)
            assert cause in reply["error"]["message"]
