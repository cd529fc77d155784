"""Structured output and limits on thinking, mostly with the random model."""

import json
import re

import jsonschema
import pydantic
import pytest
from harness import CHAT, NO_THINKING, Actor, user

QUESTION = user("Is it raining?")
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
AS_VERDICT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}


def test_a_schema_binds_the_answer_and_leaves_the_reasoning_free(actor):
    for _ in actor.each_cutting('Free {text\n</think>\n\n{"ok": true}'):
        message = actor.chat(QUESTION, response_format=AS_VERDICT).choices[0].message
        assert (message.reasoning_content, message.content) == ("Free {text", '{"ok": true}')


@pytest.mark.parametrize("extra", [NO_THINKING, {"reasoning_budget_tokens": 12}])
def test_every_choice_fits_the_schema(xing, extra):
    for choice in xing.chat(QUESTION, extra, response_format=AS_VERDICT, n=8, seed=1).choices:
        jsonschema.validate(json.loads(choice.message.content), VERDICT)
        assert hasattr(choice.message, "reasoning_content") == (extra != NO_THINKING)
        assert choice.finish_reason == "stop"


def test_the_sdks_parse_nested_models(xing):
    class Reading(pydantic.BaseModel):
        degrees: int = pydantic.Field(ge=-50, le=50)

    class Report(pydantic.BaseModel):
        readings: list[Reading] = pydantic.Field(min_length=1, max_length=3)
        sky: str | None = pydantic.Field(max_length=5)

    common = {"model": "any", "extra_body": NO_THINKING | {"seed": 2}}
    chat = xing.sdk.chat.completions.parse(messages=QUESTION, response_format=Report, **common)
    report = chat.choices[0].message.parsed
    assert isinstance(report, Report)
    assert (
        xing.sdk.responses.parse(input=QUESTION, text_format=Report, **common).output_parsed
        == report
    )
    config = {"format": {"type": "json_schema", "schema": Report.model_json_schema()}}
    message = xing.anthropic.messages.create(
        messages=QUESTION, output_config=config, max_tokens=500, **common
    )
    assert Report.model_validate_json(message.content[0].text)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"json_schema": {"enum": [None]}}, "null"),
        ({"regex": r"[a-f]{3}-\d\d"}, r"[a-f]{3}-\d\d"),
        ({"grammar": 'root ::= ("yes" | "no") "!"{2}'}, "(yes|no)!!"),
        ({"grammar": 'start: "<" /[0-9]/ ">"'}, r"<\d>"),
        ({"structured_outputs": {"choice": ["雨", "sun"]}}, "雨|sun"),
    ],
)
def test_each_way_of_asking_works_on_each_route(xing, fields, pattern):
    fields = fields | {"seed": 1, "max_tokens": 30}
    texts = [
        xing.chat(QUESTION, fields | NO_THINKING).choices[0].message.content,
        xing.complete("It is", fields).choices[0].text,
        xing.post("/completion", prompt="It is", **fields)["content"],
    ]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_schema_that_cannot_be_compiled_says_why(xing):
    schema = {"type": "array", "uniqueItems": True}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    error = xing.post(CHAT, 400, messages=QUESTION, response_format=wanted, stream=True)["error"]
    assert "uniqueItems" in error["message"]


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"reasoning_budget_tokens": 20, "max_tokens": 30}, 20),
        ({"thinking_budget_tokens": 0, "max_tokens": 30}, 0),
        ({"reasoning_effort": "minimal", "max_tokens": 1000}, 256),
        ({"reasoning_effort": "high", "max_tokens": 100}, 75),
        ({"reasoning_budget_tokens": 5000, "max_tokens": 100}, 75),
    ],
)
def test_a_budget_closes_the_reasoning_so_that_an_answer_follows(xing, fields, budget):
    # The bias keeps the model from closing the reasoning by itself.
    reply = xing.chat(QUESTION, fields, seed=1, logit_bias={"10": -100, "2": -100})
    assert reply.usage.completion_tokens_details.reasoning_tokens == budget + 1
    assert reply.choices[0].message.content


def test_a_request_overrides_the_servers_budget(tmp_path):
    with Actor(tmp_path, "--reasoning-budget", "4", "--reasoning-format", "vllm") as server:
        server.will_say("1234567890</think>ok")
        assert server.chat(QUESTION).choices[0].message.reasoning == "123"  # and a newline
        free = server.chat(QUESTION, {"reasoning_budget_tokens": -1}).choices[0].message
        assert (free.reasoning, free.content) == ("1234567890", "ok")


@pytest.mark.parametrize("extra", [NO_THINKING, {"reasoning_budget_tokens": 4}])
def test_an_answer_keeps_the_leading_space_that_its_grammar_asks_for(xing, extra):
    choices = xing.chat(QUESTION, extra | {"regex": "  [ab]"}, n=4, seed=1).choices
    assert {choice.message.content for choice in choices} <= {"  a", "  b"}


@pytest.mark.parametrize("strict", [{}, {"strict": False}])
def test_a_schema_that_is_not_strict_is_followed_as_far_as_it_can_be(actor, strict):
    actor.will_say("</think>[]")
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}} | strict
    reply = actor.chat(QUESTION, response_format={"type": "json_schema", "json_schema": schema})
    assert reply.choices[0].message.content == "[]"


def test_final_reasoning_is_answered_when_thinking_is_off(xing):
    messages = [*QUESTION, {"role": "assistant", "reasoning_content": "hm"}]
    assert xing.render(messages=messages, **NO_THINKING).endswith("<_bot></think>")
