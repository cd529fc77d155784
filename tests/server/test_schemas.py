"""Schemas in the shapes that zod, pydantic and MCP servers write, sent in every way."""

import json

import pytest
from harness import CHAT, NO_THINKING, markup, tool, user

SAFE = 2**53 - 1
EMAIL = r"^(?:[\w'+\-]+\.)*[\w'+\-]*[\w+-]@(?:[A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
UUID = "[0-9a-f]{8}-[0-9a-f]{4}-[1-8][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
AN_ID = "123e4567-e89b-42d3-a456-426614174000"
INTEGER = {"type": "integer"}


def string(pattern=None, **more):
    return {"type": "string"} | ({"pattern": pattern} if pattern else {}) | more


def record(keys, **more):
    return {"type": "object", "propertyNames": keys} | (more or {"additionalProperties": INTEGER})


# Each name says whose output the schema imitates. The first value fits, and the second does not.
ENFORCED = {
    "zod 4 email().max()": (
        string(EMAIL, format="email", maxLength=254),
        "a.b@c.org",
        "a..b@c.org",
    ),
    "zod 3 email(), as a pattern": (string(r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+$"), "a.b@c", "a..b@c"),
    "zod 4 iso.duration()": (
        string(r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$", format="duration"),
        "P1DT2H",
        "P1DT",
    ),
    "zod 4 hostname()": (
        string(r"^(?=.{1,9}\.?$)[a-z]+(?:\.[a-z]+)*\.?$"),
        "a.org",
        "abcdefgh.org",
    ),
    "zod 4 emoji()": (
        string(r"^(?=[\s\S]*\p{Extended_Pictographic})[\p{Emoji}]+$", format="emoji"),
        "1😀",
        "12",
    ),
    "zod 4 startsWith()": (string(r"^a\/b.*", format="starts_with"), "a/bc", "ab"),
    "zod regex(), a password": (string(r"^(?=.*[A-Z])(?=.*\d).{8,}$"), "abcdeF1h", "abcdefg1"),
    "zod regex(), look-ahead": (string("^(?!x)[a-z]{2}$"), "ax", "xa"),
    "zod regex(), look-behind": (string(r"^[a-z.]+(?<!\.git)$"), "a.gi", "a.git"),
    "zod regex(), a word": (string(r"\bcat\b"), "a cat.", "cats"),
    "zod regex(), a bracket": (string(r"^[a-z[\]]{2}$"), "a[", "a1"),
    "zod regex(), NUL": (string(r"^[^\0]{2}$"), "a0", "abc"),
    "zod regex(), odd classes": (string(r"^{[^][\w-.]\uD83D\uDE00}$"), "{ -😀}", "{ /😀}"),
    "zod 4 int().multipleOf()": (
        INTEGER | {"minimum": -SAFE, "maximum": SAFE, "multipleOf": 60000},
        180000,
        180001,
    ),
    "zod 4 record(string())": (record(string()), {"a": 1}, {"a": "b"}),
    "zod 4 record(uuid())": (record(string(f"^{UUID}$", format="uuid")), {AN_ID: 1}, {"a": 1}),
    "zod 4 record(union())": (
        record({"anyOf": [string(const="a"), string("^x")]}),
        {"a": 1, "xy": 2},
        {"b": 1},
    ),
    "zod 4 null(), for OpenAPI": (string(nullable=True, enum=[None]), None, "a"),
    "zod 3 tuple()": ({"type": "array", "items": [string(), INTEGER]}, ["a", 1], [1, 1]),
    "zod 3 optional()": ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
    "pydantic Decimal": (
        string(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)"),
        "-12.50",
        "+.",
    ),
    "pydantic Path": (string(format="path"), "a b", None),
    "pydantic bytes": (string(format="binary", maxLength=2), "ab", "abc"),
    "pydantic re.compile()": (string(r"(?i)\A(?P<tag>x)\d\Z"), "X1", "x12"),
    "pydantic dict[constr(), int]": (
        record({"maxLength": 3}, patternProperties={"^a": INTEGER}),
        {"abc": 1},
        {"abcd": 1},
    ),
    "pydantic conint()": (
        INTEGER | {"multipleOf": 500_000_000, "minimum": 1, "maximum": 45_000_000_000},
        44_500_000_000,
        44_500_000_001,
    ),
    "OpenAI's optional enum": ({"type": ["string", "null"], "enum": ["F", "C"]}, "F", "K"),
    "MCP, from schemars": (
        {"allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": False},
        {"a": 1},
        {"a": 1, "b": 2},
    ),
    "MCP, from TypeBox": (
        {"type": "array", "prefixItems": [INTEGER], "unevaluatedItems": False},
        [1],
        [1, 2],
    ),
    "MCP, from an AWS model": (
        string(r"^[\u0020-\uD7FF\uD800\uDC00-\uDBFF\uDFFF]*$", maxLength=1600),
        "a😀",
        "a\tb",
    ),
    "MCP, by hand": (string(**{"not": {"pattern": "^a"}}), "ba", "ab"),
}
# A grammar cannot enforce one keyword of these. The second value breaks another.
PARTLY_ENFORCED = {
    "pydantic set[Literal]": (
        {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        ["a", "b"],
        ["c"],
    ),
    "pydantic dict, min_length": (
        {"type": "object", "additionalProperties": {"multipleOf": 5}, "minProperties": 2},
        {"a": 5, "b": 10},
        {"a": 5, "b": 11},
    ),
    "zod regex(), a backreference": (string(r"^(.)\1$", maxLength=2), "aa", "aaa"),
}
CASES = ENFORCED | PARTLY_ENFORCED


def around(schema):
    return {"type": "object", "properties": {"k": schema}, "required": ["k"]}


def dumps(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_format(schema, **strict):
    return {"type": "json_schema", "json_schema": {"name": "t", "schema": schema} | strict}


@pytest.mark.parametrize("name", CASES)
def test_a_value_that_fits_comes_through_and_another_does_not(actor, name):
    schema, fitting, other = CASES[name]
    common = {"messages": user("Go."), "max_tokens": 100} | NO_THINKING
    for strict in [{}, {"strict": True}] if name in ENFORCED else [{}]:
        for value in (fitting, other):
            actor.will_say(dumps({"k": value}))
            reply = actor.post(CHAT, response_format=as_format(around(schema), **strict), **common)
            said = reply["choices"][0]["message"]["content"]
            assert (said == dumps({"k": value})) == (value is fitting), said

        actor.will_say(markup("t", k=fitting if isinstance(fitting, str) else dumps(fitting)))
        tools = [tool("t", around(schema), **strict)]
        reply = actor.post(CHAT, tools=tools, tool_choice=tool("t"), **common)
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"k": fitting}


def requests(schema, strict):
    """The route and fields of each way to send a schema."""
    chat, responses = {"messages": user("Go."), "max_tokens": 1}, {"input": "Go."}
    wanted = {"type": "json_schema", "name": "t", "schema": schema} | strict
    yield CHAT, chat | {"response_format": as_format(schema, **strict)}
    yield "/v1/responses", responses | {"text": {"format": wanted}, "max_output_tokens": 1}
    yield "/v1/messages", chat | {"output_config": {"format": wanted}}
    for ours, theirs in [("auto", "auto"), ("required", "any")]:
        yield CHAT, chat | {"tools": [tool("t", schema, **strict)], "tool_choice": ours}
        tools = [{"type": "function", "name": "t", "parameters": schema} | strict]
        fields = {"tools": tools, "tool_choice": ours, "max_output_tokens": 1}
        yield "/v1/responses", responses | fields
        tools = [{"name": "t", "input_schema": schema} | strict]
        yield "/v1/messages", chat | {"tools": tools, "tool_choice": {"type": theirs}}


@pytest.mark.parametrize(
    ("cases", "strict", "status"),
    [(CASES, {}, 200), (ENFORCED, {"strict": True}, 200), (CASES, {"strict": True}, 400)],
    ids=["not strict", "strict", "strict and not enforceable"],
)
def test_only_a_strict_schema_that_cannot_be_enforced_is_refused(actor, cases, strict, status):
    actor.will_say("a")
    schema = {"type": "object", "properties": {name: case[0] for name, case in cases.items()}}
    for path, fields in requests(schema, strict):
        actor.post(path, status, **fields)


@pytest.mark.parametrize(
    "schema", [{"type": "colour"}, {"enum": "a"}, {"$ref": "#/lost"}, string("(a"), string("[a")]
)
def test_a_malformed_schema_is_refused_even_if_not_strict(actor, schema):
    error = actor.post(CHAT, 400, messages=user("Go."), response_format=as_format(schema))["error"]
    assert error["param"] == "response_format"
