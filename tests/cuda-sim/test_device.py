"""The server's choice of device, and a device that fails. Needs a build with the cuda feature."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BINARY, FIXTURES, GREEDY, ROOT, XING, Server, refusal, user, wait_until
from test_prompt_cache import PANGU, ask, serve, wait_for_pages

CUDA = ["-m", XING, "--device", "cuda"]


def reasoning(server):
    reply = server.chat(user("are and weather question"), GREEDY, max_tokens=8)
    return reply.choices[0].message.reasoning_content


@pytest.mark.parametrize("flags", [[], ["--cpu-moe"], ["-ncmoe", "2", "--no-cuda-graphs"]])
def test_several_clients_get_the_fixtures_answer(flags):
    script = ROOT / "tests/cuda-sim/serve"
    with Server("-m", XING, *flags, command=script) as server, ThreadPoolExecutor(3) as pool:
        assert set(pool.map(reasoning, [server] * 3)) == {"put Xgn#nunctionnowl"}
        assert "CUDA on stand-in" in server.log()
        assert ("experts on the CPU" in server.log()) == bool(flags)


@pytest.mark.parametrize(
    ("flags", "on_gpu"), [([], True), (["-ngl", "99"], True), (["-ngl", "0"], False)]
)
def test_a_gpu_is_taken_unless_the_flags_say_no(flags, on_gpu):
    with Server("-m", XING, *flags) as server:
        assert ("CUDA on" in server.log()) == on_gpu


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}, "NVIDIA driver"),
        ({"CUDA_SIM_CAPABILITY": "0"}, "no CUDA-capable device"),
        ({"CUDA_SIM_CAPABILITY": "75"}, "compute capability 7.5"),
        ({"CUDA_SIM_DRIVER": "11080"}, "driver is for CUDA 11.8, and this build is for 12.8"),
    ],
)
def test_without_a_usable_gpu_auto_falls_back_and_cuda_refuses(env, reason):
    assert reason in refusal(*CUDA, env=env)
    with Server("-m", XING, env=env) as server:
        assert re.search(f"running on the CPU: .*{reason}", server.log())


def test_an_old_driver_is_named_before_the_model_loads():
    flags = ["-m", XING, "-c", "2000000000"]
    env = {"CUDA_SIM_DRIVER": "11080", "RUST_LOG": "warn"}
    failed = subprocess.run([BINARY, *flags], env=os.environ | env, capture_output=True, text=True)
    warning, error = failed.stderr.splitlines()
    assert "install a driver for CUDA 12.0 or later" in warning and "of KV cache" in error


def test_an_older_driver_of_the_same_major_version_and_a_toolkits_stub_do_no_harm(tmp_path):
    stub = "int cuInit(unsigned flags) { return 34; }"
    compile_stub = ["gcc", "-shared", "-x", "c", "-", "-o", tmp_path / "libcuda.so"]
    subprocess.run(compile_stub, input=stub, text=True, check=True)
    path = f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}"
    with Server(*CUDA, env={"CUDA_SIM_DRIVER": "12020", "LD_LIBRARY_PATH": path}) as server:
        assert reasoning(server)


def test_a_graph_that_cannot_be_made_is_logged_once_and_costs_no_answer():
    with Server(*CUDA, env={"CUDA_SIM_NO_GRAPHS": "1"}) as server:
        assert reasoning(server) == "put Xgn#nunctionnowl"
        assert len(re.findall("CUDA graphs are now off.*out of memory", server.log())) == 1


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (XING, ["--spec-draft-n-min", "3", "--spec-draft-n-max", "3"]),
        (XING, ["--spec-type", "none", "--quantize", "q8_0", "-ctk", "q8_0", "-ub", "300"]),
        (XING, ["--spec-type", "ngram-simple", "--cpu-moe"]),
        (XING, ["--device", "cuda:0,cuda:1", "-ncmoe", "2"]),
        (PANGU, ["-ub", "100"]),
        (FIXTURES / "llama-tiny", ["-ngl", "1"]),
        (FIXTURES / "llama-tiny", ["-ub", "8"]),
    ],
)
def test_no_step_allocates(tmp_path, model, flags):
    record = tmp_path / "record"
    env = {"CUDA_SIM_RECORD": str(record), "CUDA_SIM_DEVICES": "2"}
    with Server("-m", model, "--device", "cuda", "-np", "40", *flags, env=env) as server:
        at_start = len(record.read_text().splitlines())
        context = server.get("/props")["default_generation_settings"]["n_ctx"]

        def complete(seed):
            length = min(context - 50, [1, 5, 40, 250, 700, 3000][seed % 6])
            prompt = [(seed + i * i) % 200 for i in range(length)]
            scored = {"echo": True, "logprobs": 1} if seed % 7 == 0 else {}
            body = {
                "prompt": prompt,
                "max_tokens": 40 if seed == 0 else 5,
                "ignore_eos": True,
                "top_p": 0.9,
                "top_k": 0,
            }
            server.post("/v1/completions", **body, **scored)

        with ThreadPoolExecutor(48) as pool:
            list(pool.map(complete, range(60)))
        events = [
            json.loads(line)["event"] for line in record.read_text().splitlines()[at_start:-1]
        ]
    assert "shortlist" in events and "allocate" not in events


def test_the_kv_cache_is_sized_to_the_gpu_and_too_large_a_one_is_refused():
    env, on_gpu = {"CUDA_SIM_MEMORY_MB": "532"}, [*CUDA, "--fit", "off"]
    with Server(*on_gpu, env=env) as server:
        tokens = int(re.search(r"(\d+) tokens of KV cache", server.log())[1])
    assert 8192 < tokens < 16 * 8192
    advice = re.search(r"does not fit.* try -c (\d+)", refusal(*on_gpu, "-c", "200000", env=env))
    with Server(*on_gpu, "-c", advice[1], env=env) as server:
        assert reasoning(server)


@pytest.mark.parametrize(
    ("fault", "logged"), [("FAIL", "illegal memory access"), ("HANG", "no answer for 1 seconds")]
)
def test_a_device_error_fails_the_running_requests_and_health(fault, logged):
    flags = [*CUDA, "--cuda-tuning", "timeout_seconds=1"]
    with Server(*flags, env={f"CUDA_SIM_{fault}_AFTER": "1000"}) as server:
        body = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
        unstreamed = server.send("POST", "/v1/completions", body)
        *chunks, last = server.events("/v1/completions", **body)
        assert chunks and last["error"]["type"] == "server_error"
        assert unstreamed.getresponse().status == 500
        wait_until(lambda: server.health() == 503)
        assert logged in server.log()


@pytest.mark.parametrize("model", [XING, PANGU], ids=["xing4_0", "openpangu"])
def test_a_prefix_on_disk_gives_the_same_bits_and_only_to_the_same_device(tmp_path, model):
    with serve(tmp_path, "--device", "cuda", model=model) as server:
        computed, _ = ask(server)
        wait_for_pages(tmp_path, model=model)
    with serve(tmp_path, "--device", "cuda", model=model) as server:
        restored, cached = ask(server)
        assert restored == computed and cached > 0
    with serve(tmp_path, "--device", "cpu", model=model) as server:
        assert ask(server)[1] == 0


def test_the_gpu_script_runs_through(tmp_path):
    script = [ROOT / "benches/gpu/run", "--rehearse", ROOT / "target/debug"]
    report = subprocess.check_output(script, cwd=ROOT, text=True)
    assert re.search(r"^mtp .* drafts accepted", report, re.M) and "matvec 768x128" in report
    assert re.search(r"experts on the host(.|\n)*^repeats +the same", report, re.M)
