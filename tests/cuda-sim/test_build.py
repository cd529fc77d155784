"""The machine code that nvcc makes of the kernels, and the CUDA stand-in itself."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

ARCHITECTURES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]
INSTRUCTIONS = {
    "matvec_bf16": ["HMMA.16816.F32.BF16", "LDG.E.128"],
    "matvec_iq4_nl": ["IMMA.16832.S8", "LDG.E.128"],
    "gemm_bf16": ["HMMA.16816.F32.BF16", "LDGSTS"],
    "gemm_q4_k": ["IMMA.16832.S8", "LDGSTS"],
    "attend_576": ["HMMA.16816.F32", "LDGSTS", "LDSM"],
}


def output(*command):
    return subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.fixture(scope="module")
def fatbin():
    lines = output(
        "cargo", "build", "--features=cuda,scripted", "--message-format=json"
    ).splitlines()
    folders = [json.loads(line).get("out_dir", "") for line in lines]
    return Path(next(folder for folder in folders if "/xingserve-" in folder)) / "kernels.fatbin"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_is_there_and_none_spills(fatbin, architecture):
    usage = output("cuobjdump", "-arch", architecture, "-res-usage", fatbin)
    found = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    # Each kernel of the stand-in leaves a symbol for the lambda that registers it.
    stand_in = output("nm", "--demangle", "target/cuda-sim/libcuda.so.1")
    assert set(found) == {(name, "0", "0") for name in re.findall(r" has_(\w+)::", stand_in)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kernel", INSTRUCTIONS)
def test_the_machine_code_has_the_fast_instructions(fatbin, architecture, kernel):
    code = output("cuobjdump", "-arch", architecture, "-sass", "-fun", kernel, fatbin)
    assert [name for name in INSTRUCTIONS[kernel] if name not in code] == []


def test_the_stand_in_lays_out_fragments_as_cute_does(tmp_path):
    cuda = Path(shutil.which("nvcc")).parents[1] / "targets/x86_64-linux"
    packages = ROOT / "target/cutlass"
    if not packages.exists():
        requirements = "tests/cuda-sim/requirements.txt"
        output("pip", "install", "--quiet", "--no-deps", "--target", packages, "-r", requirements)
    cutlass = packages / "cutlass_library/source/include"
    includes = [f"-I{folder}" for folder in [cutlass, cuda / "include"]]
    output("g++", "-std=c++17", "-w", *includes, "tests/cuda-sim/layouts.cpp", "-o", tmp_path / "a")
    assert output(tmp_path / "a") == "0 mismatches\n"
