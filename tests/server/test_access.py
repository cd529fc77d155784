"""Keys, origins, tenants, and where the routes are."""

import json

import psutil
import pytest
from harness import CHAT, GREEDY, XING, Server, user

ALIASES = ["/chat/completions", "/responses", "/completions", "/models", "/server_info"]


def test_a_key_guards_every_route_that_reveals_or_computes_and_reaches_no_log():
    with Server("-m", XING, "--api-key", "sk-one", "sk-two", env={"RUST_LOG": "trace"}) as server:
        described = server.get("/openapi.json")["paths"].keys() - {"/health"}
        for path in [*described, *ALIASES, "/get_model_info", "/get_server_info", "/slots/0"]:
            for method in ["GET", "POST"]:
                for key in ["", "sk-on", "sk-one1", "sk-one,sk-two"]:
                    status = server.request(method, path, headers={"x-api-key": key}).status
                    assert status in (401, 405), (method, path)
        assert allows(server, "http://localhost:3000")
        for path in ["/", "/web/app.js", "/docs/", "/health", "/v1/health"]:
            assert server.request("GET", path).status == 200
        for headers in [{"Authorization": "Bearer sk-one"}, {"x-api-key": "sk-two"}]:
            assert server.request("GET", "/props?key=sk-one", headers=headers).status == 200
        assert "/props" in server.log() and "sk-" not in server.log()


def test_the_default_address_is_loopback(xing):
    sockets = psutil.Process(xing.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]


def allows(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    response = server.request("OPTIONS", CHAT, headers=headers)
    return response.getheader("access-control-allow-origin") == origin


def test_only_local_origins_are_allowed_until_more_are_named(xing):
    local = ["http://localhost:3000", "https://127.0.0.1", "http://[::1]:5173"]
    foreign = ["https://a.example", "http://localhost.example", "null", "https://b.example"]
    assert [origin for origin in local + foreign if allows(xing, origin)] == local
    with Server("-m", XING, "--cors-origins", "https://c.example, https://B.example/") as server:
        assert [o for o in local + foreign if allows(server, o)] == [*local, "https://b.example"]


@pytest.mark.parametrize(
    "origin, content_type, status",
    [
        ("https://a.example", "text/plain", 403),
        ("https://a.example", "application/json;a=b,text/plain", 403),
        ("http://localhost:3000", "text/plain", 200),
        # The server's own page under another name. A foreign one fails at the preflight.
        ("https://a.example", "application/json", 200),
    ],
)
def test_a_foreign_page_cannot_post_without_a_preflight(xing, origin, content_type, status):
    headers = {"Origin": origin, "Content-Type": content_type}
    assert xing.request("POST", "/tokenize", {"content": "a"}, headers).status == status


@pytest.mark.parametrize(
    "path, cached",
    [
        (CHAT, lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
        ("/v1/completions", lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
        ("/v1/responses", lambda usage: usage["input_tokens_details"]["cached_tokens"]),
        ("/v1/messages", lambda usage: usage["cache_read_input_tokens"]),
    ],
)
def test_a_salt_keeps_tenants_prefixes_apart(xing, path, cached):
    text = f"{path} is what this tenant would rather keep to itself. " * 4
    body = {"messages": user(text), "prompt": text, "input": text, "max_tokens": 1, **GREEDY}
    salts = ["a", "b", None, "a", "b"]
    hits = [cached(xing.post(path, cache_salt=salt, **body)["usage"]) > 0 for salt in salts]
    assert hits == [False, False, False, True, True]


def test_a_prefix_moves_every_route_and_health_stays_too():
    with Server("-m", XING, "--api-prefix", "my/llm/") as server:
        paths = ["/my/llm/props", "/my/llm/", "/my/llm/docs/", "/health", "/props", "/my/llm/x"]
        assert [server.request("GET", path).status for path in paths] == [200] * 4 + [404] * 2
        assert server.request("GET", "/my/llm").getheader("location") == "llm/"
        assert server.get("/my/llm/openapi.json")["servers"] == [{"url": "/my/llm"}]
        assert json.load(server.request("POST", "/my/llm/v1/messages", {}))["type"] == "error"
