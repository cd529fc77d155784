"""The server against its own description."""

import subprocess
import sys

import yaml
from harness import GGUFS, ROOT, Server

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


def test_the_served_document_is_the_committed_one(xing):
    assert xing.get("/openapi.json") == yaml.safe_load((ROOT / "openapi.yaml").read_text())


# These need another kind of model, or several, which their own tests have.
FOR_OTHERS = [
    "/infill",
    "/v1/embeddings",
    "/embeddings",
    "/v1/rerank",
    "/models/load",
    "/models/unload",
]


def test_every_example_is_answered(xing):
    posts = {
        path: item["post"]
        for path, item in xing.get("/openapi.json")["paths"].items()
        if "post" in item
    }
    for path, post in posts.items():
        for example in post["requestBody"]["content"]["application/json"]["examples"].values():
            status = xing.request("POST", path, example["value"]).status
            assert status == (501 if path in FOR_OTHERS else 200), path


def test_schemathesis_finds_no_server_error_and_no_reply_off_its_schema(tmp_path):
    # A short context keeps the replies short.
    flags = ["-m", GGUFS / "full-bf16.gguf", "--max-model-len", "96", "-c", "2048", "--embeddings"]
    roles = enumerate(["pre", "suf", "mid"], 3)
    infill = ",".join(f"tokenizer.ggml.fim_{role}_token_id=int:{token}" for token, role in roles)
    with Server(*flags, "--override-kv", infill) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", ROOT / "openapi.yaml"]
        options = ["--url", server.url.removesuffix("/v1"), "--checks", ",".join(CHECKS)]
        options += ["--exclude-path-regex", "^/(v1/rerank|models/)"]
        budget = ["--phases", "examples,fuzzing", "--max-examples", "25", "--seed", "1"]
        budget += ["--suppress-health-check", "all"]
        assert subprocess.run([*command, *options, *budget], cwd=tmp_path).returncode == 0
        assert server.metric("vllm:generation_tokens_total") > 0
