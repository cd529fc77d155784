"""What a random model says under a schema or a grammar, judged by other libraries."""

import datetime
import decimal
import enum
import ipaddress
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from harness import CHAT, NO_THINKING, XING, Server, markup, tool, user
from pydantic import BaseModel, Field

QUESTION = user("Ship it.")
RESPONSES = "/v1/responses"


class Colour(enum.StrEnum):
    RED = "red"
    ONE = "1"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour = Field(description="Its coat.")


class Pets(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    counts: dict[Colour, bool]


class Times(BaseModel):
    day: datetime.date
    moment: pydantic.AwareDatetime | None
    span: datetime.timedelta


class Names(BaseModel):
    id: uuid.UUID
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    secret: pydantic.SecretStr = Field(max_length=4)


Short = Annotated[str, Field(max_length=3)]


class Unions(BaseModel):
    one: Short | list[Short]
    two: Annotated[int, Field(ge=0, lt=10)] | Annotated[str, Field(pattern=r"^\d{1,3}$")]
    three: tuple[bool, Literal[1, "1"]]


class Tree(BaseModel):
    share: float = Field(gt=0, lt=0.5)
    child: "Tree | None" = None


def only(schema):
    return {"type": "object", "properties": {"k": schema}, "required": ["k"]}


MODELS = [Pets, Times, Names, Unions, Tree]
SCHEMAS = [model.model_json_schema() for model in MODELS] + [
    only({"type": ["string", "array"], "maxLength": 3, "items": {"enum": ["a"]}}),
    only({"allOf": [{"enum": ["a", "b"]}, {"enum": ["a", "c"]}]}),
    only({"enum": ["a", "b"], "not": {"const": "b"}}),
    only({"type": "number", "multipleOf": 3e-10, "minimum": 80, "maximum": 100}),
    {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "minProperties": 1, "maxProperties": 1},
]


def validate(text, schema):
    """Numbers are read as decimals, since float rounding would fail `multipleOf`."""
    value, schema = (json.loads(t, parse_float=decimal.Decimal) for t in (text, json.dumps(schema)))
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def eager_to_end(server):
    """A bias without which a random model would hardly ever end a string."""
    vocabulary = range(768)
    pieces = [server.post("/detokenize", tokens=[token])["content"] for token in vocabulary]
    ends = ['"', "]", "}", ","]
    return {str(token): 12 for token in vocabulary if pieces[token] in ends}


@pytest.fixture(scope="module")
def json_caller(tmp_path_factory):
    """A server whose template has no tools, so that its model is prompted to call in JSON."""
    template = tmp_path_factory.mktemp("json") / "template"
    template.write_text("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[bot]")
    with Server("-m", XING, "--chat-template-file", template, "-c", "16384") as server:
        yield server


@pytest.fixture(scope="module")
def sampling(xing):
    return {
        "logit_bias": eager_to_end(xing),
        "temperature": 2,
        "n": 3,
        "seed": 1,
        "max_tokens": 300,
    }


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_strict_calls_and_answers_fit_their_schema(xing, json_caller, sampling, schema):
    forced = {"tools": [tool("t", schema, strict=True)], "tool_choice": tool("t")}
    wanted = {"type": "json_schema", "json_schema": {"name": "t", "schema": schema, "strict": True}}
    for server, fields in [
        (xing, forced),
        (json_caller, forced),
        (xing, {"response_format": wanted}),
    ]:
        choices = server.chat(QUESTION, NO_THINKING, **fields, **sampling).choices
        messages = [choice.message for choice in choices if choice.finish_reason != "length"]
        assert messages
        for message in messages:
            calls = message.tool_calls
            validate(calls[0].function.arguments if calls else message.content, schema)


def test_the_sdks_strict_form_of_each_model_compiles(xing):
    tools = [openai.pydantic_function_tool(model) for model in MODELS]
    xing.chat(QUESTION, NO_THINKING, tools=tools, max_tokens=1)


def test_a_strict_tool_that_cannot_be_followed_is_named(xing):
    odd = tool("odd", only({"type": "array", "uniqueItems": True}), strict=True)
    error = xing.post(CHAT, 400, messages=QUESTION, tools=[odd])["error"]
    assert error["param"] == "tools" and "tool odd: uniqueItems" in error["message"]


def test_one_odd_pattern_does_not_free_the_other_tools(actor):
    tools = [
        tool("level", {"properties": {"level": {"const": 7}}, "required": ["level"]}),
        tool("odd", only({"type": "string", "pattern": r"^([a-z])\1$"})),
    ]
    actor.will_say(markup("level", level=8))
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = actor.chat(QUESTION, NO_THINKING, **fields).choices[0].message.tool_calls
    assert call.function.arguments == '{"level":7}'


def custom(syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "pin", "format": grammar}


@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [
        ("regex", "^[0-9]{4}$", "[0-9]{4}"),
        ("lark", 'start: "\\"" LF | "(" start ")"\n%import common.LF', r'\(*"\n\)*'),
    ],
)
def test_a_custom_tools_input_follows_its_grammar(xing, json_caller, syntax, definition, pattern):
    fields = {
        "tools": [custom(syntax, definition)],
        "tool_choice": {"type": "custom", "name": "pin"},
    }
    for server in (xing, json_caller):
        reply = server.post(RESPONSES, input="Pin it.", seed=1, **fields, **NO_THINKING)
        assert re.fullmatch(pattern, reply["output"][-1]["input"])


def test_a_custom_tools_grammar_holds_where_the_call_is_not_forced(actor):
    actor.will_say("Sure." + markup("pin", input="12ab"))
    tools = [custom("regex", "^[0-9]{4}$")]
    output = actor.post(
        RESPONSES, input="Pin it.", tools=tools, max_output_tokens=60, **NO_THINKING
    )
    assert re.fullmatch("12[0-9]{2}", output["output"][1]["input"])


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", "(?=a)"), ("lark", "a b"), ("peg", "")]
)
def test_a_custom_tools_grammar_that_cannot_be_followed_is_refused(xing, syntax, definition):
    error = xing.post(RESPONSES, 400, input="Pin it.", tools=[custom(syntax, definition)])["error"]
    assert error["param"].startswith("tools")


def test_gbnf_gives_letters_back_to_a_recursive_rule(actor):
    actor.will_say("aa")
    grammar = 'root ::= "a"+ item\nitem ::= "a" | "(" item ")"'
    choice = actor.chat(QUESTION, NO_THINKING | {"grammar": grammar}, max_tokens=9).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("aa", "stop")
