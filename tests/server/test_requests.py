"""Requests as clients really send them, and wrong ones."""

import json
import random
import re

import pytest
from harness import CHAT, GREEDY, tool, user

IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"messages": user(5)}, "messages[0].content"),
        (CHAT, {"messages": user(IMAGE)}, "messages[0].content[0]"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": -5}, "max_tokens"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"seed": 1.5}, "seed"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"stop": "a" * 2000}, "stop"),
        ("/tokenize", {"content": "a" * 3_000_000}, "content"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"5": "x"}}, "logit_bias"),
        (CHAT, {"repeat_penalty": 0}, "repeat_penalty"),
        (CHAT, {"repeat_last_n": -2}, "repeat_last_n"),
        (CHAT, {"adaptive_decay": 1}, "adaptive_decay"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
        (CHAT, {"reasoning_budget_tokens": -2}, "reasoning_budget_tokens"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
        (CHAT, {"json_schema": {"type": "colour"}}, "json_schema"),
        (CHAT, {"regex": "a", "grammar": 'root ::= "a"'}, "grammar"),
        (CHAT, {"regex": "a", "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [tool("ship")], "tool_choice": tool("track")}, "tool_choice"),
        (CHAT, {"tools": [tool("ship", {"$ref": "#/lost"}, strict=True)]}, "tools"),
        (
            CHAT,
            {"tools": [tool("a", {"properties": {"b": {"$ref": "#/c"}}}, strict=True)]},
            "tools",
        ),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function.name"),
        (CHAT, {"tools": [{"function": "ship"}]}, "tools[0].function.name"),
        ("/v1/responses", {}, "input"),
        ("/v1/responses", {"input": [{"content": "a"}]}, "input[0].role"),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "previous_response_id"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": [768]}, "prompt"),
        ("/v1/completions", {"prompt": [-1]}, "prompt"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/completion", {"prompt": "a", "n_probs": -1}, "n_probs"),
        ("/detokenize", {"tokens": [768]}, "tokens"),
    ],
)
def test_a_wrong_field_is_named(xing, path, fields, param):
    body = {"messages": user("hi"), "stream": True, "max_tokens": 1} | fields
    error = xing.post(path, status=400, **body)["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", CHAT, b"", 400),
        ("POST", CHAT, b"[1]", 400),
        ("POST", CHAT, b'{"messages": \xff}', 400),
        ("POST", CHAT, b'{"a":' * 5000, 400),
        ("GET", CHAT, None, 405),
        ("GET", "/nowhere", None, 404),
        ("POST", "/slots/0", b"{}", 501),
    ],
    ids=range(7),
)
def test_every_refusal_is_json(xing, method, path, body, status):
    response = xing.request(method, path, body)
    assert response.status == status
    assert json.load(response)["error"].keys() == {"message", "type", "param", "code"}


def test_an_untidy_request_gives_the_same_answer(xing):
    clean = {"prompt": "the", "max_tokens": 5, **GREEDY}
    untidy = clean | {
        "max_tokens": 5.0,
        "grammar": "",
        "json_schema": {},
        "padding": "x" * 5_000_000,
    }
    body = b"\xef\xbb\xbf" + json.dumps(untidy, indent=1).replace("\n", "\r\n").encode()
    headers = {"Content-Type": "application/x-www-form-urlencoded", "x-request-id": "mine"}
    response = xing.request("POST", "/v1/completions?beta=true", body, headers)
    assert response.getheader("x-request-id") == "mine"
    assert json.load(response)["choices"] == xing.post("/v1/completions", **clean)["choices"]


def test_the_openapi_document_is_complete(xing):
    text = xing.request("GET", "/openapi.json").read().decode()
    assert set(re.findall(r"#/components/schemas/([^\"]+)", text)) <= set(
        json.loads(text)["components"]["schemas"]
    )
    assert CHAT in json.loads(text)["paths"] and "top_n_sigma" in text


def test_no_value_of_any_field_is_a_server_error(xing):
    text = xing.request("GET", "/openapi.json").read().decode()
    names = sorted(set(re.findall(r'"(\w+)":\{"(?:type|oneOf|\$ref)"', text)))
    names.remove("max_completion_tokens")
    values = [
        0,
        1,
        2,
        -1,
        0.5,
        1e300,
        -1e300,
        2**64 - 1,
        True,
        "",
        "a",
        [],
        [0],
        ["é"],
        {},
        [[1, 1]],
        [{}],
    ]
    paths = [CHAT, "/v1/responses", "/v1/messages", "/v1/completions", "/completion", "/tokenize"]
    rng, statuses = random.Random(0), set()
    for _ in range(2500):
        body = {"messages": user("a"), "prompt": "a", "input": "a", "max_completion_tokens": 3}
        body |= {rng.choice(names): rng.choice(values) for _ in range(3)}
        path = rng.choice(paths)
        response = xing.request("POST", path, body)
        assert response.status in (200, 400) and b"server_error" not in response.read(), body
        statuses.add(response.status)
    assert statuses == {200, 400}
