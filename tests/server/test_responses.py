"""`/v1/responses`, as the OpenAI SDK and Codex use it."""

import json
from itertools import groupby

import openai
import pytest
from harness import NO_THINKING, PARCEL, markup, user
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSES = "/v1/responses"
SHIP = {"type": "function", "name": "ship", "parameters": PARCEL, "strict": False}
CODEX_TOOLS = [
    {"type": "web_search"},
    {"type": "custom", "name": "apply_patch"},
    {"type": "namespace", "name": "mcp__post", "description": "", "tools": [SHIP]},
]
PATCH = '*** Begin Patch\n+  "重"\\n\n*** End Patch\n'
EVENT = TypeAdapter(ResponseStreamEvent)


def without_ids(items):
    return [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in items]


def ask(server, **body):
    """Returns the response, after checking it against the SDK's types and the streamed events."""
    whole, events = server.post(RESPONSES, **body), server.events(RESPONSES, **body)
    Response.model_validate(whole)
    assert [EVENT.validate_python(e).sequence_number for e in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{whole['status']}"
    items = [e["item"] for e in events if e["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    assert without_ids(items) == without_ids(whole["output"])
    for item in items:
        text = (
            item["content"][0]["text"]
            if "content" in item
            else item.get("input", item.get("arguments"))
        )
        assert "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == text
    return whole


def test_the_sdks_stream_helper_follows_the_events(actor):
    actor.will_say("Hm.</think>Sure." + markup("ship", zip=1))
    with actor.sdk.responses.stream(model="any", input="hi", tools=[SHIP]) as stream:
        kinds = [kind.removeprefix("response.") for kind, _ in groupby(e.type for e in stream)]
        response = stream.get_final_response()

    def item(text, *part):
        return [
            "output_item.added",
            *part[:1],
            f"{text}.delta",
            f"{text}.done",
            *part[1:],
            "output_item.done",
        ]

    part = ["content_part.added", "content_part.done"]
    items = (
        item("reasoning_text", *part) + item("output_text", *part) + item("function_call_arguments")
    )
    assert kinds == ["created", "in_progress", *items, "completed"]
    assert (response.output[0].content[0].text, response.output_text) == ("Hm.", "Sure.")
    assert (response.output[2].name, response.output[2].arguments) == ("ship", '{"zip":"1"}')
    usage = response.usage
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert usage.output_tokens_details.reasoning_tokens == actor.count("Hm.</think>")
    counted = actor.sdk.responses.input_tokens.count(input="hi", tools=[SHIP])
    assert counted.input_tokens == usage.input_tokens


def as_json(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(("server", "write"), [("actor", markup), ("plain_actor", as_json)])
def test_codexs_tools_and_roles_go_there_and_back(request, server, write):
    server = request.getfixturevalue(server)
    history = [
        {"role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in [("developer", "One."), ("user", "Two."), ("developer", "Three.")]
    ]
    body = {"instructions": "Be brief.", "tools": CODEX_TOOLS, "store": False, **NO_THINKING}
    calls = [write("mcp__post__ship", zip="1"), write("apply_patch", input=PATCH)]
    server.will_say("".join(calls))
    ship, patch = ask(server, input=history, **body)["output"]
    assert (ship["type"], ship["namespace"], ship["name"]) == ("function_call", "mcp__post", "ship")
    assert (patch["type"], patch["name"], patch["input"]) == (
        "custom_tool_call",
        "apply_patch",
        PATCH,
    )

    history += [
        {"type": "reasoning", "summary": [], "content": None},
        ship,
        patch,
        {"type": "novel"},
    ]
    for call in (ship, patch):
        history.append(
            {"type": call["type"] + "_output", "call_id": call["call_id"], "output": "ok"}
        )
    for cue in ["Be brief.", "One.", "Three.", *calls]:
        server.script.write_text(json.dumps([{"cue": cue, "say": "Done."}]))
        assert server.sdk.responses.create(input=history, extra_body=body).output_text == "Done."


def test_a_call_that_the_limit_cuts_makes_the_response_incomplete(actor):
    text = markup("ship", note="a long note")
    actor.will_say(text)
    limit = actor.count(text[: text.index(" note<")])
    response = ask(
        actor, input="hi", tools=[SHIP], max_output_tokens=limit, reasoning={"effort": "none"}
    )
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    (call,) = response["output"]
    assert (call["status"], call["arguments"]) == ("incomplete", '{"note":"a long')


def test_overflow_in_a_stream_is_an_event_that_codex_knows(xing):
    messages = user("word " * 30_000)
    last = xing.events(RESPONSES, input=messages)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192 tokens"):
        xing.sdk.responses.create(input=messages)
    assert ask(xing, input="hi", max_output_tokens=3, seed=1)["usage"]["output_tokens"] == 3
