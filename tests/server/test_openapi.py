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


def test_schemathesis_finds_no_server_error_and_no_reply_off_its_schema(tmp_path):
    # A short context keeps the replies short.
    with Server("-m", XING, "--max-model-len", "96", "-c", "2048") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", ROOT / "openapi.yaml"]
        options = ["--url", server.url.removesuffix("/v1"), "--checks", ",".join(CHECKS)]
        budget = ["--phases", "fuzzing", "--max-examples", "25", "--seed", "1"]
        budget += ["--suppress-health-check", "all"]
        assert subprocess.run([*command, *options, *budget], cwd=tmp_path).returncode == 0
        assert server.metric("vllm:generation_tokens_total") > 0
