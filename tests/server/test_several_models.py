"""Several models on one port."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from harness import CHAT, FIXTURES, GREEDY, XING, Server, refusal, user, wait_until
from prometheus_client.parser import text_string_to_metric_families

MODELS = {
    "llama.gguf": FIXTURES / "llama-tiny/model-f16.gguf",
    "xing": XING,
    "bert": FIXTURES / "encoders/bert",
    "reranker": FIXTURES / "encoders/bert-reranker",
}
LONG = {"model": "xing", "max_tokens": 30_000}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name, target in MODELS.items():
        (folder / name).symlink_to(target)
    (folder / "broken.gguf").write_text("no model")
    (folder / "notes.txt").touch()
    return folder


def states(server):
    return {model["id"]: model["status"]["value"] for model in server.get("/v1/models")["data"]}


def loaded(server):
    return {name for name, state in states(server).items() if state == "loaded"}


def complete(server, model):
    return server.post("/v1/completions", model=model, prompt="Hello", max_tokens=4, **GREEDY)


def child(server, model):
    children = psutil.Process(server.process.pid).children()
    return next(process for process in children if f"--as-child={model}" in process.cmdline())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_request_chooses_its_model_which_loads_on_first_use(folder, xing):
    with Server("--models-dir", folder) as server:
        names = ["bert", "broken", "llama", "reranker", "xing"]
        assert states(server) == dict.fromkeys(names, "unloaded")
        tasks = [model.task for model in server.sdk.models.list()]
        assert tasks == ["embed", "generate", "generate", "rerank", "generate"]
        assert complete(server, "xing")["choices"] == complete(xing, "any")["choices"]
        assert server.sdk.embeddings.create(model="bert", input="a").model == "bert"
        assert server.post("/v1/rerank", model="reranker", query="a", documents=["b"])["results"]
        with server.anthropic.messages.stream(model="llama", messages=user("a"), max_tokens=3) as s:
            assert s.get_final_message().model == "llama"
        assert server.get("/props")["role"] == "router"
        assert server.get("/props?model=llama")["model_alias"] == "llama"
        assert loaded(server) == set(names) - {"broken"}
        text = server.request("GET", "/metrics").read().decode()
        (family,) = (
            f for f in text_string_to_metric_families(text) if f.name == "vllm:prompt_tokens"
        )
        assert {s.labels["model_name"] for s in family.samples if s.value} == loaded(server)


def test_only_what_was_offered_can_be_named(folder):
    with Server("--models-dir", folder) as server:
        for name in ["xin", "llama.gguf", str(XING), "../models/xing", "owner/repo"]:
            for path in [CHAT, "/models/load"]:
                error = server.post(path, status=404, model=name, messages=user("a"))["error"]
                assert "bert, broken, llama, reranker, xing" in error["message"]
        assert server.post(CHAT, status=400, messages=user("a"))["error"]["param"] == "model"
        assert psutil.Process(server.process.pid).children() == []


def test_the_least_recently_used_idle_model_makes_room(folder):
    with Server("--models-dir", folder, "--models-max", "2", "-c", "32768") as server:
        for model in ["llama", "xing", "llama"]:
            complete(server, model)
        server.post("/v1/embeddings", model="bert", input="a")
        assert loaded(server) == {"llama", "bert"}
        with server.stream(**LONG):
            server.post("/v1/embeddings", model="bert", input="a")
            complete(server, "llama")
            assert loaded(server) == {"xing", "llama"}
        server.post("/models/unload", model="xing")
        assert len(psutil.Process(server.process.pid).children()) == 1


def test_a_request_waits_until_a_busy_model_has_answered(folder):
    flags = ["--models-dir", folder, "--models-max", "1", "-c", "32768"]
    with Server(*flags) as server, ThreadPoolExecutor(8) as pool:
        with server.stream(**LONG) as stream:
            waiting = pool.submit(complete, server, "llama")
            assert all(stream.readline() for _ in range(200))
            assert not waiting.done() and loaded(server) == {"xing"}
        assert waiting.result()["model"] == "llama"
        names = ["xing", "llama"] * 6
        assert [reply["model"] for reply in pool.map(lambda n: complete(server, n), names)] == names


def test_a_model_that_fails_or_crashes_leaves_the_others_serving(folder):
    with Server("--models-dir", folder, "-c", "32768") as server:
        expected = complete(server, "llama")["choices"]
        error = server.post(CHAT, status=500, model="broken", messages=user("a"))["error"]
        assert "broken failed to load" in error["message"] and "GGUF" in error["message"]
        stream = server.sdk.completions.create(
            prompt="a", stream=True, extra_body={"ignore_eos": True}, **LONG
        )
        child(server, "xing").kill()
        with pytest.raises(openai.APIError):
            list(stream)
        wait_until(lambda: server.get("/v1/models/xing")["status"].get("failed"))
        assert server.health() == 200 and complete(server, "llama")["choices"] == expected
        assert complete(server, "xing")["model"] == "xing"


def test_a_child_answers_only_its_parent_and_ends_with_it(folder):
    with Server("--models-dir", folder, "--api-key", "none") as server:
        server.post(CHAT, status=401, model="xing", messages=user("a"))
        server.sdk.completions.create(model="xing", prompt="a", max_tokens=1)
        process = child(server, "xing")
        (server.port,) = (c.laddr.port for c in process.net_connections() if c.status == "LISTEN")
        assert server.request("GET", "/props", headers={"x-api-key": "none"}).status == 401
    wait_until(lambda: has_ended(process))


def test_keys_keep_their_prefixes_apart_behind_the_parent(folder):
    with Server("--models-dir", folder, "--api-key", "ann,bob") as server:
        usages = [
            server.sdk.with_options(api_key=key)
            .completions.create(model="llama", prompt=[5] * 40, max_tokens=1)
            .usage
            for key in ["ann", "bob", "ann"]
        ]
        assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 32]


def test_a_stored_response_outlives_its_model(folder):
    with Server("--models-dir", folder, "-n", "4") as server:
        *_, last = server.sdk.responses.create(model="xing", input="Hello", stream=True)
        server.post("/models/unload", model="xing")
        first = server.sdk.responses.retrieve(last.response.id)
        second = server.sdk.responses.create(model="xing", input="a", previous_response_id=first.id)
        assert second.usage.input_tokens > first.usage.input_tokens


PRESETS = f"""\ufeffversion = 1\r
[*]\r
c = 96 ; for all\r
temp = 0.3\r
[llama]\r
LLAMA_ARG_CTX_SIZE = 128\r
top-k = 7\r
alias = small\r
[extra]\r
model = "{XING}"\r
load-on-startup = true\r
"""
TOML = f"""
[models.llama]
ctx-size = 128
temp = 0.3
top-k = 7
alias = "small"
[models.extra]
model = "{XING}"
ctx-size = 96
temp = 0.3
load-on-startup = true
"""


@pytest.mark.parametrize("flag, text", [("--models-preset", PRESETS), ("--config", TOML)])
def test_each_model_has_its_own_settings_and_flags_apply_to_all(folder, flag, text):
    (file := folder.with_name("settings")).write_text(text)
    with Server("--models-dir", folder, flag, file, "--top-k", "9") as server:
        wait_until(lambda: loaded(server) == {"extra"})
        for name, context in [("small", 128), ("extra", 96)]:
            settings = server.get(f"/props?model={name}")["default_generation_settings"]
            params = settings["params"]
            assert (settings["n_ctx"], params["top_k"]) == (context, 9)
            assert params["temperature"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("[llama]\ntemprature = 1", "line 2"),
        ("[llama]\nc = many", "llama"),
        ("[llama]\napi-key = a", "whole server"),
        ("[lama]\nc = 64", "lama"),
        ("[llama]\nalias = xing", "two models"),
    ],
)
def test_a_wrong_preset_stops_the_start(folder, text, cause):
    (file := folder.with_name("presets.ini")).write_text(text)
    assert cause in refusal("--models-dir", folder, "--models-preset", file)


def test_without_autoload_a_model_must_be_loaded_first(folder):
    with Server("--models-dir", folder, "--no-models-autoload") as server:
        reply = server.post("/v1/completions", status=400, model="llama", prompt="a")
        assert "not loaded" in json.dumps(reply)
        assert server.post("/models/load", model="llama") == {"success": True}
        assert complete(server, "llama")["model"] == "llama"
