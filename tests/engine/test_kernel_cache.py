"""The shortcuts through the cache of pip's PoCL: the index of programs, and the compiling processes."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import pyopencl as cl
import pytest

from veles_lite.backends import OpenCLDevice
from veles_lite.error import ConfigError
from veles_lite.kernels import Program
from veles_lite.memory import Array
from veles_lite.opencl import compiling, pocl_cache, precompiling, sources

FLOAT = np.dtype(np.float32)


@pytest.fixture
def device(monkeypatch):
    """A device whose kernels two processes compile."""
    device = OpenCLDevice()
    if not device.shared.compiler.uses_pocl_cache:
        pytest.skip("another runtime")
    monkeypatch.setenv("VELES_LITE_COMPILE_PROCESSES", "2")
    monkeypatch.setattr(device.shared, "compiler", compiling.Compiler(device.context))
    return device


def new_source(count=1):
    """Return a program that no cache has, with the kernels add0, add1 and so on."""
    text = sources.assemble({}, {"sizeof_dtype": 4}, FLOAT) + f"typedef int x{uuid.uuid4().hex};"
    for number in range(count):
        text += f"__kernel void add{number}(__global float *x) {{ x[get_global_id(0)] += {number + 1}; }}"
    return text


def new_kernels(device):
    source = new_source(3)
    program = Program(device, device.build(source), FLOAT, [], "test", source)
    return [program.kernel(f"add{number}").over([4], [2**number]) for number in range(3)]


def result_of(kernels):
    values = Array(np.zeros(4, FLOAT))
    for kernel in kernels:
        kernel(values)
    return values.mem.tolist()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_processes_compile_what_the_launches_need_and_then_end(device, monkeypatch):
    monkeypatch.setattr(precompiling, "_IDLE_SECONDS", 0.01)
    others, kernels = set(psutil.Process().children()), new_kernels(device)
    folder = Path(pocl_cache.bitcode_file(kernels[0].program.handle)).parent
    eventually(lambda: len(list(folder.rglob("*.so"))) == 3)
    compiled = {path: path.stat().st_ino for path in folder.rglob("*.so")}
    assert result_of(kernels) == [6] * 4
    assert {path: path.stat().st_ino for path in folder.rglob("*.so")} == compiled
    eventually(lambda: set(psutil.Process().children()) <= others)


@pytest.mark.parametrize("executable", ["false", "no such program"])
def test_the_launch_compiles_what_the_processes_fail_to(device, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert result_of(new_kernels(device)) == [6] * 4


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_the_processes_end_with_their_parent(ending):
    script = f"""
from {__name__} import *
kernels = new_kernels(OpenCLDevice())
eventually(lambda: len(psutil.Process().children()) == 2)
print(*(child.pid for child in psutil.Process().children()), flush=True)
{ending}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)

    def has_ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(done.stdout.split()) == 2 and not done.stderr
    eventually(lambda: all(map(has_ended, done.stdout.split())))


def test_the_number_of_processes_is_checked(device, monkeypatch):
    monkeypatch.setenv("VELES_LITE_COMPILE_PROCESSES", "all")
    with pytest.raises(ConfigError, match="VELES_LITE_COMPILE_PROCESSES is a whole number"):
        compiling.Compiler(device.context)


def test_a_cached_program_is_loaded_without_its_source(device):
    def program_of(source):
        return compiling.Compiler(device.context).program(source).result()

    def run(program):
        return result_of([Program(device, program, FLOAT, [], "test").kernel("add0").over([4], [1])])

    def is_from_source(program):
        return bool(program.get_info(cl.program_info.SOURCE))

    texts = [new_source().replace("+= 1", f"+= {amount}") for amount in (1, 2)]
    built, loaded = (list(map(program_of, texts)) for _ in range(2))
    assert list(map(is_from_source, built + loaded)) == [True, True, False, False]
    assert list(map(run, loaded)) == [[1] * 4, [2] * 4]  # Their kernels have one name.
    bitcode = pocl_cache.bitcode_file(built[0])
    assert os.access(pocl_cache.code_file(bitcode, "add0", (1,)), os.R_OK)
    Path(bitcode).unlink()
    assert run(rebuilt := program_of(texts[0])) == [1] * 4 and is_from_source(rebuilt)
