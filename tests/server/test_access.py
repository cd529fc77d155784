"""Keys, origins, tenants, and where the routes are."""

import hashlib
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import CHAT, GREEDY, XING, Actor, Server, refusal, user, wait_until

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
    local += ["vscode-webview://0a1b", "vscode-file://vscode-app", "app://.", "app://obsidian.md"]
    local += ["http://tauri.localhost", "tauri://localhost", "file://"]
    foreign = ["https://a.example", "http://localhost.example", "null", "https://b.example"]
    foreign += ["http://notlocalhost", "chrome-extension://abc", "http://127.0.0.1.example"]
    assert [origin for origin in local + foreign if allows(xing, origin)] == local
    with Server("-m", XING, "--cors-origins", "https://c.example, https://B.example/") as server:
        assert [o for o in local + foreign if allows(server, o)] == [*local, "https://b.example"]


@pytest.mark.parametrize(
    "origin, content_type, status",
    [
        ("https://a.example", "text/plain", 403),
        ("https://a.example", "application/json;a=b,text/plain", 403),
        ("http://localhost:3000", "text/plain", 200),
        # The server's own page, under another host name. A foreign page fails the preflight.
        ("https://a.example", "application/json", 200),
    ],
)
def test_a_foreign_page_cannot_post_without_a_preflight(xing, origin, content_type, status):
    headers = {"Origin": origin, "Content-Type": content_type}
    assert xing.request("POST", "/tokenize", {"content": "a"}, headers).status == status


def by_name(server, host, origin=None, **headers):
    headers |= {"Host": host, "Content-Type": "application/json"}
    headers |= {"Origin": origin} if origin else {}
    return server.request("POST", "/tokenize", {"content": "a"}, headers)


def test_without_a_key_a_site_cannot_point_its_name_at_the_server(xing):
    private = ["localhost:1", "LOCALHOST.", "10.0.0.7:8080", "[::ffff:1.2.3.4]:80", "xingserve"]
    private += ["box.local", "a.localhost", "host.docker.internal:8080"]
    public = ["site.example", "site.example.:80", "localhost.example", "1.2.3.4.example", "a b.c"]
    assert [h for h in private + public if by_name(xing, h).status == 200] == private
    refused = by_name(xing, "site.example")
    assert refused.status == 403 and "--cors-origins" in json.load(refused)["error"]["message"]
    assert xing.request("GET", "/props", headers={"Host": "site.example"}).status == 403


def test_a_public_name_works_if_it_is_listed_or_with_a_key_or_for_a_remote_program():
    name, page = "site.example:8080", "http://site.example:8080"
    with Server("-m", XING, "--cors-origins", "https://Site.example") as server:
        assert [by_name(server, host, page).status for host in [name, "a.example"]] == [200, 403]
    with Server("-m", XING, "--api-key", "k") as server:
        assert by_name(server, name, page, **{"x-api-key": "k"}).status == 200
    with Server("-m", XING, "--host", "0.0.0.0") as server:
        assert [by_name(server, name, origin).status for origin in [None, page]] == [200, 403]


@pytest.mark.parametrize(
    "flags, env, toml, cause",
    [
        (["--api-key", ""], {}, "", "api-key is empty"),
        (["--api-key", " , "], {}, "", "api-key is empty"),
        ([], {"LLAMA_API_KEY": ""}, "", "LLAMA_API_KEY is empty"),
        ([], {"LLAMA_ARG_API_KEY_FILE": ""}, "", "LLAMA_ARG_API_KEY_FILE is empty"),
        ([], {"XINGSERVE_API_KEY": "secret"}, "", "XINGSERVE_API_KEY is not read"),
        ([], {"LLAMA_API_KEY_FILE": "secret"}, "", "LLAMA_API_KEY_FILE is not read"),
        ([], {}, "api-key = []", "api-key is empty"),
        ([], {}, 'api-key = ["secret", "${TEAM_KEY}"]', "not expanded"),
        ([], {"LLAMA_API_KEY": "$TEAM_KEY"}, "", "not expanded"),
        ([], {"LLAMA_API_KEY": '""'}, "", "not expanded"),
        (["--api-key", "%TEAM_KEY%"], {}, "", "not expanded"),
        ([], {}, 'api-key-file = "comments.txt"', "comments.txt: the file holds no key"),
        ([], {"LLAMA_ARG_SSL_KEY_FILE": "a.pem"}, "", "put a proxy in front"),
        ([], {"LLAMA_ARG_SSL_CERT_FILE": "a.pem"}, "", "put a proxy in front"),
        (["--ssl-key-file", "a.pem"], {}, "", "put a proxy in front"),
        ([], {"LLAMA_ARG_CORS_CREDENTIALS": "0"}, "", "not supported"),
        ([], {"LLAMA_ARG_UI": "perhaps"}, "", "LLAMA_ARG_UI: expected on or off"),
    ],
)
def test_a_protection_that_was_meant_but_cannot_hold_stops_the_start(
    tmp_path, flags, env, toml, cause
):
    (tmp_path / "settings.toml").write_text(toml)
    (tmp_path / "comments.txt").write_text("#secret\n  # secret\n")
    line = refusal("-m", XING, "--config", tmp_path / "settings.toml", *flags, env=env)
    assert cause in line and "secret" not in line


def lets_in(server, key):
    return server.request("GET", "/props", headers={"Authorization": f"Bearer {key}"}).status == 200


@pytest.mark.parametrize(
    "flags, env",
    [
        ([], {"LLAMA_ARG_API_KEY": "k"}),
        ([], {"VLLM_API_KEY": "k"}),
        ([], {"LLAMA_API_KEY": "k", "VLLM_API_KEY": "other"}),
        (["--log-colors", "--api-key=k"], {}),
        (["--api-key", "k"], {"LLAMA_API_KEY": ""}),
    ],
)
def test_a_key_is_required_however_it_was_given(flags, env):
    with Server("-m", XING, *flags, env=env) as server:
        assert [lets_in(server, key) for key in ["k", "other", ""]] == [True, False, False]


def test_comments_in_the_key_file_are_no_keys(tmp_path):
    text = "#revoked\r\nsk-bob # bob\r\n\r\n sk-a#b\t#ada\r\n"
    (tmp_path / "keys").write_bytes(text.encode("utf-8-sig"))
    tried = ["sk-bob", "sk-a#b", "#revoked", "revoked", "sk-bob # bob", "bob", "sk-a"]
    with Server("-m", XING, "--api-key-file", tmp_path / "keys") as server:
        assert [key for key in tried if lets_in(server, key)] == tried[:2]


def logged(server, count):
    def requests():
        return [line for line in map(json.loads, server.log().splitlines()) if "status" in line]

    wait_until(lambda: len(requests()) == count)
    return requests()


def test_the_log_names_the_key_and_the_client_also_for_a_refusal(tmp_path):
    name = 'Zoë "z" \\ \x1b[2J #2'
    (tmp_path / "keys").write_text(f"sk-ada # ada\nsk-zoe #{name} \nsk-none\nsk-long # {'n' * 999}")
    flags = ["-m", XING, "--api-key-file", tmp_path / "keys", "--api-key", "sk-ada"]
    with Server(*flags, "--log-format", "json") as server:
        for key in ["sk-ada", "sk-zoe", "sk-long", "sk-none", "sk-wrong"]:
            lets_in(server, key)
        for addresses in ["10.0.0.1, 192.0.2.7", "no address"]:
            server.request("GET", "/metrics", headers={"X-Forwarded-For": addresses})
        lines = logged(server, 7)
        assert "sk-" not in server.log()
    assert [line["status"] for line in lines] == [200] * 4 + [401] * 3
    assert {line["client"] for line in lines} == {"127.0.0.1"}
    assert [line.get("forwarded_for") for line in lines[4:]] == [None, "192.0.2.7", None]
    *named, unnamed, wrong, missing, _ = (line.get("key") for line in lines)
    assert named == ["ada", name, "n" * 64] and missing is None and unnamed != wrong
    assert all(re.fullmatch("key-[0-9a-f]{8}", digest) for digest in [unnamed, wrong])
    with Server(*flags) as server:
        lets_in(server, "sk-zoe")
        wait_until(lambda: "status=200" in server.log())
        assert "Zoë" in server.log() and "\x1b" not in server.log()


def test_only_a_key_too_long_to_guess_has_the_same_digest_in_every_process():
    keys = ["hunter2", "dd0b6e1a47c2f9358e71b04c5a96d3f8"]

    def digests():
        with Server("-m", XING, "--api-key", *keys) as server:
            wait_until(lambda: "listening on" in server.log())
            return re.findall("key-([0-9a-f]{8})", server.log())

    (weak, strong), again = digests(), digests()
    assert weak != again[0] and strong == again[1]
    assert strong not in hashlib.sha256(keys[1].encode()).hexdigest()


def test_sighup_changes_the_keys_and_drops_no_request(tmp_path):
    file = tmp_path / "keys"
    file.write_text("old # ada\nsteady # bob\n")
    flags = ["--api-key-file", file, "--api-key", "flag"]
    with Actor(tmp_path, *flags) as server, ThreadPoolExecutor(1) as pool:
        os.mkfifo(server.script)  # the step waits until this is written
        body = {"prompt": "a", "max_tokens": 1, "stream": True}
        running = server.request("POST", "/completion", body, {"x-api-key": "old"})
        meanwhile = pool.submit(
            lambda: {(lets_in(server, "steady"), lets_in(server, "")) for _ in range(100)}
        )
        file.write_text("new # ada\nsteady # bob\n")
        while True:
            server.signal(signal.SIGHUP, "reread the key file")
            if meanwhile.done():
                break
        assert meanwhile.result() == {(True, False)}
        assert [lets_in(server, key) for key in ["old", "new", "flag"]] == [False, True, True]
        server.will_say("b")
        assert b'"stop":true' in running.read()


def test_an_unusable_key_file_leaves_the_old_keys_in_force(tmp_path):
    file = tmp_path / "keys"
    file.write_text("old")
    with Server("-m", XING, "--api-key-file", file) as server:
        for content, cause in [
            (b"", "holds no key"),
            (b"# new", "holds no key"),
            (b"new\n${KEY}", "not expanded"),
            (b"new\n\xff", "UTF-8"),
            (None, "No such file"),
        ]:
            file.unlink() if content is None else file.write_bytes(content)
            server.signal(signal.SIGHUP, cause)
            assert [lets_in(server, key) for key in ["old", "new", ""]] == [True, False, False]
        assert server.log().count("the old keys stay in force") == 5


def test_sighup_ends_no_server_that_is_loading_or_has_no_key_file(tmp_path):
    template = tmp_path / "template"
    os.mkfifo(template)  # loading waits until this is written
    with Server("-m", XING, "--chat-template-file", template, wait=False) as server:
        wait_until(lambda: server.health() == 503)
        server.signal(signal.SIGHUP, "there is no --api-key-file")
        template.write_text("{{ messages[0].content }}")
        wait_until(lambda: server.health() == 200)
        server.signal(signal.SIGHUP, "there is no --api-key-file")
        assert server.health() == 200


def test_a_variable_behaves_as_its_flag_does(tmp_path):
    env = {"LLAMA_ARG_UI": "0", "LLAMA_ARG_NO_ENDPOINT_SLOTS": "1", "LLAMA_ARG_FLASH_ATTN": "on"}
    with Server("-m", XING, env=env) as server:
        assert server.request("GET", "/").read() == b"xingserve is running\n"
        assert server.request("GET", "/slots").status == 501
        wait_until(lambda: "no effect here: LLAMA_ARG_FLASH_ATTN\n" in server.log())
    with Server("-m", XING, "--slots", env=env) as server:
        assert server.request("GET", "/slots").status == 200
    closed = f"http://127.0.0.1:{server.port}"
    env = {"LLAMA_ARG_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_ENDPOINT": closed}
    assert refusal("-hf", "a/b", env=env) == refusal(
        "-hf", "a/b", "--offline", env=env | {"LLAMA_ARG_OFFLINE": ""}
    )


@pytest.fixture(scope="module")
def team():
    with Server("-m", XING, "--api-key", "ada,bob") as server:
        yield server


def test_slots_show_only_the_callers_own_requests(team):
    body = {"prompt": [5], "ignore_eos": True, "stream": True, "seed": 1234}
    with team.request("POST", "/v1/completions", body, {"x-api-key": "ada"}) as stream:
        stream.readline()
        ada, bob = (team.get("/slots", {"x-api-key": key})[0] for key in ["ada", "bob"])
    assert ada["params"]["seed"] == 1234
    assert bob.keys() == {"id", "n_ctx", "speculative", "is_processing"}


@pytest.mark.parametrize(
    "path, cached",
    [
        (CHAT, lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
        ("/v1/completions", lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
        ("/v1/responses", lambda usage: usage["input_tokens_details"]["cached_tokens"]),
        ("/v1/messages", lambda usage: usage["cache_read_input_tokens"]),
    ],
)
def test_each_key_and_each_salt_has_a_prefix_cache_of_its_own(team, path, cached):
    text = f"{path} is what this tenant would rather keep to itself. " * 4
    body = {"messages": user(text), "prompt": text, "input": text, "max_tokens": 1, **GREEDY}

    def hits(key, salt):
        reply = team.request("POST", path, body | {"cache_salt": salt}, {"x-api-key": key})
        return cached(json.load(reply)["usage"]) > 0

    callers = [("ada", None), ("bob", None), ("ada", "a"), ("bob", "a"), ("ada", "b")]
    assert [hits(*caller) for caller in callers * 2] == [False] * 5 + [True] * 5


def test_a_prefix_moves_every_route_and_health_stays_too():
    with Server("-m", XING, "--api-prefix", "my/llm/") as server:
        paths = ["/my/llm/props", "/my/llm/", "/my/llm/docs/", "/health", "/props", "/my/llm/x"]
        assert [server.request("GET", path).status for path in paths] == [200] * 4 + [404] * 2
        assert server.request("GET", "/my/llm").getheader("location") == "llm/"
        assert server.get("/my/llm/openapi.json")["servers"] == [{"url": "/my/llm"}]
        assert json.load(server.request("POST", "/my/llm/v1/messages", {}))["type"] == "error"
