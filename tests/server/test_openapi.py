"""The server against its own description."""

import subprocess
import sys

import yaml
from harness import ROOT, XING, Server

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


def test_the_served_document_is_the_committed_one(xing):
    assert xing.get("/openapi.json") == yaml.safe_load((ROOT / "openapi.yaml").read_text())


def test_every_example_is_answered(xing):
    posts = {
        path: item["post"]
        for path, item in xing.get("/openapi.json")["paths"].items()
        if "post" in item
    }
    for path, post in posts.items():
        for example in post["requestBody"]["content"]["application/json"]["examples"].values():
            assert xing.request("POST", path, example["value"]).status == 200, path


def test_schemathesis_finds_no_server_error_and_no_reply_off_its_schema(tmp_path):
    # A short context keeps the replies short.
    with Server("-m", XING, "--max-model-len", "96", "-c", "2048") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", ROOT / "openapi.yaml"]
        options = ["--url", server.url.removesuffix("/v1"), "--checks", ",".join(CHECKS)]
        budget = ["--phases", "examples,fuzzing", "--max-examples", "25", "--seed", "1"]
        budget += ["--suppress-health-check", "all"]
        assert subprocess.run([*command, *options, *budget], cwd=tmp_path).returncode == 0
        assert server.metric("vllm:generation_tokens_total") > 0
