"""The stand-in itself: the mistakes with several GPUs or streams that it must not let pass."""

import os
import subprocess
import sys

import pytest

PROLOGUE = """
from ctypes import CDLL, addressof, byref, c_size_t, c_void_p

cuda, SIZE = CDLL("libcuda.so.1"), c_size_t(64)

def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name

def make(name, *arguments):
    made = c_void_p()
    call(name, byref(made), *arguments)
    return made

def use_gpu(number):
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", number))
    return make("cuStreamCreate", 0)

stream = use_gpu(1)
memory, copier = make("cuMemAlloc_v2", SIZE), make("cuStreamCreate", 0)
event, host = make("cuEventCreate", 0), make("cuMemHostAlloc", SIZE, 0)

def copy():
    call("cuMemcpyHtoDAsync_v2", memory, host, SIZE, copier)

def record():
    call("cuEventRecord", event, copier)

def wait():
    call("cuStreamWaitEvent", stream, event, 0)

def read(stream=stream):
    call("cuMemcpyDtoHAsync_v2", host, memory, SIZE, stream)

def receive(waits):
    other = use_gpu(0)
    if waits:
        call("cuStreamWaitEvent", other, event, 0)
    call("cuMemcpyHtoDAsync_v2", make("cuMemAlloc_v2", SIZE), host, SIZE, other)

def launch(stream):
    function = make("cuModuleGetFunction", make("cuModuleLoadData", None), b"copy_rows")
    arguments = (c_void_p * 4)(memory, memory, None, None)
    pointers = (c_void_p * 1)(addressof(arguments))
    call("cuLaunchKernel", function, 1, 1, 1, 32, 1, 1, 0, stream, pointers, None)
"""


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ("copy(); record(); wait(); read(); launch(stream)", ""),
        ("copy(); call('cuStreamQuery', copier); read()", ""),
        ("copy(); record(); read()", "before the event"),
        ("copy(); record(); launch(stream)", "before the event"),
        ("record(); copy(); wait(); read()", "before the event"),
        ("launch(stream); copy()", "before the event"),
        ("copy(); call('cuMemFree_v2', memory)", "while a stream might use it"),
        ("read(copier); record(); receive(True)", ""),
        ("read(copier); record(); receive(False)", "before the event"),
        ("read(use_gpu(0))", "another GPU's memory"),
        ("launch(use_gpu(0))", "another GPU's memory"),
    ],
)
def test_a_use_of_memory_needs_its_own_gpu_and_a_wait_for_other_streams(steps, complaint):
    env = os.environ | {"CUDA_SIM_DEVICES": "2"}
    command = [sys.executable, "-c", PROLOGUE + steps]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode != 0) == bool(complaint), result.stderr
    assert complaint in result.stderr
