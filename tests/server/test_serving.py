"""The server as a process: flags, load, clients that leave, signals."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BINARY, GGUFS, XING, Server, refusal, user, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


def test_answers_are_the_same_in_a_crowd_with_drafts_as_alone_without():
    def ask(server, seed):
        prompt = [400 + (seed * i) % 300 for i in range(20 + 5 * seed)]
        reply = server.complete(prompt, {"ignore_eos": True}, seed=seed, max_tokens=90, logprobs=2)
        return reply.choices

    with Server("-m", XING, "--spec-type", "none", "-t", "1") as quiet:
        alone = [ask(quiet, seed) for seed in range(16)]
        assert quiet.metric("vllm:spec_decode_num_draft_tokens_total") == 0
    files = ["-m", GGUFS / "trunk-bf16.gguf", "-md", GGUFS / "mtp-bf16.gguf"]
    with (
        Server(*files, "-c", "320", "-np", "8", "-ub", "24") as busy,
        ThreadPoolExecutor(16) as pool,
    ):
        assert list(pool.map(lambda seed: ask(busy, seed), range(16))) == alone
        assert busy.metric("vllm:num_preemptions_total") > 0
        assert busy.metric("vllm:spec_decode_num_draft_tokens_total") > 0
        assert busy.metric("vllm:kv_cache_usage_perc") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_dropped_whether_running_or_queued(stream):
    with Server("-m", XING, "-np", "1", "--cpu-kernels", "reference") as server:
        body = ENDLESS | {"stream": stream}
        connections = [server.send("POST", "/v1/completions", body) for _ in range(2)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 0)
        assert json.load(server.request("GET", "/slots"))[0]["is_processing"]
        assert server.request("GET", "/slots?fail_on_no_slot=1").status == 503
        for connection in connections:
            connection.close()
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        assert server.metric("vllm:num_requests_waiting") == 0
        assert server.metric("vllm:generation_tokens_total") < 8000


def test_a_limit_beyond_the_context_is_a_ceiling():
    with Server("-m", XING, "-c", "50") as server:
        (model,) = server.sdk.models.list()
        assert (model.id, model.max_model_len, model.meta["n_ctx"]) == ("xing4_0-tiny", 50, 50)
        reply = server.chat(user("hi"), {"ignore_eos": True}, max_tokens=32000)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (50, "length")


def test_flags_beat_variables_and_requests_beat_flags():
    env = {"LLAMA_ARG_MODEL": str(XING), "LLAMA_ARG_TOP_K": "7", "LLAMA_ARG_TEMPERATURE": "2"}
    flags = ["--temp", "0.5", "--top-p", "0.25", "-n", "3", "-ngl", "99", "--jinja", "--metrics"]
    with Server(*flags, "-kvu", "-b", "64", "--samplers", "top_k;temp", env=env) as server:
        reply = server.post("/completion", prompt="a secret", top_p=0.75, ignore_eos=True)
        settings = reply["generation_settings"]
        assert [settings[key] for key in ["top_k", "temperature", "top_p"]] == [7, 0.5, 0.75]
        assert (settings["samplers"], reply["tokens_predicted"]) == (["top_k", "temperature"], 3)
        defaults = json.load(server.request("GET", "/props"))["default_generation_settings"]
        assert defaults["params"]["top_p"] == 0.25
        assert "--jinja -kvu" in server.log() and "secret" not in server.log()


def test_health_is_503_while_the_model_loads(tmp_path):
    template = tmp_path / "template"
    os.mkfifo(template)  # loading waits until this is written
    with Server("-m", XING, "--chat-template-file", template, wait=False) as server:
        wait_until(lambda: server.health() == 503)
        assert server.post("/completion", status=503)["error"]["type"] == "unavailable_error"
        template.write_text("[{{ messages[0].content }}]")
        wait_until(lambda: server.health() == 200)
        assert server.post("/apply-template", messages=user("a")) == {"prompt": "[a]"}


def test_version():
    assert subprocess.check_output([BINARY, "--version"]).startswith(b"xingserve 0.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"<html>", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ((GGUFS / "full-bf16.gguf").read_bytes()[:1_000_000], "cut off"),
        ((GGUFS / "mtp-bf16.gguf").read_bytes(), "-md"),
    ],
    ids=range(6),
)
def test_a_wrong_file_gets_one_line_with_its_name_as_typed(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "my model.gguf").write_bytes(content)
    line = refusal("-m", "./my model.gguf", cwd=tmp_path)
    assert "./my model.gguf: " in line and cause in line


def test_a_wrong_folder_or_draft_file_is_named(tmp_path):
    folder = shutil.copytree(XING, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": "wide"}))
    assert f"{folder}: config.json: hidden_size" in refusal("-m", folder)
    os.truncate(folder / "model.safetensors", 100_000)
    assert "model.safetensors: the file is cut off" in refusal("-m", folder)
    trunk = GGUFS / "trunk-bf16.gguf"
    assert f"{trunk}: there is no MTP head" in refusal(
        "-m", XING, "-md", trunk, "--spec-type", "mtp"
    )


def test_logits_that_are_not_numbers_fail_the_request_but_not_the_server(tmp_path):
    weights = shutil.copytree(XING, tmp_path / "model") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    header_bytes = int.from_bytes(data[:8], "little")
    tensors = json.loads(data[8 : 8 + header_bytes])
    row = 8 + header_bytes + tensors["model.embed_tokens.weight"]["data_offsets"][0] + 500 * 256
    data[row : row + 2] = b"\xff\xff"
    weights.write_bytes(data)
    with Server("-m", weights, env={"LLAMA_ARG_HF_REPO": "not/used"}) as server:
        assert "not numbers" in server.post("/completion", 500, prompt=[500])["error"]["message"]
        scored = {"prompt": [500, 7], "echo": True, "logprobs": 1, "max_tokens": 0}
        assert "not numbers" in server.post("/v1/completions", 500, **scored)["error"]["message"]
        assert server.post("/completion", prompt=[501], n_predict=1)["tokens_predicted"] == 1
