"""The compose files, and what a package or an image's build is given."""

import json
import os
import re
import subprocess

import pytest
from harness import ROOT, free_port


def services(file, **variables):
    command = ["docker-compose", "-f", ROOT / "docker" / file, "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"]} | variables
    return json.loads(subprocess.check_output(command, env=env))["services"]


@pytest.mark.parametrize(
    "file, targets",
    [
        ("compose.yaml", ["cpu"]),
        ("compose.retrieval.yaml", ["cpu"]),
        ("compose.gpu.yaml", ["cuda"]),
        ("compose.replicas.yaml", ["cpu", "router", "cpu"]),
    ],
)
def test_with_nothing_set_a_compose_file_publishes_one_port_on_loopback(file, targets):
    found = services(file).values()
    assert [service["build"]["target"] for service in found] == targets
    assert all(f" AS {target}\n" in (ROOT / "docker/Dockerfile").read_text() for target in targets)
    ports = [port for service in found for port in service.get("ports", [])]
    assert [(port["host_ip"], port["published"]) for port in ports] == [("127.0.0.1", "8080")]


def test_variables_choose_the_model_and_its_folder():
    chosen = {"XINGSERVE_MODELS": "/srv/models", "LLAMA_ARG_MODEL": "/models/a.gguf"}
    service = services("compose.yaml", **chosen)["xingserve"]
    assert service["environment"]["LLAMA_ARG_MODEL"] == "/models/a.gguf"
    assert service["volumes"][0]["source"] == "/srv/models"


def test_the_package_and_the_build_context_hold_every_embedded_file():
    listing = ["cargo", "package", "--list", "--allow-dirty", "--offline"]
    packaged = set(subprocess.check_output(listing, cwd=ROOT, text=True).splitlines())
    embedded = {
        str((source.parent / name).resolve().relative_to(ROOT.resolve()))
        for source in (ROOT / "src").rglob("*.rs")
        for name in re.findall(r'include_(?:str|bytes)!\("([^"]+)"', source.read_text())
    }
    page = {f"web/{file.name}" for file in (ROOT / "web").iterdir()}
    needed = embedded | page | {"build.rs", "kernels/all.cu", "Cargo.lock"}
    assert "web/index.html" in embedded and needed <= packaged
    context = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert {path.split("/")[0] for path in needed} <= context


def test_the_health_check_goes_direct_whatever_proxy_is_set(xing):
    (check,) = re.findall(r"CMD (curl .+)", (ROOT / "docker/Dockerfile").read_text())
    env = {"LLAMA_ARG_PORT": str(xing.port), "http_proxy": f"http://127.0.0.1:{free_port()}"}
    subprocess.run(check, shell=True, check=True, env=env | {"PATH": os.environ["PATH"]})
