"""Tool calls in chat, as the OpenAI SDK adds them up."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from harness import CHAT, FIXTURES, NO_THINKING, PARCEL, Actor, markup, tool, user

QUESTION = user("Ship to 10115 and 20095")
SHIP, TRACK = tool("ship", PARCEL), tool("track")
# Every value is bounded, so that even a random model comes to an end.
SMALL_PARCEL = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
        "kg": {"type": "integer", "minimum": 1, "maximum": 30},
    },
    "required": ["zip", "kg"],
    "additionalProperties": False,
}


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", ""), message.content, calls, choice.finish_reason


def ask(server, extra=NO_THINKING, **fields):
    """Returns reasoning, content, calls and finish reason, and checks that a stream agrees."""
    fields = {"model": "any", "messages": QUESTION, "tools": [SHIP], "extra_body": extra} | fields
    whole = summary(server.sdk.chat.completions.create(**fields).choices[0])
    with server.sdk.chat.completions.stream(**fields) as stream:
        list(stream)
        assert summary(stream.current_completion_snapshot.choices[0]) == whole
    return whole


def test_parallel_calls_add_up_however_the_steps_fall(actor):
    calls = [("ship", '{"zip":"10115"}'), ("ship", '{"zip":"20095"}')]
    for _ in actor.each_cutting("Sure." + markup("ship", zip=10115) + markup("ship", zip=20095)):
        assert ask(actor) == ("", "Sure.", calls, "tool_calls")
    assert ask(actor, parallel_tool_calls=False) == ("", "Sure.", calls[:1], "tool_calls")


def test_only_a_calls_first_delta_names_it_and_its_arguments_come_as_they_grow(actor):
    actor.will_say(markup("ship", zip=10115) + markup("ship", zip=20095))
    *chunks, _ = actor.events(CHAT, messages=QUESTION, tools=[SHIP], **NO_THINKING)
    deltas = [d for chunk in chunks for d in chunk["choices"][0]["delta"].get("tool_calls", [])]
    ids = set()
    for index in (0, 1):
        first, *rest = (delta for delta in deltas if delta["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", "ship")
        assert len(rest) > 5
        assert all(
            (list(d), list(d["function"])) == (["index", "function"], ["arguments"]) for d in rest
        )
        ids.add(first["id"])
    assert len(ids) == 2


@pytest.mark.parametrize("close", ["</think>", ""])
def test_a_call_can_start_in_the_step_that_ends_the_reasoning(actor, close):
    for _ in actor.each_cutting("Use the tool now." + close + markup("ship", zip=1)):
        assert ask(actor, None) == (
            "Use the tool now.",
            "",
            [("ship", '{"zip":"1"}')],
            "tool_calls",
        )


def test_a_call_that_the_limit_cuts_is_not_made_to_look_finished(actor):
    text = markup("ship", zip=1, note="a long note")
    limit = actor.count(text[: text.index(" note<")])
    for _ in actor.each_cutting(text):
        cut = [("ship", '{"zip":"1","note":"a long')]
        assert ask(actor, max_tokens=limit) == ("", "", cut, "length")


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (
            {"zip": "01067", "kg": 3, "tags": '["a"]', "note": "true"},
            {"zip": "01067", "kg": 3, "tags": ["a"], "note": "true"},
        ),
        ({"kg": "heavy"}, {"kg": "heavy"}),
        ({"note": "  if x:\n\t重\n"}, {"note": "  if x:\n\t重\n"}),
    ],
)
def test_types_come_from_the_schema(actor, written, read):
    for _ in actor.each_cutting(markup("ship", **written)):
        ((_, arguments),) = ask(actor)[2]
        assert json.loads(arguments) == read


@pytest.mark.parametrize("seed", range(3))
def test_a_forced_call_is_made_even_by_a_random_model(xing, seed):
    fields = {"tools": [tool("ship", SMALL_PARCEL), TRACK], "seed": seed, "max_tokens": 300}
    named = ask(xing, messages=user("Good morning"), tool_choice=TRACK, **fields)
    assert named == ("", "", [("track", "{}")], "tool_calls")
    thinking = {"reasoning_budget_tokens": 10}
    reasoning, content, ((_, arguments),), _ = ask(xing, thinking, tool_choice=SHIP, **fields)
    assert reasoning and not content
    jsonschema.validate(json.loads(arguments), SMALL_PARCEL)
    _, content, calls, finish = ask(
        xing, tool_choice="required", parallel_tool_calls=False, **fields
    )
    assert (content, finish) == ("", "tool_calls") and calls[0][0] in ("ship", "track")


def test_with_a_choice_of_none_nothing_is_called(actor):
    actor.will_say("No." + markup("ship", zip=1))
    assert ask(actor, tool_choice="none") == ("", "No.", [], "stop")


def test_a_strict_tool_is_held_to_its_schema(actor):
    class Ship(pydantic.BaseModel):
        kg: int

    tools = [openai.pydantic_function_tool(Ship)]
    fields = {"model": "any", "messages": QUESTION, "tools": tools, "extra_body": NO_THINKING}
    actor.will_say("Sure." + markup("Ship", kg=3))
    message = actor.sdk.chat.completions.parse(**fields).choices[0].message
    assert (message.content, message.tool_calls[0].function.parsed_arguments) == (
        "Sure.",
        Ship(kg=3),
    )
    actor.will_say(markup("Ship", kg="heavy"))
    (call,) = (
        actor.chat(QUESTION, NO_THINKING, tools=tools, max_tokens=80).choices[0].message.tool_calls
    )
    assert call.function.arguments.startswith('{"kg":') and "heavy" not in call.function.arguments


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_odd_but_legal_schemas_are_taken(actor, plain_actor, choice, strict):
    digits = {"type": "array", "items": {"type": "string", "pattern": "^\\d+$"}}
    schemas = {
        "a": None,
        "b": {"type": "object", "properties": {}},
        "c": {"type": "object", "properties": {"x": {"type": "string", "maxLength": 500_000}}},
        "d": {"type": "object", "properties": {"x": digits}},
    }
    tools = [tool(name, schema, strict=strict) for name, schema in schemas.items()]
    actor.will_say(markup("c", x="text") + markup("d", x='["12"]'))
    plain_actor.will_say(
        '<tool_call>{"name": "c", "arguments": {"x":"text"}}</tool_call>'
        '<tool_call>{"name": "d", "arguments": {"x":["12"]}}</tool_call>'
    )
    for server in (actor, plain_actor):
        calls = ask(server, tools=tools, tool_choice=choice, max_tokens=200)[2]
        assert calls == [("c", '{"x":"text"}'), ("d", '{"x":["12"]}')]


def test_a_template_without_tools_gets_them_as_text_and_its_json_calls_are_read(plain_actor):
    call = '<tool_call>\n{"name": "ship", "arguments": {"zip": "10115"}}\n</tool_call>'
    for _ in plain_actor.each_cutting("Sure.\n" + call):
        assert ask(plain_actor) == ("", "Sure.", [("ship", '{"zip":"10115"}')], "tool_calls")
    said = plain_actor.chat(QUESTION, tools=[SHIP]).choices[0].message.to_dict()
    history = [*QUESTION, said, {"role": "tool", "content": "sent"}]
    system, _, assistant, result, _ = plain_actor.render(messages=history, tools=[SHIP]).split(
        "[end]"
    )
    assert system.startswith("[system]") and json.dumps(SHIP["function"]) in system
    assert assistant == f"[assistant]Sure.\n{call}"
    assert result == "[user]The tool returned:\nsent"


def test_tools_are_printed_as_transformers_prints_them(tmp_path):
    (tmp_path / "template").write_text("{{ tools | tojson }}")
    tools = [tool("t", {"properties": {"z": {}, "a": {}}}, description="a<b & it's 重")]
    with Actor(tmp_path, "--chat-template-file", tmp_path / "template") as server:
        assert server.render(messages=QUESTION, tools=tools) == json.dumps(
            tools, ensure_ascii=False
        )


@pytest.mark.parametrize(
    "text",
    [
        'a.split("</think>")<think>b',
        'x("<tool_call>","</tool_call>")',
        "a</param_value>b",
        "<_user>Hi",
        f"Write {markup('ship', zip=1, kg=2)} to ship.",
    ],
)
def test_a_tag_in_an_argument_is_text(actor, text):
    actor.will_say(markup("ship", zip=text, kg=1))
    ((_, arguments),) = ask(actor)[2]
    assert json.loads(arguments) == {"zip": text, "kg": 1}


def test_one_strict_tool_leaves_the_text_and_the_other_tools_free_to_hold_tags(actor):
    text = "Split on `</think>`, not `</param_value>`."
    said = f"{text} Use `<tool_call>` and `</tool_call>`."
    actor.will_say(said + markup("ship", zip=text, kg=1) + markup("track"))
    tools = [SHIP, tool("track", strict=True)]
    calls = [("ship", json.dumps({"zip": text, "kg": 1}, separators=",:")), ("track", "{}")]
    assert ask(actor, tools=tools) == ("", said, calls, "tool_calls")


@pytest.mark.parametrize("strict, choice", [(True, "auto"), (False, "required")])
def test_under_a_grammar_a_free_string_can_hold_its_closing_tag(actor, strict, choice):
    text = "a</param_value>b </param_value>\nc"
    actor.will_say(markup("ship", zip=text, kg=1))
    ((_, arguments),) = ask(actor, tools=[tool("ship", PARCEL, strict=strict)], tool_choice=choice)[
        2
    ]
    assert json.loads(arguments) == {"zip": text, "kg": 1}

    actor.will_say(markup("patch", input="a</param_value>b"))
    any_text = {"type": "grammar", "syntax": "regex", "definition": ".*"}
    tools = [{"type": "custom", "name": "patch", "format": any_text}]
    reply = actor.post("/v1/responses", input="Hi", tools=tools, tool_choice=choice, **NO_THINKING)
    assert reply["output"][0]["input"] == "a</param_value>b"


def test_a_named_tool_is_called_once_but_an_allowed_one_as_often_as_the_model_likes(actor):
    actor.will_say(markup("ship", zip=1) * 2)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SHIP]}}
    assert [len(ask(actor, tool_choice=choice)[2]) for choice in [SHIP, allowed]] == [1, 2]


def test_a_closing_tag_with_nothing_after_it_ends_an_open_value(actor):
    actor.will_say(markup("ship", zip=1).replace("</param_value>", ""))
    assert ask(actor)[2:] == ([("ship", '{"zip":"1"}')], "tool_calls")


def test_a_stop_string_does_not_break_off_a_call(actor):
    actor.will_say(markup("ship", zip="1END2"))
    assert ask(actor, stop="END")[2:] == ([("ship", '{"zip":"1END2"}')], "tool_calls")


def test_a_call_that_the_model_breaks_off_is_not_to_be_run(actor):
    actor.will_say("<tool_call>ship<param_key>zip</param_key><param_value>1")
    assert ask(actor)[2:] == ([("ship", '{"zip":"1')], "stop")


@pytest.mark.parametrize("extra", [None, {"reasoning_budget_tokens": 99}])
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_that_the_reasoning_only_mentions_stays_reasoning(actor, extra, strict):
    for reasoning in ["I use the <tool_call> format now.", f"Maybe {markup('ship', zip=1)}"]:
        actor.will_say(f"{reasoning}</think>No.")
        tools = [tool("ship", PARCEL, strict=strict)]
        assert ask(actor, extra, tools=tools) == (reasoning, "No.", [], "stop")


def test_a_mention_of_a_call_does_not_lift_the_reasoning_budget(actor):
    actor.will_say("The <tool_call> tag" + " and more" * 30)
    reply = actor.chat(QUESTION, {"reasoning_budget_tokens": 12}, tools=[SHIP])
    assert reply.usage.completion_tokens_details.reasoning_tokens <= 13
    assert reply.choices[0].message.content.endswith("and more")


def test_a_hosted_tool_is_skipped_unless_it_is_forced(actor):
    actor.will_say("</think>Hello.")
    body = {"input": "Hi", "tools": [{"type": "web_search"}]}
    assert actor.sdk.responses.create(**body).output_text == "Hello."
    actor.post("/v1/responses", status=400, tool_choice="required", **body)
    tools = [{"type": "web_search_20250305", "name": "find"}]
    reply = actor.post("/v1/messages", messages=QUESTION, tools=tools)
    assert reply["content"] == [{"type": "text", "text": "Hello."}]


LLAMA_LIKE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ '\\n\\n' }}"
    "{% if not m.tool_calls %}{{ m.content }}"
    "{% elif m.tool_calls | length > 1 %}{{ raise_exception('one call only') }}"
    "{% else %}{% set f = m.tool_calls[0].function %}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% endif %}{% endfor %}"
    "[assistant]{{ '\\n' }}"
)


def test_llama_3s_calls_are_read_and_its_template_loses_nothing_of_them(tmp_path):
    written = [f'{{"name": "ship", "parameters": {{"zip": "{zip}"}}}}' for zip in "12"]
    calls = [("ship", f'{{"zip":"{zip}"}}') for zip in "12"]
    with Actor(tmp_path, "--chat-template", LLAMA_LIKE, model=FIXTURES / "llama-tiny") as llama:
        for strict, choice in [(False, "auto"), (True, "auto"), (True, "required")]:
            llama.will_say("; ".join(written).replace('"zip": ', '"zip":'))
            tools = [tool("ship", PARCEL, strict=strict)]
            assert ask(llama, tools=tools, tool_choice=choice)[1:] == ("", calls, "tool_calls")
        said = llama.chat(QUESTION, tools=[SHIP]).choices[0].message.to_dict()
        llama.will_say('Like {"name": "ship"}')
        assert ask(llama, tools=tools)[1:] == ('Like {"name": "ship"}', [], "stop")

        results = [{"role": "tool", "content": text} for text in ["sent", "lost"]]
        prompt = llama.render(messages=[*QUESTION, said | {"content": "Sure."}, *results])
        parts = ["Sure.", written[0], "sent", written[1], "lost"]
        assert re.split(r"\[\w+\]\n+", prompt)[2:-1] == parts


def test_a_model_whose_format_is_not_read_is_taught_one_that_is(tmp_path):
    template = (
        "{% if tools %}Call with @name: {{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}@{{ c.function | tojson }}{% endfor %}"
        "{% endfor %}{{ '\\n' }}"
    )
    call = '<tool_call>\n{"name": "ship", "arguments": {"zip": "1"}}\n</tool_call>'
    with Actor(tmp_path, "--chat-template", template, model=FIXTURES / "llama-tiny") as server:
        prompt = server.render(messages=QUESTION, tools=[SHIP])
        assert "<tool_call>" in prompt and '"ship"' in prompt and "@name" not in prompt
        server.will_say(call)
        assert ask(server)[2] == [("ship", '{"zip":"1"}')]
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    with Actor(tmp_path, "--chat-template", template) as server:
        prompt = server.render(messages=QUESTION, tools=[SHIP])
        assert "<tool_call>" in prompt and prompt.count('"ship"') == 1
