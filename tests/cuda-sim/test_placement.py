"""Several GPUs, layers and experts on the host, and the plan that chooses among them."""

import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BINARY, FIXTURES, GREEDY, XING, Server, refusal
from test_prompt_cache import PANGU, ask, serve, wait_for_pages

LLAMA = FIXTURES / "llama-tiny"
TWO_DRAFTS = ["--spec-draft-n-min", "2", "--spec-draft-n-max", "2"]


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_SIM_DEVICES", "2")


def complete(server, length, seed=0):
    """The answer with its log-probabilities, and the number of cached tokens."""
    prompt = random.Random(seed).choices(range(20, 250), k=length)
    body = {"prompt": prompt, "max_tokens": 6, "ignore_eos": True, "logprobs": 5} | GREEDY
    reply = server.post("/v1/completions", **body)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def inspect(*flags, model=XING):
    return json.loads(subprocess.check_output([BINARY, "inspect", model, "--json", *flags]))


def layers_by_gpu(*flags, model=XING):
    shares = inspect(*flags, model=model)["plan"]["gpus"]
    return [(gpu["number"], gpu["layers"]["end"] - gpu["layers"]["start"]) for gpu in shares]


@pytest.mark.parametrize("model", [XING, PANGU], ids=["xing4_0", "openpangu"])
def test_two_gpus_give_the_bits_of_one_with_drafts_neighbours_and_a_prefix_hit(model):
    with Server("-m", model, "--device", "cuda:0", "--spec-type", "none") as server:
        expected, _ = complete(server, 40)
    with Server("-m", model, "--device", "CUDA1,CUDA0", *TWO_DRAFTS) as server:
        with ThreadPoolExecutor(3) as pool:
            first, *_ = pool.map(complete, [server] * 3, [40, 5, 9], range(3))
        assert (first, complete(server, 40)) == ((expected, 0), (expected, 32))
        assert re.search("placed layers? 0.* on cuda:1 .* on cuda:0 ", server.log())
        assert "graphs are now off" not in server.log()


def test_like_gpus_share_a_prefix_on_disk_and_a_split_with_the_cpu_keeps_its_own(tmp_path):
    answers = []
    for flags in [["-dev", "cuda:0"], ["-ngl", "1"]]:
        with serve(tmp_path, *flags) as server:
            answer, cached = ask(server)
            assert cached == 0
            answers.append(answer)
            wait_for_pages(tmp_path, 12 * len(answers))
    for flags, answer in zip([["-dev", "cuda:0,cuda:1"], ["-ngl", "1"]], answers, strict=True):
        with serve(tmp_path, *flags) as server:
            assert ask(server) == (answer, 192)


def test_bulk_rows_experts_run_on_the_gpu_and_give_one_answer_however_they_get_there():
    def answer(*flags, env=None, neighbours=0):
        with Server("-m", XING, "--cpu-moe", *flags, env=env) as server:
            with ThreadPoolExecutor(3) as pool:
                lengths = [270, *[7] * neighbours]
                (first, _), *_ = pool.map(complete, [server] * 3, lengths, range(3))
            assert complete(server, 270) == (first, 256)
            assert ("cannot pin" in server.log()) == bool(env)
            return first

    expected = answer("--spec-type", "none")
    assert answer("-ub", "100", "-dev", "cuda:0,cuda:1", *TWO_DRAFTS, neighbours=2) == expected
    assert answer(env={"CUDA_SIM_PINNED_MB": "0"}) == expected


def test_a_token_waits_once_in_each_layer_and_a_chunk_of_bulk_rows_once(tmp_path):
    record = tmp_path / "record"
    flags = ["-m", XING, "--cpu-moe", "--spec-type", "none", "-ub", "128"]
    with Server(*flags, env={"CUDA_SIM_RECORD": str(record)}) as server:
        at_start = len(record.read_text().splitlines())
        server.post("/v1/completions", prompt=[5] * 300, max_tokens=5, ignore_eos=True, **GREEDY)
        lines = record.read_text().splitlines()[at_start:-1]
    names = {"route", "regroup", "wait", "place_sums", "shortlist"}
    events = [event for line in lines if (event := json.loads(line)["event"]) in names]
    # Two layers have experts. For a chunk that gives no token, the last only fills its KV cache.
    assert events[:10] == ["route", "regroup", "regroup", "regroup", "wait"] * 2
    last_step = " ".join(events).split("shortlist")[-2].split()
    assert last_step == ["wait", *["route", "wait", "place_sums"] * 2]


def test_a_dense_model_runs_with_some_layers_on_the_cpu():
    with Server("-m", LLAMA, "--device", "cpu") as server:
        (expected,), _ = complete(server, 40)
    with Server("-m", LLAMA, "-ngl", "1") as server:
        (split,), _ = complete(server, 40)
        assert complete(server, 40) == ([split], 32)
        assert re.search("placed layer 1 on cuda:0 .*, layer 0 on the CPU", server.log())
    logprobs = [choice["logprobs"]["token_logprobs"] for choice in (split, expected)]
    assert split["text"] == expected["text"] and logprobs[0] == pytest.approx(logprobs[1], abs=0.02)


@pytest.mark.parametrize(
    ("memory", "gpus", "cpu_layers"),
    [
        ("4096", [0], 0),
        ("1100,4096", [1], 0),
        ("1680", [0, 1], 0),
        ("1655,0", [0], 2),
        ("900", [], 3),
    ],
)
def test_the_server_does_what_inspect_shows(monkeypatch, memory, gpus, cpu_layers):
    monkeypatch.setenv("CUDA_SIM_MEMORY_MB", memory)
    flags = ["-c", "200000", "-ub", "64"]
    plan = inspect(*flags)["plan"]
    assert ([gpu["number"] for gpu in plan["gpus"]], plan["cpu_layers"]) == (gpus, cpu_layers)
    shown = subprocess.check_output([BINARY, "inspect", XING, *flags], text=True)
    with Server("-m", XING, *flags) as server:
        assert complete(server, 5)
        lines = [re.search(r"placement +(.*)", shown), re.search("placed (.*)", server.log())]
    # The host's free memory changes from moment to moment.
    assert len({re.sub(r"of \S+ GB free", "", line[1]) for line in lines}) == 1


def test_a_failure_of_the_first_gpu_gives_an_error_and_no_wrong_token():
    body = {"prompt": [5], "max_tokens": 30, "ignore_eos": True} | GREEDY
    flags = ["-m", XING, "-dev", "cuda:0,cuda:1", "--spec-type", "none"]
    with Server(*flags) as server:
        expected = server.post("/v1/completions", **body)["choices"][0]["text"]
    with Server(*flags, env={"CUDA_SIM_FAIL_AFTER": "500,1000000"}) as server:
        *chunks, last = server.events("/v1/completions", **body)
        assert chunks and expected.startswith("".join(c["choices"][0]["text"] for c in chunks))
        assert last["error"]["type"] == "server_error" and "illegal memory" in server.log()


def test_a_gpu_that_is_not_needed_gets_its_memory_back(tmp_path):
    with Server("-m", XING, env={"CUDA_SIM_RECORD": str(tmp_path / "record")}):
        assert (tmp_path / "record").read_text().count('"release"') == 1


def test_the_flags_choose_gpus_and_shares(tmp_path, monkeypatch):
    (tmp_path / "gpus.toml").write_text('device = ["cuda:1", "cuda:0"]\ntensor-split = [1, 3]')
    assert layers_by_gpu("--config", tmp_path / "gpus.toml", model=PANGU) == [(1, 1), (0, 3)]
    assert layers_by_gpu("--device", "cuda:0,cuda:1", "--device", "cuda:1") == [(1, 3)]
    assert layers_by_gpu("-ts", "2,1") == [(0, 2), (1, 1)]
    assert layers_by_gpu("-sm", "none", "-mg", "1", "-ts", "2,1") == [(1, 3)]
    monkeypatch.setenv("CUDA_SIM_MEMORY_MB", "9000,4000")
    assert layers_by_gpu("-dev", "cuda:0, cuda:1", model=FIXTURES / "deepseek3-tiny") == [
        (0, 2),
        (1, 1),
    ]
    monkeypatch.setenv("CUDA_SIM_CAPABILITY", "75,80")
    assert layers_by_gpu() == layers_by_gpu("-ts", "0,1", "-fitt", "9000,0") == [(1, 3)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device cuda:0,cuda:2", "--device cuda:2: there is no GPU 2; the driver sees 2"),
        ("-sm none -mg 2", "there is no GPU 2"),
        ("-ts 1,1,1", "gives a share to cuda:2, which is missing"),
    ],
)
def test_a_gpu_that_is_named_and_missing_is_an_error(flags, cause):
    assert cause in refusal("-m", XING, *flags.split())
