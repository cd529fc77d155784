"""What `inspect` and `bench` print for programs to read."""

import json
import math
import os
import struct
import subprocess

import pytest
from harness import BINARY, FIXTURES, XING

LLAMA = FIXTURES / "llama-tiny"
BENCH = ["bench", "-m", XING, "--prompt-tokens", "20", "--tokens", "4", "--streams", "2"]
BENCH += ["--device", "cpu"]


def report(*arguments):
    return json.loads(subprocess.check_output([BINARY, *arguments, "--json"]))


def test_inspect_as_json_agrees_with_the_models_own_files():
    config = json.loads((LLAMA / "config.json").read_text())
    tensors = []
    for shard in LLAMA.glob("model-*.safetensors"):
        with shard.open("rb") as file:
            tensors += json.loads(file.read(*struct.unpack("<Q", file.read(8)))).values()
    parameters = sum(math.prod(tensor["shape"]) for tensor in tensors if "shape" in tensor)
    layers, heads = config["num_hidden_layers"], config["num_key_value_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    model = report("inspect", LLAMA, "-c", "160")
    assert (model["family"], model["layers"], model["mtp_heads"]) == ("llama", layers, 0)
    assert model["context"] == config["max_position_embeddings"]
    assert model["parameters"] == sum(t["parameters"] for t in model["tensor_types"]) == parameters
    # A key and a value for each head, in f16.
    assert model["kv_cache_bytes_per_token"] == layers * heads * head_size * 2 * 2
    memory = model["memory_bytes"]
    assert memory["kv_cache"] == 160 * model["kv_cache_bytes_per_token"]
    assert memory.pop("total") == sum(memory.values())
    assert report("inspect", XING)["mtp_heads"] == 1


def test_bench_as_json_gives_each_workload_with_its_first_token_and_ops():
    results = report(*BENCH)
    workloads = [results[name] for name in ["prefill", "decode", "mtp", "batch"]]
    sizes = [(w["streams"], w["prompt_tokens"], w["tokens"]) for w in workloads]
    assert sizes == [(1, 20, 1), (1, 8, 4), (1, 8, 4), (2, 8, 4)]
    for workload in workloads:
        assert workload["tokens_per_second"] > 0 and workload["first_token_ms"] > 0
        assert sum(op["share_of_time"] for op in workload["ops"]) == pytest.approx(1)
    # The wait for the first token includes the whole prefill.
    assert workloads[0]["first_token_ms"] >= 1000 * 20 / workloads[0]["tokens_per_second"]


@pytest.mark.parametrize("arguments", [["inspect", XING], ["inspect", XING, "--json"], BENCH])
def test_a_reader_that_has_left_ends_the_report_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([BINARY, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    complaints = [line for line in result.stderr.splitlines() if b" INFO placed " not in line]
    assert (result.returncode, complaints) == (0, [])
